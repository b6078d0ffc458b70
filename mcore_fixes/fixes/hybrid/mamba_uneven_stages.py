"""If PP does not divide the layers of a Mamba model, its last layers are silently left out.

Each stage takes `num_layers // PP` layers, whatever the config says of the first and last stage.
We heed the config in that case, and spread the other layers as evenly as they go.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import MEGATRON_LM

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig

ID = "mamba-uneven-stages"
STACK = "megatron.core.ssm.mamba_block:MambaStack"
MESSAGE = (
    "The pipeline's size does not divide this Mamba model's layers, so its last layers would not "
    "be built. The fix builds them all."
)


def wrap(original: Function) -> Function:
    def _select_layers_for_pipeline_parallel(
        self: Any, layer_type_list: list[str], *args: Any, **kwargs: Any
    ) -> Any:
        result = original(self, layer_type_list, *args, **kwargs)
        own = _find_own_layers(self, result)
        if own is not None and should_fix(ID, MESSAGE):
            return own.start, layer_type_list[own]
        return result

    return _select_layers_for_pipeline_parallel


@never_raises(ID)
def _find_own_layers(stack: Any, selected: tuple[int, list[str]]) -> slice | None:
    """None unless Megatron has rounded this stage's share down."""
    from megatron.core import parallel_state

    group = getattr(stack, "pp_group", None) or parallel_state.get_pipeline_model_parallel_group()
    each, left_out = divmod(stack.config.num_layers, group.size())
    offset, layers = selected
    if not left_out or (offset, len(layers)) != (group.rank() * each, each):
        return None
    counts = _count_layers_by_stage(stack.config, group.size())
    start = sum(counts[: group.rank()])
    return slice(start, start + counts[group.rank()])


def _count_layers_by_stage(config: TransformerConfig, stages: int) -> list[int]:
    def asked_for(end: str) -> list[int]:
        names = f"num_layers_in_{end}_pipeline_stage", f"{end}_pipeline_num_layers"
        return [vars(config)[name] for name in names if vars(config).get(name) is not None][:1]

    first, last = asked_for("first"), asked_for("last")
    others, rest = stages - len(first + last), config.num_layers - sum(first + last)
    return [*first, *((rest + index) // others for index in range(others)), *last]


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="A Mamba model lacks its last layers if PP does not divide their number",
    example="Of 5 layers at PP=2, with 3 asked for in the first stage, the stages build 2 and 2. "
    "They should build 3 and 2.",
    checkpoints="A checkpoint of an affected run lacks the last layers, so it no longer loads. To "
    "go on with that smaller model, lower num_layers to what it has.",
    affected={"megatron-core": Releases("0.8", fixed_in="0.16")},
    triggers=[
        When(
            "mamba and pipeline_model_parallel_size > 1",
            only_if="the pipeline's size does not divide the number of layers",
        )
    ],
    targets=[Target(wrap, f"{STACK}._select_layers_for_pipeline_parallel(self, layer_type_list)")],
    report=f"{MEGATRON_LM}/issues/3399",
)
