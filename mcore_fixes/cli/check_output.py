"""The result of `check`, as text."""

from __future__ import annotations

import math
import re
import textwrap
from collections import defaultdict
from typing import Iterable, Sequence

from ..check import names
from ..check.result import (
    DIFFERS,
    NO_GRADIENT,
    NORM,
    NOT_FINITE,
    REPLICAS,
    Finding,
    JudgedBlock,
    Result,
)
from ..engine import registry
from ..engine.ranks import format_ranks
from ..record.files import BACKWARD, FORWARD, GRADIENT, ROUTING
from .output import WIDTH, say, say_beside

MOST_GROUPS = 8  # of tensors under one heading
MOST_BARS = 16
NUMBERED = re.compile(r"(layers|experts)\.(\d+)\b")
HEADINGS = {
    REPLICAS: "copies of a {} differ between ranks",
    NORM: "the norm that is used for clipping is wrong",
    NO_GRADIENT: "trainable tensors get no {} at any recorded step",
    NOT_FINITE: "a {} is NaN or inf",
    DIFFERS: "the {} departs from the reference by more than rounding",
}
PASSES = {FORWARD: "forward pass", BACKWARD: "backward pass", ROUTING: "choice of experts"}
INDENT = 14


def print_result(result: Result, has_reference: bool, is_original: bool = False) -> None:
    """Against an original, each layer is judged alone, so no finding follows from another."""
    _say_wrapped(_state_verdict(result, has_reference))
    if result.exit_status == 0 and result.sensitivity:
        say("\nAn error of this size would have shown at the first step:")
        for line in result.sensitivity:
            say_beside("  -", line, 4)
    by_heading = defaultdict(list)
    for each in result.findings:
        by_heading[each.model, each.kind, each.quantity].append(each)
    for findings in by_heading.values():
        say()
        _print_findings(findings, result, is_original)
    _draw_blocks(result.blocks)
    if any(each.kind == DIFFERS and each.quantity == GRADIENT for each in result.findings):
        _draw_gradients(result.distances)
    if result.findings:
        for reason in result.cannot_judge:
            say()
            _say_wrapped(f"The comparison could not be made. {reason}")
    _print_not_checked(result)
    if result.remarks:
        say()
    for remark in result.remarks:
        _say_wrapped(remark)


def _state_verdict(result: Result, has_reference: bool) -> str:
    if result.findings:
        kinds = ", ".join(dict.fromkeys(finding.kind for finding in result.findings))
        return f"FOUND a problem from step {result.findings[0].step} on: {kinds}."
    if result.cannot_judge:
        return f"CANNOT JUDGE. {' '.join(result.cannot_judge)}"
    limit = " in what was checked" if result.not_checked else ""
    if has_reference:
        return f"Nothing found{limit}. The run is within rounding of the reference."
    return (
        f"Nothing found{limit}. One run cannot show a gradient that is wrong alike on all ranks: "
        "for that, add --against with a run in another layout."
    )


def _print_findings(findings: list[Finding], result: Result, is_original: bool) -> None:
    """They are of one kind, and we show the first step that has any."""
    first = findings[0]
    findings = [each for each in findings if each.step == first.step]
    model = f" of model {first.model}" if any(each.model for each in result.findings) else ""
    heading = HEADINGS[first.kind].format(first.quantity)
    if first.quantity in PASSES:
        heading = f"the {PASSES[first.quantity]} departs from the reference at {first.tensor}"
    _say_wrapped(f"{first.kind}: at step {first.step}{model}, {heading}.")
    if first.quantity in PASSES and is_original:
        _print_groups(findings)
    elif first.quantity in PASSES:
        _print_neighbours(first, result.blocks)
    elif first.tensor:
        _print_tensors(findings)
    elif first.allowed is not None and (first.scale or first.distance):
        off = abs(first.scale - 1) if first.scale else first.distance or 0
        say_beside(
            "  off by",
            f"{_percent(off)}, of which rounding explains {_percent(first.allowed)}",
            INDENT,
        )
    if first.detail:
        say_beside("  note", first.detail, INDENT)
    if first.cause:
        say_beside("  likely", first.cause, INDENT)
    for fix_id in first.fixes:
        say_beside("  could be", f"{fix_id}: {registry.fixes()[fix_id].symptom}.", INDENT)
    if first.fixes:
        say_beside("  to do", "Turn that on in the run that lacks it, and record again.", INDENT)
    else:
        say_beside("  could be", "No fix of mcore-fixes explains this.", INDENT)


