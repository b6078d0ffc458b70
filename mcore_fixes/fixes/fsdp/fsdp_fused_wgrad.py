"""Under Megatron-FSDP, a fused weight gradient overwrites what the weight already has.

Megatron's own linear layers always overwrite. We turn the fusion off in those whose weight gets a
second gradient. Transformer Engine's layers overwrite when FSDP tells them to, which up to 0.19 it
also does where the buffer has to accumulate. There we take that back.
"""

from __future__ import annotations

from typing import Any

from ...engine.gate import never_raises, should_fix, warn_skipped
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .._upstream import MEGATRON_LM
from ._packages import PACKAGES

ID = "fsdp-fused-wgrad"
FSDP = f"{PACKAGES['megatron-core']}.megatron_fsdp:MegatronFSDP"
ACCUMULATING = ("no_shard", "optim")  # the strategies that keep the microbatches' sum in place
# Attributes of the MegatronFSDP.
COUNTERS, TE_ACCUMULATES = "_mcore_fixes_use_counters", "_mcore_fixes_te_accumulates"
OWN_LAYER = (
    "A linear layer's fused weight gradient would overwrite that weight's other gradients under "
    "Megatron-FSDP. The fix turns the fusion off in that layer."
)
TE_LAYER = (
    "Transformer Engine's fused weight gradients would overwrite those of earlier microbatches "
    "under the optim strategy. The fix lets them add up."
)
DEFERRED = (
    "The output layer's deferred weight gradient may overwrite its other gradients under "
    "Megatron-FSDP. Turn defer_embedding_wgrad_compute off."
)


class UseCounter:
    """A layer's hook. A step of one microbatch is right, so the fusion stays until a second."""

    def __init__(self) -> None:
        self.uses = 0

    def __call__(self, layer: Any, inputs: object) -> None:
        import torch

        self.uses += torch.is_grad_enabled()
        if self.uses > 1 and layer.gradient_accumulation_fusion:
            _unfuse(layer)


def _unfuse(layer: Any) -> None:
    if layer.config.defer_embedding_wgrad_compute:
        warn_skipped(ID, DEFERRED)
    elif should_fix(ID, OWN_LAYER):
        layer.gradient_accumulation_fusion = False


def wrap_init(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _prepare(self)

    return __init__


@never_raises(ID)
def _prepare(fsdp: Any) -> None:
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

    strategy, modules = fsdp.data_parallel_sharding_strategy, dict(fsdp.module.named_modules())
    counters = vars(fsdp)[COUNTERS] = []
    for name, layer in modules.items():
        if not isinstance(layer, (ColumnParallelLinear, RowParallelLinear)):
            continue
        is_frozen = layer.weight is not None and not layer.weight.requires_grad
        if is_frozen or not layer.gradient_accumulation_fusion:
            continue
        if _is_used_twice(name, layer, owner=modules[name.rpartition(".")[0]]):
            _unfuse(layer)
        elif _accumulates(fsdp, layer.weight):
            counters.append(UseCounter())
            layer.register_forward_pre_hook(counters[-1])
    has_te = any(getattr(each, "fuse_wgrad_accumulation", False) for each in modules.values())
    vars(fsdp)[TE_ACCUMULATES] = has_te and strategy == "optim"


def _accumulates(fsdp: Any, weight: Any) -> bool:
    """From 0.20 a weight also does if its group has one rank, or by the experts' own strategy."""
    if hasattr(fsdp, "_reduces_grad_every_backward"):
        return not fsdp._reduces_grad_every_backward(getattr(weight, "orig_param", weight))
    return fsdp.data_parallel_sharding_strategy in ACCUMULATING


def _is_used_twice(name: str, layer: Any, owner: Any) -> bool:
    """In one microbatch."""
    config = layer.config
    if name.endswith("output_layer"):  # without a weight of its own it gets the embedding's
        return bool(layer.weight is None or getattr(owner, "mtp_process", False))
    is_repeated = getattr(config, "mtp_use_repeated_layer", False) and config.mtp_num_layers > 1
    is_chunked = getattr(config, "mlp_chunks_for_training", 1) > 1
    return (is_repeated and "mtp." in name) or (is_chunked and ".mlp." in name)


def wrap_zero(original: Function) -> Function:
    def zero_grad_buffer(self: Any, *args: Any, **kwargs: Any) -> Any:
        for counter in getattr(self, "__dict__", {}).get(COUNTERS, ()):
            counter.uses = 0
        return original(self, *args, **kwargs)

    return zero_grad_buffer


def wrap_gather(original: Function) -> Function:
    def all_gather_and_wait_parameters_ready(
        self: Any, params: Any, *args: Any, **kwargs: Any
    ) -> Any:
        result = original(self, params, *args, **kwargs)
        overwriting = _find_overwriting(params)
        if overwriting and should_fix(ID, TE_LAYER):
            for parameter in overwriting:
                parameter.overwrite_main_grad = False
        return result

    return all_gather_and_wait_parameters_ready


@never_raises(ID)
def _find_overwriting(parameters: Any) -> list[Any]:
    return [each for each in parameters if getattr(each, "overwrite_main_grad", False)]


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="Megatron-FSDP with fused weight gradients loses most of a weight's gradient",
    example="Under no_shard, two microbatches with gradients 1 and 3 leave 3. They should add "
    "up to 4.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.14")},
    requires="use_megatron_fsdp and gradient_accumulation_fusion",
    triggers=[
        When("mtp_num_layers"),
        When(only_if="the embeddings are tied"),
        When(
            "data_parallel_sharding_strategy == 'optim' or "
            "data_parallel_sharding_strategy == 'no_shard'",
            only_if="a step has several microbatches",
        ),
        When(
            "data_parallel_size * context_parallel_size == 1",
            releases=Releases("0.20"),
            only_if="a step has several microbatches",
        ),
        When(
            "num_experts and transformer_impl == 'local'",
            releases=Releases("0.20"),
            only_if="the experts have no replicas, or take the optim strategy",
        ),
    ],
    check_finds=("gradient",),
    targets=[
        Target(wrap_init, f"{FSDP}.__init__(self)"),
        Target(wrap_zero, f"{FSDP}.zero_grad_buffer(self)"),
        Target(
            wrap_gather,
            f"{FSDP}.all_gather_and_wait_parameters_ready(self, params)",
            only_if=f"self.{TE_ACCUMULATES}",
        ),
    ],
    report=f"{MEGATRON_LM}/issues/7101",
)
