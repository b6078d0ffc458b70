"""Muon takes the weight of a duplicated linear layer for a shard, and shrinks its update.

Transformer Engine gives every linear weight a `partition_dim`. Muon then stacks the TP ranks'
copies of one gradient, and orthogonalises that. We take the attribute's value back.
"""

from __future__ import annotations

from typing import Any

from ...engine.gate import never_raises, should_fix
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .duplicated_linear_norm import IS_DUPLICATED

ID = "muon-duplicated-linear"
OPTIMIZERS = "megatron.core.optimizer"
MESSAGE = (
    "Muon would take the TP ranks' copies of a duplicated layer's weight for shards of a larger "
    "matrix. The fix has it orthogonalise that weight alone."
)


def wrap(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        weights = _find_false_shards(self)
        if weights and should_fix(ID, MESSAGE):
            for weight in weights:
                weight.partition_dim = -1  # the optimizer's fp32 copy takes it over

    return __init__


@never_raises(ID)
def _find_false_shards(muon: Any) -> list[Any]:
    mode = getattr(muon, "tp_mode", None) or muon.mode  # its name up to 0.17
    if mode == "blockwise" or type(muon).__name__ == "LayerShardedMuon":
        return []
    if muon.pg_collection and muon.pg_collection.tp.size() == 1:
        return []
    weights = (each for group in muon.param_groups for each in group["params"])
    duplicated = (each for each in weights if getattr(each, IS_DUPLICATED, False))
    return [each for each in duplicated if getattr(each, "partition_dim", -1) != -1]


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="At TP>1, Muon's updates of MLA's down projections are too small",
    example="At TP=2, the update of a duplicated layer is 0.7 times that on one rank. It should be "
    "1.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.16")},
    requires="'muon' in optimizer and tensor_model_parallel_size > 1 and "
    "transformer_impl != 'local'",
    triggers=[
        When(
            "multi_latent_attention or moe_latent_size",
            only_if="--muon-tp-mode is duplicated, which is the default from 0.20, distributed or "
            "auto",
        )
    ],
    needs=("duplicated-linear-norm",),
    patch_needs=("duplicated-linear-norm",),
    check_finds=("update",),
    targets=[
        Target(
            wrap,
            f"{OPTIMIZERS}.muon:TensorParallelMuon.__init__(self)",
            f"{OPTIMIZERS}.emerging_optimizers:TensorParallelMuon.__init__(self)",
            optional=True,  # a trainer imports these only if it uses Muon
        )
    ],
    only_with="transformer-engine",
)
