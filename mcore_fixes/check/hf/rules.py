"""Which errors are findings. Each part got Megatron's own input, so each is judged alone."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...record import sample_files as names
from ...record.files import BACKWARD, FORWARD, ROUTING
from ..assembling import AssembledStep
from ..result import DIFFERS, Finding, JudgedBlock
from .measuring import Errors, Flips, Measured
from .sample import Sample

# By a share of the tokens: how many times the noise of as many tokens their error may be.
MARGINS = {0.5: 2, 0.99: 3}
MOST_NOISE = 0.15  # at the median; with more, the reference itself is in doubt
CLEAR_MARGIN = 4  # of a choice of experts, which rounding then hardly ever changes
CLEAR_FLIPS, FEWEST_FLIPS = 0.01, 3
NEAR = 0.5  # weights that are further apart than this have nothing to do with each other


@dataclass
class Verdict:
    findings: list[Finding] = field(default_factory=list)
    blocks: list[JudgedBlock] = field(default_factory=list)
    sensitivity: list[str] = field(default_factory=list)
    cannot_judge: list[str] = field(default_factory=list)


def judge(measured: Measured, sample: Sample, step: AssembledStep) -> Verdict:
    verdict = Verdict()
    for part in measured.parts:
        if isinstance(part, Flips):
            block, detail = _judge_flips(part)
        elif not (noise := float(part.noise.median())) <= MOST_NOISE:
            verdict.cannot_judge.append(
                f"At {part.name} the original's own {part.which_pass} pass is {noise:.0%} off in "
                f"{step.header.precision}, which would hide a bug. Its weights may be broken. If "
                "they are not, record the run in fp32."
            )
            continue
        else:
            block = _judge_errors(part, measured.least_noise)
            detail = _explain(part, measured, sample) if block.departs else ""
        verdict.blocks.append(block)
        is_known = any((f.tensor, f.quantity) == (part.name, FORWARD) for f in verdict.findings)
        if block.departs and not is_known:  # a wrong forward pass spoils the rest of its layer
            finding = Finding(DIFFERS, part.name, step.id.number, step.id.model, block.quantity)
            finding.distance, finding.allowed = block.distance, block.allowed
            finding.scale = None if block.quantity == ROUTING else block.scale
            finding.detail = detail
            verdict.findings.append(finding)
    verdict.sensitivity = _describe_sensitivity(measured)
    del verdict.cannot_judge[1:]
    return verdict


def _list_limits(part: Errors, least_noise: float) -> list[tuple[float, float]]:
    """The error and what is allowed: for the median token, and for the worst hundredth."""
    return [
        (_quantile(part.errors, share), margin * max(_quantile(part.noise, share), least_noise))
        for share, margin in MARGINS.items()
    ]


def _quantile(values: Tensor, share: float) -> float:
    return float(values.quantile(share, interpolation="lower"))


def _judge_errors(part: Errors, least_noise: float) -> JudgedBlock:
    limits = _list_limits(part, least_noise)
    error, allowed = next((each for each in limits if each[0] > each[1]), limits[0])
    return JudgedBlock(part.name, part.which_pass, error, allowed, part.scale, torch.inf)


def _judge_flips(part: Flips) -> tuple[JudgedBlock, str]:
    count = len(part.margins)
    clear = int((part.is_flipped & (part.margins > CLEAR_MARGIN)).sum())
    allowed = max(CLEAR_FLIPS, FEWEST_FLIPS / count)
    detail = (
        f"{int(part.is_flipped.sum())} of {count} tokens go to other experts, and for {clear} of "
        "them the original's choice is too clear for rounding to change."
    )
    return JudgedBlock(part.name, ROUTING, clear / count, allowed, 1, torch.inf), detail


def _explain(part: Errors, measured: Measured, sample: Sample) -> str:
    sentences = [_describe_tokens(part, measured.least_noise, sample)]
    if part.is_handover:
        sentences.append("The tensor changes on its way between this layer and the one before.")
    own = (name for name in measured.weights if name.startswith(f"{part.name}."))
    if foreign := [name for name in own if measured.weights[name] > NEAR]:
        sentences.append(f"{foreign[0]} has values that the original lacks here.")
    if part.name == names.HEAD and sample.about.vocabulary > measured.vocabulary:
        sentences.append(
            f"The run's vocabulary is padded to {sample.about.vocabulary}, and the padding's "
            "logits take part in its softmax."
        )
    return " ".join(sentences)


def _describe_tokens(part: Errors, least_noise: float, sample: Sample) -> str:
    noise = max(float(part.noise.median()), least_noise)
    is_off = part.errors > MARGINS[0.99] * part.noise.clamp(min=noise)
    off, share = part.tokens[is_off], float(is_off.float().mean())
    if share == 0:
        return "Most tokens are a little off."
    text = f"{share:.0%} of the tokens are far off"
    if part.which_pass == BACKWARD:  # in which a token's error spreads to those before it
        return f"{text}."
    if sample.documents[off].min() > 0:
        return f"{text}, and all of them come after the first document of their row."
    routes = sample.read(f"{part.name}.{names.ROUTES}")
    if routes is not None and len(off) >= 5:
        shares = routes[off].sum(0) / routes[part.tokens].sum(0).clamp(min=1)
        experts = (shares > 0.9).nonzero().flatten()
        if 0 < len(experts) <= len(shares) / 4 and routes[off][:, experts].any(1).all():
            return f"{text}: those that go to experts {', '.join(map(str, experts.tolist()))}."
    first = int(sample.offsets[off].min())
    is_later = sample.offsets[part.tokens] >= first
    if (
        first >= 4
        and is_off[is_later].float().mean() > 0.8
        and part.errors[~is_later].median() < noise * 1.5
    ):
        return f"{text}, from position {first} of their sequence on, as past a window."
    return f"{text}, from position {first} of their sequence on."


def _describe_sensitivity(measured: Measured) -> list[str]:
    lines = []
    of_layers = [p for p in measured.parts if isinstance(p, Errors) and ".layers." in p.name]
    for which_pass in (FORWARD, BACKWARD):
        parts = [p for p in of_layers if p.which_pass == which_pass and not p.is_handover]
        if parts:
            limits = torch.tensor([_list_limits(p, measured.least_noise) for p in parts])[..., 1]
            (low, low_tail), (high, high_tail) = 100 * limits.amin(0), 100 * limits.amax(0)
            lines.append(
                f"in what a layer adds in the {which_pass} pass, {low:.3g}% to {high:.3g}% in most "
                f"tokens, or {low_tail:.3g}% to {high_tail:.3g}% in one token of a hundred"
            )
    if any(isinstance(part, Flips) for part in measured.parts):
        lines.append(f"in a router, {CLEAR_FLIPS:.0%} of the tokens sent to clearly worse experts")
    return lines
