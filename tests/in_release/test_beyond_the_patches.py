"""What only the wrappers do: make room for a trainer's own changes, and explain a checkpoint.

These build on the upstream-style tests, which hold what a patch has to do too.
"""

import functools
import gc
import weakref

import pytest
import torch

from megatron.core import dist_checkpointing
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import p2p_communication, schedules
from tests.unit_tests.test_utilities import Utils
from tests.upstream.megatron_lm.distributed import test_expert_grad_group as experts
from tests.upstream.megatron_lm.optimizer import test_resume_lr as rates
from tests.upstream.megatron_lm.pipeline_parallel import test_pipeline_dtype as dtypes
from tests.upstream.megatron_lm.pipeline_parallel import test_pipeline_shape as shapes
from tools.oracle.resuming import start_manager

from .conftest import around, import_plugin, needs_the_bug, on_ranks

WIDE = shapes.SEQ, shapes.BATCH, 2 * shapes.HIDDEN
WAYS_OUT = "another layout.*no-load-optim.*restarts the learning-rate schedule"


def test_a_trainer_widens_the_shapes():
    def work():
        import_plugin()
        inner = schedules.get_tensor_shapes
        schedules.get_tensor_shapes = functools.wraps(inner)(lambda **kwargs: [WIDE])
        for forward_only in (False, True):
            shapes.run(shapes.make_stages(), [WIDE] * 2, forward_only)

    on_ranks(work)


@pytest.mark.parametrize("chunks", [None, 2])
def test_a_trainer_posts_a_wider_buffer(chunks):
    def wider(inner, *args, tensor_shape, **kwargs):
        return inner(*args, tensor_shape=tensor_shape and WIDE, **kwargs)

    def work():
        import_plugin()
        around(p2p_communication.P2PCommunicator, "_communicate", wider)
        for forward_only in (False, True):
            shapes.run(shapes.make_stages(chunks), [WIDE] * 4, forward_only)

    on_ranks(work)


def test_a_converted_message_outlives_a_send_whose_handle_does_not_keep_it():
    class Handle:
        pass

    def work():
        import_plugin()
        config = dtypes.make_config(2, 2, torch.bfloat16, overlap_p2p_comm=True, **dtypes.UNBATCHED)
        sent = []

        def isend(tensor, **kwargs):
            sent.append(weakref.ref(tensor))
            return Handle()

        torch.distributed.isend = isend
        arguments = torch.ones(dtypes.SHAPE), False, dtypes.SHAPE
        _, handles = dtypes.call(
            config, "send_forward_recv_forward", *arguments, overlap_p2p_comm=True
        )
        gc.collect()
        assert sent[0]().dtype == torch.bfloat16
        del handles
        assert sent[0]() is None

    on_ranks(work)


@pytest.mark.parametrize("kind", rates.KINDS)
def test_a_trainer_sets_the_learning_rates_between_the_two_loads(kind, tmp_path):
    def work():
        import_plugin()
        Utils.initialize_model_parallel(1, 1)
        rates.Run(kind, 4).saved(tmp_path)
        run = rates.Run(kind, 1, override=True)
        of_optimizer, of_scheduler = torch.load(tmp_path / "state", weights_only=False)
        run.optimizer.load_state_dict(of_optimizer)
        for group in run.optimizer.param_groups:
            group.update(max_lr=16, min_lr=8)
        run.scheduler.load_state_dict(of_scheduler)
        return run.rates()

    assert on_ranks(work, size=1) == [[12]]


def make_optimizers(bf16):
    """For a dense layer and an expert; and for the same with all of it reduced as if dense."""
    config = experts.make_config(2, 1, sequence_parallel=True)
    for is_expert in (True, False):
        layers = torch.nn.ModuleList(experts.Expert(config, False, k) for k in (False, is_expert))
        layers.to(torch.bfloat16 if bf16 else torch.float32)
        model = DistributedDataParallel(config, DistributedDataParallelConfig(), layers)
        yield get_megatron_optimizer(OptimizerConfig(lr=1, bf16=bf16), [model])


@needs_the_bug("expert-grad-group")
@pytest.mark.parametrize("bf16", [False, True])
def test_older_optimizer_state_gets_an_error_with_the_ways_out(bf16):
    def work():
        import_plugin()
        new, old = make_optimizers(bf16)
        new.load_state_dict(new.state_dict())
        with pytest.raises(RuntimeError, match=WAYS_OUT):
            new.load_state_dict(old.state_dict())
        with pytest.raises(RuntimeError, match="separate optimizer for the experts"):
            old.load_state_dict(new.state_dict())

    on_ranks(work)


@needs_the_bug("expert-grad-group")
def test_checkpoint_without_the_experts_optimizer(tmp_path):
    def state(key):
        shard = dist_checkpointing.ShardedTensor.from_rank_offsets
        return {"moment": shard(key, torch.ones(2), replica_id=Utils.rank)}

    def work():
        import_plugin()
        start_manager()
        list(make_optimizers(bf16=False))
        dist_checkpointing.save(state("optimizer.state.exp_avg.mlp.experts.weight"), str(tmp_path))
        torch.distributed.barrier()
        with pytest.raises(RuntimeError, match=WAYS_OUT):
            dist_checkpointing.load(
                state("chained_1.optimizer.state.exp_avg.mlp.experts.weight"), str(tmp_path)
            )
        with pytest.raises(BaseException, match="another") as error:
            dist_checkpointing.load(state("another.key"), str(tmp_path))
        assert "expert-grad-group" not in str(error.value)

    on_ranks(work)
