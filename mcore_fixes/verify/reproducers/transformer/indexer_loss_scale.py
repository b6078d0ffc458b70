"""Runs four microbatches through the schedule, each with an indexer's loss whose gradient is 1."""

from __future__ import annotations

import importlib
from types import SimpleNamespace

from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import get_forward_backward_func

from .... import projects
from ....fixes.transformer.indexer_loss_scale import DSA
from .. import Absent, _models
from .._common import ignore_input_tensor, on_device, plain

if not projects.has_module(DSA):
    raise Absent("This release has no sparse attention.")

RANKS = 1
RIGHT = 1


def run() -> object:
    scaler = importlib.import_module(DSA).DSAIndexerLossAutoScaler
    config = _models.start()
    vars(config).update(experimental_attention_variant="dsa", dsa_indexer_loss_coeff=1.0)
    weight, hidden = on_device(1).requires_grad_(), on_device([1]).requires_grad_()
    model = SimpleNamespace(config=config, model_type=ModelType.encoder_or_decoder)
    model.set_input_tensor = ignore_input_tensor

    def forward_step(data: object, model: object) -> object:
        return scaler.apply(hidden * 1, weight * 1), lambda output: (output.sum(), {})

    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=None,
        model=model,
        num_microbatches=4,
        seq_length=1,
        micro_batch_size=1,
    )
    return plain(weight.grad)
