"""Every fix, found by its place: `AREA/NAME.py` has the declaration, `FIX`, and the wrappers.

An area's docstring is its title. None of these modules imports a framework until it is called.
"""

from __future__ import annotations

import importlib
import os

from ..fix import Fix


def find() -> list[Fix]:
    found = []
    for area in _public_names(__path__[0]):
        for name in _public_names(os.path.join(__path__[0], area)):
            fix = importlib.import_module(f"{__name__}.{area}.{name}").FIX
            fix.area = area
            found.append(fix)
    return found


def _public_names(folder: str) -> list[str]:
    names = {os.path.splitext(entry)[0] for entry in os.listdir(folder)}
    return sorted(name for name in names if name.isidentifier() and not name.startswith("_"))
