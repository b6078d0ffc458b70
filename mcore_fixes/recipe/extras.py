"""The parsers that only the `audit` extra installs."""

from __future__ import annotations

import importlib
from types import ModuleType

from .settings import Unreadable


def load_extra(module: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Unreadable(
            f"{purpose} needs {module}. Install it with: pip install 'mcore-fixes[audit]'"
        ) from error
