"""With the persistent worker, an asynchronous save writes host tensors as they are later on.

A host tensor reaches that worker as shared memory, and staging it to the host copies nothing. So
training goes on changing what is being written. We hand the worker copies.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._calls import Arguments

if TYPE_CHECKING:
    from torch import Tensor

ID = "async-save-host-tensors"
ASYNC_UTILS = "megatron.core.dist_checkpointing.strategies.async_utils"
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
    affected={"megatron-core": Releases("0.12", fixed_in="0.20")},
    requires="async_save and use_persistent_ckpt_worker",
    triggers=[
        When("optimizer_cpu_offload", only_if="a step ends before the checkpoint is written"),
        When(only_if="the trainer saves host tensors that it goes on changing"),
    ],
    targets=[
        Target(wrap, f"{ASYNC_UTILS}:PersistentAsyncCaller.schedule_async_call(self, async_req)")
    ],
    report="https://github.com/NVIDIA/nvidia-resiliency-ext/issues/376",
    upstream_note="megatron-core 0.20 leaves the worker to nvidia-resiliency-ext",
    limit="The worker of nvidia-resiliency-ext is not wrapped, and was not run. From 0.17 Megatron "
    "uses that one unless you pass `--async-strategy mcore`.",
    every_rank=False,
)
