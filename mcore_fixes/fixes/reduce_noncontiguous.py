"""Tensor-parallel sums and gradients are silently not summed.

`_reduce` all-reduces `input_.contiguous()` and returns `input_`. For a non-contiguous input
that is a copy, so the sum is thrown away. We hand it a contiguous tensor to begin with.
"""

from __future__ import annotations

import inspect
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from ..fix import CannotWrap, Fix, Function, NotNeeded, Releases, Target
from ..log import announce
from ..recognise import Dummy, dry_run
from ._shared import MEGATRON_LM, tensor_parallel_group

ID = "reduce-noncontiguous"


def wrap(original: Function) -> Function:
    if _returns_the_reduced_copy(original):
        raise NotNeeded("already returns the contiguous copy that it reduced")

    def general(input_: Any, *args: Any, **kwargs: Any) -> Any:
        if not input_.is_contiguous():
            input_ = _for_reducing(input_, args[0] if args else kwargs.get("group"))
        return original(input_, *args, **kwargs)

    # This runs several times a layer, and passing on *args would double what it adds.
    def without_group(input_: Any) -> Any:
        return original(input_ if input_.is_contiguous() else _for_reducing(input_, None))

    def with_group(input_: Any, group: Any) -> Any:
        return original(input_ if input_.is_contiguous() else _for_reducing(input_, group), group)

    released: dict[str, Function] = {"(input_)": without_group, "(input_, group)": with_group}
    return released.get(str(inspect.signature(original, follow_wrapped=False)), general)


def _for_reducing(tensor: Any, group: Any) -> Any:
    if tensor_parallel_group(group).size() == 1:
        return tensor
    announce(ID, "_reduce got a non-contiguous tensor; returned a reduced copy")
    return tensor.contiguous()


def _returns_the_reduced_copy(original: Function) -> bool:
    calls: list[Dummy] = []
    with suppress(CannotWrap):  # on unknown code the wrapper is harmless
        result = dry_run(original, calls, group=SimpleNamespace(size=lambda: 2))
        reduced = [call.args[0] for call in calls if call.dummy_name == "all_reduce"]
        return any(t is result and t.dummy_name == "contiguous" for t in reduced)
    return False


FIX = Fix(
    id=ID,
    symptom="A tensor-parallel all-reduce of a non-contiguous tensor returns it unreduced",
    example="At TP=2, [[1,2,3,4],[5,6,7,8]].t() on rank 0 and ten times that on rank 1 come back "
    "unchanged. Both ranks should get [[11,55],[22,66],[33,77],[44,88]].",
    targets=[Target(wrap, "megatron.core.tensor_parallel.mappings:_reduce(input_)")],
    affected={"megatron-core": Releases("0.8", "0.18")},
    bug=f"{MEGATRON_LM}/pull/5338",
    upstream="fixed in megatron-core 0.19",
)
