"""What `check --against-hf` finds, on models that Megatron-Bridge 0.8 has converted.

./dev against_hf right [--seed N]     right runs in bf16
./dev against_hf planted [NAME ...]   the table of docs/against-hf.md
./dev against_hf families             Bridge's other families, in fp32
"""

from __future__ import annotations

import argparse
import random
from dataclasses import replace
from typing import Any, Iterator

from .conversions import Case, checker

SMALL = ("llama", "qwen3", "qwen3_moe", "deepseek_v3", "gemma3_text", "gpt_oss")
WITH_EXPERTS = ("qwen3_moe", "deepseek_v3", "gpt_oss")
PRETRAINED = Case("pretrained", original={"num_hidden_layers": 6})
TP, EP = "tensor_model_parallel_size", "expert_model_parallel_size"
LAYOUTS: dict[str, dict[str, Any]] = {
    "one rank": {},
    "tp": {"megatron": {TP: 2, "sequence_parallel": True}},
    "pp": {"megatron": {"pipeline_model_parallel_size": 2}},
    "recompute": {
        "megatron": {
            "recompute_granularity": "full",
            "recompute_method": "uniform",
            "recompute_num_layers": 1,
        }
    },
    "padded": {"padding": 30},
    "short": {"length": 16},
}
OF_EXPERTS: dict[str, dict[str, Any]] = {"ep": {"megatron": {EP: 2}, "data_parallel_size": 2}}
# By the model, and by where the finding has to be.
PLANTED = {
    ("pretrained", "decoder.layers.2"): """
        two-query-heads-swapped keys-and-values-swapped norms-of-a-layer-swapped gelu-for-silu
        attention-times-1.04 mlp-input-in-fp8 rope-interleaved rope-angles-times-1.02
        rope-angles-in-bf16 window-of-96 documents-see-each-other keys-get-no-gradient
        values-gradient-times-1.1""",
    ("llama", "decoder.layers.2"): """
        rope-on-half-the-channels last-tokens-lose-their-mlp attention-gradient-halved
        layer-not-loaded""",
    ("llama", "embedding"): "embedding-times-1.02",
    ("llama", "decoder.final_layernorm"): "final-norm-not-loaded",
    ("llama", "output_layer"): "logits-times-1.05 labels-shifted-twice logits-gradient-times-1.05",
    ("qwen3", "decoder.layers.2"): "query-norm-skipped key-norm-not-loaded epsilon-of-0.1",
    ("qwen3_moe", "decoder.layers.2"): """
        stream-gradient-times-0.98 one-expert-too-few experts-weighted-alike sigmoid-for-softmax
        two-experts-outputs-swapped one-expert-is-zero router-gets-no-gradient""",
    ("deepseek_v3", "decoder.layers.2"): """
        groups-not-limited expert-bias-reversed expert-bias-halved shared-expert-times-1.1
        routed-scale-2.4-for-2.5 mla-scale-without-rope-channels latent-gradient-doubled""",
    ("gemma3_text", "decoder.layers.2"): """
        norm-not-zero-centred local-layer-takes-global-rope window-lost""",
    ("gpt_oss", "decoder.layers.2"): """
        sinks-negated glu-offset-lost router-bias-lost projection-bias-doubled""",
}
# With the package of Bridge's that converts each.
OTHER_FAMILIES = {
    "qwen2": "qwen",
    "olmoe": "olmoe",
    "mistral": "mistral",
    "glm4_moe": "glm",
    "glm4_moe_lite": "glm",
    "exaone4": "exaone",
    "exaone_moe": "exaone",
    "minimax_m2": "minimax_m2",
    "hy_v3": "hy_v3",
    "gemma4_text": "gemma.gemma4_bridge",
}


def list_right_cases(seed: int) -> Iterator[tuple[str, Case]]:
    chance = random.Random(seed)
    for family in SMALL:
        for name, fields in {**LAYOUTS, **(OF_EXPERTS if family in WITH_EXPERTS else {})}.items():
            case = Case(family, seed=chance.randrange(10**6), **fields)
            if family == "gpt_oss" and name == "tp":  # Megatron splits no expert that has biases
                case.megatron = {**case.megatron, EP: 2, "expert_tensor_parallel_size": 1}
            yield f"{family}, {name}", case
    of_pretrained: list[tuple[str, dict[str, Any]]] = [
        ("one rank", {}),
        ("tp", {"megatron": {TP: 3}}),
        ("packed", {"is_packed": True}),
    ]
    for name, fields in of_pretrained:
        yield f"pretrained, {name}", replace(PRETRAINED, seed=chance.randrange(10**6), **fields)


def list_planted_cases() -> Iterator[tuple[Case, str]]:
    for (family, where), bugs in PLANTED.items():
        plain = PRETRAINED if family == "pretrained" else Case(family)
        for bug in bugs.split():
            yield replace(plain, bug=bug, is_packed=bug.startswith("documents")), where


def describe(result: dict[str, Any]) -> str:
    if result["status"] is None:
        return f"broke: {result['error']}"
    found = [f"{each['quantity']} of `{each['tensor']}`" for each in result["findings"]]
    return ", ".join(found) or " ".join(result["cannot_judge"]) or "nothing"


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("what", choices=["right", "planted", "families"])
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    cases = {
        "right": dict(list_right_cases(arguments.seed)),
        "planted": {f"`{c.bug}` | {c.family}": c for c, _ in list_planted_cases()},
        "families": {f: Case(f, package=p, dtype="float32") for f, p in OTHER_FAMILIES.items()},
    }[arguments.what]
    with checker() as check:
        for name, case in cases.items():
            if not arguments.names or case.bug in arguments.names:
                print(f"| {name} | {describe(check(case))} |", flush=True)


if __name__ == "__main__":
    main()
