"""Importing this package cures the installed Megatron-Core, NeMo and PyTorch."""

from .engine import bypasses as _bypasses
from .engine import hooks as _hooks
from .engine import settings as _settings
from .engine import startup as _startup
from .engine.ranks import check_ranks
from .engine.states import status
from .fixes import find as _find_fixes
from .version import __version__ as __version__

__all__ = ["check_ranks", "status"]

_own_targets = [_startup.TARGET, _bypasses.TARGET]
if _settings.is_set(_settings.RECORD):
    from .record.wrappers import TARGETS as _RECORDING

    _own_targets += _RECORDING
if _settings.is_set(_settings.COMPARABLE):
    from .record import same_start as _same_start

    _own_targets += _same_start.start()
_hooks.install(_find_fixes(), _own_targets)
