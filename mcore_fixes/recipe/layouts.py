"""What some trainers write in a way of their own, brought into plain keys."""

from __future__ import annotations

import re
from typing import Dict

from .candidates import UNKNOWN

Texts = Dict[str, str]
AREALS_LETTERS = {
    "d": "data_parallel_size",
    "p": "pipeline_model_parallel_size",
    "t": "tensor_model_parallel_size",
    "c": "context_parallel_size",
    "e": "expert_model_parallel_size",
}
AREALS_LAYOUT = re.compile(
    r"megatron(?:\[actor\])?:(?:((?:[dptce]\d+)+)|\(attn:((?:[dptce]\d+)+)\|ffn:((?:[dpte]\d+)+)\))"
)


def read_areals_layout(texts: Texts) -> Texts:
    """Such as megatron:d2p1t4, or megatron:(attn:d4p2t1|ffn:d1p2e4). What it leaves out is 1."""
    word = texts.get("actor.backend") or texts.get("allocation_mode", "").rpartition("+")[-1]
    layout = AREALS_LAYOUT.fullmatch(re.sub(r"""[\s'"]""", "", word))
    if not layout:
        return texts
    sizes = dict(re.findall(r"(\w)(\d+)", layout[1] or layout[2]))
    found = {name: sizes.get(letter, "1") for letter, name in AREALS_LETTERS.items()}
    if layout[3]:
        experts = dict(re.findall(r"(\w)(\d+)", layout[3]))
        found["expert_model_parallel_size"] = experts.get("e", "1")
        found["expert_tensor_parallel_size"] = experts.get("t", "1")
    return {**texts, **{f"actor.{name}": size for name, size in found.items()}}


def forget_what_a_sweep_replaces(texts: Texts) -> Texts:
    """A sweep's entries end in the keys that they set."""
    paths = [key.split(".") for key in texts if key.startswith("sweep.")]
    endings = {".".join(path[start:]) for path in paths for start in range(1, len(path))}
    swept = [key for key in endings if key in texts or key.startswith("backend.megatron.")]
    return {**texts, **dict.fromkeys(swept, UNKNOWN)}


def read_flagscales_task(texts: Texts) -> Texts:
    """Hydra puts it under `train`. A heterogeneous job takes its sizes from a list of meshes."""
    task = {re.sub(r"^train\.", "", key): text for key, text in texts.items()}
    is_uniform = task.get("system.hetero.enable_hetero", "false").lower() == "false"
    sizes = [] if is_uniform else [key for key in task if key.endswith("parallel_size")]
    return {**texts, **task, **dict.fromkeys(sizes, UNKNOWN)}


def read_nemos_callback(texts: Texts) -> Texts:
    """It copies its settings over the model's, as Megatron-Bridge's `comm_overlap` does."""
    callbacks = tuple(
        key[: -len("_target_")]
        for key, text in texts.items()
        if key.endswith("._target_") and text.endswith("MegatronCommOverlapCallback")
    )
    own = {key: text for key, text in texts.items() if key.startswith(callbacks)}
    return {**texts, **{f"comm_overlap.{key.rpartition('.')[-1]}": own[key] for key in own}}


def read_bridges_peft(texts: Texts) -> Texts:
    return {**texts, "peft": "true"} if any(key.startswith("peft.") for key in texts) else texts
