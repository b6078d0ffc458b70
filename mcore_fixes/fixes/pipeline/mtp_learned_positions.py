"""At PP>1, MTP's stage has a table of learned positions that is never tied to the first stage's.

The two start apart and get different gradients, while a checkpoint has one key for both. Nothing
says which of them an existing run means, so we stop such a job as its optimizer is built.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._optimizers import GET_PARAM_GROUPS, find_chunks

if TYPE_CHECKING:
    from torch.nn import Module

ID = "mtp-learned-positions"
MESSAGE = (
    "MTP with learned position embeddings is not supported at PP>1: its stage would train a table "
    "of positions of its own. The fix stops the job. Use RoPE or PP=1, or freeze the table after "
    f"loading it. To go on with two tables, set MCORE_FIXES_DISABLE={ID}."
)


def wrap(original: Function) -> Function:
    def _get_param_groups(*args: Any, **kwargs: Any) -> Any:
        if any(map(_trains_a_second_table, find_chunks(args, kwargs))) and should_fix(ID, MESSAGE):
            raise ValueError(f"mcore-fixes: {MESSAGE}")
        return original(*args, **kwargs)

    return _get_param_groups


@never_raises(ID)
def _trains_a_second_table(chunk: Module) -> bool:
    return any(
        parameter.requires_grad
        for model in chunk.modules()
        if vars(model).get("mtp_process") and not vars(model).get("pre_process", True)
        for name, parameter in model.named_parameters()
        if name == "embedding.position_embeddings.weight"
    )


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="With MTP at PP>1, two copies of the learned position embeddings drift apart",
    example="At PP=2, MTP's stage trains a table of its own. The job should stop.",
    checkpoints="Existing checkpoints still load, but hold only one of the two tables.",
    affected={"megatron-core": Releases("0.12")},
    triggers=[
        When(
            "mtp_num_layers and pipeline_model_parallel_size > 1 and "
            "position_embedding_type == 'learned_absolute'"
        )
    ],
    check_finds=("gradient", "replicas"),
    targets=[Target(wrap, GET_PARAM_GROUPS)],
    every_rank=False,
)
