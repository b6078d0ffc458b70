"""YAML and JSON, flattened to dotted keys. No tag of YAML's builds anything."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterator

import yaml

from .candidates import UNKNOWN
from .settings import FORMS, Unreadable
from .trainers import TRAINERS

LARGEST = 2**20  # bytes
DEEPEST = 64  # levels
LONGEST_LIST = 1000
MOST_MERGED = 500_000  # entries, in all the mappings that `<<` makes
LONGEST_KEY = 500
PLAIN = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "null", "seq")}
TOO_DEEP = f"a config may be nested at most {DEEPEST} deep. {FORMS}"
# Only on the way to these do we follow anchors, which elsewhere could multiply without end.
FOLLOWED = {
    ".".join(section.split(".")[:length])
    for trainer in TRAINERS.values()
    for section in (*trainer.sections, *trainer.overriding, "MODEL_ARGS")
    for length in range(section.count(".") + 2)
}


def read_file(file: Path) -> dict[str, str]:
    with file.open("rb") as stream:
        return read(stream.read(LARGEST + 1), is_json=file.suffix == ".json")


def read(content: bytes, is_json: bool = False) -> dict[str, str]:
    if len(content) > LARGEST:
        raise Unreadable(
            f"it has no block of arguments, and a config may have at most 1 MiB. {FORMS}"
        )
    text = content.decode("utf-8-sig", errors="replace")
    try:
        return dict(_flatten(_load(text, is_json), "", set(), DEEPEST))
    except RecursionError as error:
        raise Unreadable(TOO_DEEP) from error


def _load(text: str, is_json: bool) -> Any:
    """Dicts, lists and texts."""
    try:
        return json.loads(text, parse_int=str, parse_float=str, strict=False)
    except ValueError as error:
        if not is_json:
            return _load_yaml(text)
        with suppress(Unreadable):  # YAML also takes what a hand has left, such as a last comma
            return _load_yaml(text)
        raise Unreadable(
            f"it has no block of arguments, and is not JSON ({error}). {FORMS}"
        ) from error


def _load_yaml(text: str) -> Any:
    text = text.expandtabs(1)
    loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
    try:
        depth = 0
        for event in yaml.parse(text, loader):  # the library would overflow its stack
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > DEEPEST:
                raise Unreadable(TOO_DEEP)
        return Converter().convert(yaml.compose(text, loader))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f", from line {mark.line + 1} on" if mark else ""
        raise Unreadable(
            f"it has no block of arguments, and is not YAML{where}. {FORMS}"
        ) from error


class Converter(yaml.constructor.SafeConstructor):
    def __init__(self) -> None:
        super().__init__()
        self.converted: dict[yaml.Node, Any] = {}
        self.merged = 0

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """The library's merge keeps the entries that are overridden, so those could multiply."""
        super().flatten_mapping(node)
        self.merged += len(node.value)
        if self.merged > MOST_MERGED:
            raise Unreadable(f"its `<<` may merge at most {MOST_MERGED:,} entries in all. {FORMS}")
        node.value = list(
            {str(entry[0].value): entry for entry in node.value if _is_named(entry[0])}.values()
        )

    def convert(self, node: yaml.Node | None) -> Any:
        if node in self.converted:
            return self.converted[node]
        if isinstance(node, yaml.MappingNode):
            self.flatten_mapping(node)
            entries = self.converted[node] = {}
            entries.update((key.value, self.convert(value)) for key, value in node.value)
            return entries
        if isinstance(node, yaml.SequenceNode) and node.tag in PLAIN:
            items = self.converted[node] = []
            items.extend(self.convert(item) for item in node.value)
            return items
        return node.value if node and node.tag in PLAIN else UNKNOWN


def _is_named(key: yaml.Node) -> bool:
    return isinstance(key.value, str)


def _flatten(value: Any, path: str, seen: set[int], levels: int) -> Iterator[tuple[str, str]]:
    if not isinstance(value, (dict, list)):
        yield path, str(value)
        return
    if not levels:
        raise Unreadable(TOO_DEEP)
    if isinstance(value, list) and not any(
        isinstance(item, (dict, list)) for item in value[:LONGEST_LIST]
    ):
        is_short = len(value) <= LONGEST_LIST and sum(len(str(item)) for item in value) < 50_000
        yield path, " ".join(map(str, value)) if is_short else UNKNOWN
        return
    if (id(value) in seen and path not in FOLLOWED) or len(path) > LONGEST_KEY:
        yield path, UNKNOWN
        return
    seen.add(id(value))
    if isinstance(value, list):
        yield path, UNKNOWN
        value = dict(enumerate(value))
    if "value" in value and value.keys() <= {"value", "desc"}:  # as W&B wraps each setting
        yield from _flatten(value["value"], path, seen, levels - 1)
        return
    for name, inner in value.items():
        yield from _flatten(inner, f"{path}.{name}" if path else str(name), seen, levels - 1)
