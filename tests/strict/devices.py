"""Two devices on one CPU. Each storage is tagged, and what a GPU would refuse or wait for is noted.

The GPU is called cpu:0, which torch accepts wherever it takes a device. A tensor that torch makes
out of our sight, as some of autograd's, has no tag and goes with either device.
"""

import functools
import linecache
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mcore_fixes.standins import cuda as cuda_on_cpu
from mcore_fixes.standins import offloading

GPU, HOST = torch.device("cpu", 0), torch.device("cpu")
MIXED, HOST_IN_NCCL, SYNC = "mixes devices", "gives NCCL a host tensor", "synchronises"
FACTORIES = """
arange as_tensor empty empty_like eye from_numpy full full_like linspace ones ones_like rand randint
randn randn_like randperm tensor zeros zeros_like
"""
METHODS = "new_empty new_full new_ones new_tensor new_zeros"
FROM_DATA = ("tensor", "as_tensor", "new_tensor")
READS = """
_local_scalar_dense _unique2 allclose bincount equal is_nonzero masked_select nonzero
unique_consecutive unique_dim
"""
INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
NOT_THE_CALLER = ("/torch/", "/standins/", __file__, "/wrapt/", "/einops/", "/_calls.py")
_real_device = torch._C.TensorBase.device.__get__


class Note(NamedTuple):
    kind: str
    operation: str
    file: str
    line: int
    is_captured: bool


def place_of(tensor):
    tensor = getattr(tensor, "_local_tensor", tensor)
    return getattr(_storage_of(tensor), "place", None)


def _storage_of(tensor):
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    is_real = is_plain and not tensor.is_meta and tensor.layout == torch.strided
    return tensor.untyped_storage() if is_real else None


def tag(tensor, place):
    if place is not None and (storage := _storage_of(tensor)) is not None:
        storage.place = place
    return tensor


def _read_device(value):
    """Where an argument asks for a tensor to be, or None if it names no device."""
    if isinstance(value, torch.Tensor):
        return place_of(value)
    if isinstance(value, (str, torch.device)) and str(value) != "meta":
        return HOST if str(value) == "cpu" else GPU
    return GPU if type(value) is int else None


def _is_torchs_own_cpu(device):
    """torch sees one CPU, so where it passes a tensor's device on, that says nothing."""
    frame = sys._getframe(2)
    return (
        isinstance(device, torch.device)
        and device == HOST
        and "/torch/" in frame.f_code.co_filename
    )


class ByTag(nullcontext):
    """For Megatron's offloaded optimizer, in the place of the ordinary stand-in's guess."""

    def is_cuda(self, tensor):
        return place_of(tensor) != HOST


