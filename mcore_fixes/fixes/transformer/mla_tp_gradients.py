"""Multi-latent attention gets wrong gradients at TP>1.

All heads share one rotary key, so its gradient is a sum over the ranks. Only a duplicated down
projection with sequence parallelism takes that sum. We look in the graph that the layers have
built whether it is there, and add it if not. Also, `q_layernorm`'s gradient is summed over TP by
its name, though without sequence parallelism MLA's is whole already. We hide it from that sum.
"""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any

from ...engine.gate import acts, inspection
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import MEGATRON_LM

ID = "mla-tp-gradients"
FINALIZE = "megatron.core.distributed.finalize_model_grads"
IS_SUMMED = "_mcore_fixes_rotary_key_is_summed"
SUMS = ("CopyToModelParallelRegion", "GatherFromSequenceParallelRegion", "AllReduce")
MOST_NODES = 500
CURING_MARKS = ("average_gradients_across_tp_domain", "grad_is_whole_on_each_tp_rank")


def wrap_projections(original: Function) -> Function:
    def get_tensors(self: Any, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = original(self, hidden_states, *args, **kwargs)
        found = _split_without_sum(self, hidden_states, outputs)
        if found and acts(ID, "the rotary key's gradient was not summed over TP; summed it"):
            found[0].register_prehook(partial(_summed, found[1]))
        return outputs

    return get_tensors


@inspection(ID)
def _split_without_sum(attention: Any, hidden_states: Any, outputs: Any) -> Any:
    """The graph's node that splits off the rotary key, and the group to sum over."""

    from megatron.core import parallel_state

    config = attention.config
    if config.tensor_model_parallel_size == 1 or getattr(attention, IS_SUMMED, False):
        return None
    nodes = [outputs[1].grad_fn] if outputs[1].grad_fn else []
    users: dict[Any, list[Any]] = {}  # of each output of each node
    for node in nodes:  # grows, from the key back to the layer's input
        for edge in node.next_functions:
            users.setdefault(edge, []).append(node)
            if edge[0] not in (None, hidden_states.grad_fn, *nodes) and len(nodes) < MOST_NODES:
                nodes.append(edge[0])
    sizes = (config.kv_lora_rank, config.qk_pos_emb_head_dim)
    splits = (node for node in nodes if tuple(getattr(node, "_saved_split_sizes", ())) == sizes)
    split = next((node for node in splits if (node, 1) in users), None)
    if split is None:
        return None
    after = list(users[split, 1])
    for node in after:  # grows, as far as the key
        if any(name in node.name() for name in SUMS):
            setattr(attention, IS_SUMMED, True)
            return None
        after += [user for index in (0, 1) for user in users.get((node, index), ())]
    group = getattr(attention, "tp_group", None)
    return split, group or parallel_state.get_tensor_model_parallel_group()


def _summed(group: Any, gradients: Any) -> Any:
    import torch

    of_latent, of_key = gradients
    of_key = of_key.clone(memory_format=torch.contiguous_format)
    torch.distributed.all_reduce(of_key, group=group)
    return of_latent, of_key


def wrap_norm_sums(original: Function) -> Function:
    def all_reduce(model: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        others = _without_whole_norms(model, config)
        if others and acts(ID, "q_layernorm's whole gradient was to be summed again; stopped that"):
            model = others
        return original(model, config, *args, **kwargs)

    return all_reduce


@inspection(ID)
def _without_whole_norms(model: Any, config: Any) -> Any:
    """Stand-ins for the chunks, with all their other parameters."""
    is_mla = getattr(config, "multi_latent_attention", False) and config.qk_layernorm
    if not is_mla or config.sequence_parallel or config.tensor_model_parallel_size == 1:
        return None
    attentions = (m for chunk in model for m in chunk.modules() if hasattr(m, "kv_layernorm"))
    norms = (m.q_layernorm for m in attentions if hasattr(m, "q_layernorm"))
    whole = {
        p
        for norm in norms
        for p in norm.parameters()
        if p.requires_grad and not any(getattr(p, mark, False) for mark in CURING_MARKS)
    }
    return whole and [
        SimpleNamespace(
            ddp_config=getattr(chunk, "ddp_config", None),
            named_parameters=[
                each for each in chunk.named_parameters() if each[1] not in whole
            ].copy,
        )
        for chunk in model
    ]


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="Multi-latent attention gets wrong gradients at TP>1",
    example="At TP=2, the gradient of the rotary key's projection is 0.5 of the sum over all "
    "heads. It should be equal.",
    checkpoints="Existing checkpoints still load, but hold weights trained with this bug. "
    "Without sequence parallelism, the TP ranks' replicas of a duplicated down projection "
    "drifted apart, and a checkpoint keeps only the first rank's.",
    affected={"megatron-core": Releases("0.11")},
    requires="multi_latent_attention and tensor_model_parallel_size > 1",
    triggers=[
        When("not sequence_parallel"),
        When("transformer_impl == 'local'"),
        When(releases=Releases(fixed_in="0.14")),
    ],
    targets=[
        Target(
            wrap_projections,
            "megatron.core.transformer.multi_latent_attention:"
            "MLASelfAttention.get_query_key_value_tensors(self, hidden_states)",
        ),
        Target(
            wrap_norm_sums,
            f"{FINALIZE}:_allreduce_non_tensor_model_parallel_grads(model, config)",
            f"{FINALIZE}:_allreduce_layernorm_grads(model, config)",
        ),
    ],
    report=f"{MEGATRON_LM}/issues/1699",
    limit="The experimental absorbed MLA is not cured.",
)
