"""With the persistent worker, an asynchronous save writes host tensors as they are later on.

A host tensor reaches that worker as shared memory, and staging it to the host copies nothing. So
training goes on changing what is being written. We hand the worker copies. That goes for Megatron's
own worker, and for that of nvidia-resiliency-ext before 0.7.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, List

from ... import projects
from ...engine.gate import never_raises, should_fix
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._calls import Arguments

if TYPE_CHECKING:
    from torch import Tensor

ID = "async-save-host-tensors"
ASYNC_UTILS = "megatron.core.dist_checkpointing.strategies.async_utils"
STRATEGY = "megatron.core.dist_checkpointing.strategies.torch:TorchDistSaveShardedStrategy"
MESSAGE = (
    "The persistent checkpoint worker shares host tensors with training, which may change them "
    "while they are written. The fix gives the worker copies, which takes as much host memory "
    "again."
)


def wrap(original: Function) -> Function:
    def schedule_async_call(self: object, *args: Any, **kwargs: Any) -> Any:
        lists = _find_lists_with_host_tensors(
            Arguments(["async_req"], args, kwargs).get("async_req")
        )
        if lists and should_fix(ID, MESSAGE):
            for items in lists:
                for index, (item, tensor) in enumerate(items):
                    if _is_on_host(tensor):
                        items[index] = item, tensor.clone()
        return original(self, *args, **kwargs)

    return schedule_async_call


class CopiedWhenSent(List["Tensor"]):
    """Only the persistent worker gets its tensors by pickling. A forked one needs no copies."""

    def __reduce__(self) -> tuple[type, tuple[list[Tensor]]]:
        if any(map(_is_on_host, self)) and should_fix(ID, MESSAGE):
            return list, ([each.clone() if _is_on_host(each) else each for each in self],)
        return list, (list(self),)


def wrap_request(original: Function) -> Function:
    def _get_save_and_finalize_callbacks(self: object, writer: Any, *args: Any, **kw: Any) -> Any:
        if _shares_host_tensors(writer):
            items, tensors = writer.uncached_tensor_data
            writer.uncached_tensor_data = items, CopiedWhenSent(tensors)
        return original(self, writer, *args, **kw)

    return _get_save_and_finalize_callbacks


@never_raises(ID)
def _shares_host_tensors(writer: Any) -> bool:
    if not getattr(writer, "uncached_tensor_data", None):
        return False
    return projects.minor(sys.modules["nvidia_resiliency_ext"].__version__) < (0, 7)


def _is_on_host(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu"


@never_raises(ID)
def _find_lists_with_host_tensors(request: Any) -> list[list[tuple[object, Tensor]]]:
    """The request's arguments and its staging function share these lists."""
    if request.async_fn is None or request.preload_fn is None:
        return []
    _, write_buckets, *_ = request.async_fn_args
    lists = [tensor_data for _, _, (_, tensor_data) in write_buckets]
    return [items for items in lists if any(_is_on_host(tensor) for _, tensor in items)]


FIX = Fix(
    id=ID,
    damage=Damage.CORRUPT_FILE,
    symptom="An asynchronous save can hold an offloaded optimizer's state from a later step",
    example="A host tensor is 1 when it is saved, and becomes 2 before the worker writes it. The "
    "checkpoint holds 2. It should hold 1.",
    checkpoints="Existing checkpoints still load, but their offloaded main weights and moments may "
    "be from later steps than the model's weights, each tensor from another.",
    affected={"megatron-core": Releases("0.12", fixed_in="0.21")},
    requires="async_save and use_persistent_ckpt_worker",
    triggers=[
        When("optimizer_cpu_offload", only_if="a step ends before the checkpoint is written"),
        When(only_if="the trainer saves host tensors that it goes on changing"),
    ],
    targets=[
        Target(
            wrap,
            f"{ASYNC_UTILS}:PersistentAsyncCaller.schedule_async_call(self, async_req)",
            optional=True,
        ),
        Target(wrap_request, f"{STRATEGY}._get_save_and_finalize_callbacks(self, writer)"),
    ],
    report="https://github.com/NVIDIA/nvidia-resiliency-ext/issues/376",
    upstream_note="fixed in nvidia-resiliency-ext 0.7, which megatron-core 0.21 requires",
    every_rank=False,
)
