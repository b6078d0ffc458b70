"""Importing a part of a large trainer without the rest."""

import importlib.util
import sys


def skip_init_files(*packages):
    """Their `__init__.py` would import every model family, with dependencies that we never use."""
    for name in packages:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, sys.modules[name])
