"""A trainer's YAML or JSON, with the files that it builds on."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from . import documents, flags
from .candidates import MORE_FLAGS, UNKNOWN, Candidates, Form
from .settings import Unreadable

MOST_PARENTS = 16
# As Primus and OmegaConf write a variable of the environment with its fallback.
FROM_THE_ENVIRONMENT = re.compile(r"\$\{(?:[A-Z]\w*:-?|oc\.env:\w+, ?)([^${}]*)\}")


def read(texts: dict[str, str], folder: Path) -> Candidates:
    if words := _find_flags(texts):
        found = flags.read_both_ways(words)
        for view in filter(None, (found, found.likely)):
            view.is_partial |= "defaults" in texts
        return found
    texts = {re.sub(r"^MODEL_ARGS\.", "", key): text for key, text in texts.items()}
    found = Candidates(Form.CONFIG, texts)
    if any(key.startswith("defaults.") for key in texts):
        _add_groups(found, folder)
    else:
        _inherit(found, folder)
    found.clues = " ".join(text for key, text in found.texts.items() if key.endswith("target_"))
    if "data_parallel_size" in texts and "tensor_model_parallel_size" in texts:
        found.form = Form.ARGUMENTS  # as a job logged them
    with_fallbacks = {
        key: FROM_THE_ENVIRONMENT.sub(r"\1", text) for key, text in found.texts.items()
    }
    if with_fallbacks != found.texts:
        found.likely = replace(found, texts=with_fallbacks)
    return found


def _find_flags(texts: dict[str, str]) -> list[str]:
    """As keys, the way of upstream's own recipes, or as the `args` in W&B's metadata."""
    words = []
    for key, text in texts.items():
        if flag := re.search(r"(?:^|\.)(--[\w-]+)$", key):
            value = re.sub(r"\$\{[^}]*\}|\$\w+", UNKNOWN, text)
            is_just_on = value.lower() == "true" and not flags.takes_a_value(
                flag[1][2:].replace("-", "_")
            )
            words.append(flag[1] if is_just_on else f"{flag[1]}={value}")
    if not words and flags.HOLDS_FLAGS.search(texts.get("args", "")):
        command = f"{texts.get('program', '')} {texts['args']}"
        words = re.sub(r"\$\S+", MORE_FLAGS, command).split()
    return words


def _read_parent(file: Path) -> dict[str, str] | None:
    """Its errors could quote it, and it may lie outside the folder that the user has shown us."""
    try:
        return documents.read_file(file) if file.suffix == ".yaml" and file.is_file() else None
    except (Unreadable, OSError):
        return None


def _inherit(config: Candidates, folder: Path) -> None:
    """NeMo-RL's `defaults` names the files that a config builds on."""
    names = config.texts.pop("defaults", "").split()
    waiting = [folder / name for name in names if name != "_self_"]
    count = 0
    while waiting and count < MOST_PARENTS and (texts := _read_parent(waiting[-1])) is not None:
        file = waiting.pop()
        waiting += [file.parent / name for name in texts.pop("defaults", "").split()]
        # A section with `_override_` replaces the parent's, where others add to it.
        replaced = tuple(key[: -len("_override_")] for key in config.texts if "._override_" in key)
        inherited = {key: text for key, text in texts.items() if not key.startswith(replaced)}
        config.texts = {**inherited, **config.texts}
        count += 1
    _note_parents(config, count, is_whole=not waiting)


def _add_groups(config: Candidates, folder: Path) -> None:
    """Hydra's `defaults` names a file for each section. Later ones win; `_self_` is this one."""
    listed = {key: text for key, text in config.texts.items() if key.startswith("defaults.")}
    own = {key: text for key, text in config.texts.items() if not key.startswith("defaults")}
    entries = [(key.split(".", 2)[2:], name) for key, name in listed.items()]
    if all(name != "_self_" for _, name in entries):
        entries.append(([], "_self_"))
    config.texts, count = {}, 0
    for path, name in entries:
        group = "".join(path).replace("override ", "").rpartition("@")[-1].strip("/")
        section = group.replace("/", ".") + "."
        is_a_group = path == [group] and count < MOST_PARENTS
        if name == "_self_":
            config.texts.update(own)
        elif is_a_group and (texts := _read_parent(folder / group / f"{name}.yaml")) is not None:
            config.texts.update({section + key: text for key, text in texts.items()})
            count += 1
        elif path:  # it can replace what has come so far
            config.texts.update({key: UNKNOWN for key in config.texts if key.startswith(section)})
    _note_parents(config, count, is_whole=count == len(entries) - 1)


def _note_parents(config: Candidates, count: int, is_whole: bool) -> None:
    if count:
        files = "1 file" if count == 1 else f"{count} files"
        config.remarks.append(f"{files} of the config's `defaults` could be read too.")
    if not is_whole:
        config.is_partial = True
        config.remarks.append("The config builds on `defaults` that were not read.")
