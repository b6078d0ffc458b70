"""`mcore-fixes check`."""

from __future__ import annotations

import json
import math
import re
import sys
import textwrap
import time
from argparse import Namespace
from collections import defaultdict
from typing import Iterable, Sequence

from .. import check
from ..check.one_run import LAYER
from ..check.result import (
    DIFFERS,
    GRADIENT,
    NO_GRADIENT,
    NORM,
    NOT_FINITE,
    REPLICAS,
    Finding,
    Result,
)
from ..engine import registry
from ..engine.ranks import format_ranks
from .output import WIDTH, complain, say, say_beside

TIMES = "\N{MULTIPLICATION SIGN}"
MOST_GROUPS = 8  # of tensors under one heading
MOST_BARS = 24
NUMBERED = re.compile(r"(layers|experts)\.(\d+)\.")
HEADINGS = {
    REPLICAS: "copies of a {} differ between ranks",
    NORM: "the norm that is used for clipping is wrong",
    NO_GRADIENT: "trainable tensors get no {} at any recorded step",
    NOT_FINITE: "a {} is NaN or inf",
    DIFFERS: "the {} departs from the reference by more than rounding",
}


class ProgressLine:
    """On standard error, once the work has taken long enough to wonder about it."""

    def __init__(self) -> None:
        self.next_time = time.monotonic() + 2

    def __call__(self, text: str) -> None:
        if time.monotonic() > self.next_time:
            self.next_time = time.monotonic() + 2
            print(text, file=sys.stderr, flush=True)


def run(arguments: Namespace) -> int:
    try:
        result = check.judge(arguments.folder, arguments.against, ProgressLine())
    except OSError as error:
        result = Result(cannot_judge=[f"A record cannot be read: {error}."])
    if arguments.json:
        say(json.dumps(_as_json(result)))
        for reason in result.cannot_judge:
            complain(reason)
    else:
        _print(result, has_reference=arguments.against is not None)
    return result.exit_status


def _as_json(result: Result) -> dict[str, object]:
    return {
        "ok": result.exit_status == 0,
        "findings": [vars(finding) for finding in result.findings],
        "not_checked": [each._asdict() for each in result.not_checked],
        "cannot_judge": result.cannot_judge,
        "remarks": result.remarks,
    }


def _print(result: Result, has_reference: bool) -> None:
    _say_wrapped(_state_verdict(result, has_reference))
    by_heading = defaultdict(list)
    for each in result.findings:
        by_heading[each.model, each.kind, each.quantity].append(each)
    for findings in by_heading.values():
        say()
        _print_findings(findings, names_model=any(each.model for each in result.findings))
    if any(each.kind == DIFFERS and each.quantity == GRADIENT for each in result.findings):
        _print_layers(result.distances)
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


def _print_findings(findings: list[Finding], names_model: bool) -> None:
    """They are of one kind, and we show the first step that has any."""
    first = findings[0]
    findings = [each for each in findings if each.step == first.step]
    model = f" of model {first.model}" if names_model else ""
    _say_wrapped(
        f"{first.kind}: at step {first.step}{model}, {HEADINGS[first.kind].format(first.quantity)}."
    )
    if first.tensor:
        say_beside("  starts at", f"{first.tensor}, the first in backward order", 14)
        groups = _group_alike([each.tensor for each in findings if each.tensor])
        by_name = {each.tensor: each for each in findings}
        for label, names in list(groups.items())[:MOST_GROUPS]:
            say_beside("", f"{label}{_describe_sizes([by_name[name] for name in names])}", 14)
        if len(groups) > MOST_GROUPS:
            say_beside("", f"and {len(groups) - MOST_GROUPS} more kinds of tensor; see --json", 14)
    if first.detail:
        ratio = f" That is {first.scale:.3f}{TIMES}." if first.kind == NORM and first.scale else ""
        say_beside("  note" if first.tensor else "  how", first.detail + ratio, 14)
    for fix_id in first.fixes:
        say_beside("  could be", f"{fix_id}: {registry.fixes()[fix_id].symptom}.", 14)
    if first.fixes:
        say_beside("  to do", "Turn that on in the run that lacks it, and record again.", 14)
    else:
        say_beside("  could be", "No fix of mcore-fixes explains this.", 14)


def _describe_sizes(findings: Sequence[Finding]) -> str:
    distances = [each.distance for each in findings if each.distance is not None]
    scales = [each.scale for each in findings if each.scale is not None]
    text = f": {_span(distances, '.1%')} off" if distances else ""
    return f"{text}, {_span(scales, '.2f')}{TIMES} the reference" if scales else text


def _span(values: Sequence[float], style: str) -> str:
    ends = format(min(values), style), format(max(values), style)
    return " to ".join(dict.fromkeys(ends))


def _group_alike(names: Iterable[str]) -> dict[str, list[str]]:
    """By a label such as `decoder.layers.[0-60].mlp.router.weight`."""
    by_pattern = defaultdict(list)
    for name in names:
        by_pattern[NUMBERED.sub(r"\1.*.", name)].append(name)
    groups = {}
    for label, alike in by_pattern.items():
        for column in zip(*(NUMBERED.findall(name) for name in alike)):
            listed = format_ranks(sorted({int(number) for _, number in column})).partition(" ")[2]
            label = label.replace("*", listed if listed.isdecimal() else f"[{listed}]", 1)
        groups[label] = alike
    return groups


def _print_layers(distances: dict[str, float]) -> None:
    worst: dict[str, float] = defaultdict(float)
    for name, distance in distances.items():
        layer = LAYER.match(name)
        label = layer[0].rstrip(".") if layer else name.rpartition(".")[0]
        worst[label] = max(worst[label], distance)
    rows = list(worst.items())
    together = math.ceil(len(rows) / MOST_BARS)
    say("\nThe gradient that is furthest off in each layer, in backward order:")
    for start in range(0, len(rows), together):
        label, distance = rows[start][0], max(each for _, each in rows[start : start + together])
        label += f" and {together - 1} below" if together > 1 else ""
        bar = "#" * round(30 * distance / max(worst.values()))
        say(f"  {label:<44}{distance:>9.2%}  {bar}".rstrip())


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
