"""With frozen embeddings and recompute, as in LoRA, the layers get no gradient and never train.

A reentrant checkpoint has a backward pass only if one of its inputs needs a gradient. Where none
does, but a parameter behind the checkpointed function trains, we make the first input need one.
Layers in which nothing trains gain no backward pass.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

from ...engine.gate import acts, inspection
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import TE_LAYERS

ID = "frozen-input-recompute"
HOMES = (
    "megatron.core.tensor_parallel.random",
    "megatron.core.activation_policy.recompute.checkpointing",  # from 0.21
)


def _wrapper(
    original: Function, function_at: int, inputs_from: int, is_right: Function | None = None
) -> Function:
    def checkpoint(*args: Any, **kwargs: Any) -> Any:
        index = _input_to_mark(args, kwargs, function_at, inputs_from)
        if (
            index is not None
            and not (is_right and is_right(args[0]))
            and acts(
                ID, "recomputed layers with a frozen input were to get no gradient; gave them one"
            )
        ):
            args = (*args[:index], args[index].detach().requires_grad_(), *args[index + 1 :])
        return original(*args, **kwargs)

    return checkpoint


def wrap_plain(original: Function) -> Function:
    return _wrapper(original, 0, 2)


def wrap_te(original: Function) -> Function:
    return _wrapper(original, 0, 4)


def wrap_without_output(original: Function) -> Function:
    @inspection(ID)
    def keeps_the_graph(checkpoint: Any) -> bool:
        """As it does from 0.21, by not checkpointing."""
        import torch

        weight = torch.ones(1, device="cpu", requires_grad=True)
        return bool(original(type(checkpoint)(), weight.mul, weight.detach()).requires_grad)

    return _wrapper(original, 1, 2, keeps_the_graph)


@inspection(ID)
def _input_to_mark(args: Any, kwargs: Any, function_at: int, inputs_from: int) -> int | None:
    import torch

    inputs = (*args[inputs_from:], *kwargs.values())
    if not torch.is_grad_enabled() or any(torch.is_tensor(x) and x.requires_grad for x in inputs):
        return None
    floats = (i for i, x in enumerate(args) if torch.is_tensor(x) and x.is_floating_point())
    index = next(floats, None)
    modules = [] if index is None else _modules_behind(args[function_at])
    trains = any(p.requires_grad for module in modules for p in module.parameters())
    return index if trains else None


def _modules_behind(function: Any) -> list[Any]:
    """Megatron checkpoints a module, a method, or a closure over `self`."""
    import torch

    while isinstance(function, functools.partial):
        function = function.func
    if not inspect.isfunction(function):
        held = {"self": getattr(function, "__self__", function)}
    else:
        cells = zip(function.__code__.co_freevars, function.__closure__ or ())
        held = {name: cell.cell_contents for name, cell in cells if name in _TELLING}
    owner = held.get("self")
    if not isinstance(owner, torch.nn.Module):
        return []
    if {"start", "end"} <= held.keys() and hasattr(owner, "layers"):
        return list(owner.layers[held["start"] : held["end"]])
    is_core = (
        hasattr(owner, "core_attention") and getattr(function, "__name__", "") == "custom_forward"
    )
    return [owner.core_attention if is_core else owner]


_TELLING = ("self", "start", "end")

FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="No layer trains with frozen embeddings and recompute, as in LoRA",
    example="With a frozen input and full recompute, 0 of a block's 2 layers get a gradient. "
    "Both should.",
    checkpoints="In checkpoints from an affected run, the recomputed layers were never updated.",
    affected={"megatron-core": Releases("0.8")},
    triggers=[
        When(
            "recompute_granularity",
            only_if="the embeddings are frozen under layers that train, as in LoRA",
        )
    ],
    targets=[
        Target(
            wrap_plain,
            *(f"{m}:checkpoint(function, distribute_saved_activations)" for m in HOMES),
            innermost=True,
        ),
        Target(
            wrap_te,
            *(
                f"{module}:te_checkpoint(forward_func, distribute_saved_activations, "
                "get_rng_state_tracker, tp_group)"
                for module in (
                    TE_LAYERS,
                    "megatron.core.transformer.custom_layers.transformer_engine",
                )
            ),
            optional=True,
            innermost=True,
        ),
        Target(
            wrap_without_output,
            f"{HOMES[0]}:CheckpointWithoutOutput.checkpoint(self, run_function)",
            optional=True,
        ),
    ],
)
