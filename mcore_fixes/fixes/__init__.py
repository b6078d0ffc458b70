"""Every fix, found by its place: `AREA/NAME.py` has the declaration, `FIX`, and the wrappers.

An area's docstring is its title. None of these modules imports a framework until it is called.
"""

from __future__ import annotations

import importlib
import pkgutil

from ..fix import Fix


def find() -> list[Fix]:
    found = []
    for area in (each.name for each in pkgutil.iter_modules(__path__) if each.ispkg):
        package = importlib.import_module(f"{__name__}.{area}")
        for module in pkgutil.iter_modules(package.__path__):
            if not module.name.startswith("_"):
                fix = importlib.import_module(f"{package.__name__}.{module.name}").FIX
                fix.area = area
                found.append(fix)
    return found
