"""Compares the master weights that a fully reshardable checkpoint would get with the model's."""

from __future__ import annotations

from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from .. import Absent, _models, _optimizers

RANKS = 2
RIGHT = "3 of 3 intact"

if not hasattr(DistributedOptimizer, "sharded_param_state_fully_reshardable"):
    raise Absent("This release has no fully reshardable format.")


def run() -> object:
    weights, optimizer = _optimizers.build(
        _models.start(), [192] * 3, sharded=True, lr=0, overlap_grad_reduce=True, bucket_size=192
    )
    _optimizers.step(optimizer)
    model = {str(i): ShardedTensor.from_rank_offsets(str(i), w) for i, w in enumerate(weights)}
    metadata = {"distrib_optim_sharding_type": "fully_reshardable"}
    state = optimizer.sharded_state_dict(model, metadata=metadata)["param_state"]
    saved = [each["param"] for each in state.values()]
    intact = [s for s in saved if s.data.equal(model[s.key.rpartition(".")[2]].data.cpu())]
    return f"{len(intact)} of 3 intact"
