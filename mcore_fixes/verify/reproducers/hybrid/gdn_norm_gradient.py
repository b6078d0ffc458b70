"""Gives the output norm of a GatedDeltaNet a gradient on each TP rank, and finalizes them."""

from __future__ import annotations

import importlib
import sys

import torch
import torch.distributed as dist

from megatron.core import distributed

from .... import projects
from ....fixes.hybrid.gdn_norm_gradient import LAYERS_MODULE
from .. import Absent, _models
from .._common import plain

RANKS = 2
RIGHT = 7

if not projects.has_module(LAYERS_MODULE):
    raise Absent("This release has no GatedDeltaNet.")
gdn = importlib.import_module(LAYERS_MODULE)


class Norm(torch.nn.RMSNorm):
    def __init__(self, hidden_size: int, **unused: object) -> None:
        super().__init__(hidden_size)


def run() -> object:
    from megatron.core.process_groups_config import ProcessGroupCollection

    for name in [name for name in sys.modules if name.startswith(LAYERS_MODULE)]:
        vars(sys.modules[name]).update(HAVE_FLA=True)  # none of its kernels runs here
    sizes = ["key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads"]
    config = _models.start(
        tp=2,
        activation_func=torch.nn.functional.silu,
        **{f"linear_{size}": 2 for size in sizes},
    )
    config.deterministic_mode = True
    config.gdn_kernel_backend = "torch"
    layer = gdn.GatedDeltaNet(
        config,
        gdn.GatedDeltaNetSubmodules(out_norm=Norm),
        layer_number=1,
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    )
    ddp_config = distributed.DistributedDataParallelConfig()
    model = distributed.DistributedDataParallel(config, ddp_config, layer.cuda())
    layer.out_norm.weight.main_grad.fill_(3 + dist.get_rank())
    distributed.finalize_model_grads([model])
    return plain(layer.out_norm.weight.main_grad[0])
