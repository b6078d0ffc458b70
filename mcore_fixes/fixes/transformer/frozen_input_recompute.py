"""With frozen embeddings and recompute, as in LoRA, the layers get no gradient and never train.

A reentrant checkpoint has a backward pass only if one of its inputs needs a gradient. Where none
does, but a parameter behind the checkpointed function trains, we make the first input need one.
Layers in which nothing trains gain no backward pass.

That backward pass hangs if the function returns a parameter, as an MLP returns its bias: autograd
makes the parameter an output of the checkpoint, which then recomputes itself without end. So the
checkpoint gets a detached bias to return.
"""

from __future__ import annotations

import functools
import inspect
from typing import TYPE_CHECKING, Any, Sequence

from ...engine.gate import never_raises, should_fix
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._probing import probe
from .._upstream import TE_LAYERS

if TYPE_CHECKING:
    from torch.nn import Module

ID = "frozen-input-recompute"
NO_GRADIENT = (
    "Recomputed layers get no gradient, because their input is frozen. The fix makes the input "
    "need a gradient, so these layers now train."
)
RETURNS_BIAS = (
    "A recomputed MLP returns its bias parameter, which would hang the backward pass. The fix has "
    "it return a detached bias."
)
RANDOM = "megatron.core.tensor_parallel.random"
CHECKPOINT_MODULES = (RANDOM, "megatron.core.activation_policy.recompute.checkpointing")
TE_MODULES = (TE_LAYERS, "megatron.core.transformer.custom_layers.transformer_engine")
CHECKPOINT = "checkpoint(function, distribute_saved_activations)"
TE_CHECKPOINT = (
    "te_checkpoint(forward_func, distribute_saved_activations, get_rng_state_tracker, tp_group)"
)
CLOSURE_NAMES = ("self", "start", "end")  # what tells which layers a closure of Megatron's runs


def wrap_checkpoint(original: Function) -> Function:
    def checkpoint(*args: Any, **kwargs: Any) -> Any:
        if not args:
            return original(**kwargs)
        function, inputs = args[0], list(args[1:])
        index = _find_frozen_input(function, inputs, kwargs)
        if index is not None and should_fix(ID, NO_GRADIENT):
            inputs[index] = inputs[index].detach().requires_grad_()
        if _returns_bias(function, inputs, kwargs):
            function = functools.partial(_call_without_returning_parameters, function)
        return original(function, *inputs, **kwargs)

    return checkpoint


def wrap_without_output(original: Function) -> Function:
    def checkpoint(self: object, *args: Any, **kwargs: Any) -> Any:
        if not args:
            return original(self, **kwargs)
        function, inputs = args[0], list(args[1:])
        index = _find_frozen_input(function, inputs, kwargs)
        if index is None or not _cuts_the_graph(original, type(self)):
            return original(self, *args, **kwargs)
        if should_fix(ID, NO_GRADIENT):
            inputs[index] = inputs[index].detach().requires_grad_()
        return original(self, function, *inputs, **kwargs)

    return checkpoint


@probe(ID)
def _cuts_the_graph(checkpoint: Function, checkpoint_class: type) -> bool:
    """From 0.21 it does not: it runs a function with frozen inputs without checkpointing."""
    import torch

    weight = torch.ones(1, device="cpu", requires_grad=True)
    return not checkpoint(checkpoint_class(), weight.mul, weight.detach()).requires_grad


def _has_backward_pass(inputs: Sequence[object], kwargs: dict[str, object]) -> bool:
    import torch

    return any(torch.is_tensor(each) and each.requires_grad for each in (*inputs, *kwargs.values()))


@never_raises(ID)
def _find_frozen_input(
    function: Function, inputs: Sequence[object], kwargs: dict[str, object]
) -> int | None:
    """The index of the input that has to need a gradient, if layers that train would get none."""
    import torch

    if not torch.is_grad_enabled() or _has_backward_pass(inputs, kwargs):
        return None
    for index, value in enumerate(inputs):
        if torch.is_tensor(value) and value.is_floating_point():
            modules = _find_modules_behind(function)
            trains = any(p.requires_grad for module in modules for p in module.parameters())
            return index if trains else None
    return None


@never_raises(ID)
def _returns_bias(function: Function, inputs: Sequence[object], kwargs: dict[str, object]) -> bool:
    import torch

    if not torch.is_grad_enabled() or not _has_backward_pass(inputs, kwargs):
        return False
    mlps = [module for module in _find_modules_behind(function) if hasattr(module, "linear_fc2")]
    return any(getattr(mlp.config, "add_bias_linear", False) for mlp in mlps)


def _call_without_returning_parameters(function: Function, *args: Any, **kwargs: Any) -> Any:
    import torch

    outputs = function(*args, **kwargs)
    is_recomputing = torch.is_grad_enabled()  # then the bias has to be itself, to get its gradient
    if is_recomputing or not isinstance(outputs, tuple):
        return outputs
    returns_parameter = any(isinstance(each, torch.nn.Parameter) for each in outputs)
    if returns_parameter and should_fix(ID, RETURNS_BIAS):
        return tuple(x.detach() if isinstance(x, torch.nn.Parameter) else x for x in outputs)
    return outputs


def _find_modules_behind(function: Function) -> list[Module]:
    """Megatron checkpoints a module, a method, or a closure over `self`."""
    import torch

    while isinstance(function, functools.partial):
        function = function.func
    if inspect.isfunction(function):
        cells = zip(function.__code__.co_freevars, function.__closure__ or ())
        captured = {name: cell.cell_contents for name, cell in cells if name in CLOSURE_NAMES}
    else:
        captured = {"self": getattr(function, "__self__", function)}
    owner: Any = captured.get("self")
    is_module = isinstance(owner, torch.nn.Module)
    if not is_module:
        return []
    if "start" in captured and "end" in captured and hasattr(owner, "layers"):
        return list(owner.layers[captured["start"] : captured["end"]])
    if hasattr(owner, "core_attention") and getattr(function, "__name__", "") == "custom_forward":
        return [owner.core_attention]
    return [owner]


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
        ),
        When(
            "recompute_granularity == 'selective' and 'mlp' in recompute_modules and "
            "add_bias_linear",
            releases=Releases("0.12"),
        ),
    ],
    check_finds=("no-gradient", "gradient"),
    targets=[
        Target(
            wrap_checkpoint,
            *(f"{module}:{CHECKPOINT}" for module in CHECKPOINT_MODULES),
            innermost=True,
        ),
        Target(
            wrap_checkpoint,
            *(f"{module}:{TE_CHECKPOINT}" for module in TE_MODULES),
            optional=True,
            innermost=True,
        ),
        Target(
            wrap_without_output,
            f"{RANDOM}:CheckpointWithoutOutput.checkpoint(self, run_function)",
            optional=True,
        ),
    ],
)
