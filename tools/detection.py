"""Which bugs `check` finds: `./dev detection [NAME ...]` prints the table of docs/check.md.

Each case runs with the bug's fix off, and so does its one-rank reference.
"""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from . import environments, sweep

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


def describe(bug: Bug, verdict: dict[str, Any]) -> str:
    if verdict["kind"] == "agrees":
        return "**missed**"
    if verdict["kind"] == "unclear":
        return "cannot judge"
    if verdict["kind"] != "differs":
        return f"{verdict['kind']}: {verdict['detail']}"
    kinds = ", ".join(f"`{kind}`" for kind in verdict["findings"])
    return kinds if bug.is_planted or bug.name in verdict["suspects"] else f"{kinds}, fix not named"


def main() -> None:
    print("| Bug | Case | In fp32 | In bf16 |\n| --- | --- | --- | --- |")
    for (version, te), bugs in by_setup(sys.argv[1:]).items():
        setup = environments.setup_of("megatron-core", version)
        with sweep.oracle(setup.beside(f"transformer-engine=={te}") if te else setup) as verdict:
            for bug in bugs:
                in_fp32 = "" if "bf16" in bug.case else describe(bug, verdict(bug.case_with_bug))
                in_bf16 = describe(bug, verdict(f"{bug.case_with_bug}+bf16"))
                print(f"| `{bug.name}` | `{bug.case}` | {in_fp32} | {in_bf16} |", flush=True)


if __name__ == "__main__":
    main()
