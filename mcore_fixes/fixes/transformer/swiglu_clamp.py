"""SwiGLU ignores `activation_func_clamp_value` if it is fused, and in an overlapped shared expert.

We turn the fusion off in the config of such a model, since the unfused path clamps. A recomputed
activation reads the config again during the backward pass, so the change has to stay. In the
overlapped shared expert we clamp what `linear_fc1` returns.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, cast

from ...engine.gate import never_raises, should_fix, warn_left_alone
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import MEGATRON_LM

if TYPE_CHECKING:
    from torch import Tensor

    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.mlp import MLP

ID = "swiglu-clamp"
TRANSFORMER = "megatron.core.transformer"
FUSED = (
    "The fused SwiGLU ignores activation_func_clamp_value. The fix sets bias_activation_fusion to "
    "False in this model's config, which costs some speed and activation memory."
)
OVERLAPPED = (
    "With moe_shared_expert_overlap, the shared expert ignores activation_func_clamp_value. The "
    "fix clamps there too."
)
BY_TRANSFORMER_ENGINE = (
    "Transformer Engine's SwiGLU is not told of activation_func_clamp_value, and the fix cannot "
    "cure that. Turn off use_te_activation_func and use_transformer_engine_op_fuser."
)

_probed: dict[Function, bool] = {}


def wrap_init(original: Function) -> Function:
    def __init__(self: MLP, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if not _asks_for_a_clamp(self):
            return
        config = self.config
        options = ("use_te_activation_func", "use_transformer_engine_op_fuser")
        if any(getattr(config, option, False) for option in options):
            warn_left_alone(ID, BY_TRANSFORMER_ENGINE)
        elif config.bias_activation_fusion and _fusion_drops_it(config) and should_fix(ID, FUSED):
            config.bias_activation_fusion = False

    return __init__


@never_raises(ID)
def _asks_for_a_clamp(mlp: MLP) -> bool:
    from torch.nn.functional import silu

    config = mlp.config
    if getattr(config, "activation_func_clamp_value", None) is None:
        return False
    return bool(config.gated_linear_unit and config.activation_func is silu)


@never_raises(ID)
def _fusion_drops_it(config: TransformerConfig) -> bool:
    """Runs MLP.forward without its linear layers, on values that are far above the limit."""
    import torch

    from megatron.core.transformer.mlp import MLP

    class NoLinear(torch.nn.Module):
        def forward(self, values: Tensor) -> tuple[Tensor, None]:
            return values, None

    if MLP.forward not in _probed:
        mlp: Any = MLP.__new__(MLP)
        torch.nn.Module.__init__(mlp)
        mlp.config = copy.copy(config)
        mlp.config.activation_func_clamp_value = 1.0
        mlp.activation_func = config.activation_func
        mlp.linear_fc1 = mlp.linear_fc2 = NoLinear()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            output, _ = MLP.forward(mlp, torch.full((1, 2), 8.0, device="cpu"))
        _probed[MLP.forward] = output.item() > 60  # 64 without the clamp, and 0.73 with it
    return _probed[MLP.forward]


def wrap_overlapped(original: Function) -> Function:
    def linear_fc1_forward_and_act(self: MLP, *args: Any, **kwargs: Any) -> Any:
        # A fusion that is still on is one that clamps, or one that the user was warned of.
        is_unclamped = _asks_for_a_clamp(self) and not self.config.bias_activation_fusion
        if not (is_unclamped and should_fix(ID, OVERLAPPED)):
            return original(self, *args, **kwargs)
        limit = cast(float, self.config.activation_func_clamp_value)

        def clamp(layer: object, inputs: object, result: tuple[Tensor, Any]) -> tuple[Tensor, None]:
            import torch

            output, bias = result
            gate, linear = (output if bias is None else output + bias).chunk(2, dim=-1)
            return torch.cat([gate.clamp(max=limit), linear.clamp(-limit, limit)], dim=-1), None

        with self.linear_fc1.register_forward_hook(clamp):
            return original(self, *args, **kwargs)

    return linear_fc1_forward_and_act


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="The fused SwiGLU ignores activation_func_clamp_value",
    example="With a limit of 1, a gate of 8 and a value of 8 give 63.98. They should give 0.73.",
    checkpoints="Existing checkpoints still load, but were trained without the clamp. If their "
    "activations exceed the limit, the loss jumps when the clamp comes into force.",
    affected={"megatron-core": Releases("0.15", fixed_in="0.20")},
    requires="swiglu and activation_func_clamp_value",
    triggers=[When("bias_swiglu_fusion"), When("moe_shared_expert_overlap")],
    targets=[
        Target(wrap_init, f"{TRANSFORMER}.mlp:MLP.__init__(self)"),
        Target(wrap_init, f"{TRANSFORMER}.moe.experts:TEGroupedMLP.__init__(self)"),
        Target(
            wrap_overlapped,
            f"{TRANSFORMER}.moe.shared_experts:SharedExpertMLP.linear_fc1_forward_and_act(self)",
        ),
    ],
    report=f"{MEGATRON_LM}/pull/5940",
    limit="Transformer Engine's own SwiGLU and the legacy GroupedMLP still do not clamp.",
    every_rank=False,
)
