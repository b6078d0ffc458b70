"""Megatron-FSDP is part of megatron-core, and also a distribution of its own."""

PACKAGES = {
    "megatron-core": "megatron.core.distributed.fsdp.src.megatron_fsdp",
    "megatron-fsdp": "megatron_fsdp",
}
UNEVEN_DTENSOR = [f"{package}.uneven_dtensor" for package in PACKAGES.values()]
