"""Importing this package cures the installed Megatron-Core, NeMo and PyTorch."""

from . import hooks as _hooks
from .fixes import FIXES as _FIXES
from .hooks import status
from .ranks import check_ranks

__all__ = ["check_ranks", "status"]
__version__ = "0.1.0"

_hooks.install(_FIXES)
