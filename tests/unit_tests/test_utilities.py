"""Our own `Utils`, at the path where Megatron-LM's tests look for it. Works on gloo too."""

import itertools
from unittest import mock

import torch
import torch.distributed as dist

_worlds = itertools.count()
_new_group, _groups = dist.new_group, {}


def _shared_group(ranks=None, timeout=None, backend=None, **options):
    """Megatron makes dozens of groups for each test. One for each set of ranks will do."""
    key = dist.group.WORLD, tuple(ranks or ()), backend
    if key not in _groups:
        _groups[key] = _new_group(ranks, timeout=timeout, backend=backend, **options)
    return _groups[key]


class Utils:
    rank = world_size = store = None

    @classmethod
    def initialize_distributed(cls):
        if cls.store is None:
            if dist.is_initialized():  # by tools.on_ranks
                cls.store = dist.distributed_c10d._get_default_store()
                cls.rank, cls.world_size = dist.get_rank(), dist.get_world_size()
            else:  # under torchrun
                cls.store, cls.rank, cls.world_size = next(dist.rendezvous("env://"))
        if not dist.is_initialized():
            on_gpus = torch.cuda.is_available()
            if on_gpus:
                torch.cuda.set_device(cls.rank % torch.cuda.device_count())
            dist.init_process_group(
                "nccl" if on_gpus else "gloo",
                store=dist.PrefixStore(f"world-{next(_worlds)}", cls.store),
                rank=cls.rank,
                world_size=cls.world_size,
            )

    @classmethod
    def initialize_model_parallel(cls, *sizes, **options):
        from megatron.core import parallel_state

        parallel_state.destroy_model_parallel()
        cls.initialize_distributed()
        with mock.patch.object(dist, "new_group", _shared_group):
            parallel_state.initialize_model_parallel(*sizes, **options)

    @staticmethod
    def destroy_model_parallel():
        from megatron.core import parallel_state

        parallel_state.destroy_model_parallel()
        if dist.is_initialized():
            dist.barrier()
