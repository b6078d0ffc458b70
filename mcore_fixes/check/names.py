"""What a tensor's name tells about its place in the model."""

from __future__ import annotations

import re

EXPERT = re.compile(r"(.*)\.experts\.(\d+)\.")
LAYER = re.compile(r".*?layers\.\d+\.")
IN_A_BLOCK = re.compile(r"(.*\.(?:self_attention|cross_attention|mixer|mlp))\.")
BLOCKS_OF_NORMS = {"input_layernorm": "self_attention", "pre_mlp_layernorm": "mlp", "norm": "mixer"}


def find_layer(name: str) -> str:
    match = LAYER.match(name)
    return match[0] if match else ""


def find_block(name: str) -> str:
    """The block that a weight belongs to, or for one outside the blocks its module."""
    if match := IN_A_BLOCK.match(name):
        return match[1]
    if outside := re.match(r"(.*?)(embedding\.|(?:de|en)coder\.final_|output_layer\.)", name):
        return outside[1] + ("embedding" if outside[2] == "embedding." else "output_layer")
    layer, _, module = name.rpartition(".")[0].rpartition(".")
    return f"{layer}.{BLOCKS_OF_NORMS.get(module, module)}"
