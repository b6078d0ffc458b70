"""Our own `Utils`, at the path where Megatron-LM's tests look for it. Works on gloo too."""

import os
from unittest import mock

import torch
import torch.distributed as dist

_new_group, _groups = dist.new_group, {}


def _shared_group(ranks=None, timeout=None, backend=None, **options):
    """Megatron makes dozens of groups for each test. One for each set of ranks will do."""
    key = tuple(ranks or ()), backend
    if key not in _groups:
        _groups[key] = _new_group(ranks, timeout=timeout, backend=backend, **options)
    return _groups[key]


class Utils:
    rank = world_size = None

    @classmethod
    def initialize_distributed(cls):
        for kind in ("FLASH", "FUSED", "UNFUSED"):  # as upstream's does
            os.environ.pop(f"NVTE_{kind}_ATTN", None)
        if not dist.is_initialized():  # under torchrun; tools.on_ranks has done it
            if torch.cuda.is_available():
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
        cls.rank, cls.world_size = dist.get_rank(), dist.get_world_size()

    @classmethod
    def initialize_model_parallel(cls, *sizes, **options):
        from megatron.core import parallel_state

        cls.forget_groups()
        cls.initialize_distributed()
        with mock.patch.object(dist, "new_group", _shared_group):
            parallel_state.initialize_model_parallel(*sizes, **options)

    @staticmethod
    def forget_groups():
        from megatron.core import parallel_state

        with mock.patch.object(dist, "destroy_process_group"):  # some releases would, with a few
            parallel_state.destroy_model_parallel()

    @classmethod
    def destroy_model_parallel(cls):
        cls.forget_groups()
        if dist.is_initialized():
            dist.barrier(
                device_ids=[torch.cuda.current_device()] if torch.cuda.is_available() else None
            )
