"""The router's auxiliary and z losses are weaker, or stronger, than their coefficients say.

Their gradients miss factors that depend on the release, which `causes` lists. `router` restores
those that the router should apply, and `loss_scale` those that the schedule should. The logged
values stay.
"""

from __future__ import annotations

from ....fix import Damage, Fix, Releases, Target, When
from ..._step import register
from ..._upstream import MEGATRON_LM
from .._router import ROUTER, SCALER
from . import loss_scale, router
from .causes import COUNTS_TP_CP_TWICE, ID, MISSES_BATCH, MISSES_CP, MISSES_TOKENS, MISSES_TP_CP

Z_LOSS = "apply_z_loss(self, logits)"
BALANCING_LOSSES = (
    "apply_load_balancing_loss(self)",  # up to 0.13
    "_apply_aux_loss(self, probs, scores_for_aux_loss, routing_map)",
    "_apply_seq_aux_loss(self, probs, scores_for_aux_loss, routing_map, seq_length, bsz)",
    "_apply_global_aux_loss(self, probs, scores_for_aux_loss, routing_map)",
)


HAS_TP_OR_CP = "(tensor_model_parallel_size > 1 or context_parallel_size > 1)"

FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="Experts are balanced less than the coefficient says, at CP>1 or with per-token loss",
    example="At TP=2 with per-token loss and a padded micro batch of 4, the gradient of "
    "seq_aux_loss is 0.25 of plain torch's. It should be equal.",
    checkpoints="Existing checkpoints still load, but their routers were trained with another "
    "strength of these losses than the coefficients say.",
    affected={"megatron-core": Releases("0.8", fixed_in="0.20")},
    requires="num_experts and (moe_aux_loss_coeff and 'aux_loss' in "
    "moe_router_load_balancing_type or moe_z_loss_coeff)",
    triggers=[
        When("context_parallel_size > 1 and not calculate_per_token_loss", releases=MISSES_CP),
        When("calculate_per_token_loss", releases=MISSES_TOKENS),
        When(
            f"calculate_per_token_loss and {HAS_TP_OR_CP}",
            releases=MISSES_TP_CP,
        ),
        When(
            "calculate_per_token_loss and micro_batch_size > 1 and 'seq_aux_loss' in "
            "moe_router_load_balancing_type",
            releases=MISSES_BATCH,
        ),
        When(
            f"calculate_per_token_loss and {HAS_TP_OR_CP}",
            releases=COUNTS_TP_CP_TWICE,
            only_if="the router is given a padding mask",
        ),
    ],
    check_finds=("gradient",),
    targets=[
        Target(router.wrap_init, f"{ROUTER}.__init__(self)"),
        Target(router.wrap_scaler_forward, f"{SCALER}.forward(ctx, output, aux_loss)"),
        Target(
            router.wrap_scaler_backward,
            f"{SCALER}.backward(ctx)",
            only_if="ctx.mcore_fixes_factor ctx.mcore_fixes_tokens",
        ),
        *(
            Target(
                router.wrap_loss,
                f"{ROUTER}.{method}",
                optional=method != Z_LOSS,
                innermost=True,
                only_if="self.config.calculate_per_token_loss",
            )
            for method in (Z_LOSS, *BALANCING_LOSSES)
        ),
        register(loss_scale.CORRECTION),
        Target(loss_scale.wrap_set_loss_scale, f"{SCALER}.set_loss_scale(scale)", innermost=True),
    ],
    report=f"{MEGATRON_LM}/pull/5047",
    upstream_commit="f6e0d425a53991366a8c4d62209e4414f9bc8378 "
    "9ef8a2a4208565d1d68728b864bcd873a7443f8a e3fe5508c9a969b32f0b9731f888f828b6eee2f0",
)
