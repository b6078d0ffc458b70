"""With gathered logits, a model's loss is too high by ln(TP) and its gradients are wrong.

`parallel_output=False` and `runtime_gather_output=True` give every rank the whole logits, which
the loss then takes for one slice of a larger vocabulary. We hand it the rank's slice again.
GPT, BERT, T5, Mamba and multi-token prediction all share this method.
"""

from __future__ import annotations

from typing import Any

from ...engine.gate import acts, inspection, stand_back
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .._upstream import MEGATRON_LM

ID = "gathered-logits-loss"


def wrap(original: Function) -> Function:
    def compute_loss(self: Any, labels: Any, logits: Any, *args: Any, **kwargs: Any) -> Any:
        head = _head_that_gathered(self, logits)
        if head is not None and acts(
            ID, "the sharded loss got gathered logits; handed it this rank's slice"
        ):
            logits = _own_slice(logits, head)
        return original(self, labels, logits, *args, **kwargs)

    return compute_loss


@inspection(ID)
def _head_that_gathered(model: Any, logits: Any) -> Any:
    outer = getattr(model, "output_layer", None)
    if outer is None:
        outer = getattr(model, "lm_head", None)  # T5 keeps it one level down
    # An adapter, such as LoRA's, holds the real layer next to sharded layers of its own.
    inside = [] if outer is None else outer.modules()
    sharded = [layer for layer in inside if hasattr(layer, "output_size_per_partition")]
    width = logits.size(-1)
    if any(layer.output_size_per_partition == width for layer in sharded):
        return None
    head = next((layer for layer in sharded if layer.output_size == width), None)
    fused = getattr(model.config, "cross_entropy_loss_fusion", False)
    kind = getattr(model.config, "cross_entropy_fusion_impl", "native") if fused else "native"
    if head and kind not in ("native", "te"):
        stand_back(
            ID, f"the {kind} loss got gathered logits and is WRONG. Set parallel_output=True"
        )
        return None
    return head


def _own_slice(logits: Any, head: Any) -> Any:
    from megatron.core.tensor_parallel import scatter_to_tensor_model_parallel_region

    group = {"group": head.tp_group} if hasattr(head, "tp_group") else {}
    own = scatter_to_tensor_model_parallel_region(logits, **group)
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
