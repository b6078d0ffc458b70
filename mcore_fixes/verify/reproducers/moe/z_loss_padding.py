"""Attaches the z loss on two CP ranks, with 3 real tokens and with 1."""

from __future__ import annotations

import math

import torch
import torch.distributed as dist

from .. import _models
from .._common import on_device, plain
from . import _model

_model.require_padding_mask()

RANKS = 2
RIGHT = 1


def run() -> object:
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer.moe.router import TopKRouter

    config = _models.start(cp=2, num_moe_experts=2, moe_z_loss_coeff=1)
    router = TopKRouter(config, ProcessGroupCollection.use_mpu_process_groups())
    router.set_layer_number(1)
    logits = on_device([[0, 0]] * 3).requires_grad_()
    is_padding = on_device([0, dist.get_rank(), dist.get_rank()]).bool()
    attached = router.apply_z_loss(logits, padding_mask=is_padding)
    [gradient] = torch.autograd.grad(0 * attached.sum(), logits)
    # The mean over 4 tokens of log(2) squared gives each logit log(2) / 4.
    return plain(gradient[0, 0] / (math.log(2) / 4)) if dist.get_rank() else None
