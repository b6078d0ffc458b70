import pytest
import torch

from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from tests.unit_tests.test_utilities import Utils


@pytest.fixture(autouse=True)
def unscaled():
    MoEAuxLossAutoScaler.main_loss_backward_scale = None
    yield
    Utils.destroy_model_parallel()


@pytest.mark.parametrize('tp, cp', [(1, 2), (2, 1), (2, 2)])
@pytest.mark.parametrize('real', [[3, 1, 4, 0], [2, 2, 2, 2], [4, 0, 0, 0]])
def test_each_real_token_has_the_same_weight(tp, cp, real):
    Utils.initialize_model_parallel(tp, 1, context_parallel_size=cp)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=8,
        num_attention_heads=2,
        num_moe_experts=4,
        moe_z_loss_coeff=0.5,
        add_bias_linear=False,
        tensor_model_parallel_size=tp,
        sequence_parallel=tp > 1,
        context_parallel_size=cp,
        use_cpu_initialization=True,
    )
    router = TopKRouter(config, ProcessGroupCollection.use_mpu_process_groups())
    router.set_layer_number(1)
    rank = parallel_state.get_tensor_and_context_parallel_group().rank()
    logits = torch.randn(tp * cp, 4, 4, generator=torch.Generator().manual_seed(1)).cuda()
    is_padding = (torch.arange(4) >= torch.tensor(real[: tp * cp])[:, None]).cuda()
    loss = 0.5 * logits.requires_grad_().logsumexp(-1).square()[~is_padding].mean()
    [expected] = torch.autograd.grad(loss, logits)

    own = logits[rank].detach().requires_grad_()
    attached = router.apply_z_loss(own, padding_mask=is_padding[rank])
    [found] = torch.autograd.grad(0 * attached.sum(), own)
    torch.testing.assert_close(found, expected[rank])
