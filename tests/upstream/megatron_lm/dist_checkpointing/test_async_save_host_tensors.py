import importlib.util
import inspect
import multiprocessing
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint import filesystem

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.strategies import torch as torch_strategy
from tests.unit_tests.test_utilities import Utils

OWN = 'megatron.core.dist_checkpointing.strategies'
NVRX = 'nvidia_resiliency_ext.checkpointing.async_ckpt'
# By async_strategy: the modules of the worker and of the writer.
MODULES = {}
if importlib.util.find_spec(f'{OWN}.filesystem_async'):
    MODULES['mcore'] = f'{OWN}.async_utils', f'{OWN}.filesystem_async'
if getattr(torch_strategy, 'HAVE_NVRX', False):
    MODULES['nvrx'] = f'{NVRX}.core', f'{NVRX}.filesystem_async'


@pytest.fixture
def folder(monkeypatch, async_strategy):
    """One for all ranks. Without a GPU the worker can be forked, which is faster."""
    async_utils, filesystem_async = map(importlib.import_module, MODULES[async_strategy])
    Utils.initialize_model_parallel(1, 1)
    shared = [tempfile.mkdtemp() if Utils.rank == 0 else None]
    torch.distributed.broadcast_object_list(shared)
    if 'serialization_format' not in inspect.getsource(filesystem_async) and hasattr(
        filesystem, 'SerializationFormat'
    ):
        as_before = filesystem.SerializationFormat.TORCH_SAVE  # for a later torch than it knows
        write_item = partial(filesystem_async._write_item, serialization_format=as_before)
        monkeypatch.setattr(filesystem_async, '_write_item', write_item)
    forking = multiprocessing.get_context('fork')
    with forking.Manager() as manager:
        monkeypatch.setattr(filesystem_async, '_results_queue', manager.Queue())
        if not torch.cuda.is_available():
            monkeypatch.setattr(async_utils.mp, 'get_context', lambda method: forking)
            monkeypatch.setattr(torch.cuda, 'device_count', lambda: 1)
            monkeypatch.setattr(torch.cuda, 'set_device', lambda device: None)
        yield shared[0]
    Utils.destroy_model_parallel()
    if Utils.rank == 0:
        shutil.rmtree(shared[0])


def write_once_there_is(signal, write, *args, **kwargs):
    while not signal.exists():
        time.sleep(0.01)
    write(*args, **kwargs)


def sharded(tensors):
    place = 0, Utils.rank, Utils.world_size
    return {
        name: dist_checkpointing.ShardedTensor.from_rank_offsets(name, tensor, place)
        for name, tensor in tensors.items()
    }


@pytest.mark.parametrize('persistent', [True, False])
@pytest.mark.parametrize('async_strategy', MODULES)
def test_the_checkpoint_holds_the_values_at_the_time_of_saving(async_strategy, persistent, folder):
    async_utils = importlib.import_module(MODULES[async_strategy][0])
    tensors = {'host': torch.ones(4), 'view': torch.ones(8)[:4], 'device': torch.ones(4).cuda()}
    has_choice = 'async_strategy' in inspect.signature(dist_checkpointing.save).parameters
    strategy = {'async_strategy': async_strategy} if has_choice else {}
    request = dist_checkpointing.save(sharded(tensors), folder, async_sharded_save=True, **strategy)
    signal = Path(folder, f'changed-{Utils.rank}')
    calls = async_utils.AsyncCallsQueue(persistent=persistent)
    calls.schedule_async_request(
        request._replace(async_fn=partial(write_once_there_is, signal, request.async_fn))
    )
    for tensor in tensors.values():
        tensor.add_(1)
    signal.touch()
    calls.maybe_finalize_async_calls(blocking=True)
    calls.close()
    torch.distributed.barrier()

    loaded = dist_checkpointing.load(sharded(tensors), folder)
    assert [loaded[name].tolist() for name in tensors] == [[1.0] * 4] * 3