class Strict(TorchDispatchMode):
    def __init__(self, is_capturing=False):
        super().__init__()
        self.notes = Counter()
        self.kernels = 0
        self.is_capturing = is_capturing
        self.host_groups = set()  # the names of those that were made for gloo
        self.is_moving = False

    def note(self, kind, operation):
        frame = sys._getframe()
        while frame.f_back and _only_passes_on(frame):
            if "/standins/te_" in frame.f_code.co_filename:
                return  # which stands for a kernel
            frame = frame.f_back
        where = frame.f_code.co_filename, frame.f_lineno
        self.notes[Note(kind, operation, *where, self.is_capturing)] += 1

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if any(hasattr(each, "_local_tensor") for each in tree_leaves((args, kwargs))):
            return NotImplemented  # so that we see what it does to its own part
        kwargs = kwargs or {}
        name = operation._schema.name.partition("::")[2]
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        places = [place_of(each) for each in inputs]
        if operation.namespace == "c10d":
            self._check_collective(name, args, inputs)
            return operation(*args, **kwargs)
        if not self.is_moving and not operation.is_view:
            self._check(operation, name, args, kwargs, inputs, places)
            self.kernels += GPU in places
        result = operation(*args, **kwargs)
        place = GPU if GPU in places else HOST if places and None not in places else None
        if name == "lift_fresh":  # a tensor of Python's numbers
            place = HOST
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and place_of(each) is None:
                tag(each, place)
        return result

    def _check(self, operation, name, args, kwargs, inputs, places):
        if GPU not in places:
            return
        has_host = any(place == HOST and each.dim() for each, place in zip(inputs, places))
        is_repeating = operation is torch.ops.aten.repeat_interleave.Tensor
        if name in ("copy_", "_foreach_copy_"):
            if has_host and not (kwargs.get("non_blocking") or (len(args) > 2 and args[2])):
                self.note(SYNC, "a blocking copy")
        elif name in INDEXING:
            indices = [each for each in args[1] if each is not None]
            is_filled = name != "index" and args[2].dim() == 0 and len(indices) == 1
            if place_of(args[0]) == HOST:
                self.note(MIXED, name)
            elif any(each.dtype == torch.bool for each in indices) and not is_filled:
                self.note(SYNC, "a boolean index")
            elif has_host:
                self.note(SYNC, "an index from the host")
        elif has_host:
            self.note(MIXED, name)
        elif name in READS.split() or (is_repeating and "output_size" not in kwargs):
            self.note(SYNC, name)

    def _check_collective(self, name, args, inputs):
        groups = [each for each in args if isinstance(each, torch.ScriptObject)]
        is_for_hosts = groups and dist.ProcessGroup.unbox(groups[0]).group_name in self.host_groups
        is_of_objects = name == "barrier" or _is_called_from("_object")  # which torch moves itself
        if HOST in map(place_of, inputs) and not is_for_hosts and not is_of_objects:
            self.note(HOST_IN_NCCL, name)

    def make(self, factory, name):
        def made(*args, **kwargs):
            like = args[0] if args and isinstance(args[0], torch.Tensor) else None
            source = HOST if like is None else place_of(like)
            place = _read_device(kwargs.get("device")) or source
            is_a_kernels = "/standins/te_" in sys._getframe(1).f_code.co_filename
            place = None if is_a_kernels or _is_torchs_own_cpu(kwargs.get("device")) else place
            if _read_device(kwargs.get("device")) == GPU:
                kwargs["device"] = "cpu"
            if name == "as_tensor" and like is not None:
                return self.move(factory(*args, **kwargs), place)
            if place == GPU and name in FROM_DATA and (like is None or name == "new_tensor"):
                self.note(SYNC, "a tensor of Python's numbers")
            return tag(factory(*args, **kwargs), place)

        return functools.wraps(factory)(made)

    def move(self, tensor, place, non_blocking=False):
        if place is None or place_of(tensor) == place or _storage_of(tensor) is None:
            return tensor
        if place_of(tensor) is None:
            return tag(tensor, place)
        if not non_blocking:
            self.note(SYNC, "a blocking copy")
        self.is_moving = True
        try:
            return tag(tensor.clone(), place)
        finally:
            self.is_moving = False

    def list_replacements(self):
        to, tolist, new_group = torch.Tensor.to, torch.Tensor.tolist, dist.new_group
        numpy = torch.Tensor.numpy

        def moved(tensor, *args, **kwargs):
            target = kwargs.get("device", args[0] if args else None)
            place = None if _is_torchs_own_cpu(target) else _read_device(target)
            if place is not None and not isinstance(target, torch.Tensor):
                args = args if "device" in kwargs else ("cpu", *args[1:])
                kwargs.update({"device": "cpu"} if "device" in kwargs else {})
            return self.move(to(tensor, *args, **kwargs), place, kwargs.get("non_blocking"))

        def listed(tensor):
            if place_of(tensor) == GPU:
                self.note(SYNC, "tolist")
            return tolist(tensor)

        def as_numpy(tensor, **kwargs):
            if place_of(tensor) == GPU:
                self.note(MIXED, "numpy")
            return numpy(tensor, **kwargs)

        def made_group(*args, **kwargs):
            group = new_group(*args, **kwargs)
            if "gloo" in str(kwargs.get("backend")) and isinstance(group, dist.ProcessGroup):
                self.host_groups.add(group.group_name)
            return group

        def module_on_gpu(module, *args):
            for tensor in (*module.parameters(), *module.buffers()):
                tag(tensor, GPU)
            return module

        def get_device(tensor):
            is_for_torch = "/torch/" in sys._getframe(1).f_code.co_filename
            return GPU if not is_for_torch and place_of(tensor) == GPU else _real_device(tensor)

        def is_available():
            """From 0.18 Megatron asks before it makes the tensor of a logged loss."""
            return sys._getframe(1).f_code.co_filename.endswith("/moe_logging.py")

        yield from ((torch, n, self.make(getattr(torch, n), n)) for n in FACTORIES.split())
        for name in METHODS.split():
            yield torch.Tensor, name, self.make(getattr(torch.Tensor, name), name)
        yield torch.Tensor, "to", moved
        yield torch.Tensor, "cuda", lambda t, *a, **k: self.move(t, GPU, k.get("non_blocking"))
        yield torch.Tensor, "cpu", lambda tensor: self.move(tensor, HOST)
        yield torch.Tensor, "tolist", listed
        yield torch.Tensor, "numpy", as_numpy
        yield torch.Tensor, "device", property(get_device)
        yield ShardedTensor, "device", HOST  # which takes only the real property
        yield torch.nn.Module, "cuda", module_on_gpu
        yield torch.cuda, "is_available", is_available
        yield torch.cuda, "current_device", lambda: cuda_on_cpu.Device(GPU)
        yield torch.cuda, "synchronize", lambda device=None: self.note(SYNC, "synchronize")
        yield torch.cuda, "is_current_stream_capturing", lambda: self.is_capturing
        yield cuda_on_cpu._CpuTorch, "device", lambda *args: GPU
        yield offloading, "_TwoDevices", ByTag
        yield dist, "new_group", made_group


def _only_passes_on(frame):
    file = frame.f_code.co_filename
    is_a_wrapper = "return original(" in linecache.getline(file, frame.f_lineno)
    return is_a_wrapper or any(part in file for part in NOT_THE_CALLER)


def _is_called_from(part_of_a_name):
    frame = sys._getframe()
    while frame and part_of_a_name not in frame.f_code.co_name:
        frame = frame.f_back
    return frame is not None


@contextmanager
def apart(is_capturing=False):
    """Yields the mode, which has the notes. The ordinary stand-in has to be installed."""
    mode = Strict(is_capturing)
    with ExitStack() as stack:
        for holder, name, replacement in list(mode.list_replacements()):
            stack.enter_context(mock.patch.object(holder, name, replacement))
        yield stack.enter_context(mode)
