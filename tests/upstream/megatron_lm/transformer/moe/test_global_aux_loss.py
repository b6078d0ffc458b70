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


@pytest.mark.parametrize('per_token', [False, True])
@pytest.mark.parametrize('tp', [1, 2])
class TestGlobalAuxLoss:
    def teardown_method(self):
        Utils.destroy_model_parallel()

    def check(self, tp, per_token, lengths, padded=False):
        """`lengths(replica)` has the valid tokens of each micro batch."""
        Utils.initialize_model_parallel(tp, 1)
        router = make_router(
            moe_router_load_balancing_type='global_aux_loss',
            moe_aux_loss_coeff=0.5,
            calculate_per_token_loss=per_token,
        )
        replicas = range(parallel_state.get_data_parallel_world_size())
        data = torch.randn(
            len(replicas), 2, 8, 1, 8, generator=torch.Generator().manual_seed(2)
        ).cuda()

        weight, counts = router.weight.detach().clone().requires_grad_(), 0
        total = sum(sum(lengths(replica)) for replica in replicas)
        for step in range(2):
            tokens = torch.cat([data[r, step, : lengths(r)[step], 0] for r in replicas])
            scores = (tokens @ weight.t()).softmax(-1)
            counts = counts + torch.zeros_like(scores).scatter(1, scores.topk(TOPK).indices, 1).sum(
                0
            )
            loss = 0.5 * EXPERTS * (scores.mean(0) * counts / counts.sum()).sum()
            (loss * (len(tokens) / total if per_token else 0.5)).backward()

        def own(tensor):
            return tensor.chunk(tp)[parallel_state.get_tensor_model_parallel_rank()]

        replica, positions = (
            parallel_state.get_data_parallel_rank(),
            torch.arange(8).view(8, 1).cuda(),
        )
        batches = [
            (own(tokens), own(positions >= length)) if padded else (own(tokens[:length]), None)
            for tokens, length in zip(data[replica], lengths(replica))
        ]
        torch.testing.assert_close(gradient_of_one_step(router, batches), weight.grad)

    def test_equal_micro_batches(self, tp, per_token):
        self.check(tp, per_token, lambda replica: (4, 4))

    def test_unequal_micro_batches(self, tp, per_token):
        self.check(tp, per_token, lambda replica: (6, 2))

    def test_unequal_replicas(self, tp, per_token):
        self.check(tp, per_token, lambda replica: (6, 2) if replica else (2, 8))

    @pytest.mark.skipif(not TAKES_PADDING, reason='not in this release')
    def test_padding(self, tp, per_token):
        self.check(tp, per_token, lambda replica: (7, 3) if replica else (2, 8), padded=True)
