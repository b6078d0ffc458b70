"""What real trainers ask of a GPU and a compiler, beyond what Megatron-Core does."""

import sys
from collections import defaultdict

import torch
import wrapt

from mcore_fixes.standins import training as training_on_cpu

TRAINERS = ("megatron.training", "megatron.bridge", "nemo.", "mcore_bridge", "swift.", "verl.")


def is_asked_by_a_trainer():
    """torch itself must go on believing that there is no GPU."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith(TRAINERS)


def do_nothing(*args, **kwargs):
    pass


def keep_loaded_tensors_in_place(module):
    """NeMo would move a checkpoint's tensors from other GPUs to this rank's."""
    module._fix_tensors_device = lambda checkpoint: checkpoint


def install():
    training_on_cpu.install()
    cuda = torch.cuda
    cuda.is_available = lambda: is_asked_by_a_trainer()
    cuda.device_count = lambda: int(is_asked_by_a_trainer())
    cuda.memory_stats = lambda device=None: defaultdict(int)
    cuda.set_rng_state = lambda state, device=None: None  # the CPU's generator stands in for it
    # These run `make`, and warm up fused kernels.
    for module, name in [
        ("megatron.core.datasets.utils", "compile_helpers"),
        ("megatron.training.initialize", "set_jit_fusion_options"),
        ("megatron.bridge.training.initialize", "set_jit_fusion_options"),
    ]:
        wrapt.register_post_import_hook(lambda m, name=name: setattr(m, name, do_nothing), module)
    wrapt.register_post_import_hook(keep_loaded_tensors_in_place, "nemo.lightning.io.pl")
