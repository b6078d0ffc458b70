"""`initialize_model_parallel` raises a TypeError about options on the fake backend.

High-priority streams and an NCCL configuration file make Megatron pass NCCL's options to every
new group, and the fake backend refuses them. They mean nothing there, so we leave them out.
"""

from __future__ import annotations

from typing import Any

from ...engine.gate import acts, inspection
from ...fix import NOT_INVOLVED, Damage, Fix, Function, Releases, Target, When
from .._backends import is_fake

ID = "fake-backend-options"
STATE = "megatron.core.parallel_state"
SAID = "a group on the fake backend was given NCCL's options; made it without them"


def wrap_options(original: Function) -> Function:
    def get_nccl_options(pg_name: str, nccl_comm_cfgs: Any, *args: Any, **kwargs: Any) -> Any:
        if _cannot_make_options(pg_name, nccl_comm_cfgs) and acts(ID, SAID):
            return None
        options = original(pg_name, nccl_comm_cfgs, *args, **kwargs)  # which also validates them
        return None if _would_refuse(None, options) and acts(ID, SAID) else options

    return get_nccl_options


def wrap_create_group(original: Function) -> Function:
    def create_group(*args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(("ranks", "timeout", "backend", "pg_options"), args)), **kwargs}
        if _would_refuse(given.get("backend"), given.get("pg_options")) and acts(ID, SAID):
            if "pg_options" in kwargs:
                kwargs["pg_options"] = None
            else:
                args = (*args[:3], None, *args[4:])
        return original(*args, **kwargs)

    return create_group


def wrap_create_pg(original: Function) -> Function:
    def create_pg(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _grid_would_refuse(self, kwargs.get("pg_options")) and acts(ID, SAID):
            kwargs["pg_options"] = None
        return original(self, *args, **kwargs)

    return create_pg


def _is_on_fake(backend: str | None) -> bool:
    import torch.distributed as dist

    return dist.is_initialized() and is_fake(backend or dist.get_backend())


@inspection(ID)
def _cannot_make_options(pg_name: str, configured: Any) -> bool:
    """A CPU build of torch cannot even make them."""
    import torch.distributed as dist

    return not dist.is_nccl_available() and _is_on_fake(None) and pg_name in configured


@inspection(ID)
def _would_refuse(backend: str | None, options: Any) -> bool:
    from torch.distributed import Backend

    are_nccls = getattr(options, "backend", None) == "nccl"
    # Older versions of torch do not hand the options to the fake backend.
    return are_nccls and _is_on_fake(backend) and Backend._plugins["FAKE"].extended_api


@inspection(ID)
def _grid_would_refuse(grid: Any, options: Any) -> bool:
    return _would_refuse(grid.backend, options)


FIX = Fix(
    id=ID,
    damage=Damage.CRASH,
    symptom="initialize_model_parallel raises a TypeError about NCCL options on the fake backend",
    example='On a fake group of 2, initialize_model_parallel(2, high_priority_stream_groups=["tp"])'
    " raises TypeError. It should make a tensor-parallel group of 2.",
    checkpoints=NOT_INVOLVED,
    affected={"megatron-core": Releases("0.5")},
    requires="fake_process_group",
    triggers=[When("high_priority_stream_groups or nccl_communicator_config_path")],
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
    every_rank=False,
)
