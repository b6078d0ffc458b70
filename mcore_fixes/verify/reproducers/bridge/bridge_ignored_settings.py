"""Converts a Qwen3 with a sliding window, and reads how many tokens Megatron's layers would see."""

from __future__ import annotations

from ._converting import convert

RANKS = 1
RIGHT = 48


def run() -> object:
    fields = {"use_sliding_window": True, "sliding_window": 48, "max_window_layers": 0}
    window = convert("qwen3", "Qwen3ForCausalLM", **fields).window_size
    return window[0] + 1 if window else "all"
