"""Megatron's Muon, on the releases of emerging-optimizers that have been published."""

from __future__ import annotations

import importlib.util
import inspect
from typing import Any

from megatron.core import optimizer

from .... import projects
from .. import Unchecked


def require() -> None:
    if importlib.util.find_spec("emerging_optimizers") is None:
        raise Unchecked("Muon needs the package emerging-optimizers, which is not installed.")
    if not getattr(optimizer, "HAVE_EMERGING_OPTIMIZERS", True):
        raise Unchecked("This release's Muon needs another release of emerging-optimizers.")


def build(model: Any, **fields: Any) -> Any:
    from megatron.core.optimizer import muon

    if projects.minor(str(projects.version("megatron-core"))) == (0, 16):
        _take_the_older_names(muon)
    settings = optimizer.OptimizerConfig(optimizer="muon", bf16=True, **fields)
    return muon.get_megatron_muon_optimizer(settings, [model])


def _take_the_older_names(muon: Any) -> None:
    """0.16 was written for a release of emerging-optimizers that said `use_nesterov` and `mode`."""
    base, iterate = muon.OrthogonalizedOptimizer, muon.newton_schulz_tp
    if "nesterov" in inspect.signature(base.__init__).parameters:
        init = base.__init__
        base.__init__ = lambda *args, use_nesterov, **more: init(
            *args, nesterov=use_nesterov, **more
        )
        muon.newton_schulz_tp = lambda *args, mode, **more: iterate(*args, tp_mode=mode, **more)
