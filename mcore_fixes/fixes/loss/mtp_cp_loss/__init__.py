"""At CP>1, multi-token prediction weights its targets by which rank happens to hold them.

Each rank divides its MTP loss by its own count of targets. We count them over the CP group, with
one all-reduce a microbatch, and scale the gradient of each head's loss to suit. Logged values stay.
"""

from __future__ import annotations

import copy
import sys
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from ....engine.gate import never_raises, should_fix
from ....fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, NotNeeded, Releases, Target, When
from ..._calls import Arguments, parameter_names, replacing_attribute
from ..._upstream import MEGATRON_LM, MTP
from .probes import COMPUTE_LOSS, ID, divides_by_own_count

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup

    from megatron.core.transformer import TransformerConfig

GPT = "megatron.core.models.gpt.gpt_model"
MESSAGE = (
    "Each CP rank divides the MTP loss by its own count of targets, so targets get unequal "
    "weights. The fix uses the count of the whole CP group."
)


class Call(NamedTuple):
    """A call of the function that computes MTP's loss."""

    function: Function
    arguments: Arguments
    config: TransformerConfig
    cp_group: ProcessGroup


def wrap_postprocess(original: Function) -> Function:
    """Up to 0.16, `GPTModel._postprocess` computes each MTP head's loss and then the main loss."""
    if "process_mtp_loss" in vars(sys.modules[GPT]):
        raise NotNeeded("GPTModel leaves MTP's loss to process_mtp_loss.")
    names = parameter_names(original)

    def _postprocess(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(names, args, kwargs)
        call = _find_wrong_postprocess(original, arguments)
        if call is None or not should_fix(ID, MESSAGE):
            return arguments.pass_to(original)
        model = arguments.get("self")
        factors = _compute_factors(call, least_count=0)
        compute_loss = _scaling_gradients(getattr(model, COMPUTE_LOSS), factors)
        with replacing_attribute(model, COMPUTE_LOSS, compute_loss):
            return arguments.pass_to(original)

    return _postprocess


def wrap_process_mtp_loss(original: Function) -> Function:
    names = parameter_names(original)

    def process_mtp_loss(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(names, args, kwargs)
        call = _find_wrong_call(original, arguments)
        if call is None or not should_fix(ID, MESSAGE):
            return arguments.pass_to(original)
        factors = _compute_factors(call, least_count=1)  # as this function clamps its count
        arguments[COMPUTE_LOSS] = _scaling_gradients(arguments.get(COMPUTE_LOSS), factors)
        # Per token, a rank without main tokens gets weight 0, which no factor could correct.
        config = arguments["config"] = copy.copy(call.config)
        config.calculate_per_token_loss = False
        return arguments.pass_to(original)

    return process_mtp_loss


def wrap(original: Function) -> Function:
    is_method = original.__name__ == "_postprocess"
    return wrap_postprocess(original) if is_method else wrap_process_mtp_loss(original)


@never_raises(ID)
def _find_wrong_postprocess(original: Function, arguments: Arguments) -> Call | None:
    model = arguments.get("self")
    if not (model.post_process and model.config.mtp_num_layers):
        return None
    if model.config.calculate_per_token_loss:  # then every target has weight 1
        return None
    call = Call(original, arguments, model.config, model.cp_group)
    return call if _is_wrong(call, has_mtp_block=bool(model.mtp_process)) else None


@never_raises(ID)
def _find_wrong_call(original: Function, arguments: Arguments) -> Call | None:
    call = Call(original, arguments, arguments.get("config"), arguments.get("cp_group"))
    return call if _is_wrong(call, has_mtp_block=True) else None


def _is_wrong(call: Call, has_mtp_block: bool) -> bool:
    import torch

    if call.cp_group is None or call.cp_group.size() == 1 or not torch.is_grad_enabled():
        return False
    if call.arguments.get("labels") is None and call.arguments.get("input_ids") is None:
        return False
    is_per_token = bool(call.config.calculate_per_token_loss)
    return divides_by_own_count(call.function, call.cp_group, has_mtp_block, is_per_token)


def _compute_factors(call: Call, least_count: int) -> list[Tensor]:
    """For each head: the right weight of a target, over the 1 / own count that it is given."""
    import torch

    own = torch.stack(_count_targets(call)).double()
    total = own.clone()
    torch.distributed.all_reduce(total, group=call.cp_group)
    main_tokens = total[0]
    numerator = main_tokens if call.config.calculate_per_token_loss else call.cp_group.size()
    factors = own.clamp(min=least_count) * numerator / (total + (total == 0))
    return list(factors.float()[1:])


def _count_targets(call: Call) -> list[Tensor]:
    """This rank's targets of the main loss, and then those of each MTP head."""
    import torch

    options: dict[str, object] = {"shifts": -1, "dims": -1, "cp_group": call.cp_group}
    if "packed_seq_params" in parameter_names(sys.modules[MTP].roll_tensor, "roll_tensor"):
        options["packed_seq_params"] = call.arguments.get("packed_seq_params")
    if hasattr(call.config, "attention_cp_layout"):
        options["cp_layout"] = call.config.attention_cp_layout

    def roll(tensor: Tensor) -> Tensor:
        rolled, _ = sys.modules[call.function.__module__].roll_tensor(tensor, **options)
        return cast("Tensor", rolled)

    labels, loss_mask = call.arguments.get("labels"), call.arguments.get("loss_mask")
    if loss_mask is None:
        loss_mask = torch.ones_like(call.arguments.get("input_ids") if labels is None else labels)
    if labels is None:  # the labels are then the next inputs
        loss_mask = roll(loss_mask)
    input_mask = call.arguments.get("mtp_input_mask")
    has_valid_inputs: Tensor | int = 1
    counts = [loss_mask.sum()]
    for _ in range(call.config.mtp_num_layers or 0):
        loss_mask = roll(loss_mask)
        if input_mask is not None:
            input_mask = roll(input_mask.to(loss_mask.dtype))
            has_valid_inputs = has_valid_inputs * (input_mask != 0)
        counts.append((loss_mask * has_valid_inputs).sum())
    return counts


def _scaling_gradients(compute_loss: Function, factors: list[Tensor]) -> Function:
    """Each call takes the next head's factor. The main loss comes last, and is left alone."""

    def compute_scaled_loss(*args: Any, **kwargs: Any) -> Any:
        loss = compute_loss(*args, **kwargs)
        if factors:
            factor = factors.pop(0)
            if loss.requires_grad:
                loss.register_hook(lambda gradient: factor * gradient)
        return loss

    return compute_scaled_loss


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="At CP>1 multi-token prediction weights its targets wrongly",
    example="At CP=2, one MTP target with gradient 8 on one rank and three with 0 on the other "
    "give gradient 4. It should be 2.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.14", fixed_in="0.21")},
    requires="mtp_num_layers and context_parallel_size > 1",
    triggers=[When("not calculate_per_token_loss"), When(releases=Releases("0.17"))],
    check_finds=("gradient",),
    targets=[
        Target(
            wrap,
            f"{MTP}:process_mtp_loss(hidden_states, labels, loss_mask)",
            f"{GPT}:GPTModel._postprocess(self, hidden_states)",
            innermost=True,
            only_if="config.mtp_num_layers self.config.mtp_num_layers",
        ),
    ],
    report=f"{MEGATRON_LM}/issues/7498",
)
