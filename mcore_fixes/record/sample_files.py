"""The file in which a rank keeps its part of the sampled sequences. It holds the user's data.

It is in safetensors. A tensor is named MICROBATCH/SITE/PART, and has one row for each token.
"""

from __future__ import annotations

import json
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 1
NAME = re.compile(r"model(\d+)-step(\d+)-rank(\d+)\.activations\.safetensors")
METADATA = "mcore-fixes"
# The parts. A token's place is its row in the microbatch, its document there, and its position.
PLACES, VALUES, GRADIENTS = "places", "values", "gradients"
# The sites of a layer, each after the layer's name and a dot.
INPUT, OUTPUT, ROUTES, ROUTER_LOGITS = "input", "output", "routes", "router_logits"
# The other sites.
TOKENS, LABELS, MASK, LOSS, LOGITS = "tokens", "labels", "mask", "loss", "logits"
FINAL_NORM, EMBEDDING, HEAD = "decoder.final_layernorm", "embedding", "output_layer"
# Under MASK, the columns: whether the attention mask hides a token, and hides the one before it.
IS_HIDDEN, STARTS_A_DOCUMENT = 0, 1
# WEIGHTS/OWNER/PARAMETER has the first values of a matrix, to tell whether it has been trained.
WEIGHTS, WEIGHT_VALUES = "weights", 64


@dataclass
class About:
    attempt: str  # as in the records
    layers: int
    mtp_layers: int
    vocabulary: int  # with its padding
    window: int | None  # the tokens that a layer with a sliding window sees
    dropout: float  # the highest rate in the model's own layers, or the router's jitter
    router_is_fp32: bool
    why_other_experts: str  # a setting that changes the choice of experts on purpose
    layers_with_experts: list[str]
    has_auxiliary_loss: bool
    trained_adapters: list[str]  # the layers whose adapters may change their output


def name_of(model: int, step: int, rank: int) -> str:
    return f"model{model}-step{step}-rank{rank}.activations.safetensors"


def name_layer(index: int) -> str:
    return f"decoder.layers.{index}"


def write(path: Path, about: About, tensors: dict[str, Tensor]) -> None:
    """Nobody but the owner can read it, also while it is written."""
    from safetensors.torch import save_file

    with tempfile.TemporaryDirectory(dir=path.parent, suffix=".unfinished") as private:
        unfinished = Path(private, path.name)
        save_file(tensors, unfinished, {METADATA: json.dumps({"format": FORMAT, **vars(about)})})
        unfinished.chmod(0o600)
        os.replace(unfinished, path)
