"""Megatron-FSDP is part of megatron-core, and also a distribution of its own."""

from __future__ import annotations

from typing import Any

from ...fix import Function, Target

REDUCE_BUCKETS = (
    "param_and_grad_buffer:GradReducePipeline._bucket_group_gradient_reduce(self, bucket_group)"
)
PACKAGES = {
    "megatron-core": "megatron.core.distributed.fsdp.src.megatron_fsdp",
    "megatron-fsdp": "megatron_fsdp",
}
UNEVEN_DTENSOR = [f"{package}.uneven_dtensor" for package in PACKAGES.values()]


def in_both_packages(wrap: Function, location: str, **options: Any) -> list[Target]:
    return [Target(wrap, f"{package}.{location}", **options) for package in PACKAGES.values()]
