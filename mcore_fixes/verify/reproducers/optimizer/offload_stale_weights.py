"""Changes the weights after the optimizer was built, as loading does, and takes an empty step."""

from __future__ import annotations

from megatron.core.transformer import TransformerConfig

from .. import _models
from .._common import first_wrong, plain
from . import _offloaded

RANKS = 1
RIGHT = 1


def run() -> object:
    config = _models.start()
    return first_wrong([_fine_tune(config), _resume_from_torch_format(config)], RIGHT)


def _fine_tune(config: TransformerConfig) -> object:
    try:
        weights, optimizer = _offloaded.build(config, is_precision_aware=False)
    except AssertionError:  # with which later releases insist on it
        weights, optimizer = _offloaded.build(config, is_precision_aware=True)
    weights[0].data.fill_(1)
    optimizer.reload_model_params()
    optimizer.step()
    return plain(weights[0][0, 0])


def _resume_from_torch_format(config: TransformerConfig) -> object:
    weights, saved = _offloaded.build(config, is_precision_aware=True)
    for master in saved.optimizer.param_to_inner_param.values():
        master.data.fill_(1)
    saved.step()
    weights, resumed = _offloaded.build(config, is_precision_aware=True)
    weights[0].data.fill_(1)
    resumed.load_state_dict(saved.state_dict())
    resumed.load_parameter_state_from_dp_zero(saved.get_parameter_state_dp_zero())
    resumed.step()
    return plain(weights[0][0, 0])
