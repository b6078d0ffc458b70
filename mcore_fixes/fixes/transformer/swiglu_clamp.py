"""Most of Megatron's ways to compute SwiGLU ignore `activation_func_clamp_value`.

We clamp what the first linear layer returns, so the fusion stays, and so do the bits of values that
are within the limit. A trainer can set the limit around each call, so we read it at each call. A
recomputed activation starts from the clamped values, and needs no limit.
"""

from __future__ import annotations

import sys
from functools import partial
from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._calls import replacing_attribute
from .._probing import probe
from .._upstream import GROUPED_MLP, MEGATRON_LM, TE_LAYERS

if TYPE_CHECKING:
    from torch import Tensor

    from megatron.core.transformer.mlp import MLP

ID = "swiglu-clamp"
DENSE = "megatron.core.transformer.mlp"
EXPERTS = "megatron.core.transformer.moe.experts"
LIMIT = "self.config.activation_func_clamp_value"
SHARED_EXPERTS = "megatron.core.transformer.moe.shared_experts"
MESSAGE = (
    "This model's SwiGLU would ignore activation_func_clamp_value. The fix clamps its input, which "
    "takes some activation memory."
)
OP_FUSER = (
    "Transformer Engine's operation fuser would ignore activation_func_clamp_value, so the fix "
    "stops the job. Turn off use_transformer_engine_op_fuser and use_grouped_gemm_for_shared_expert"
    f". To train without the clamp, unset the limit, or set MCORE_FIXES_DISABLE={ID}."
)


def wrap_forward(original: Function, never_clamps: bool = False) -> Function:
    def forward(self: MLP, *args: Any, **kwargs: Any) -> Any:
        limit = _find_limit(self)
        if limit and (never_clamps or _is_dropped(self)) and should_fix(ID, MESSAGE):
            with self.linear_fc1.register_forward_hook(partial(_clamp_output, self, limit)):
                return original(self, *args, **kwargs)
        return original(self, *args, **kwargs)

    return forward


def wrap_overlapped(original: Function) -> Function:
    return wrap_forward(original, never_clamps=True)  # not even where it is unfused


def wrap_legacy_experts(original: Function) -> Function:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        limit = _find_limit(self)
        if not (limit and should_fix(ID, MESSAGE)):
            return original(self, *args, **kwargs)
        activation = self.activation_func_with_probs

        def clamped_activation(values: Tensor, probs: Tensor) -> Any:
            return activation(_clamp(values, limit), probs)

        with replacing_attribute(self, "activation_func_with_probs", clamped_activation):
            return original(self, *args, **kwargs)

    return forward


def wrap_op_fuser(original: Function) -> Function:
    """One kernel does the linear layers and the activation, with nothing in between to clamp."""

    def fused_forward(self: MLP, *args: Any, **kwargs: Any) -> Any:
        if (
            _find_limit(self)
            and _fusion_drops_it(sys.modules[DENSE].MLP)
            and should_fix(ID, OP_FUSER)
        ):
            raise RuntimeError(f"mcore-fixes: {OP_FUSER}")
        return original(self, *args, **kwargs)

    return fused_forward


@never_raises(ID)
def _find_limit(mlp: MLP) -> float | None:
    """A limit of 0 means "off", in Hugging Face's configs and in Megatron's later kernels."""
    import torch

    config = mlp.config
    limit: float | None = getattr(config, "activation_func_clamp_value", None)
    if limit is None or limit <= 0:
        return None
    is_swiglu = config.gated_linear_unit and config.activation_func is torch.nn.functional.silu
    return limit if is_swiglu else None


def _is_dropped(mlp: MLP) -> bool:
    if mlp.config.use_te_activation_func:
        return True
    is_fused = mlp.config.bias_activation_fusion and not _get_interleave_size(mlp)
    return bool(is_fused and _fusion_drops_it(sys.modules[DENSE].MLP))


