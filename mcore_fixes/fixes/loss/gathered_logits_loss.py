"""With gathered logits, a model's loss is too high by ln(TP) and its gradients are wrong.

`parallel_output=False` and `runtime_gather_output=True` give every rank the whole logits, which
the loss then takes for one slice of a larger vocabulary. We hand it the rank's slice again.
GPT, BERT, T5, Mamba and multi-token prediction all share this method.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix, warn_skipped
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .._upstream import MEGATRON_LM

if TYPE_CHECKING:
    from torch import Tensor

    from megatron.core.models.common.language_module.language_module import LanguageModule
    from megatron.core.tensor_parallel import ColumnParallelLinear

ID = "gathered-logits-loss"
MESSAGE = (
    "The vocab-parallel loss was given gathered logits, which makes the loss and its gradients "
    "wrong. The fix hands it this rank's slice, so the loss drops by ln(TP)."
)
KNOWN_LOSSES = ("native", "te")


def wrap(original: Function) -> Function:
    def compute_language_model_loss(
        self: LanguageModule, labels: Tensor, logits: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        output_layer = _find_layer_that_gathered(self, logits)
        if output_layer is not None and should_fix(ID, MESSAGE):
            logits = _take_own_slice(logits, output_layer)
        return original(self, labels, logits, *args, **kwargs)

    return compute_language_model_loss


@never_raises(ID)
def _find_layer_that_gathered(model: LanguageModule, logits: Tensor) -> ColumnParallelLinear | None:
    head = getattr(model, "output_layer", None)
    if head is None:
        head = getattr(model, "lm_head", None)  # T5 keeps it one level down
    if head is None or vars(head).get("output_size_per_partition") == logits.size(-1):
        return None
    # An adapter, such as LoRA's, holds the real layer next to sharded layers of its own.
    sharded: list[ColumnParallelLinear] = [
        layer for layer in head.modules() if hasattr(layer, "output_size_per_partition")
    ]
    width = logits.size(-1)
    if any(layer.output_size_per_partition == width for layer in sharded):
        return None
    output_layer = next((layer for layer in sharded if layer.output_size == width), None)
    loss_name = "native"
    if getattr(model.config, "cross_entropy_loss_fusion", False):
        loss_name = getattr(model.config, "cross_entropy_fusion_impl", loss_name)
    if output_layer is not None and loss_name not in KNOWN_LOSSES:
        warn_skipped(
            ID,
            f"The {loss_name} loss was given gathered logits and is WRONG. The fix cannot cure "
            "that loss. Set parallel_output=True.",
        )
        return None
    return output_layer


def _take_own_slice(logits: Tensor, output_layer: ColumnParallelLinear) -> Tensor:
    from megatron.core.tensor_parallel import scatter_to_tensor_model_parallel_region

    options = {"group": output_layer.tp_group} if hasattr(output_layer, "tp_group") else {}
    own: Tensor = scatter_to_tensor_model_parallel_region(logits, **options)
    return own.clone() if own._is_view() else own  # for one token; the loss works in place


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="The loss is too high by ln(TP) with parallel_output=False or runtime_gather_output",
    example="At TP=2, GPTModel(parallel_output=False) with labels returns F.cross_entropy of its "
    "logits plus 0.693. The difference should be 0.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.8")},
    triggers=[
        When(
            "tensor_model_parallel_size > 1",
            only_if="the model has parallel_output=False, or is called with "
            "runtime_gather_output=True",
        )
    ],
    check_finds=("gradient", "layer"),
    targets=[
        Target(
            wrap,
            "megatron.core.models.common.language_module.language_module:"
            "LanguageModule.compute_language_model_loss(self, labels, logits)",
            innermost=True,
        )
    ],
    report=f"{MEGATRON_LM}/issues/7452",
    limit="The Liger fused loss is not cured.",
)
