"""At CP>1, multi-token prediction weights its targets by which rank happens to hold them.

Each rank divides its MTP loss by its own count of targets. We count them over the CP group, with
one all-reduce a microbatch, and scale the gradient of each head's loss to suit. Logged values stay.
"""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from typing import Any

from ...engine.gate import acts, inspection
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, NotNeeded, Releases, Target, When
from .._calls import replacing_attribute
from .._upstream import MEGATRON_LM
from ._mtp import MTP, dry_run

ID = "mtp-cp-loss"
GPT = "megatron.core.models.gpt.gpt_model"
LOSS = "compute_language_model_loss"
MET = "each CP rank divided the MTP loss by its own count of targets; used the group's"


def wrap(original: Function) -> Function:
    is_inline = original.__name__ == "_postprocess"  # up to 0.16
    if is_inline and "process_mtp_loss" in vars(sys.modules[GPT]):
        raise NotNeeded("leaves MTP's loss to process_mtp_loss")

    def process(*args: Any, **kwargs: Any) -> Any:
        call = _wrongly_weighted(original, is_inline, args, kwargs)
        if call is None or not acts(ID, MET):
            return original(*args, **kwargs)
        given = call.arguments
        if is_inline:
            model = given["self"]
            factors = _factors(given, model.config, model.cp_group, least=0)
            with replacing_attribute(model, LOSS, _scaled(getattr(model, LOSS), factors)):
                return original(*args, **kwargs)
        factors = _factors(given, given["config"], given["cp_group"], least=1)
        given.update({LOSS: _scaled(given[LOSS], factors), "config": copy.copy(given["config"])})
        # Per token, a rank without main tokens gets weight 0, which no factor could correct.
        given["config"].calculate_per_token_loss = False
        return original(*call.args, **call.kwargs)

    return process


@inspection(ID)
def _wrongly_weighted(original: Function, is_inline: bool, args: Any, kwargs: Any) -> Any:
    import torch

    if is_inline and not (args[0].post_process and args[0].config.mtp_num_layers):
        return None
    call = _signature(original).bind(*args, **kwargs)
    given = call.arguments
    group = args[0].cp_group if is_inline else given.get("cp_group")
    if group is None or group.size() == 1 or not torch.is_grad_enabled():
        return None
    if is_inline and args[0].config.calculate_per_token_loss:  # then every target has weight 1
        return None
    has_targets = given["labels"] is not None or given.get("input_ids") is not None
    return call if has_targets and _uses_its_own_count(original) else None


_signature = functools.lru_cache(maxsize=None)(inspect.signature)


@functools.lru_cache(maxsize=None)
def _uses_its_own_count(original: Function) -> bool:
    return not dry_run(original, 1.0)[1]


def _factors(given: dict[str, Any], config: Any, group: Any, least: int) -> list[Any]:
    """For each head: the right weight of a target, over the 1 / own count that it is given."""
    import torch

    options = {"shifts": -1, "dims": -1, "cp_group": group}
    roll_tensor = vars(sys.modules[MTP])["roll_tensor"]
    if "packed_seq_params" in _signature(roll_tensor).parameters:
        options["packed_seq_params"] = given.get("packed_seq_params")
    if hasattr(config, "attention_cp_layout"):
        options["cp_layout"] = config.attention_cp_layout
    labels, mask, usable = given["labels"], given.get("loss_mask"), given.get("mtp_input_mask")
    if mask is None:
        mask = torch.ones_like(given["input_ids"] if labels is None else labels)
    if labels is None:  # they are then the next inputs
        mask = roll_tensor(mask, **options)[0]
    counts, all_usable = [mask.sum()], 1
    for _ in range(config.mtp_num_layers):
        mask = roll_tensor(mask, **options)[0]
        if usable is not None:
            usable = roll_tensor(usable.to(mask.dtype), **options)[0]
            all_usable = all_usable * (usable != 0)
        counts.append((mask * all_usable).sum())
    own = torch.stack(counts).double()
    total = own.clone()
    torch.distributed.all_reduce(total, group=group)
    numerator = total[0] if config.calculate_per_token_loss else group.size()
    return list((own.clamp(min=least) * numerator / (total + (total == 0))).float()[1:])


def _scaled(compute_loss: Function, factors: list[Any]) -> Function:
    def compute(*args: Any, **kwargs: Any) -> Any:
        loss = compute_loss(*args, **kwargs)
        if factors and loss.requires_grad:  # the main loss comes last, and is left alone
            loss.register_hook(factors.pop(0).mul)
        return loss

    return compute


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
    targets=[
        Target(
            wrap,
            f"{MTP}:process_mtp_loss(hidden_states, labels, loss_mask)",
            f"{GPT}:GPTModel._postprocess(self, hidden_states)",
            innermost=True,
        )
    ],
    report=f"{MEGATRON_LM}/issues/7498",
)
