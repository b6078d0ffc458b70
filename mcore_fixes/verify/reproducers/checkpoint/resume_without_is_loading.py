"""Loads a trained optimizer's step count, with what a new optimizer asks a checkpoint for."""

from __future__ import annotations

from unittest import mock

import torch

from megatron.core.optimizer import distrib_optimizer

from .. import Absent, _models, _optimizers

if not hasattr(distrib_optimizer.DistributedOptimizer, "get_parameter_state_dp_reshardable"):
    raise Absent("This release has no dp_reshardable format.")

RANKS = 1
RIGHT = "refused"


def run() -> object:
    config = _models.start()
    chains = [_optimizers.build(config, [2, 2], sharded=True).optimizer for _ in range(2)]
    trained, new = (chain.chained_optimizers[0] for chain in chains)
    for _ in range(3):
        _optimizers.step(trained)
    state = {**trained.state_dict(), "param_state_sharding_type": "dp_reshardable"}
    state["param_state"] = new.get_parameter_state_dp_reshardable()
    for buckets in state["param_state"][0].values():
        for of_a_parameter in buckets[0]:
            of_a_parameter["padding"] = False
    try:
        # As with their Adam, whose step count is not among a parameter's state.
        with torch.no_grad(), mock.patch.object(distrib_optimizer, "HAVE_APEX_OR_TE", True):
            new.load_state_dict(state)
    except ValueError as error:
        if "is_loading" not in str(error):
            raise
        return "refused"
    return "accepted"
