"""Models that have learnt English, and English for them: the topics of Python's own manual."""

from __future__ import annotations

import functools
import json
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

from mcore_fixes.record import placing
from megatron.core.models.gpt import GPTModel

from .case import Case
from .options import PRETRAINED


def download(name: str) -> str:
    from huggingface_hub import hf_hub_download

    return str(hf_hub_download(PRETRAINED, name))


@functools.lru_cache(maxsize=None)
def read_tokens(is_pretrained: bool) -> Tensor:
    """The small models take bytes."""
    text = " ".join(" ".join(topics.values()).split())[:200_000]
    if not is_pretrained:
        return torch.tensor(list(text.encode("ascii", "ignore")))
    from tokenizers import Tokenizer

    return torch.tensor(Tokenizer.from_file(download("tokenizer.json")).encode(text).ids)


def draw(case: Case, shape: tuple[int, ...], generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Tokens, and as labels those that follow them."""
    tokens = read_tokens(case.is_pretrained)
    starts = torch.randint(len(tokens) - shape[-1], (*shape[:-1], 1), generator=generator)
    indices = starts + torch.arange(shape[-1])
    return tokens[indices], tokens[indices + 1]


@functools.lru_cache(maxsize=None)
def read_pretrained() -> dict[str, Tensor]:
    """Under the names that records give them."""
    from safetensors.torch import load_file

    config: Any = json.loads(Path(download("config.json")).read_text())
    theirs = load_file(download("model.safetensors"))
    wholes = {
        "embedding.word_embeddings.weight": theirs["model.embed_tokens.weight"],
        "decoder.final_layernorm.weight": theirs["model.norm.weight"],
    }
    for number in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{number}."
        own = {name.split(".")[-2]: t for name, t in theirs.items() if name.startswith(prefix)}
        by_group = [
            own[f"{x}_proj"].unflatten(0, (config["num_key_value_heads"], -1)) for x in "qkv"
        ]
        ours = {
            "self_attention.linear_qkv.layer_norm_weight": own["input_layernorm"],
            "self_attention.linear_qkv.weight": torch.cat(by_group, 1).flatten(0, 1),
            "self_attention.linear_proj.weight": own["o_proj"],
            "pre_mlp_layernorm.weight": own["post_attention_layernorm"],
            "mlp.linear_fc1.weight": torch.cat([own["gate_proj"], own["up_proj"]]),
            "mlp.linear_fc2.weight": own["down_proj"],
        }
        wholes.update({f"decoder.layers.{number}.{name}": each for name, each in ours.items()})
    return wholes


def pair_with_wholes(model: GPTModel) -> list[tuple[Tensor, placing.Piece]]:
    """Each piece of the model, as a view of its tensor."""
    tensors = placing.list_tensors(model)
    return [
        (tensors[name].data.view(-1)[piece.start :][: piece.size].view(piece.block.shape), piece)
        for name, pieces in placing.place(model).pieces.items()
        for piece in pieces
    ]


def _select(whole: Tensor, piece: placing.Piece) -> Tensor:
    return whole[tuple(slice(i, i + n) for i, n in zip(piece.block.offset, piece.block.shape))]


def load(model: GPTModel, case: Case) -> None:
    wholes = read_pretrained() if case.is_pretrained else torch.load(case.trained_in)
    for view, piece in pair_with_wholes(model):
        view.copy_(_select(wholes[piece.block.name], piece))


def save(model: GPTModel, path: str) -> None:
    """Of a model on one rank."""
    wholes: dict[str, Tensor] = {}
    for view, piece in pair_with_wholes(model):
        whole = wholes.setdefault(piece.block.name, view.new_empty(piece.whole_shape))
        _select(whole, piece).copy_(view)
    torch.save(wholes, path)
