import pytest
import torch

from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils

SCHEDULES = {
    '1f1b': (None, {}),
    'interleaved': (2, {}),
    'interleaved-3-chunks': (3, {}),
    'unbatched': (2, {'batch_p2p_comm': False}),
    'overlapped': (2, {'batch_p2p_comm': False, 'overlap_p2p_comm': True}),
}


class Stage(torch.nn.Module):
    """A pipeline stage that applies `function` to what it received, or else to its data."""

    model_type = ModelType.encoder_or_decoder

    def __init__(self, config, function, vp_stage=None):
        super().__init__()
        self.config, self.function, self.vp_stage = config, function, vp_stage

    def set_input_tensor(self, tensors):
        self.received = tensors[0]

    def forward(self, data):
        return self.function(data if self.received is None else self.received)


def affine(weight):
    # A purely linear model would give the same result with two messages swapped.
    return lambda x: weight * x + 1


def check_against_autograd(pp, chunks, inputs, **options):
    Utils.initialize_model_parallel(1, pp, chunks)
    depth = pp * (chunks or 1)
    config = TransformerConfig(
        num_layers=depth,
        hidden_size=1,
        num_attention_heads=1,
        pipeline_model_parallel_size=pp,
        virtual_pipeline_model_parallel_size=chunks,
        pipeline_dtype=torch.float64,
        **options,
    )
    inputs = [x.double().cuda() for x in inputs]
    weights = [torch.tensor(2.0 + i).double().cuda().requires_grad_() for i in range(depth)]
    outputs = inputs
    for weight in weights:
        outputs = [affine(weight)(x) for x in outputs]
    expected_grads = torch.autograd.grad(sum(y.sum() for y in outputs) / len(inputs), weights)

    rank = parallel_state.get_pipeline_model_parallel_rank()
    stages = [Stage(config, affine(w), i) for i, w in enumerate(weights[rank::pp])]
    losses = get_forward_backward_func()(
        forward_step_func=lambda data, stage: (
            stage(next(data)),
            lambda y: (y.sum(), y.sum().item()),
        ),
        data_iterator=[iter(inputs) for _ in stages],
        model=stages,
        num_microbatches=len(inputs),
        seq_length=1,
        micro_batch_size=1,
    )
    assert losses == ([y.sum().item() for y in outputs] if rank == pp - 1 else [])
    torch.testing.assert_close([w.grad for w in weights[rank::pp]], expected_grads[rank::pp])
    return losses


class TestPipelineOrder:
    def teardown_method(self):
        Utils.destroy_model_parallel()

    def test_known_losses(self):
        inputs = [torch.full((1, 1, 1), x) for x in (1, 2, 3, 4)]
        assert check_against_autograd(2, 2, inputs) in ([206, 326, 446, 566], [])

    @pytest.mark.parametrize('pp', [2, 4])
    @pytest.mark.parametrize('schedule', SCHEDULES)
    def test_matches_autograd(self, pp, schedule):
        chunks, options = SCHEDULES[schedule]
        inputs = [torch.full((1, 1, 1), x) for x in range(1, 13)]
        check_against_autograd(pp, chunks, inputs, **options)

    @pytest.mark.parametrize('pp', [2, 4])
    @pytest.mark.parametrize('schedule', ['1f1b', 'interleaved', 'unbatched'])
    def test_variable_seq_lengths(self, pp, schedule):
        chunks, options = SCHEDULES[schedule]
        inputs = [torch.full((length, 1, 1), length) for length in (3, 1, 4, 8, 5, 9, 2, 6)]
        check_against_autograd(
            pp,
            chunks,
            inputs,
            variable_seq_lengths=True,
            moe_token_dispatcher_type='alltoall',
            **options,
        )
