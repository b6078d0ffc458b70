"""With gathered logits, a model's loss is too high by ln(TP) and its gradients are wrong.

`parallel_output=False` and `runtime_gather_output=True` give every rank the whole logits, which
the loss then takes for one slice of a larger vocabulary. We hand it the rank's slice again.
GPT, BERT, T5, Mamba and multi-token prediction all share this method.
"""

from __future__ import annotations

from typing import Any

from ..fix import Fix, Function, NotNeeded, Releases, Target
from ..log import announce
from ..recognise import mentions
from ._shared import MEGATRON_LM

ID = "gathered-logits-loss"
LIMIT = "the Transformer Engine and Liger fused losses are left as they are"


def wrap(original: Function) -> Function:
    if mentions(original, "_local_vocab_logits"):
        raise NotNeeded("has the source patch")

    def compute_loss(self: Any, labels: Any, logits: Any, *args: Any, **kwargs: Any) -> Any:
        head = getattr(self, "output_layer", None)
        if head is None:  # T5 keeps it one level down
            head = getattr(getattr(self, "lm_head", None), "output_layer", None)
        whole = getattr(head, "output_size", None)
        if logits.size(-1) == whole and getattr(head, "output_size_per_partition", whole) < whole:
            logits = _own_slice(logits, head, self.config)
        return original(self, labels, logits, *args, **kwargs)

    return compute_loss


def _own_slice(logits: Any, head: Any, config: Any) -> Any:
    from megatron.core.tensor_parallel import scatter_to_tensor_model_parallel_region

    fused = getattr(config, "cross_entropy_loss_fusion", False)
    if fused and getattr(config, "cross_entropy_fusion_impl", "native") != "native":
        announce(
            ID, f"the loss got gathered logits and is WRONG: {LIMIT}. Set parallel_output=True."
        )
        return logits
    announce(ID, "the sharded loss got gathered logits; gave it this rank's slice")
    group = {"group": head.tp_group} if hasattr(head, "tp_group") else {}
    own = scatter_to_tensor_model_parallel_region(logits, **group)
    return own.clone() if own._is_view() else own  # for one token; the loss works in place


FIX = Fix(
    id=ID,
    symptom="The loss is too high by ln(TP) with parallel_output=False or runtime_gather_output",
    example="At TP=2, GPTModel(parallel_output=False) with labels returns F.cross_entropy of its "
    "logits plus 0.693. The difference should be 0.",
    targets=[
        Target(
            wrap,
            "megatron.core.models.common.language_module.language_module:"
            "LanguageModule.compute_language_model_loss(self, labels, logits)",
        )
    ],
    affected={"megatron-core": Releases("0.8")},
    bug=f"{MEGATRON_LM}/issues/7452",
    upstream="pending",
    limit=LIMIT,
)
