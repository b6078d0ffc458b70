import contextlib

import pytest
import torch

from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils


class Stage(torch.nn.Module):
    """It adds its weight times the data to what it receives."""

    model_type = ModelType.encoder_or_decoder

    def __init__(self, config):
        super().__init__()
        self.config, self.weight = config, torch.nn.Parameter(torch.ones(1, 1, 4))

    def set_input_tensor(self, tensors):
        [self.received] = tensors

    def forward(self, value):
        return self.weight * value + (0 if self.received is None else self.received)


def train(steps, tp=1, pp=1, holds_back=False):
    """A step lists the microbatches of each call of the schedule. Returns each step's gradient."""
    Utils.initialize_model_parallel(tp, pp)
    config = TransformerConfig(
        num_layers=pp,
        hidden_size=4,
        num_attention_heads=1,
        pipeline_model_parallel_size=pp,
        pipeline_dtype=torch.float32,
    )
    ddp_config = DistributedDataParallelConfig(overlap_grad_reduce=True)
    model = DistributedDataParallel(config, ddp_config, Stage(config).cuda())
    group, found = parallel_state.get_data_parallel_group(), []
    for calls in steps:
        model.zero_grad_buffer()
        for count in calls:
            # The schedule divides by the count. So each microbatch's mean gradient is 1.
            value = count * (2 * group.rank() + 1) / group.size()
            with model.no_sync() if holds_back else contextlib.nullcontext():
                get_forward_backward_func()(
                    forward_step_func=lambda _, chunk, v=value: (chunk(v), lambda t: (t.sum(), {})),
                    data_iterator=None,
                    model=model,
                    num_microbatches=count,
                    seq_length=1,
                    micro_batch_size=1,
                )
        if holds_back:
            model.start_grad_sync()
        model.finish_grad_sync()
        found.append(model.module.weight.main_grad.flatten()[0].item())
    assert config.no_sync_func is None
    return found


def teardown_function():
    Utils.destroy_model_parallel()


@pytest.mark.parametrize('pp', [1, 2])
def test_steps_of_any_length(pp):
    assert train([[2], [3], [2], [5], [1]], pp=pp) == [2, 3, 2, 5, 1]


def test_several_calls_in_each_step():
    assert train([[2, 2], [2, 2], [2, 2]]) == [4, 4, 4]


def test_a_trainer_that_holds_the_reduction_back_itself():
    assert train([[2], [3, 2], [1, 1, 1]], holds_back=True) == [2, 5, 3]


def test_more_calls_than_in_the_first_step_are_refused():
    with pytest.raises(RuntimeError, match='no_sync'):
        train([[1], [1, 1]])


def test_without_data_parallelism_they_are_right():
    Utils.initialize_distributed()
    assert train([[1], [1, 1]], tp=Utils.world_size) == [1, 2]
