"""YAML from Megatron-Bridge and NeMo. It is read as a tree of nodes, so no tag builds anything."""

from __future__ import annotations

from collections import deque

import yaml

from .settings import FORMS, KNOWN, NOTHING, Settings, Unreadable, add_derived, parse_known

LARGEST = 2**20  # bytes
DEEPEST = 64  # levels
NOT_KNOWN = "${}"  # no setting parses this, as it looks like what OmegaConf has yet to fill in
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
    undecided = set()  # those that do not parse, or on which two sections disagree
    for path in SECTIONS.split():
        texts = _texts(root, path)
        values = parse_known(texts)
        for name in texts:
            if name not in values or found.get(name, values[name]) != values[name]:
                undecided.add(name)
        found.update(values)
    for name in undecided:
        found.pop(name, None)
    for path in OVERRIDING:
        texts = {n: text for n, text in _texts(root, path).items() if text.lower() not in NOTHING}
        for name in texts:
            found.pop(name, None)
        found.update(parse_known(texts))
    if not any(name.endswith("parallel_size") for name in (*found, *undecided)):
        raise Unreadable(f"it has no block of arguments, and no parallel sizes as YAML. {FORMS}")
    return add_derived(found)


def _tree(content: bytes) -> yaml.Node | None:
    if len(content) > LARGEST:
        raise Unreadable(
            "it has no block of arguments in its first 64 MiB, and YAML may have at most 1 MiB. "
            + FORMS
        )
    text = content.decode("utf-8-sig", errors="replace")
    depth = 0
    loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
    try:
        for event in yaml.parse(text, loader):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            if depth > DEEPEST:
                raise Unreadable(f"YAML may be nested at most {DEEPEST} deep. {FORMS}")
        root: yaml.Node | None = yaml.compose(text, loader)
        return root
    except yaml.YAMLError as error:
        why = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise Unreadable(
            f"it has no block of arguments, and is not YAML ({why}). {FORMS}"
        ) from error


def _entries(node: yaml.Node | None) -> dict[str, yaml.Node]:
    """The entries of a mapping, and of those that it merges in with `<<`. The nearest wins."""
    found: dict[str, yaml.Node] = {}
    queue = deque([node])
    seen = set()
    while queue:
        mapping = queue.popleft()
        if not isinstance(mapping, yaml.MappingNode) or id(mapping) in seen:
            continue
        seen.add(id(mapping))
        own = {key.value: value for key, value in mapping.value if isinstance(key.value, str)}
        merged = own.pop("<<", None)
        queue.extend(merged.value if isinstance(merged, yaml.SequenceNode) else [merged])
        found = {**own, **found}
    return found


def _texts(root: yaml.Node | None, path: str) -> dict[str, str]:
    """The section's settings, under Megatron-LM's names."""
    node = root
    for name in filter(None, path.split(".")):
        node = _entries(node).get(name)
    texts = {OTHER_NAMES.get(name, name): _text(value) for name, value in _entries(node).items()}
    precision = _text(node) if path == "mixed_precision" else texts.get("precision", NOT_KNOWN)
    if "${" not in precision and precision.lower() not in NOTHING:
        is_bf16 = "bf16" in precision
        texts.update(bf16=str(is_bf16), fp16=str("16" in precision and not is_bf16))
    if texts.get("load_optim", "").lower() in ("true", "false"):
        texts["no_load_optim"] = str(texts["load_optim"].lower() == "false")
    if path == "trainer.strategy" and "fsdp" in texts:
        texts["use_megatron_fsdp"] = str(texts["fsdp"] == "megatron")
    return {name: text for name, text in texts.items() if name in KNOWN}


def _text(node: yaml.Node | None) -> str:
    """The text of a scalar, or of a list of scalars."""
    if node is None or node.tag not in PLAIN:
        return NOT_KNOWN
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) and item.tag in PLAIN for item in items):
        return NOT_KNOWN
    return " ".join(item.value for item in items)