def _print_neighbours(finding: Finding, blocks: Sequence[JudgedBlock]) -> None:
    index = next((i for i, each in enumerate(blocks) if each.departs), None)
    if index is None or finding.distance is None:
        return
    say(f"\n  {'block':<48}{'off by':>8}{'allowed':>9}{'size':>9}{'allowed':>11}")
    for position in range(max(index - 1, 0), min(index + 2, len(blocks))):
        block = blocks[position]
        label = block.name + ("" if block.quantity == finding.quantity else f", {block.quantity}")
        size = f"{block.scale:>8.4f}x{'+-' + _percent(block.allowed_scale):>11}"
        row = f"  {label:<48}{_percent(block.distance):>8}{_percent(block.allowed):>9}"
        mark = {0: "  <- here", 1: "  (follows)"}.get(position - index, "")
        say(row + (" " * len(size) if block.quantity == ROUTING else size) + mark)
    say("\n  The blocks before it agree. Look at what this one does differently in the two runs.")


def _print_tensors(findings: list[Finding]) -> None:
    say_beside("  starts at", f"{findings[0].tensor}, the first in backward order", INDENT)
    _print_groups(findings)


def _print_groups(findings: list[Finding]) -> None:
    groups = _group_alike([each.tensor for each in findings if each.tensor])
    by_name = {each.tensor: each for each in findings}
    for label, alike in list(groups.items())[:MOST_GROUPS]:
        say_beside("", f"{label}{_describe_sizes([by_name[name] for name in alike])}", INDENT)
    if len(groups) > MOST_GROUPS:
        say_beside("", f"and {len(groups) - MOST_GROUPS} more kinds of tensor; see --json", INDENT)


def _describe_sizes(findings: Sequence[Finding]) -> str:
    distances = [each.distance for each in findings if each.distance is not None]
    scales = [each.scale for each in findings if each.scale is not None]
    allowed = [each.allowed for each in findings if each.allowed is not None]
    text = f": {_span(map(_percent, sorted(distances)))} off" if distances else ""
    if scales:
        text += f", {_span(f'{each:.4g}' for each in sorted(scales))}x the reference"
    if allowed:
        text += f"; rounding explains {_span(map(_percent, sorted(allowed)))}"
    return text


def _percent(share: float) -> str:
    return f"{round(100 * abs(share), 5):.3g}%" if share < 10 else f"{share:.0%}"


def _span(ordered: Iterable[str]) -> str:
    texts = list(ordered)
    return " to ".join(dict.fromkeys([texts[0], texts[-1]]))


def _group_alike(tensors: Iterable[str]) -> dict[str, list[str]]:
    """By a label such as `decoder.layers.[0-60].mlp.router.weight`."""
    by_pattern = defaultdict(list)
    for name in tensors:
        by_pattern[NUMBERED.sub(r"\1.*", name)].append(name)
    groups = {}
    for label, alike in by_pattern.items():
        for column in zip(*(NUMBERED.findall(name) for name in alike)):
            listed = format_ranks(sorted({int(number) for _, number in column})).partition(" ")[2]
            label = label.replace("*", listed if listed.isdecimal() else f"[{listed}]", 1)
        groups[label] = alike
    return groups


def _draw_blocks(blocks: Sequence[JudgedBlock]) -> None:
    """Up to the pass that departs."""
    for which in (FORWARD, BACKWARD):
        distances = [(each.name, each.distance) for each in blocks if each.quantity == which]
        _draw(f"How far the {PASSES[which]} is off, layer by layer:", distances)
        if any(each.departs for each in blocks if each.quantity != BACKWARD):
            return


def _draw_gradients(distances: dict[str, float]) -> None:
    in_modules = [(name.rpartition(".")[0], distance) for name, distance in distances.items()]
    _draw("The gradient that is furthest off in each layer, in backward order:", in_modules)


def _draw(title: str, distances: Sequence[tuple[str, float]]) -> None:
    worst: dict[str, float] = defaultdict(float)
    for name, distance in distances:
        label = names.find_layer(f"{name}.").rstrip(".") or name
        worst[label] = max(worst[label], distance)
    if not any(worst.values()):
        return
    rows = list(worst.items())
    together = math.ceil(len(rows) / MOST_BARS)
    say(f"\n{title}")
    for start in range(0, len(rows), together):
        some = rows[start : start + together]
        label, distance = some[0][0], max(each for _, each in some)
        label += f" and the next {len(some) - 1}" if some[1:] else ""
        bar = "#" * round(30 * distance / max(worst.values()))
        say(f"  {label:<44}{_percent(distance):>10}  {bar}".rstrip())


def _print_not_checked(result: Result) -> None:
    by_reason = defaultdict(list)
    for each in result.not_checked:
        by_reason[each.reason].append(each.tensor)
    if by_reason:
        say("\nNot checked:")
    for reason, tensors in by_reason.items():
        labels = list(_group_alike(filter(None, tensors)))
        more = f" and {len(labels) - 3} more kinds" if len(labels) > 3 else ""
        say_beside("", f"{', '.join(labels[:3])}{more}. {reason}" if labels else reason, 2)


def _say_wrapped(text: str) -> None:
    say(textwrap.fill(text, WIDTH, break_on_hyphens=False, break_long_words=False))
