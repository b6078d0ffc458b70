"""Builds the optimizer of a pipeline's last stage, which has MTP and learned positions."""

from __future__ import annotations

from megatron.core import distributed, optimizer

from .... import projects
from ....standins import transformer_engine as te_on_cpu
from .. import Absent, _models, _mtp

RANKS = 1
RIGHT = "stops"

if not projects.has_module(_mtp.NAME):
    raise Absent("This release has no multi-token prediction.")


def run() -> object:
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs

    te_on_cpu.name_missing_classes()
    config = _models.start(mtp_num_layers=1)
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=False)
    mtp_spec = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, use_transformer_engine=False)
    stage = GPTModel(config, spec, 8, 8, pre_process=False, mtp_block_spec=mtp_spec).cuda()
    model = distributed.DistributedDataParallel(
        config, distributed.DistributedDataParallelConfig(), stage
    )
    try:
        optimizer.get_megatron_optimizer(optimizer.OptimizerConfig(lr=0), [model])
    except ValueError as error:
        if "learned position" not in str(error):
            raise
        return "stops"
    return "trains two tables"
