"""`initialize_model_parallel` raises a TypeError about options on the fake backend.

High-priority streams and an NCCL configuration file make Megatron pass NCCL's options to every
new group, and the fake backend refuses them. They mean nothing there, so we leave them out.
"""

from __future__ import annotations

import inspect
from typing import Any

from ..fix import Fix, Function, Releases, Target
from ..log import announce
from ._shared import is_fake

ID = "fake-backend-options"
STATE = "megatron.core.parallel_state"
SAID = "a group on the fake backend was given NCCL's options; made it without them"


def wrap_options(original: Function) -> Function:
    def get_nccl_options(pg_name: str, nccl_comm_cfgs: Any, *args: Any, **kwargs: Any) -> Any:
        import torch.distributed as dist

        if not dist.is_nccl_available() and pg_name in nccl_comm_cfgs and _is_on_fake(None):
            announce(ID, SAID)  # a CPU build of torch cannot even make the options
            return None
        options = original(pg_name, nccl_comm_cfgs, *args, **kwargs)  # which also validates them
        return None if _would_refuse(None, options) else options

    return get_nccl_options


def wrap_create_group(original: Function) -> Function:
    signature = inspect.signature(original)

    def create_group(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        if _would_refuse(call.arguments.get("backend"), call.arguments.get("pg_options")):
            call.arguments["pg_options"] = None
        return original(*call.args, **call.kwargs)

    return create_group


def wrap_create_pg(original: Function) -> Function:
    def create_pg(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _would_refuse(self.backend, kwargs.get("pg_options")):
            kwargs["pg_options"] = None
        return original(self, *args, **kwargs)

    return create_pg


def _is_on_fake(backend: str | None) -> bool:
    import torch.distributed as dist

    return dist.is_initialized() and is_fake(backend or dist.get_backend())


def _would_refuse(backend: str | None, options: Any) -> bool:
    from torch.distributed import Backend

    are_nccls = getattr(options, "backend", None) == "nccl"
    # Older versions of torch do not hand the options to the fake backend.
    if are_nccls and _is_on_fake(backend) and Backend._plugins["FAKE"].extended_api:
        announce(ID, SAID)
        return True
    return False


FIX = Fix(
    id=ID,
    symptom="initialize_model_parallel raises a TypeError about NCCL options on the fake backend",
    example='On a fake group of 2, initialize_model_parallel(2, high_priority_stream_groups=["tp"])'
    " raises TypeError. It should make a tensor-parallel group of 2.",
    targets=[
        Target(wrap_options, f"{STATE}:get_nccl_options(pg_name, nccl_comm_cfgs)"),
        Target(
            wrap_create_group,
            f"{STATE}:create_group(ranks, timeout, backend, pg_options)",
            optional=True,
        ),
        Target(
            wrap_create_pg,
            "megatron.core.hyper_comm_grid:HyperCommGrid.create_pg(self)",
            optional=True,
        ),
    ],
    affected={"megatron-core": Releases("0.5")},
    bug=None,
    upstream="pending",
    every_rank=False,
)
