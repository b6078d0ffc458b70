import inspect

import pytest
import torch
import torch.distributed as dist

from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router import TopKRouter
from tests.unit_tests.test_utilities import Utils

vars(moe_utils).setdefault('te_general_gemm', None)  # Some releases need the name even without TE.
EXPERTS, TOPK = 4, 2
TAKES_PADDING = 'padding_mask' in inspect.signature(TopKRouter.forward).parameters


def make_router(**options):
    config = TransformerConfig(
        num_layers=1,
        hidden_size=8,
        num_attention_heads=4,
        num_moe_experts=EXPERTS,
        add_bias_linear=False,
    )
    vars(config).update(moe_router_topk=TOPK, **options)
    groups = [
        getattr(moe_utils, name)() for name in dir(moe_utils) if name.startswith('get_default_')
    ]
    router = TopKRouter(config, *groups).cuda()
    router.weight.data.copy_(torch.randn(EXPERTS, 8, generator=torch.Generator().manual_seed(1)))
    return router


def gradient_of_one_step(router, batches):
    """Through Megatron's schedule, reduced as DDP and finalize_model_grads would."""
    router.set_input_tensor, router.model_type = id, ModelType.encoder_or_decoder
    one = torch.ones((), dtype=torch.int).cuda()

    def forward(data, model):
        tokens, padding = next(data)
        probs = model(
            tokens.contiguous(), **({} if padding is None else {'padding_mask': padding})
        )[0]
        return probs, lambda probs: (0 * probs.sum(), one, {})

    get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=iter(batches),
        model=router,
        num_microbatches=len(batches),
        seq_length=1,
        micro_batch_size=1,
    )
    count = sum(t[..., 0].numel() if p is None else (~p).sum() for t, p in batches) * one
    dist.all_reduce(router.weight.grad)
    dist.all_reduce(count)
    replicas = parallel_state.get_data_parallel_world_size(with_context_parallel=True)
    return router.weight.grad / (count if router.config.calculate_per_token_loss else replicas)


def balancing_loss(logits, tokens):
    """Of the Switch Transformer, for valid tokens in one row each."""
    scores = logits.softmax(-1)
    chosen = torch.zeros_like(scores).scatter(1, scores.topk(TOPK).indices, 1)
    return EXPERTS * (scores.sum(0) * chosen.sum(0)).sum() / (TOPK * tokens**2)


def plain_loss(kind, logits, valid):
    if kind == 'z_loss':
        return logits[valid].logsumexp(-1).square().mean()
    if kind == 'aux_loss':
        return balancing_loss(logits[valid], valid.sum())
    batch = valid.size(1)  # Megatron takes each sequence to have the mean length.
    return (
        sum(balancing_loss(logits[valid[:, b], b], valid.sum() / batch) for b in range(batch))
        / batch
    )


def check_against_torch(kind, tp, cp, per_token, batch, padded):
    if kind == 'seq_aux_loss' and kind not in inspect.getsource(TopKRouter):
        pytest.skip('not in this release')
    Utils.initialize_model_parallel(tp, 1, context_parallel_size=cp)
    router = make_router(
        moe_router_load_balancing_type='aux_loss' if kind == 'z_loss' else kind,
        moe_aux_loss_coeff=0.0 if kind == 'z_loss' else 0.5,
        moe_z_loss_coeff=0.5 if kind == 'z_loss' else None,
        calculate_per_token_loss=per_token,
    )
    generator = torch.Generator().manual_seed(2)
    wholes = torch.randn(2, 8, batch, 8, generator=generator).cuda()
    # Their sums divide by the batch, since from 0.20 seq_aux_loss rounds the mean length down.
    lengths = torch.tensor([[[8, 3, 6, 7]], [[2, 5, 1, 8]]]) if padded else 8
    paddings = (torch.arange(8).view(8, 1) >= lengths).expand(2, 8, batch).cuda()

    weight = router.weight.detach().clone().requires_grad_()
    shares = (~paddings).sum((1, 2)) / (~paddings).sum() if per_token else [0.5, 0.5]
    for tokens, padding, share in zip(wholes, paddings, shares):
        (0.5 * share * plain_loss(kind, tokens @ weight.t(), ~padding)).backward()

    def own(tensor):
        return tensor.chunk(tp * cp)[parallel_state.get_tensor_and_context_parallel_group().rank()]

    batches = [(own(t), own(p) if padded else None) for t, p in zip(wholes, paddings)]
    torch.testing.assert_close(gradient_of_one_step(router, batches), weight.grad)


@pytest.mark.parametrize('kind', ['aux_loss', 'seq_aux_loss', 'z_loss'])
@pytest.mark.parametrize('tp, cp', [(1, 1), (2, 1), (1, 2), (2, 2)])
class TestAuxLossScale:
    def teardown_method(self):
        Utils.destroy_model_parallel()

    @pytest.mark.parametrize('per_token', [False, True])
    def test_matches_torch(self, kind, tp, cp, per_token):
        for batch in (1, 3):
            check_against_torch(kind, tp, cp, per_token, batch, padded=False)

    @pytest.mark.skipif(not TAKES_PADDING, reason='not in this release')
    def test_matches_torch_with_padding(self, kind, tp, cp):
        check_against_torch(kind, tp, cp, per_token=True, batch=4, padded=True)
        if kind != 'z_loss':  # Without per-token loss that is a mean of each rank's own mean.
            check_against_torch(kind, tp, cp, per_token=False, batch=4, padded=True)
