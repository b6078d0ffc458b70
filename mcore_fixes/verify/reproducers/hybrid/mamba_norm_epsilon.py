"""Builds a Mamba layer with a separate norm and no mixer, and gives that norm a small input."""

from __future__ import annotations

import importlib
from types import SimpleNamespace

import torch

from .... import projects
from .. import Absent, _models
from .._common import on_device, parameters_of, plain

NAME = "megatron.core.ssm.mamba_layer"
if not projects.has_module(NAME):
    raise Absent("This release has no Mamba layers.")

RANKS = 1
RIGHT = 0.707  # 0.001 / sqrt(0.001 ** 2 + 1e-6)


class Norm(torch.nn.LayerNorm):
    """It has the arguments of Megatron's norms."""

    def __init__(self, config: object, hidden_size: int, eps: float = 1e-5) -> None:
        super().__init__(hidden_size, eps)


def run() -> object:
    module = importlib.import_module(NAME)
    config = _models.start(layernorm_epsilon=1e-6)
    names = parameters_of(module.MambaLayer.__init__, "__init__")
    unused = {"pg_collection", "model_comm_pgs", "mamba_ssm_ngroups"} & names.keys()
    others = dict.fromkeys(unused, SimpleNamespace(tp=None))
    layer = module.MambaLayer(config, module.MambaLayerSubmodules(norm=Norm), **others).cuda()
    return plain(layer.norm(on_device([0.001, -0.001] * 2))[0])
