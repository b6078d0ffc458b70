"""Drawing a random case: first its layout, and then options that suit that layout."""

from __future__ import annotations

import random

from .case import Case
from .options import case_of

MOST_RANKS = 8
ANY_MODEL = """
swiglu rmsnorm gqa qk-norm untied mla mtp recompute selective fused-wgrad overlap-grad dist-opt
overlap-param usual-adam learned-positions per-token uneven empty no-init frozen sinks
packed hybrid resume reshard shared-prompt
"""
WITH_EXPERTS = "alltoall z-loss seq-aux global-aux expert-bias shared-expert biases padding-mask"
FSDP_KINDS = ("fsdp", "zero1", "no-shard")
CP_KINDS = ("cp", "cp-a2a", "cp-gather")
# docs/development.md gives the reason for each pair.
NEVER_TOGETHER = [
    *((kind, other) for kind in CP_KINDS for other in ("sinks", "packed")),
    ("gqa", "mla"),
    ("sinks", "mla"),
    ("sinks", "packed"),
    ("hybrid", "mla"),
    ("hybrid", "packed"),
    ("global-aux", "reshard"),
    ("global-aux", "packed"),
    *((kind, other) for kind in FSDP_KINDS for other in ("pp", "vpp", "resume", "reshard", "muon")),
    *((kind, other) for kind in FSDP_KINDS for other in ("hybrid", "frozen")),
    *(("reshard", other) for other in ("etp1", "etp2")),
    *(("muon", other) for other in ("dist-opt", "overlap-param", "resume", "reshard")),
]
ONLY_WITH = {
    ("global-aux", "uneven"): "per-token",
    ("global-aux", "empty"): "per-token",
    ("frozen", "defer"): "untied",
    ("mtp", "pp"): "untied",
    ("mtp", "vpp"): "untied",
}


def draw(chance: random.Random, is_bf16: bool, has_experts: bool) -> str:
    while True:
        layout = _draw_layout(chance, has_experts)
        kinds = {word.rstrip("34") for word in layout}
        candidates = ANY_MODEL.split() + (2 * WITH_EXPERTS.split() if has_experts else [])
        candidates += [chance.choice(FSDP_KINDS)] * (2 if "dp" in kinds else 1)
        candidates += 2 * ["muon"] if is_bf16 else []
        candidates += ["defer"] if kinds & {"pp", "vpp"} else []
        candidates += ["overlap-p2p"] if "vpp" in kinds else []
        options = list(dict.fromkeys(chance.sample(candidates, chance.randint(1, 5))))
        options += chance.choice([[], ["te"], ["grouped" if has_experts else "te"], ["te"]])
        options += ["bf16"] if is_bf16 else []
        name = "+".join([*layout, *options, f"seed:{chance.randrange(1000)}"])
        if _is_comparable(kinds | set(options)) and _fits(name):
            return name


def _draw_layout(chance: random.Random, has_experts: bool) -> list[str]:
    # Megatron's MoE needs sequence parallelism at TP>1.
    axes = [("sp",) if has_experts else ("tp", "sp"), ("pp", "vpp"), CP_KINDS, ("dp",)]
    layout = [
        chance.choice(kinds) + chance.choice(["", "", "", "3", "4"])
        for kinds in chance.sample(axes, chance.choice([1, 2, 2, 2, 3]))
    ]
    if has_experts:
        layout.append(chance.choice(["moe", "ep", "ep", "ep", "ep3", "ep4"]))
        layout += chance.choice([[], ["etp1"], ["etp1"], ["etp2"]])
    return layout


def _is_comparable(words: set[str]) -> bool:
    if any(words.issuperset(pair) for pair in NEVER_TOGETHER):
        return False
    return all(needed in words for pair, needed in ONLY_WITH.items() if words.issuperset(pair))


def _fits(name: str) -> bool:
    case = case_of(name)
    for layout in (case, case.after_resuming()):
        sizes = layout.config
        expert_tp = sizes.get(
            "expert_tensor_parallel_size", sizes.get("tensor_model_parallel_size", 1)
        )
        expert_ranks = expert_tp * sizes.get("expert_model_parallel_size", 1)
        if layout.world_size % (expert_ranks * sizes.get("pipeline_model_parallel_size", 1)):
            return False
        if sizes.get("cp_comm_type") == "a2a" and not _can_exchange_heads(layout):
            return False
    return case.world_size <= MOST_RANKS


def _can_exchange_heads(case: Case) -> bool:
    """Transformer Engine needs an even number of query groups on a rank, which CP divides."""
    sizes = case.as_arguments()
    groups = sizes.get("num_query_groups", sizes["num_attention_heads"])
    tp, cp = sizes.get("tensor_model_parallel_size", 1), sizes.get("context_parallel_size", 1)
    return bool(groups % (tp * 2) == 0 and groups % (tp * cp) == 0)
