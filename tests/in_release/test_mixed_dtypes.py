"""Real checkpoints of fp32 and bf16 parameters, written without the cure or with it."""

import pytest
import torch

from mcore_fixes.standins import training as training_on_cpu
from mcore_fixes.verify.reproducers import _models
from megatron.core import dist_checkpointing, distributed, parallel_state
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from tools.oracle.resuming import start_manager

from .conftest import import_plugin, needs_the_bug, on_ranks

pytestmark = needs_the_bug("optimizer-mixed-dtypes")
METADATA = {"distrib_optim_sharding_type": "fully_reshardable"}
DTYPES = [torch.bfloat16, torch.float32, torch.bfloat16]


def build(values, dtypes):
    training_on_cpu.install()
    weights = torch.nn.ParameterList(
        torch.full((8, 16), value, dtype=dtype) for value, dtype in zip(values, dtypes)
    )
    ddp_config = distributed.DistributedDataParallelConfig(use_distributed_optimizer=True)
    model = distributed.DistributedDataParallel(_models.start(), ddp_config, weights)
    settings = OptimizerConfig(lr=0, clip_grad=0, bf16=True, use_distributed_optimizer=True)
    return weights, get_megatron_optimizer(settings, [model])


def state_of(weights, optimizer, **options):
    replica = 0, 0, parallel_state.get_data_parallel_rank()
    shard = dist_checkpointing.ShardedTensor.from_rank_offsets
    model = {str(i): shard(str(i), each, replica_id=replica) for i, each in enumerate(weights)}
    return {**model, "optimizer": optimizer.sharded_state_dict(model, metadata=METADATA, **options)}


def save(folder, has_plugin):
    if has_plugin:
        import_plugin()
    weights, optimizer = build([10, 60, 110], DTYPES)
    for weight, gradient in zip(weights, [10, 20, 30]):
        weight.main_grad.fill_(gradient)
    optimizer.step()
    start_manager()
    dist_checkpointing.save(state_of(weights, optimizer), str(folder))


def resume(folder, dtypes):
    """By each main weight, Adam's first moment: a tenth of that weight's gradient."""
    import_plugin()
    weights, optimizer = build([0, 0, 0], dtypes)
    with torch.no_grad():
        loaded = dist_checkpointing.load(state_of(weights, optimizer, is_loading=True), str(folder))
        optimizer.load_state_dict(loaded["optimizer"])
    state = optimizer.optimizer.state
    moments = {float(main[0]): round(float(state[main]["exp_avg"][0])) for main in state}
    optimizer.step()
    return moments


@pytest.mark.parametrize("has_plugin", [False, True], ids=["old file", "new file"])
def test_it_resumes_in_the_layout_that_saved_it(has_plugin, tmp_path):
    on_ranks(lambda: save(tmp_path, has_plugin), size=1)
    assert on_ranks(lambda: resume(tmp_path, DTYPES), size=1) == [{10: 1, 60: 2, 110: 3}]


def test_a_new_file_loads_into_another_order(tmp_path):
    on_ranks(lambda: save(tmp_path, has_plugin=True), size=1)
    dtypes = [torch.bfloat16, torch.bfloat16, torch.float32]
    assert on_ranks(lambda: resume(tmp_path, dtypes), size=1) == [{10: 1, 60: 2, 110: 3}]


def test_an_old_file_in_another_order_stops_the_job(tmp_path):
    def work():
        with pytest.raises(RuntimeError, match="belongs to other parameters"):
            resume(tmp_path, [torch.bfloat16, torch.bfloat16, torch.float32])

    on_ranks(lambda: save(tmp_path, has_plugin=False), size=1)
    on_ranks(work, size=1)