def _get_interleave_size(mlp: MLP) -> int | None:
    """From 0.18, grouped experts can hold their gates and values in alternating blocks."""
    if not hasattr(mlp, "_remove_glu_interleaving"):
        return None
    return getattr(mlp.config, "moe_mlp_glu_interleave_size", None)


@probe(ID)
def _fusion_drops_it(mlp_class: type[MLP]) -> bool:
    """Runs MLP.forward without its linear layers, on values that are far above the limit."""
    import torch

    from megatron.core.transformer import TransformerConfig

    class NoLinear(torch.nn.Module):
        def forward(self, values: Tensor) -> tuple[Tensor, None]:
            return values, None

    mlp: Any = object.__new__(mlp_class)
    torch.nn.Module.__init__(mlp)
    mlp.config = TransformerConfig(num_layers=1, hidden_size=2, num_attention_heads=1)
    mlp.config.gated_linear_unit = mlp.config.bias_activation_fusion = True
    mlp.config.activation_func_clamp_value = 1.0
    mlp.activation_func = mlp.config.activation_func = torch.nn.functional.silu
    mlp.linear_fc1 = mlp.linear_fc2 = NoLinear()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        output, _ = mlp_class.forward(mlp, torch.full((1, 2), 8.0, device="cpu"))
    return bool(output > 60)  # 64 without the clamp, and 0.73 with it


def _clamp_output(
    mlp: MLP, limit: float, layer: object, inputs: object, result: tuple[Tensor, Tensor | None]
) -> tuple[Tensor, Tensor | None]:
    import torch

    output, bias = result
    if bias is None:
        return _clamp(output, limit, _get_interleave_size(mlp)), None
    # The kernel adds the bias in fp32. Adding it here would round values within the limit anew.
    biased = output.detach() + bias.detach()
    clamped = _clamp(biased, limit, _get_interleave_size(mlp))
    return torch.where(clamped == biased, output, clamped - bias), bias


def _clamp(values: Tensor, limit: float, interleave_size: int | None = None) -> Tensor:
    import torch

    blocks = values.unflatten(-1, (-1, 2, interleave_size or values.size(-1) // 2))
    gate, linear = blocks.unbind(-2)
    return torch.stack([gate.clamp(max=limit), linear.clamp(-limit, limit)], dim=-2).flatten(-3)


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="The fused SwiGLU ignores activation_func_clamp_value",
    example="With a limit of 1, a gate of 8 and a value of 8 give 63.98. They should give 0.73.",
    checkpoints="Existing checkpoints still load, but were trained without the clamp. If their "
    "activations exceed the limit, the loss jumps when the clamp comes into force.",
    affected={"megatron-core": Releases("0.15", fixed_in="0.20")},
    requires="swiglu and activation_func_clamp_value",
    triggers=[
        When("bias_swiglu_fusion"),
        When("moe_shared_expert_overlap"),
        When(only_if="Transformer Engine's SwiGLU or the legacy GroupedMLP computes it"),
    ],
    check_finds=("layer",),
    targets=[
        Target(wrap_forward, f"{DENSE}:MLP.forward(self)", only_if=LIMIT),
        Target(wrap_forward, f"{EXPERTS}:TEGroupedMLP.forward(self)", only_if=LIMIT),
        Target(
            wrap_overlapped,
            f"{SHARED_EXPERTS}:SharedExpertMLP.linear_fc1_forward_and_act(self)",
            only_if=LIMIT,
        ),
        Target(wrap_legacy_experts, f"{GROUPED_MLP}.forward(self)", optional=True, only_if=LIMIT),
        Target(
            wrap_op_fuser,
            f"{TE_LAYERS}:TEFusedMLP.forward(self)",
            f"{TE_LAYERS}:TEFusedMLPWithGroupedLinear.forward(self)",
            f"{EXPERTS}:TEGroupedMLP._fused_forward(self)",
            f"{SHARED_EXPERTS}:FusedSharedExpertMLP._fused_grouped_swiglu_no_comm(self)",
            optional=True,
            only_if=LIMIT,
        ),
    ],
    report=f"{MEGATRON_LM}/pull/5940",
    every_rank=False,
)
