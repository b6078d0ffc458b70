"""YAML from Megatron-Bridge and NeMo. It is read as a tree of nodes, so no tag builds anything."""

from __future__ import annotations

from typing import Any

import yaml

from .settings import FORMS, KNOWN, NOTHING, Settings, Unreadable, completed, understood

LARGEST, DEEPEST = 2**20, 64
# What these sections set, the trainer copies over the model's own.
OVERRIDING = ["comm_overlap", "mixed_precision", "trainer.strategy", "trainer.plugins", "trainer"]
SECTIONS = """
. model model.config config cfg model.data cfg.data data dataset train ddp trainer.strategy.ddp dist
optimizer optim.config scheduler checkpoint language_model model_parallel
"""
OTHER_NAMES = {
    "num_moe_experts": "num_experts",
    "bias": "add_bias_linear",
    "bias_dropout_add_fusion": "bias_dropout_fusion",
    "activations_checkpoint_granularity": "recompute_granularity",
}
PLAIN = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "null", "seq")}


def read(content: bytes) -> Settings:
    root = _tree(content)
    found: Settings = {}
    torn = set()
    for path in SECTIONS.split():
        texts = _texts(root, path)
        values = understood(texts)
        # Sections that disagree on a setting leave it open.
        torn |= {n for n in texts if n not in values or found.setdefault(n, values[n]) != values[n]}
    found = {name: value for name, value in found.items() if name not in torn}
    for path in OVERRIDING:
        texts = {n: text for n, text in _texts(root, path).items() if text.lower() not in NOTHING}
        found = {**{n: v for n, v in found.items() if n not in texts}, **understood(texts)}
    if not any(name.endswith("parallel_size") for name in (*found, *torn)):
        raise Unreadable(f"it has no block of arguments, and no parallel sizes as YAML. {FORMS}")
    return completed(found)


def _tree(content: bytes) -> Any:
    if len(content) > LARGEST:
        raise Unreadable(
            "it has no block of arguments in its first 64 MiB, and YAML may have at most 1 MiB. "
            + FORMS
        )
    text, depth = content.decode("utf-8-sig", errors="replace"), 0
    loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
    try:
        for event in yaml.parse(text, loader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > DEEPEST:
                raise Unreadable(f"YAML may be nested at most {DEEPEST} deep. {FORMS}")
        return yaml.compose(text, loader)
    except yaml.YAMLError as error:
        why = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise Unreadable(
            f"it has no block of arguments, and is not YAML ({why}). {FORMS}"
        ) from error


def _entries(node: Any) -> dict[str, Any]:
    """Of a mapping, and of those that it merges in with `<<`."""
    found: dict[str, Any] = {}
    mappings, seen = [node], set()
    for each in mappings:  # grows
        if isinstance(each, yaml.MappingNode) and id(each) not in seen:
            seen.add(id(each))
            own = {key.value: value for key, value in each.value if isinstance(key.value, str)}
            merged = own.pop("<<", None)
            mappings += merged.value if isinstance(merged, yaml.SequenceNode) else [merged]
            found = {**own, **found}
    return found


def _texts(root: Any, path: str) -> dict[str, str]:
    """The section's settings, under Megatron-LM's names."""
    node = root
    for name in filter(None, path.split(".")):
        node = _entries(node).get(name)
    texts = {OTHER_NAMES.get(name, name): _text(value) for name, value in _entries(node).items()}
    precision = _text(node) if path == "mixed_precision" else texts.get("precision", "${}")
    if "${" not in precision and precision.lower() not in NOTHING:
        is_bf16 = "bf16" in precision
        texts.update(bf16=str(is_bf16), fp16=str("16" in precision and not is_bf16))
    if texts.get("load_optim", "").lower() in ("true", "false"):
        texts["no_load_optim"] = str(texts["load_optim"].lower() == "false")
    if path == "trainer.strategy" and "fsdp" in texts:
        texts["use_megatron_fsdp"] = str(texts["fsdp"] == "megatron")
    return {name: text for name, text in texts.items() if name in KNOWN}


def _text(node: Any) -> str:
    """A scalar, or a list of them. All else reads as what OmegaConf has yet to fill in."""
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    is_plain = all(isinstance(item, yaml.ScalarNode) and item.tag in PLAIN for item in items)
    return " ".join(item.value for item in items) if is_plain and node.tag in PLAIN else "${}"
