import inspect

import pytest
import torch

from megatron.core import tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router import TopKRouter
from tests.unit_tests.test_utilities import Utils

vars(moe_utils).setdefault('te_general_gemm', None)  # Some releases need the name even without TE.
FULL, EMPTY, FIRST_ONLY = [1, 1, 1, 1], [0, 0, 0, 0], [1, 0, 0, 0]


def gradients(masks, mtp=None):
    """The sum over the microbatches. `mtp` is the weight of that loss."""
    if mtp is not None and not hasattr(TransformerConfig, 'mtp_num_layers'):
        pytest.skip('this release has no multi-token prediction')
    Utils.initialize_model_parallel(1, 1)
    torch.manual_seed(1)
    if torch.cuda.is_available():
        tensor_parallel.model_parallel_cuda_manual_seed(1)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=8,
        num_attention_heads=2,
        hidden_dropout=0,
        attention_dropout=0,
        use_cpu_initialization=True,
        **({} if mtp is None else {'mtp_num_layers': 1, 'mtp_loss_scaling_factor': mtp}),
    )
    spec, more = gpt_layer_specs.get_gpt_layer_local_spec(), {}
    if mtp is not None:
        more['mtp_block_spec'] = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, False)
    model = GPTModel(config, spec, 8, 4, **more).cuda()
    model.model_type = ModelType.encoder_or_decoder

    def forward_step(data, model):
        mask, tokens = torch.tensor([next(data)]).float().cuda(), torch.arange(4).view(1, 4).cuda()
        future = torch.ones(1, 1, 4, 4).triu(1).bool().cuda()
        options = {} if mtp is None else {'loss_mask': mask}
        losses = model(tokens, tokens, future, labels=tokens + 1, **options)
        return losses, lambda losses: ((losses * mask).sum(), mask.sum().int(), {})

    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iter(masks),
        model=model,
        num_microbatches=len(masks),
        seq_length=4,
        micro_batch_size=1,
    )
    return {name: p.grad * len(masks) for name, p in model.named_parameters()}


class TestEmptyMicrobatch:
    def teardown_method(self):
        Utils.destroy_model_parallel()

    @pytest.mark.parametrize('mtp', [None, 0.5])
    def test_it_adds_nothing(self, mtp):
        torch.testing.assert_close(gradients([EMPTY, FULL], mtp), gradients([FULL], mtp))

    @pytest.mark.parametrize('mtp', [None, 0.5])
    def test_every_parameter_still_gets_a_gradient(self, mtp):
        """Overlapped reduction waits for all of them."""
        for gradient in gradients([EMPTY], mtp).values():
            assert torch.equal(gradient, torch.zeros_like(gradient))

    def test_main_token_without_an_mtp_target(self):
        found = gradients([FIRST_ONLY], 0.5)
        torch.testing.assert_close(found, gradients([FIRST_ONLY], 0.0))
        assert found['output_layer.weight'].abs().sum() > 0

    @pytest.mark.parametrize('per_token', [False, True])
    @pytest.mark.parametrize('kind', ['aux_loss', 'global_aux_loss', 'seq_aux_loss'])
    def test_a_router_that_sees_only_padding(self, kind, per_token):
        if 'padding_mask' not in inspect.signature(TopKRouter.forward).parameters:
            pytest.skip("this release's router takes no padding mask")
        Utils.initialize_model_parallel(1, 1)
        config = TransformerConfig(
            num_layers=1,
            hidden_size=8,
            num_attention_heads=2,
            num_moe_experts=4,
            add_bias_linear=False,
            moe_router_load_balancing_type=kind,
            moe_aux_loss_coeff=1.0,
            moe_z_loss_coeff=1.0,
            calculate_per_token_loss=per_token,
        )
        router = TopKRouter(config, moe_utils.get_default_pg_collection()).cuda()
        padding_mask = torch.ones(4, 2, dtype=torch.bool).cuda()
        probs, _ = router(torch.randn(4, 2, 8).cuda(), padding_mask=padding_mask)
        (0 * probs.sum()).backward()
        assert torch.equal(router.weight.grad, torch.zeros_like(router.weight))
