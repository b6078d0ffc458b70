"""Megatron all-reduces the gradient of any parameter with `q_layernorm` in its name over TP.

Without sequence parallelism, MLA's is whole on each rank already. We hide it from that all-reduce.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Sequence

from ....engine.gate import never_raises, should_fix
from ....fix import Function
from .rotary_key import ID

if TYPE_CHECKING:
    from torch.nn import Module, Parameter

    from megatron.core.transformer import TransformerConfig

MESSAGE = (
    "Megatron would all-reduce the gradient of MLA's q_layernorm over TP, though it is whole on "
    "each rank. The fix skips that all-reduce."
)
# With one of these attributes, a trainer or our source patch has dealt with the parameter.
CURING_ATTRIBUTES = ("average_gradients_across_tp_domain", "grad_is_whole_on_each_tp_rank")


class ChunkWithout:
    """What the all-reduce needs of a model chunk, less some of its parameters."""

    def __init__(self, chunk: Module, hidden: set[Parameter]) -> None:
        self.ddp_config = getattr(chunk, "ddp_config", None)
        self.modules = chunk.modules
        self._named = [(name, p) for name, p in chunk.named_parameters() if p not in hidden]

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        return self._named


def wrap(original: Function) -> Function:
    def all_reduce_over_tp(
        model: Sequence[Module], config: TransformerConfig, *args: Any, **kwargs: Any
    ) -> Any:
        whole = _find_whole_gradients(model, config)
        if whole and should_fix(ID, MESSAGE):
            return original(
                [ChunkWithout(chunk, whole) for chunk in model], config, *args, **kwargs
            )
        return original(model, config, *args, **kwargs)

    return all_reduce_over_tp


@never_raises(ID)
def _find_whole_gradients(model: Sequence[Module], config: TransformerConfig) -> set[Parameter]:
    if not (getattr(config, "multi_latent_attention", False) and config.qk_layernorm):
        return set()
    if config.sequence_parallel or config.tensor_model_parallel_size == 1:
        return set()
    mla_layers = [m for chunk in model for m in chunk.modules() if hasattr(m, "kv_layernorm")]
    norms = [m.get_submodule("q_layernorm") for m in mla_layers if hasattr(m, "q_layernorm")]
    return {
        parameter
        for norm in norms
        for parameter in norm.parameters()
        if parameter.requires_grad
        and not any(getattr(parameter, name, False) for name in CURING_ATTRIBUTES)
    }
