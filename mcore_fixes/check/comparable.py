"""Whether two runs should give the same gradients at all."""

from __future__ import annotations

from typing import Iterator

from ..engine import settings
from ..record.files import BUFFER, name_in_any_spec
from . import vectors
from .assembling import AssembledStep, Whole
from .result import CannotJudge

# By whether both runs keep the weights in one dtype. Otherwise one has rounded the other's.
WEIGHT_TOLERANCES = {True: 1e-5, False: 2e-2}


def pair_steps(
    steps: list[AssembledStep], references: list[AssembledStep]
) -> list[tuple[AssembledStep, AssembledStep]]:
    """By number. A run that resumes without Adam's state counts anew, and is paired by batch."""
    by_batch = [(s, r) for s in steps for r in references if s.batch and s.batch == r.batch]
    by_number = [(s, r) for s in steps for r in references if s.id == r.id]
    same_in_both = [(step, other) for step, other in by_batch if step.id == other.id]
    is_one_to_one = (
        len({s.id for s, _ in by_batch}) == len({r.id for _, r in by_batch}) == len(by_batch)
    )
    # With the same weights at the same number, it is the data that has started anew.
    counts_anew = not same_in_both and not (by_number and _start_alike(*by_number[0]))
    pairs = by_batch if by_batch and is_one_to_one and counts_anew else by_number
    if not pairs:
        numbers = ",".join(str(step.id.number) for step in steps)
        raise CannotJudge(
            f"The reference has none of the run's steps ({numbers}). Record it with "
            f"{settings.RECORD_STEPS}={numbers}."
        )
    return pairs


def pair_tensors(
    step: AssembledStep, reference: AssembledStep
) -> Iterator[tuple[Whole, Whole | None]]:
    others = {name_in_any_spec(each.name): each for each in reference.tensors}
    for tensor in step.tensors:
        if tensor.role != BUFFER:
            yield tensor, others.get(name_in_any_spec(tensor.name))


def require_same_start(step: AssembledStep, reference: AssembledStep) -> None:
    pairs = [(tensor, other) for tensor, other in pair_tensors(step, reference) if other]
    if not pairs:
        raise CannotJudge("The two runs have no tensor in common. Record the same model in both.")
    different = [tensor for tensor, other in pairs if _have_other_weights(tensor, other)]
    if not different:
        return
    resized = find_resized(step, reference)
    if resized and len(different) <= len(resized):
        raise CannotJudge(resized[0])
    raise CannotJudge(
        f"The runs start step {step.id.number} from different weights: {len(different)} of "
        f"{len(pairs)} tensors differ, such as {different[0].name}. A seed gives other weights in "
        "another layout. Have both runs load one checkpoint, and record the first steps after it."
    )


def _start_alike(step: AssembledStep, reference: AssembledStep) -> bool:
    pairs = pair_tensors(step, reference)
    return not any(other and _have_other_weights(tensor, other) for tensor, other in pairs)


def _have_other_weights(tensor: Whole, other: Whole) -> bool:
    if tensor.weights is None or other.weights is None:
        return False
    tolerance = WEIGHT_TOLERANCES[tensor.weight_bits == other.weight_bits]
    return not vectors.compare(tensor.weights, other.weights).distance <= tolerance


def require_same_inputs(step: AssembledStep, reference: AssembledStep) -> None:
    for name in step.batch.keys() & reference.batch.keys():
        if step.batch[name] != reference.batch[name]:
            raise CannotJudge(
                f"The runs have different batches at step {step.id.number}. Give both the same "
                "data, seed, sequence length and --global-batch-size, and pad them alike. A "
                "resumed run has to resume its data loader too."
            )
    if not (step.dropout or reference.dropout):
        return
    is_alike = all(
        [
            step.dropout == reference.dropout,
            step.header.layout == reference.header.layout,
            step.header.settings.get("sequence_parallel")
            == reference.header.settings.get("sequence_parallel"),
            step.rngs == reference.rngs,
        ]
    )
    if not is_alike:
        raise CannotJudge(
            "The runs differ in their dropout, whose masks depend on its rate, the seed and the "
            "layout. Run both with --hidden-dropout 0 --attention-dropout 0, and without an "
            "adapter's dropout or the router's jitter."
        )


def find_differences_by_design(step: AssembledStep, reference: AssembledStep) -> list[str]:
    """What would explain different gradients without a bug, each with the way out."""
    found = find_resized(step, reference)
    model = step.header.settings
    has_other_layout = step.header.layout != reference.header.layout
    if model.get("moe_expert_capacity_factor") and has_other_layout:
        found.append(
            "Which tokens an expert drops depends on the layout. Run both without "
            "--moe-expert-capacity-factor."
        )
    balancing = str(model.get("moe_router_load_balancing_type")).replace("seq_aux_loss", "")
    if model.get("num_experts") and model.get("moe_aux_loss_coeff") and "aux_loss" in balancing:
        is_global = "global_aux_loss" in balancing
        sizes = [
            (each.micro_batch_size or 0) * (each.header.layout["DP"] if is_global else 1)
            for each in (step, reference)
        ]
        if sizes[0] != sizes[1]:
            flag = "--micro-batch-size times DP" if is_global else "--micro-batch-size"
            found.append(
                f"The router's balancing loss depends on which sequences it sees together. Give "
                f"both runs the same {flag}."
            )
    return found


def find_resized(step: AssembledStep, reference: AssembledStep) -> list[str]:
    return [
        f"{tensor.name} has the shape {list(tensor.shape)}, and {list(other.shape)} in the "
        "reference. If that is the vocabulary's padding, which takes part in the softmax, make "
        "--make-vocab-size-divisible-by times TP the same in both runs."
        for tensor, other in pair_tensors(step, reference)
        if other and tensor.shape != other.shape
    ]
