"""Converts a DeepSeek-V3 that takes 8 experts from 2 groups."""

from __future__ import annotations

from ._converting import convert

RANKS = 1
RIGHT = "refused"


def run() -> object:
    try:
        convert("deepseek_v3", "DeepseekV3ForCausalLM", num_experts_per_tok=8, topk_group=2)
    except ValueError as error:
        if "topk_group" not in str(error):
            raise
        return "refused"
    return "accepted"
