"""`initialize_model_parallel` raises a TypeError about options on the fake backend.

High-priority streams and an NCCL configuration file make Megatron pass NCCL's options to every
new group, and the fake backend refuses them. They mean nothing there, so we leave them out.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix
from ...fix import NOT_INVOLVED, Damage, Fix, Function, Releases, Target, When
from .._backends import is_fake
from .._calls import Arguments
from .._upstream import PARALLEL_STATE

if TYPE_CHECKING:
    from megatron.core.hyper_comm_grid import HyperCommGrid

ID = "fake-backend-options"
MESSAGE = (
    "Megatron gives NCCL's options to a group on the fake backend, which refuses them. The fix "
    "makes the group without them."
)


def wrap_options(original: Function) -> Function:
    def get_nccl_options(
        pg_name: str, nccl_comm_cfgs: dict[str, object], *args: Any, **kwargs: Any
    ) -> Any:
        if _cannot_make_options(pg_name, nccl_comm_cfgs) and should_fix(ID, MESSAGE):
            return None
        options = original(pg_name, nccl_comm_cfgs, *args, **kwargs)  # which also validates them
        if _would_refuse(None, options) and should_fix(ID, MESSAGE):
            return None
        return options

    return get_nccl_options


def wrap_create_group(original: Function) -> Function:
    def create_group(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(("ranks", "timeout", "backend", "pg_options"), args, kwargs)
        backend, options = arguments.get("backend"), arguments.get("pg_options")
        if _would_refuse(backend, options) and should_fix(ID, MESSAGE):
            arguments["pg_options"] = None
        return arguments.pass_to(original)

    return create_group


def wrap_create_pg(original: Function) -> Function:
    def create_pg(self: HyperCommGrid, *args: Any, **kwargs: Any) -> Any:
        if _grid_would_refuse(self, kwargs.get("pg_options")) and should_fix(ID, MESSAGE):
            kwargs["pg_options"] = None
        return original(self, *args, **kwargs)

    return create_pg


def _is_on_fake_backend(backend: str | None) -> bool:
    import torch.distributed as dist

    return dist.is_initialized() and is_fake(backend or dist.get_backend())


@never_raises(ID)
def _cannot_make_options(pg_name: str, nccl_comm_cfgs: dict[str, object]) -> bool:
    """A CPU build of torch cannot even make them."""
    import torch.distributed as dist

    return not dist.is_nccl_available() and _is_on_fake_backend(None) and pg_name in nccl_comm_cfgs


@never_raises(ID)
def _would_refuse(backend: str | None, options: object) -> bool:
    from torch.distributed import Backend

    if getattr(options, "backend", None) != "nccl" or not _is_on_fake_backend(backend):
        return False
    # Older versions of torch do not hand the options to the fake backend.
    return bool(Backend._plugins["FAKE"].extended_api)


@never_raises(ID)
def _grid_would_refuse(grid: HyperCommGrid, options: object) -> bool:
    return bool(_would_refuse(grid.backend, options))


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
        Target(wrap_options, f"{PARALLEL_STATE}:get_nccl_options(pg_name, nccl_comm_cfgs)"),
        Target(
            wrap_create_group,
            f"{PARALLEL_STATE}:create_group(ranks, timeout, backend, pg_options)",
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
