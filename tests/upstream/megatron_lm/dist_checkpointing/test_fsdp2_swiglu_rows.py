import importlib.util
import inspect
import multiprocessing
import shutil
import tempfile
from functools import partial
from unittest import mock

import pytest
import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from tests.unit_tests.test_utilities import Utils

NAME = 'megatron.core.dist_checkpointing.strategies.filesystem_async'  # up to 0.19
WRITER = importlib.import_module(NAME) if importlib.util.find_spec(NAME) else dist_checkpointing
ROWS = torch.arange(32.0)  # The gate's 16, and then the value's.


@pytest.fixture(autouse=True)
def writer_for_this_torch(monkeypatch):
    """Releases before 0.13 call torch's writer without the arguments that it has gained."""
    if hasattr(WRITER, '_write_item'):
        write, source = WRITER._write_item, inspect.getsource(WRITER)
        if 'serialization_format' not in source:
            write = partial(write, serialization_format=filesystem.SerializationFormat.TORCH_SAVE)
        if 'transforms' not in source:
            write = partial(write, filesystem._StorageWriterTransforms())
        monkeypatch.setattr(WRITER, '_write_item', write)


@pytest.fixture
def folder():
    """One for all ranks. A forked manager starts faster than the one that Megatron would spawn."""
    Utils.initialize_model_parallel(1, 1)
    shared = [tempfile.mkdtemp() if Utils.rank == 0 else None]
    torch.distributed.broadcast_object_list(shared)
    manager = multiprocessing.get_context('fork').Manager()
    with manager, mock.patch.object(WRITER, '_results_queue', manager.Queue(), create=True):
        yield shared[0]
    Utils.destroy_model_parallel()
    if Utils.rank == 0:
        shutil.rmtree(shared[0])


def build(tp, is_fsdp2):
    """The MLP's state, and the numbers of this rank's rows, which those rows hold."""
    Utils.initialize_model_parallel(tp, 1)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=8,
        ffn_hidden_size=16,
        num_attention_heads=4,
        tensor_model_parallel_size=tp,
        gated_linear_unit=True,
        use_cpu_initialization=True,
    )
    layers = MLPSubmodules(
        linear_fc1=tensor_parallel.ColumnParallelLinear,
        linear_fc2=tensor_parallel.RowParallelLinear,
    )
    mlp = MLP(config, layers).cuda()
    own = ROWS.view(2, tp, -1)[:, parallel_state.get_tensor_model_parallel_rank()].flatten().cuda()
    mlp.linear_fc1.weight.data.copy_(own[:, None])
    mlp.linear_fc1.bias.data.copy_(own)
    group = parallel_state.get_data_parallel_group()
    if is_fsdp2:  # It cuts each parameter along its rows.
        mesh = DeviceMesh.from_group(group, own.device.type)
        for layer in (mlp.linear_fc1, mlp.linear_fc2):
            for name, whole in list(layer.named_parameters()):
                part = whole.detach().chunk(group.size())[group.rank()].clone()
                setattr(layer, name, torch.nn.Parameter(DTensor.from_local(part, mesh, [Shard(0)])))
                getattr(layer, name).is_torch_fsdp2_param = True  # As Megatron's wrapper marks it.
        own = own.chunk(group.size())[group.rank()]
    return mlp.sharded_state_dict('mlp.', metadata={'dp_cp_group': group}), own


def as_fsdp2_wrote_it(state, tp):
    """Each rank's first half went among the gate's rows, and its second among the value's."""
    dp = Utils.world_size // tp
    index = parallel_state.get_tensor_model_parallel_rank() * dp
    index += parallel_state.get_data_parallel_rank()
    for key in ('mlp.linear_fc1.weight', 'mlp.linear_fc1.bias'):
        state[key] = [
            ShardedTensor.from_rank_offsets(key, rows, (0, index + half * tp * dp, 2 * tp * dp))
            for half, rows in enumerate(state[key].data.chunk(2))
        ]


@pytest.mark.parametrize(
    'saved_in, loaded_in',
    [
        ((1, 'plain'), (1, 'fsdp2')),
        ((2, 'plain'), (1, 'plain')),
        ((2, 'fsdp2'), (4, 'plain')),
        ((1, 'fsdp2'), (2, 'fsdp2')),
        ((1, 'old fsdp2'), (1, 'fsdp2')),
        ((2, 'old fsdp2'), (1, 'plain')),
    ],
    ids=str,
)
def test_each_rank_gets_its_own_rows(saved_in, loaded_in, folder):
    tp, kind = saved_in
    state, _ = build(tp, is_fsdp2=kind != 'plain')
    if kind == 'old fsdp2':
        as_fsdp2_wrote_it(state, tp)
    dist_checkpointing.save(state, folder)
    torch.distributed.barrier()

    tp, kind = loaded_in
    state, own = build(tp, is_fsdp2=kind != 'plain')
    for name in ('weight', 'bias'):
        state[f'mlp.linear_fc1.{name}'].data.detach().zero_()
    loaded = dist_checkpointing.load(state, folder)
    assert loaded['mlp.linear_fc1.weight'][:, 0].tolist() == own.tolist()
    assert loaded['mlp.linear_fc1.bias'].tolist() == own.tolist()
