"""Importing this package cures the installed Megatron-Core, NeMo and PyTorch."""

from .engine import bypasses as _bypasses
from .engine import hooks as _hooks
from .engine import startup as _startup
from .engine.ranks import check_ranks
from .engine.states import status
from .fixes import find as _find_fixes
from .version import __version__ as __version__

__all__ = ["check_ranks", "status"]

_hooks.install(_find_fixes(), [_startup.TARGET, _bypasses.TARGET])
