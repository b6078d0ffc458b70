"""Which bugs `check` finds: `./dev detection [NAME ...]` prints the tables of docs/detection.md.

A listed bug's case runs with its fix off, and so does its one-rank reference. With --planted it
runs the bugs of `oracle.planted` instead, and each of their cases without a bug.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any, NamedTuple

from . import environments, sweep
from .oracle.planted import table

USUAL = ("0.16.1", "2.16.1")


class Bug(NamedTuple):
    name: str  # a fix's id, or the oracle's option that plants it
    case: str
    releases: tuple[str, str | None] = USUAL  # of megatron-core and Transformer Engine
    is_planted: bool = False

    @property
    def case_with_bug(self) -> str:
        return f"{self.case}+{self.name}" if self.is_planted else f"{self.case}+off:{self.name}"


BUGS = [
    Bug("uninitialized-grad-norm", "tp+no-init"),
    Bug("attention-sink-norm", "te+tp+sinks"),
    Bug("duplicated-linear-norm", "te+sp+mla"),
    Bug("expert-grad-norm", "grouped+sp+ep+etp1"),
    Bug("expert-grad-group", "sp+etp1"),
    Bug("expert-row-bias", "sp+ep+etp1+alltoall+biases"),
    Bug("aux-loss-scale", "te+sp+z-loss+per-token"),
    Bug("global-aux-loss", "te+dp+ep+global-aux"),
    Bug("cp-masked-loss", "te+cp+uneven"),
    Bug("mtp-cp-loss", "te+cp+mtp+untied"),
    Bug("empty-microbatch", "mtp+empty"),
    Bug("label-smoothing", "tp+smoothing"),
    Bug("gathered-logits-loss", "tp+gathered"),
    Bug("te-loss-gradient", "tp+te-loss+uneven", ("0.14.0", "2.8.0")),
    Bug("mla-tp-gradients", "te+tp+mla"),
    Bug("gdn-norm-gradient", "tp+hybrid"),
    Bug("frozen-input-recompute", "pp+recompute+frozen"),
    Bug("frozen-weight-bias", "tp+frozen-weights"),
    Bug("reduce-noncontiguous", "tp+view"),
    Bug("deferred-wgrad", "dp+overlap-grad+defer"),
    Bug("pipeline-order", "vpp"),
    Bug("resume-adam-step", "dp+dist-opt+resume", ("0.16.1", None)),
    Bug("offload-stale-weights", "te+dp+offload+fine-tune+bf16"),
    Bug("offload-adam-step", "te+dp+offload+precision-aware+resume+bf16"),
    Bug("optimizer-checkpoint-padding", "te+pp+dp+overlap-grad+dist-opt+reshard"),
    Bug("dropped-all-reduce", "te+sp", is_planted=True),
    Bug("times-1.1", "te+tp", is_planted=True),
    Bug("times-1.25", "te+tp", is_planted=True),
]


def by_setup(names: list[str] | None = None) -> dict[tuple[str, str | None], list[Bug]]:
    found: dict[tuple[str, str | None], list[Bug]] = {}
    for bug in BUGS:
        if not names or bug.name in names:
            found.setdefault(bug.releases, []).append(bug)
    return found


def describe_miss(verdict: dict[str, Any]) -> str:
    words = {"agrees": "**missed**", "unclear": "cannot judge"}
    return words.get(verdict["kind"], f"{verdict['kind']}: {verdict['detail']}")


def describe(bug: Bug, verdict: dict[str, Any]) -> str:
    if verdict["kind"] != "differs":
        return describe_miss(verdict)
    kinds = ", ".join(f"`{kind}`" for kind in verdict["findings"])
    return kinds if bug.is_planted or bug.name in verdict["suspects"] else f"{kinds}, fix not named"


def locate(verdict: dict[str, Any]) -> str:
    if verdict["kind"] != "differs":
        return describe_miss(verdict)
    kind, quantity, tensor = verdict["first"]
    what = quantity if kind in ("differs", quantity) else f"{kind}, {quantity}"
    return f"{what} of `{tensor.replace('decoder.', '')}`" if tensor else str(what)


def print_planted(names: list[str], keep_in: Path | None) -> None:
    version, te = USUAL
    setup = environments.setup_of("megatron-core", version).beside(f"transformer-engine=={te}")
    chosen = [each for each in (*table.KNOWN, *table.NEW) if not names or each.name in names]
    print("| Kind | Bug | Model | First finding |\n| --- | --- | --- | --- |")
    with sweep.oracle(setup, keep_in=keep_in) as verdict:
        for bug in chosen:
            model = ", ".join(filter(None, [bug.model, bug.layout and f"`{bug.layout}`"]))
            found = locate(verdict(bug.case()))
            print(f"| {bug.kind} | `{bug.name}` | {model} | {found} |", flush=True)
        for case in dict.fromkeys(bug.case(has_bug=False) for bug in chosen):
            print(f"Without a bug, {case}:", verdict(case)["kind"], verdict(case)["detail"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--planted", action="store_true")
    parser.add_argument("--keep-in", type=Path, metavar="DIR", help="for each case's records")
    arguments = parser.parse_args()
    if arguments.planted:
        print_planted(arguments.names, arguments.keep_in)
    else:
        print_listed(arguments.names)


def print_listed(names: list[str]) -> None:
    print("| Bug | Case | In fp32 | In bf16 |\n| --- | --- | --- | --- |")
    for (version, te), bugs in by_setup(names).items():
        setup = environments.setup_of("megatron-core", version)
        with sweep.oracle(setup.beside(f"transformer-engine=={te}") if te else setup) as verdict:
            for bug in bugs:
                in_fp32 = "" if "bf16" in bug.case else describe(bug, verdict(bug.case_with_bug))
                in_bf16 = describe(bug, verdict(f"{bug.case_with_bug}+bf16"))
                print(f"| `{bug.name}` | `{bug.case}` | {in_fp32} | {in_bf16} |", flush=True)


if __name__ == "__main__":
    main()
