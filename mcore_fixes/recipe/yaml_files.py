"""YAML and JSON, flattened to dotted keys. Only nodes are read, so no tag builds anything."""

from __future__ import annotations

import re
from collections import deque
from pathlib import Path
from typing import Iterator

import yaml

from . import flags
from .candidates import MORE_FLAGS, UNKNOWN, Candidates, Form
from .settings import FORMS, Unreadable
from .trainers import TRAINERS

LARGEST = 2**20  # bytes
DEEPEST = 64  # levels
LONGEST_LIST = 1000
MOST_PARENTS = 16
PLAIN = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "null", "seq")}
# Only on the way to these do we follow anchors, which elsewhere could multiply without end.
FOLLOWED = {
    ".".join(section.split(".")[:length])
    for trainer in TRAINERS.values()
    for section in (*trainer.sections, *trainer.overriding, "MODEL_ARGS")
    for length in range(section.count(".") + 2)
}


def read(content: bytes, folder: Path) -> Candidates:
    texts = _read_texts(content)
    if words := _find_flags(texts):
        found = flags.read(words)
        found.is_partial |= "defaults" in texts
        return found
    texts = {re.sub(r"^MODEL_ARGS\.", "", key): text for key, text in texts.items()}
    found = Candidates(Form.CONFIG, texts)
    _inherit(found, folder)
    found.clues = " ".join(text for key, text in found.texts.items() if key.endswith("target_"))
    if "data_parallel_size" in texts and "tensor_model_parallel_size" in texts:
        found.form = Form.ARGUMENTS  # as a job logged them
    return found


def _read_texts(content: bytes) -> dict[str, str]:
    try:
        return dict(_flatten(_tree(content), "", set()))
    except RecursionError as error:
        raise Unreadable(f"its anchors are nested too deeply. {FORMS}") from error


def _find_flags(texts: dict[str, str]) -> list[str]:
    """As keys, the way of upstream's own recipes, or as the `args` in W&B's metadata."""
    words = []
    for key, text in texts.items():
        if flag := re.search(r"(?:^|\.)(--[\w-]+)$", key):
            words += [flag[1], *re.sub(r"\$\{[^}]*\}|\$\w+", UNKNOWN, text).split()]
    if not words and flags.HOLDS_FLAGS.search(texts.get("args", "")):
        command = f"{texts.get('program', '')} {texts['args']}"
        words = re.sub(r"\$\S+", MORE_FLAGS, command).split()
    return words


def _inherit(config: Candidates, folder: Path) -> None:
    """NeMo-RL's `defaults` names the files that a config builds on. Hydra's names its groups."""
    waiting = [folder / name for name in config.texts.pop("defaults", "").split()]
    for _ in range(MOST_PARENTS):
        if not waiting or waiting[-1].suffix != ".yaml" or not waiting[-1].is_file():
            break
        file = waiting.pop()
        with file.open("rb") as stream:
            texts = _read_texts(stream.read(LARGEST + 1))
        waiting += [file.parent / name for name in texts.pop("defaults", "").split()]
        # A section with `_override_` replaces the parent's, where others add to it.
        replaced = tuple(key[: -len("_override_")] for key in config.texts if "._override_" in key)
        inherited = {key: text for key, text in texts.items() if not key.startswith(replaced)}
        config.texts = {**inherited, **config.texts}
        config.remarks.append(f"The config builds on {file.name}, which was read too.")
    if waiting:
        config.is_partial = True
        config.remarks.append("The config builds on `defaults` that were not read.")


def _tree(content: bytes) -> yaml.Node | None:
    if len(content) > LARGEST:
        raise Unreadable(f"it has no block of arguments, and YAML may have at most 1 MiB. {FORMS}")
    text = content.decode("utf-8-sig", errors="replace").expandtabs(1)  # as JSON may have them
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


def _flatten(node: yaml.Node | None, path: str, seen: set[int]) -> Iterator[tuple[str, str]]:
    if not isinstance(node, yaml.MappingNode):
        if path:
            yield path, _text(node)
        return
    if id(node) in seen and path not in FOLLOWED:
        yield path, UNKNOWN
        return
    seen.add(id(node))
    entries = _merged_entries(node) if path in FOLLOWED else _own_entries(node)
    if "value" in entries and entries.keys() <= {"value", "desc"}:  # as W&B wraps each setting
        if entries["value"] is not node:
            yield from _flatten(entries["value"], path, seen)
        return
    for name, value in entries.items():
        yield from _flatten(value, f"{path}.{name}" if path else name, seen)


def _own_entries(mapping: yaml.MappingNode) -> dict[str, yaml.Node]:
    return {key.value: value for key, value in mapping.value if isinstance(key.value, str)}


def _merged_entries(node: yaml.MappingNode) -> dict[str, yaml.Node]:
    """With the entries of the mappings that it merges in with `<<`. The nearest wins."""
    found: dict[str, yaml.Node] = {}
    queue: deque[yaml.Node | None] = deque([node])
    seen = set()
    while queue:
        mapping = queue.popleft()
        if not isinstance(mapping, yaml.MappingNode) or id(mapping) in seen:
            continue
        seen.add(id(mapping))
        own = _own_entries(mapping)
        merged = own.pop("<<", None)
        queue.extend(merged.value if isinstance(merged, yaml.SequenceNode) else [merged])
        for name, value in own.items():
            found.setdefault(name, value)
    return found


def _text(node: yaml.Node | None) -> str:
    """The text of a scalar, or of a short list of scalars."""
    if node is None or node.tag not in PLAIN:
        return UNKNOWN
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if len(items) > LONGEST_LIST:
        return UNKNOWN
    if not all(isinstance(item, yaml.ScalarNode) and item.tag in PLAIN for item in items):
        return UNKNOWN
    return " ".join(item.value for item in items)
