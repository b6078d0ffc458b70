"""Muon splits the QKV weight of a gated attention in the wrong places.

It orthogonalises the query's, the key's and the value's rows apart. With an output gate each query
group also has the gate's rows, which the split does not know. We add them to it.
"""

from __future__ import annotations

from typing import Any

from ...engine.gate import never_raises, should_fix
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .._optimizers import GET_PARAM_GROUPS, find_chunks
from .._upstream import MEGATRON_LM

ID = "muon-gated-qkv"
OPTIMIZERS = "megatron.core.optimizer"
HAS_GATE = "_mcore_fixes_has_output_gate"  # a QKV weight's attribute
MESSAGE = (
    "Muon would split the QKV weight as if attention had no output gate, and so orthogonalise a "
    "mixture of rows. The fix gives the gate's rows a part of their own."
)


def wrap_param_groups(original: Function) -> Function:
    """Muon gets only the parameters, and no config."""

    def _get_param_groups(*args: Any, **kwargs: Any) -> Any:
        for chunk in find_chunks(args, kwargs):
            if getattr(getattr(chunk, "config", None), "attention_output_gate", False):
                for name, parameter in chunk.named_parameters():
                    vars(parameter).update({HAS_GATE: True} if "linear_qkv" in name else {})
        return original(*args, **kwargs)

    return _get_param_groups


def wrap_muon(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if _lacks_the_gate(self) and should_fix(ID, MESSAGE):
            query, key, value = self.qkv_split_shapes
            self.qkv_split_shapes = [query, query, key, value]

    return __init__


@never_raises(ID)
def _lacks_the_gate(muon: Any) -> bool:
    if not muon.split_qkv or len(muon.qkv_split_shapes or ()) != 3:
        return False
    return any(hasattr(each, HAS_GATE) for group in muon.param_groups for each in group["params"])


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="Muon orthogonalises mixed rows of the QKV weight if attention has an output gate",
    example="With heads of 2 channels and a gate, each query group is split into 2, 2 and 2 rows. "
    "It should be split into 2, 2, 2 and 2.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.16", fixed_in="0.19")},
    triggers=[
        When("attention_output_gate", only_if="the optimizer is Muon, with its QKV split on")
    ],
    targets=[
        Target(wrap_param_groups, GET_PARAM_GROUPS),
        Target(
            wrap_muon,
            f"{OPTIMIZERS}.muon:TensorParallelMuon.__init__(self)",
            f"{OPTIMIZERS}.emerging_optimizers:TensorParallelMuon.__init__(self)",
            optional=True,  # a trainer imports these only if it uses Muon
        ),
    ],
    report=f"{MEGATRON_LM}/issues/4728",
)
