"""References to other keys of the same config, such as `${layout.tp}`."""

from __future__ import annotations

import re
from typing import Any, Iterable

from .candidates import UNKNOWN
from .extras import load_extra

# One reference. Other resolvers could read our environment, and several could multiply.
RESOLVABLE = re.compile(r"[^$]*\$\{(oc\.select:)?[\w.]+(, ?[\w.]+)?\}[^$]*")


def resolve(texts: dict[str, str], wanted: Iterable[str]) -> dict[str, str]:
    """The texts of the wanted keys, each resolved or else unknown."""
    found = {key: texts[key] for key in wanted}
    references = [key for key, text in found.items() if RESOLVABLE.fullmatch(text)]
    if references:
        omegaconf = load_extra("omegaconf", f"Resolving {found[references[0]]}")
        config = omegaconf.OmegaConf.create(_nest(texts))
        for key in references:
            try:
                found[key] = str(omegaconf.OmegaConf.select(config, key, default=UNKNOWN))
            except (omegaconf.errors.OmegaConfBaseException, RecursionError):
                found[key] = UNKNOWN
    return found


def _nest(texts: dict[str, str]) -> dict[str, Any]:
    """Of the keys that are references, or that one could name."""
    names = set(re.findall(r"\w+", " ".join(text for text in texts.values() if "${" in text)))
    nested: dict[str, Any] = {}
    for key, text in texts.items():
        *sections, leaf = key.split(".")
        if leaf in names or "${" in text:
            place = nested
            for section in sections:
                if not isinstance(place.get(section), dict):
                    place[section] = {}
                place = place[section]
            is_usable = text != "???" and ("${" not in text or RESOLVABLE.fullmatch(text))
            place[leaf] = text if is_usable else "${unknown:}"  # a resolver that does not exist
    return nested
