"""Whether two runs should give the same gradients at all."""

from __future__ import annotations

from ..engine import settings
from ..record.files import BUFFER, EMBEDDING, FORWARD, LOSS, ROUTING, WEIGHT
from . import measuring
from .assembling import AssembledStep
from .pairs import SAME, Pair
from .result import CannotJudge, Finding

# By whether both runs keep the weights in one dtype. Otherwise one has rounded the other's.
WEIGHT_TOLERANCES = {True: SAME, False: 2e-2}
ONE_VARIABLE = f"{settings.COMPARABLE}=1"


def have_same_batch(step: AssembledStep, reference: AssembledStep) -> bool:
    common = step.batch.keys() & reference.batch.keys()
    return bool(common) and all(step.batch[name] == reference.batch[name] for name in common)


def list_other_weights(pair: Pair) -> list[str]:
    return [
        tensor.name
        for tensor, other, weights, right in pair.list_sketches(WEIGHT)
        if tensor.role != BUFFER
        and not measuring.compare(weights, right).distance
        <= WEIGHT_TOLERANCES[tensor.weight_bits == other.weight_bits]
    ]


def require_same_start(pair: Pair) -> None:
    if not pair.tensors:
        raise CannotJudge("The two runs have no tensor in common. Record the same model in both.")
    different, resized = list_other_weights(pair), _describe_resized(pair)
    if different and len(different) <= len(resized):
        raise CannotJudge(resized[0])
    if different:
        raise CannotJudge(
            f"The runs start step {pair.step.id.number} from different weights: {len(different)} "
            f"of {len(pair.tensors)} tensors differ, such as {different[0]}. A seed gives other "
            f"weights in another layout. Run both with {ONE_VARIABLE}, or have both load one "
            "checkpoint, and record the first steps."
        )


def require_same_inputs(pair: Pair) -> None:
    step, reference = pair.step, pair.reference
    common = step.batch.keys() & reference.batch.keys()
    differing = {name for name in common if step.batch[name] != reference.batch[name]}
    # Padding may differ. It gets no gradient, so neither the embedding nor the loss counts it.
    embeddings = [each for each in pair.blocks if each.name.endswith(EMBEDDING)]
    if embeddings and not any(each.departs for each in embeddings):
        differing -= {"tokens", "tokens in order"}
    if "labels" not in differing or "counted labels" in common - differing:
        differing -= {"labels", "counted labels"}
    if differing:
        raise CannotJudge(
            f"The runs have different batches at step {step.id.number}. Give both the same data, "
            "seed, sequence length and --global-batch-size. Pad them on the same side, and under a "
            "router's balancing loss with the same token. A resumed run has to resume its data "
            "loader too."
        )
    if (step.dropout or reference.dropout) and _describe_masks(step) != _describe_masks(reference):
        raise CannotJudge(
            "The runs differ in their dropout, whose masks depend on its rate, the seed and the "
            f"layout. Run both with {ONE_VARIABLE}. Or give --hidden-dropout 0 "
            "--attention-dropout 0, and turn off an adapter's dropout and the router's jitter."
        )


def _describe_masks(step: AssembledStep) -> object:
    header = step.header
    return step.dropout, header.layout, header.settings.get("sequence_parallel"), step.rngs


def require_same_design(pair: Pair, first: Finding) -> None:
    """Raises if a setting explains the finding without a bug."""
    step, reference, model = pair.step, pair.reference, pair.step.header.settings
    is_in_a_forward_pass = first.quantity in (FORWARD, ROUTING) and first.tensor != LOSS
    reasons = [] if is_in_a_forward_pass else _describe_resized(pair)
    if model.get("moe_expert_capacity_factor") and step.header.layout != reference.header.layout:
        reasons.append(
            "Which tokens an expert drops depends on the layout. Run both without "
            "--moe-expert-capacity-factor."
        )
    balancing = str(model.get("moe_router_load_balancing_type")).replace("seq_aux_loss", "")
    is_balanced = (
        model.get("num_experts") and model.get("moe_aux_loss_coeff") and "aux_loss" in balancing
    )
    is_global = "global_aux_loss" in balancing
    sizes = {
        (each.micro_batch_size or 0) * (each.header.layout["DP"] if is_global else 1)
        for each in (step, reference)
    }
    if is_balanced and len(sizes) > 1 and first.quantity not in (FORWARD, ROUTING):
        flag = "--micro-batch-size times DP" if is_global else "--micro-batch-size"
        reasons.append(
            "The router's balancing loss depends on which sequences it sees together. Give both "
            f"runs the same {flag}."
        )
    if reasons:
        size = "" if first.distance is None else f", by {first.distance:.2%}"
        allowed = "" if first.allowed is None else f" where rounding explains {first.allowed:.2%}"
        raise CannotJudge(
            f"The runs differ at {first.tensor or 'the loss'}{size}{allowed}. {reasons[0]}"
        )


def _describe_resized(pair: Pair) -> list[str]:
    return [
        f"{tensor.name} has the shape {list(tensor.shape)}, and {list(other.shape)} in the "
        "reference. If that is the vocabulary's padding, which takes part in the softmax, make "
        "--make-vocab-size-divisible-by times TP the same in both runs."
        for tensor, other in pair.tensors
        if tensor.shape != other.shape
    ]
