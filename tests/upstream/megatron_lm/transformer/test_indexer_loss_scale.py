from types import SimpleNamespace

import pytest
import torch

from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.experimental_attention_variant.dsa import DSAIndexerLossAutoScaler
from tests.unit_tests.test_utilities import Utils


def gradients(config, microbatches):
    """Of the indexer's loss, and of a model's loss that has the same form."""
    indexer, main = (torch.ones(()).cuda().requires_grad_() for _ in range(2))
    model = SimpleNamespace(config=config, model_type=ModelType.encoder_or_decoder)
    model.set_input_tensor = lambda tensor: None

    def loss(output):
        return (
            (output, torch.ones((), dtype=torch.int).cuda(), {})
            if config.calculate_per_token_loss
            else (output, {})
        )

    get_forward_backward_func()(
        forward_step_func=lambda *_: (
            DSAIndexerLossAutoScaler.apply(main * 1, indexer * 1) * 1,
            loss,
        ),
        data_iterator=None,
        model=model,
        num_microbatches=microbatches,
        seq_length=1,
        micro_batch_size=1,
    )
    return indexer.grad.item(), main.grad.item()


@pytest.mark.parametrize('cp', [1, 2])
@pytest.mark.parametrize('per_token', [False, True])
@pytest.mark.parametrize('loss_scale', [1, 1024])
def test_it_is_scaled_like_the_models_loss(cp, per_token, loss_scale):
    Utils.initialize_model_parallel(1, 1, context_parallel_size=cp)
    DSAIndexerLossAutoScaler.main_loss_backward_scale = None
    config = TransformerConfig(num_layers=1, hidden_size=4, num_attention_heads=1)
    vars(config).update(
        experimental_attention_variant='dsa',
        dsa_indexer_loss_coeff=1.0,
        context_parallel_size=cp,
        calculate_per_token_loss=per_token,
        fp16=loss_scale > 1,
        grad_scale_func=lambda loss: loss * loss_scale,
    )
    for microbatches in (1, 4, 2):
        indexer, main = gradients(config, microbatches)
        assert (
            indexer
            == main
            == loss_scale * (1 if per_token else cp) * (microbatches if per_token else 1)
        )
    Utils.destroy_model_parallel()
