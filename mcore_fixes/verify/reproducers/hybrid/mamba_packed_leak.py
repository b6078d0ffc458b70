"""Runs a packed row through the mixer, with a scan that counts tokens in place of the kernel."""

from __future__ import annotations

import importlib

import torch
from torch import Tensor

from .... import projects
from ....fixes.hybrid.mamba_packed_leak import MIXER_MODULE
from .. import Absent, _models
from .._common import on_device, plain

RANKS = 1
RIGHT = 7

if not projects.has_module("megatron.core.ssm.gated_delta_net"):  # which came in the same release
    raise Absent("This release's Mamba layers take no packed rows.")
mamba = importlib.import_module(MIXER_MODULE)


def _count_tokens(
    zxBCdt: Tensor, *others: object, seq_idx: Tensor | None, **more: object
) -> Tensor:
    document = torch.zeros_like(zxBCdt[0, :, 0]) if seq_idx is None else seq_idx[0]
    in_state = (document[:, None] == document).tril().sum(1)
    return in_state.view(1, -1, 1).float()


def run() -> object:
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.tensor_parallel import ColumnParallelLinear

    vars(mamba).update(
        HAVE_MAMBA_SSM=True,
        mamba_split_conv1d_scan_combined=_count_tokens,
        _check_mamba_sequence_packing_support=lambda **unused: (True, None),
    )
    config = _models.start(mamba_state_dim=2, mamba_head_dim=2, mamba_num_groups=1)
    mixer = mamba.MambaMixer(
        config,
        mamba.MambaMixerSubmodules(in_proj=ColumnParallelLinear, out_proj=torch.nn.Identity),
        config.hidden_size,
        rmsnorm=False,
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    )
    packing = PackedSeqParams(qkv_format="thd", cu_seqlens_q=on_device([0, 5, 12]).int())
    return plain(mixer._ssm_training(on_device([[[0]]] * 12), packing)[-1, 0, 0])
