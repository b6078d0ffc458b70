"""With bf16 gradients, Megatron-FSDP scales what it has accumulated, and not the new gradients.

Before a reduction the gradients are divided by the DP size. Where that is not fused into the
collective, it is done to the wrong tensor. We hand it the bucket that is about to be reduced.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, When
from .._calls import replacing_attribute
from ._packages import REDUCE_BUCKETS, in_both_packages

if TYPE_CHECKING:
    from torch import Tensor

ID = "fsdp-bf16-scale"
MESSAGE = (
    "Megatron-FSDP would divide the gradients of earlier microbatches by the DP size, in place of "
    "the new ones. The fix divides the new ones."
)


def wrap(original: Function) -> Function:
    def reduce_buckets(self: Any, bucket_group: list[int], *args: Any, **kwargs: Any) -> Any:
        buffers = _find_buffers_scaled_in_place(self, bucket_group)
        if not buffers:
            return original(self, bucket_group, *args, **kwargs)
        module = sys.modules[type(self).__module__]
        scale = module.gradient_reduce_preprocessing

        def scale_the_bucket(gradients: Tensor, *others: Any) -> Any:
            for buffer in buffers:
                if gradients is buffer.data and should_fix(ID, MESSAGE):
                    return scale(buffer.fetch_bucket().data, *others)
            return scale(gradients, *others)

        with replacing_attribute(module, "gradient_reduce_preprocessing", scale_the_bucket):
            return original(self, bucket_group, *args, **kwargs)

    return reduce_buckets


@never_raises(ID)
def _find_buffers_scaled_in_place(pipeline: Any, bucket_group: list[int]) -> list[Any]:
    import torch

    config = pipeline.buffer.ddp_config
    return [
        buffer
        for buffer in map(pipeline.get_fsdp_buffer, bucket_group)
        if buffer.is_data_distributed
        and buffer.gradient_scaling_factor not in (None, 1)
        and not config.average_in_collective
        and (buffer.data.dtype == torch.bfloat16 or not config.gradient_reduce_div_fusion)
    ]


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="With bf16 gradients, Megatron-FSDP weights the microbatches wrongly",
    example="At DP=2 the ranks have gradients 1 and 3 in each of two microbatches. They add up to "
    "6. They should add up to 4.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={
        "megatron-core": Releases("0.14", fixed_in="0.16"),
        "megatron-fsdp": Releases("0.1", fixed_in="0.3"),
    },
    triggers=[
        When(
            "use_megatron_fsdp and data_parallel_size > 1 and not calculate_per_token_loss",
            only_if="gradients are sharded, and reduced in bf16 or without the fused division",
        )
    ],
    check_finds=("gradient",),
    targets=in_both_packages(wrap, REDUCE_BUCKETS),
)
