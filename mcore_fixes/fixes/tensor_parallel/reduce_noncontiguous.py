"""Tensor-parallel all-reduces of activations and gradients are silently lost.

`_reduce` all-reduces `input_.contiguous()` and returns `input_`. For a non-contiguous input
that is a copy, so the result is thrown away. We hand it a contiguous tensor to begin with.
"""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ...engine import unwrapping
from ...engine.gate import never_raises, should_fix
from ...fix import Damage, Fix, Function, NotNeeded, Releases, Target, When
from .._backends import ProbeGroup
from .._tensors import is_noncontiguous
from .._upstream import MEGATRON_LM

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup

ID = "reduce-noncontiguous"
MESSAGE = (
    "_reduce was given a non-contiguous tensor, which it would return without the all-reduce. The "
    "fix all-reduces a contiguous copy, and returns that."
)


def wrap(original: Function) -> Function:
    if _returns_the_reduced_copy(original):
        raise NotNeeded("_reduce already returns the contiguous copy that it reduced.")

    def _reduce(input_: Tensor, *args: Any, **kwargs: Any) -> Any:
        # This runs several times in each layer, so the usual case calls no Python function.
        try:
            is_usual = input_.is_contiguous()
        except Exception:
            is_usual = False
        if is_usual:
            return original(input_, *args, **kwargs)
        group = args[0] if args else kwargs.get("group")  # which it takes from 0.13
        if _would_lose_the_result(input_, group) and should_fix(ID, MESSAGE):
            input_ = input_.contiguous()
        return original(input_, *args, **kwargs)

    return _reduce


@never_raises(ID)
def _would_lose_the_result(tensor: Tensor, group: ProcessGroup | None) -> bool:
    if not is_noncontiguous(tensor):
        return False
    if group is not None:
        return group.size() > 1
    from megatron.core import parallel_state

    # As upstream asks it: a checkpoint converter sets the size, and makes no group.
    return bool(parallel_state.get_tensor_model_parallel_world_size() > 1)


def _returns_the_reduced_copy(reduce: Function) -> bool:
    """On fixed code the wrapper would be harmless, but would count hits that are none."""
    if unwrapping.is_from_upstream(reduce):  # a trainer's own function may use a real group
        with suppress(Exception):
            import torch

            transposed = torch.zeros(2, 2, device="cpu").t()
            return bool(reduce(transposed, group=ProbeGroup(2)).is_contiguous())
    return False


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="A tensor-parallel all-reduce of a non-contiguous tensor returns it unreduced",
    example="At TP=2, [[1,2,3,4],[5,6,7,8]].t() on rank 0 and ten times that on rank 1 come back "
    "unchanged. Both ranks should get [[11,55],[22,66],[33,77],[44,88]].",
    checkpoints="Existing checkpoints still load, but hold weights trained with this bug. "
    "Weights that the TP ranks should share may have drifted apart.",
    affected={"megatron-core": Releases("0.8", fixed_in="0.19")},
    triggers=[
        When(
            "tensor_model_parallel_size > 1",
            only_if="the model all-reduces a non-contiguous tensor",
        )
    ],
    check_finds=("gradient", "replicas"),
    targets=[Target(wrap, "megatron.core.tensor_parallel.mappings:_reduce(input_)")],
    report=f"{MEGATRON_LM}/pull/5338",
    upstream_commit="60f338a9cd328e71b272c42d6723ebeabb51fef3",
)
