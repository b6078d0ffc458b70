"""With `mlp_chunks_for_training`, every chunk attaches a whole auxiliary loss.

We weigh each chunk's losses by its share of the layer's real tokens. A per-token loss is already
weighed by its tokens.
"""

from __future__ import annotations

import sys
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ...engine.gate import should_fix
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .. import _recomputing
from .._calls import Arguments, during, parameter_names, replacing_attribute
from ._router import ROUTER, ROUTER_MODULE

if TYPE_CHECKING:
    from torch import Tensor

ID = "chunked-aux-loss"
LAYERS = "megatron.core.transformer.transformer_layer"
SHARE = "_mcore_fixes_chunks_share"  # the router's attribute, while it routes a chunk
MESSAGE = (
    "Each chunk of the MLP would attach a whole auxiliary loss. The fix weighs each by its share "
    "of the tokens."
)


class Chunk(NamedTuple):
    router: Any
    share: Tensor | float

    def run(self, function: Function, *args: Any, **kwargs: Any) -> Any:
        with during(_chunk, self), replacing_attribute(self.router, SHARE, [self.share]):
            return function(*args, **kwargs)


_chunk: ContextVar[Chunk | None] = ContextVar("chunk", default=None)


def wrap_layer(original: Function) -> Function:
    names = parameter_names(original)

    def forward_mlp(*args: Any, **kwargs: Any) -> Any:
        try:
            layer = args[0]
            is_chunked = layer.config.mlp_chunks_for_training > 1 and _has_mean_losses(layer)
        except Exception:  # it is no layer of Megatron's
            is_chunked = False
        if not is_chunked:
            return original(*args, **kwargs)
        arguments = Arguments(names, args, kwargs)
        forward = _weigh_chunks(
            layer.mlp, len(arguments.get(names[1])), arguments.get("padding_mask")
        )
        with replacing_attribute(layer.mlp, "forward", forward):
            return original(*args, **kwargs)

    return forward_mlp


def _has_mean_losses(layer: Any) -> bool:
    router, config = layer.mlp.router, layer.config
    has_losses = router.is_aux_loss_enabled() or config.moe_z_loss_coeff
    return bool(layer.training and has_losses and not config.calculate_per_token_loss)


def _weigh_chunks(mlp: Any, length: int, padding_mask: Tensor | None) -> Function:
    forward, start = mlp.forward, 0

    def forward_chunk(chunk: Tensor, *args: Any, **kwargs: Any) -> Any:
        nonlocal start
        own = slice(start, start + len(chunk))
        start = own.stop
        is_weighed = getattr(mlp, "chunk_shares", None)  # by our patch
        if len(chunk) >= length > 1 or is_weighed or not should_fix(ID, MESSAGE):
            return forward(chunk, *args, **kwargs)
        if padding_mask is None:
            share: Any = len(range(length)[own]) / length
        else:
            is_real = ~padding_mask.bool()
            share = is_real[:, own].sum() / is_real.sum().clamp(min=1)
        return Chunk(mlp.router, share).run(forward, chunk, *args, **kwargs)

    return forward_chunk


def bind(function: Function) -> Function:
    chunk = _chunk.get()
    return partial(chunk.run, function) if chunk else function


def wrap_attaching(original: Function) -> Function:
    names = parameter_names(original)

    def attach_and_log_load_balancing_loss(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(names, (self, *args), kwargs)
        if isinstance(share := getattr(self, "__dict__", {}).get(SHARE), list):
            arguments["aux_loss"] = arguments.get("aux_loss") * share[0]
        return arguments.pass_to(original)

    return attach_and_log_load_balancing_loss


def wrap_z_loss(original: Function) -> Function:
    def apply_z_loss(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(share := getattr(self, "__dict__", {}).get(SHARE), list):
            return original(self, *args, **kwargs)
        module = sys.modules[ROUTER_MODULE]
        compute = module.z_loss_func

        def weighed(*inputs: Any, **options: Any) -> Any:
            return compute(*inputs, **options) * share[0]

        with replacing_attribute(module, "z_loss_func", weighed):
            return original(self, *args, **kwargs)

    return apply_z_loss


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="With a chunked MLP, the router's auxiliary losses count once for each chunk",
    example="With four chunks, the z loss gives the router 4 times the gradient that it gives "
    "without chunks. The ratio should be 1.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.18")},
    triggers=[
        When(
            "num_experts and mlp_chunks_for_training > 1 and not calculate_per_token_loss and "
            "(moe_aux_loss_coeff or moe_z_loss_coeff)"
        )
    ],
    check_finds=("gradient",),
    targets=[
        Target(
            wrap_layer,
            f"{LAYERS}:TransformerLayer._forward_mlp(self)",
            f"{LAYERS}:TransformerLayer._run_mlp(self)",
            f"{LAYERS}:_TransformerLayer._run_mlp(self)",
        ),
        Target(
            wrap_attaching,
            f"{ROUTER}.attach_and_log_load_balancing_loss(self)",
            only_if=f"self.{SHARE}",
        ),
        Target(wrap_z_loss, f"{ROUTER}.apply_z_loss(self)", only_if=f"self.{SHARE}"),
        *_recomputing.register(ID, bind),
    ],
)
