"""MCORE_FIXES_COMPARABLE: the same starting weights in every layout, and no dropout.

A model's random weights are replaced as soon as it is built, so a checkpoint that is loaded later
still takes their place. Such a run is a test, so it may write no checkpoint.
"""

from __future__ import annotations

import io
import math
import re
from typing import TYPE_CHECKING, Any

import wrapt

from ..engine import registry, settings
from ..engine.log import warn_once
from ..fix import Function, Target
from ..fixes._calls import Arguments, parameter_names
from .wrappers import DISTRIBUTED, FSDP_CLASSES

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

    from .sketching import Block

ADAPTER = re.compile(r"lora|dora|adapter", re.IGNORECASE)
INTO_THE_STREAM = re.compile(r"(linear_proj|linear_fc2|out_proj)\.weight$")
MOST_VALUES = 2**22  # that are drawn at once
ANNOUNCEMENT = (
    f"{settings.COMPARABLE} is set. Random weights are replaced by ones that no layout changes, "
    "dropout is off, and the job stops if it tries to save."
)
NO_SAVING = (
    f"mcore-fixes: {settings.COMPARABLE} is set, so this run may not save: its weights could take "
    "the place of a real checkpoint. The steps so far are recorded. To end without this error, "
    "turn saving off, as by leaving out --save."
)


def wrap_model_init(original: Function) -> Function:
    names = parameter_names(original)

    def __init__(self: Module, *args: Any, **kwargs: Any) -> None:
        _require_guards()
        warn_once(ANNOUNCEMENT)
        config = Arguments(names[1:], args, kwargs).get("config")
        vars(config).update(hidden_dropout=0.0, attention_dropout=0.0, moe_input_jitter_eps=None)
        original(self, *args, **kwargs)
        _replace_random_weights(self, only_adapters=False)

    return __init__


def wrap_parallel_init(original: Function) -> Function:
    """Adapters are added once the model has been built and loaded, and before it is wrapped."""
    names = parameter_names(original)

    def __init__(*args: Any, **kwargs: Any) -> None:
        import torch

        _require_guards()
        model = Arguments(names, args, kwargs).get("module")
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        _replace_random_weights(model, only_adapters=True)
        original(*args, **kwargs)

    return __init__


def _replace_random_weights(model: Any, only_adapters: bool) -> None:
    from . import placing

    parameters = dict(model.named_parameters())
    for name, pieces in placing.place(model).pieces.items():
        parameter = parameters.get(name)
        if parameter is None or parameter.is_meta:
            continue
        is_adapter = parameter.requires_grad and ADAPTER.search(name)
        # Zeros and ones are the same in every layout already.
        if (only_adapters and not is_adapter) or not parameter.any() or parameter.eq(1).all():
            continue
        for piece in pieces:
            deviation = model.config.init_method_std
            if is_adapter:
                deviation = 1 / math.sqrt(piece.whole_shape[-1])
            elif INTO_THE_STREAM.search(piece.name):
                deviation /= math.sqrt(2 * model.config.num_layers)
            values = parameter.data.view(-1)[piece.start : piece.start + piece.size]
            _fill(values.view(piece.block.shape[0], -1), piece.block, deviation)


def _fill(matrix: Tensor, block: Block, deviation: float) -> None:
    """Each value is a hash of the tensor's name and of its place in the whole, spread evenly."""
    import torch

    from .sketching import hash_integers, number_columns

    columns = number_columns(block, torch.arange(matrix.size(1), device=matrix.device))
    rows = torch.arange(len(matrix), device=matrix.device) + block.offset[0]
    columns, rows = hash_integers(columns + block.salt(1)), hash_integers(rows + block.salt(0))
    at_once = max(MOST_VALUES // len(columns), 1)
    for part, own_rows in zip(matrix.split(at_once), rows.split(at_once)):
        even = hash_integers(own_rows[:, None] + columns).double() / 2**31 - 1
        part.copy_(even * math.sqrt(3) * deviation)


def wrap_saving(original: Function) -> Function:
    def save(*args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(NO_SAVING)

    return save


def wrap_torch_save(original: Function) -> Function:
    def save(obj: object, f: object, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(f, io.BytesIO):  # which is how tensors are pickled
            raise RuntimeError(NO_SAVING)
        return original(obj, f, *args, **kwargs)

    return save


def _guard_safetensors(module: Any) -> None:
    """Every export in Hugging Face's format ends here."""
    module.serialize_file = wrap_saving(module.serialize_file)


def _require_guards() -> None:
    for location in (each for target in _GUARDS for each in target.locations):
        attempt = registry.attempts.get(location)
        if attempt and attempt.state.name != registry.APPLIED:
            raise RuntimeError(
                f"mcore-fixes: {settings.COMPARABLE} cannot keep {location} from saving in this "
                "release. Unset it, and have both runs load one checkpoint instead."
            )


_GUARDS = [
    Target(wrap_torch_save, "torch.serialization:save(obj, f)"),
    Target(wrap_saving, "torch.distributed.checkpoint.state_dict_saver:save()"),
    Target(wrap_saving, "torch.distributed.checkpoint.state_dict_saver:async_save()"),
    Target(wrap_saving, "megatron.core.dist_checkpointing.serialization:save()"),
]
_MODELS = (
    "gpt.gpt_model:GPTModel",
    "mamba.mamba_model:MambaModel",
    "hybrid.hybrid_model:HybridModel",
)
_WRAPPERS = (*FSDP_CLASSES, "distributed_data_parallel:DistributedDataParallel")


def start() -> list[Target]:
    wrapt.register_post_import_hook(_guard_safetensors, "safetensors.torch")
    return [
        *_GUARDS,
        *(
            Target(wrap_model_init, f"megatron.core.models.{m}.__init__(self, config)")
            for m in _MODELS
        ),
        *(Target(wrap_parallel_init, f"{DISTRIBUTED}.{w}.__init__(self)") for w in _WRAPPERS),
    ]
