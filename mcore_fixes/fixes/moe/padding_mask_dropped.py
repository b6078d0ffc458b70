"""Four paths through the model lose the padding mask on its way to the router.

They are the overlapped schedule, a chunked MLP, MTP in a hybrid model, and MTP in any model before
0.18. On each we hand the mask to the module that would lack it, for the length of one call.
"""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .._calls import Arguments, parameter_names, replacing_attribute

if TYPE_CHECKING:
    from torch import Tensor

ID = "padding-mask-dropped"
MODELS = "megatron.core.models"
MASK = "padding_mask"
MESSAGE = "{} would not get the padding mask, and so would count padding. The fix hands it on."


def _takes_a_mask(method: Function) -> bool:
    return MASK in parameter_names(method)


def wrap_plan(original: Function) -> Function:
    def build_transformer_layer_callables(layer: Any, *args: Any, **kwargs: Any) -> Any:
        built = original(layer, *args, **kwargs)
        if _has_experts(layer):
            built[0][0] = partial(_run_node, built[0][0], layer)
        return built

    return build_transformer_layer_callables


@never_raises(ID)
def _has_experts(layer: Any) -> bool:
    return hasattr(layer.mlp, "route")


def _run_node(first_step: Function, layer: Any, node: Any, *args: Any) -> Any:
    from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionLayer

    state, route = node.chunk_state, layer.mlp.route
    if getattr(state, MASK, None) is None:
        return first_step(node, *args)

    def route_with_mask(hidden: Tensor, *others: Any, **options: Any) -> Any:
        is_given = others or options.get(MASK) is not None
        if not is_given and should_fix(ID, MESSAGE.format("The overlapped schedule's router")):
            mask = state.padding_mask
            if node.is_mtp and not _takes_a_mask(MultiTokenPredictionLayer.forward):
                mask = _roll(mask, state.input_ids, layer.pg_collection.cp, state.packed_seq_params)
            options[MASK] = _take_own_part(mask, len(hidden)).T.bool()
        return route(hidden, *others, **options)

    with replacing_attribute(layer.mlp, "route", route_with_mask):
        return first_step(node, *args)


def wrap_chunks(original: Function) -> Function:
    names = parameter_names(original)

    def _forward_mlp(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_chunked(self):
            return original(self, *args, **kwargs)
        mask = Arguments(names, (self, *args), kwargs).get(MASK)
        forward, start = self.mlp.forward, 0

        def forward_chunk(chunk: Tensor, *others: Any, **options: Any) -> Any:
            nonlocal start
            if options.get(MASK) is None and should_fix(ID, MESSAGE.format("The MLP's chunks")):
                options[MASK] = mask[:, start : start + len(chunk)]
            start += len(chunk)
            return forward(chunk, *others, **options)

        with replacing_attribute(self.mlp, "forward", forward_chunk):
            return original(self, *args, **kwargs)

    return _forward_mlp


@never_raises(ID)
def _is_chunked(layer: Any) -> bool:
    return getattr(layer.config, "mlp_chunks_for_training", 1) > 1 and hasattr(layer.mlp, "route")


def wrap_model(original: Function) -> Function:
    names = parameter_names(original)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _has_mtp_with_experts(self):
            return original(self, *args, **kwargs)
        mask = Arguments(names, (self, *args), kwargs).get(MASK)
        with replacing_attribute(
            self.mtp, "forward", partial(_run_mtp, self.mtp.forward, self.mtp, mask)
        ):
            return original(self, *args, **kwargs)

    return forward


@never_raises(ID)
def _has_mtp_with_experts(model: Any) -> bool:
    return bool(getattr(model, "mtp_process", False) and model.config.num_moe_experts)


def _run_mtp(forward: Function, block: Any, mask: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get(MASK) is not None or args or not should_fix(ID, MESSAGE.format("MTP's router")):
        return forward(*args, **kwargs)
    if _takes_a_mask(type(block).forward):
        return forward(**{**kwargs, MASK: mask})

    def run_depth(layer: Any, forward_layer: Function, /, **inputs: Any) -> Any:
        nonlocal mask
        mask = _roll(mask, inputs["input_ids"], layer.cp_group, inputs.get("packed_seq_params"))
        own = _take_own_part(mask, len(inputs["hidden_states"]))
        # The layer checkpoints this function, so the mask stays with it for a recompute.
        bound = partial(_run_inner_layer, layer._proj_and_transformer_layer, layer, own)
        with replacing_attribute(layer, "_proj_and_transformer_layer", bound):
            return forward_layer(**inputs)

    with ExitStack() as stack:
        for each in block.layers:
            depth = partial(run_depth, each, each.forward)
            stack.enter_context(replacing_attribute(each, "forward", depth))
        return forward(**kwargs)


def _run_inner_layer(run: Function, layer: Any, mask: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    inner = getattr(layer, "mtp_model_layer", None) or layer.transformer_layer
    with replacing_attribute(inner, "forward", partial(inner.forward, padding_mask=mask)):
        return run(*args, **kwargs)


def _roll(mask: Tensor, tokens: Tensor, cp_group: Any, packing: object) -> Tensor:
    """As MTP rolls the tokens. The result has all of this rank's tokens, also under SP."""
    from megatron.core import tensor_parallel
    from megatron.core.transformer.multi_token_prediction import roll_tensor

    if mask.size(1) < tokens.size(1):
        mask = tensor_parallel.gather_from_sequence_parallel_region(mask.T.contiguous()).T
    is_real, _ = roll_tensor(~mask.bool(), -1, -1, cp_group=cp_group, packed_seq_params=packing)
    rolled: Tensor = ~is_real
    return rolled


def _take_own_part(mask: Tensor, length: int) -> Tensor:
    from megatron.core import parallel_state

    if mask.size(1) == length:
        return mask
    return mask.narrow(1, length * parallel_state.get_tensor_model_parallel_rank(), length)


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="The router counts padding under MTP, a chunked MLP or the overlapped schedule",
    example="A row of 8 has 3 real tokens. The router of a chunked MLP, or before 0.18 that of "
    "MTP, is not told of padding. It should be.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.16", fixed_in="0.20")},
    requires="num_experts",
    triggers=[
        When(
            "overlap_moe_expert_parallel_comm or mlp_chunks_for_training > 1",
            only_if="the model is given a padding mask",
        ),
        When(
            "mtp_num_layers",
            releases=Releases(fixed_in="0.18"),
            only_if="the model is given a padding mask",
        ),
        When("mtp_num_layers", only_if="a hybrid model is given a padding mask"),
    ],
    needs=("empty-microbatch",),
    targets=[
        Target(
            wrap_plan,
            f"{MODELS}.gpt.fine_grained_callables:build_transformer_layer_callables(layer)",
        ),
        Target(
            wrap_chunks,
            "megatron.core.transformer.transformer_layer:TransformerLayer._forward_mlp(self)",
            only_if=MASK,
        ),
        Target(wrap_model, f"{MODELS}.gpt.gpt_model:GPTModel.forward(self)", only_if=MASK),
        Target(
            wrap_model,
            f"{MODELS}.hybrid.hybrid_model:HybridModel.forward(self)",
            f"{MODELS}.mamba.mamba_model:MambaModel.forward(self)",
            only_if=MASK,
        ),
    ],
)
