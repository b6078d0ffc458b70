"""Checks of the plugin on a real megatron-core 0.16. Prints each check's outcomes as JSON."""

import json
import logging
import pickle
import tempfile
from functools import partial

import torch
import torch.distributed as dist

import mcore_fixes
from mcore_fixes import states
from mcore_fixes.verify import cuda_on_cpu, worker
from mcore_fixes.verify.launch import launch
from mcore_fixes.verify.placement import Placement

cuda_on_cpu.install()

from mcore_fixes.verify.reproducers import _common, fsdp_key_order, pipeline_order  # noqa: E402
from megatron.core import optimizer, parallel_state, tensor_parallel  # noqa: E402
from megatron.core.distributed import (  # noqa: E402
    DistributedDataParallel,
    DistributedDataParallelConfig,
)
from megatron.core.pipeline_parallel import p2p_communication  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402

logged = []
handler = logging.Handler()
handler.emit = lambda record: logged.append(record.getMessage())
logging.getLogger("mcore_fixes").addHandler(handler)


def error_of(function, *args):
    try:
        function(*args)
    except (RuntimeError, TypeError) as error:
        return str(error)
    return None


def compiled():
    reduce = tensor_parallel.mappings._reduce
    assert pickle.loads(pickle.dumps(reduce)) is reduce
    function = torch.compile(
        lambda x: reduce(x.t(), dist.group.WORLD), fullgraph=True, backend="aot_eager"
    )
    values = torch.tensor([[1, 2], [3, 4]]) * 10 ** dist.get_rank()
    return function(values).tolist(), function(values).tolist(), len(logged)


def ranks_alike():
    if dist.get_rank():  # as on a stage that has not imported the module
        import sys

        del sys.modules[p2p_communication.__name__]
    return mcore_fixes.status()["pipeline-dtype"]["state"], error_of(mcore_fixes.check_ranks)


def ranks_differ():
    alone, _ = dist.new_subgroups(1)
    if dist.get_rank():
        states.disabled.add("label-smoothing")
        tensor_parallel.mappings._reduce = print
        mcore_fixes.__version__ = "0.0.1"
    return error_of(mcore_fixes.check_ranks), error_of(mcore_fixes.check_ranks, alone)


def ranks_on_the_fake_backend():
    dist.destroy_process_group()
    _common.start_fake_group(rank=5, size=64)
    return error_of(mcore_fixes.check_ranks)


def replaced_by_a_right_function():
    """As slime and ms-swift replace it, after the plugin is loaded."""

    def theirs(*, group, prev_pipeline_rank, next_pipeline_rank, **tensors):
        order = ["send_next", "recv_prev", "send_prev", "recv_next"]
        posted = [(getattr(dist, f"i{o[:4]}"), tensors[f"tensor_{o}"]) for o in order]
        return [post(t, next_pipeline_rank, group) for post, t in posted if t is not None]

    p2p_communication._batched_p2p_ops = theirs
    return pipeline_order.run(), mcore_fixes.status()["pipeline-order"]["state"]


def key_order_log():
    uneven, mesh = fsdp_key_order.load("megatron-core"), _common.world_mesh()
    unsorted = {key: _common.uneven_rows(mesh, 2, 4) for key in "zy"}
    uneven.preprocess_state_dict_for_uneven_dtensor(unsorted)
    when_alike = len(logged)
    fsdp_key_order.run(uneven)
    return when_alike, len(logged)


def expert_checkpoint():
    """Load into a fixed model what an unfixed one saved."""
    parallel_state.initialize_model_parallel(2, expert_tensor_parallel_size=1)
    sizes = {"num_layers": 1, "hidden_size": 2, "num_attention_heads": 2}
    config = TransformerConfig(
        **sizes,
        tensor_model_parallel_size=2,
        expert_tensor_parallel_size=1,
        use_cpu_initialization=True,
    )

    def build():
        layer = partial(tensor_parallel.ColumnParallelLinear, 2, 2, config=config)
        layers = [layer(init_method=torch.nn.init.normal_, is_expert=e) for e in (False, True)]
        ddp_config = DistributedDataParallelConfig()
        model = DistributedDataParallel(config, ddp_config, torch.nn.ModuleList(layers))
        return model, optimizer.get_megatron_optimizer(optimizer.OptimizerConfig(lr=1), [model])

    model, adam = build()
    layer_class = tensor_parallel.ColumnParallelLinear
    layer_class.__init__ = layer_class.__init__.__wrapped__
    old_model, old_adam = build()
    model.load_state_dict(old_model.state_dict())
    weights_load = all(map(torch.equal, model.parameters(), old_model.parameters()))
    errors = [error_of(adam.load_state_dict, saver.state_dict()) for saver in (adam, old_adam)]
    return weights_load, *errors


CHECKS = [
    compiled,
    ranks_alike,
    ranks_differ,
    ranks_on_the_fake_backend,
    replaced_by_a_right_function,
    key_order_log,
    expert_checkpoint,
]
placement, meet = Placement(), partial(worker.take_seat, "gloo")
with tempfile.TemporaryDirectory() as folder:
    print(
        json.dumps({c.__name__: launch(meet, c, placement.seats(2, folder), 180) for c in CHECKS})
    )
