"""Importing this package cures the installed Megatron-Core, NeMo and PyTorch."""

from .engine import hooks as _hooks
from .engine.hooks import status
from .engine.ranks import check_ranks
from .fixes import find as _find_fixes

__all__ = ["check_ranks", "status"]
__version__ = "0.2.0"

_hooks.install(_find_fixes())
