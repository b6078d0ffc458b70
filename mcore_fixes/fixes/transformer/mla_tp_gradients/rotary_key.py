"""All heads share one rotary key, `k_pos_emb`, so its gradient needs an all-reduce over TP.

Only a duplicated down projection with sequence parallelism has one. `k_pos_emb` is a local variable
that no wrapper can reach, so we find the autograd node that made it, and hook that. The graph also
shows whether a backport or a trainer has added the all-reduce already.
"""

from __future__ import annotations

from collections import defaultdict, deque
from functools import partial
from typing import TYPE_CHECKING, Any, Dict, List, Tuple

from ....engine.gate import (
    is_on,
    never_raises,
    note_entered,
    should_fix,
    should_fix_uncounted,
    warn_left_alone,
)
from ....fix import Function

if TYPE_CHECKING:
    from torch import Tensor
    from torch.autograd.graph import Node
    from torch.distributed import ProcessGroup

    from megatron.core.transformer.multi_latent_attention import MLASelfAttention

    # By a node and the number of one of its outputs: the nodes that take that output.
    Consumers = Dict[Tuple[Node, int], List[Node]]

ID = "mla-tp-gradients"
MESSAGE = (
    "Megatron does not all-reduce the gradient of MLA's shared rotary key over TP, so each rank "
    "has only its own heads' part. The fix adds that all-reduce."
)
NOT_FOUND = (
    "The fix cannot find where MLA splits off its rotary key, so that key's gradient may be wrong "
    "at TP>1. If you compile this method before importing mcore_fixes, import mcore_fixes first."
)
IS_RIGHT = "_mcore_fixes_rotary_key_is_all_reduced"  # the attention's attribute
ALL_REDUCING_NODES = ("CopyToModelParallelRegion", "GatherFromSequenceParallelRegion", "AllReduce")
KEY_OUTPUT = 1  # the split gives (kv_compressed, k_pos_emb)
MOST_NODES = 500


def wrap(original: Function) -> Function:
    import torch

    def call_and_hook(self: MLASelfAttention, hidden_states: Tensor, *args: Any, **kw: Any) -> Any:
        outputs = original(self, hidden_states, *args, **kw)
        split = _find_split_without_all_reduce(self, hidden_states, outputs)
        if split is not None and should_fix(ID, MESSAGE):
            split.register_prehook(partial(_all_reduce_key_gradient, _get_tp_group(self)))
        return outputs

    # A compiled graph is a single autograd node, with nothing in it to hook.
    call_and_hook_eagerly = torch.compiler.disable(call_and_hook)

    def get_query_key_value_tensors(self: MLASelfAttention, *args: Any, **kwargs: Any) -> Any:
        note_entered(__name__)
        if not _may_lack_all_reduce(self):
            return original(self, *args, **kwargs)
        if not is_on(ID) and torch.compiler.is_compiling():  # running eagerly could change bits
            should_fix_uncounted(ID)
            return original(self, *args, **kwargs)
        return call_and_hook_eagerly(self, *args, **kwargs)

    return get_query_key_value_tensors


@never_raises(ID)
def _may_lack_all_reduce(attention: MLASelfAttention) -> bool:
    import torch

    config = attention.config
    if config.tensor_model_parallel_size == 1 or not torch.is_grad_enabled():
        return False
    if getattr(attention, IS_RIGHT, False):
        return False
    weight = getattr(getattr(attention, "linear_kv_down_proj", None), "weight", None)
    width = config.kv_lora_rank + config.qk_pos_emb_head_dim
    is_duplicated = weight is not None and len(weight) == width
    return not (is_duplicated and config.sequence_parallel)


def _get_tp_group(attention: MLASelfAttention) -> ProcessGroup:
    from megatron.core import parallel_state

    group: ProcessGroup | None = getattr(attention, "tp_group", None)
    return group or parallel_state.get_tensor_model_parallel_group()


@never_raises(ID)
def _find_split_without_all_reduce(
    attention: MLASelfAttention, hidden_states: Tensor, outputs: tuple[Tensor, ...]
) -> Node | None:
    _, key, *_ = outputs
    if key.grad_fn is None or _get_tp_group(attention).size() == 1:
        return None
    consumers = _map_graph(key.grad_fn, stop_at=hidden_states.grad_fn)
    sizes = (attention.config.kv_lora_rank, attention.config.qk_pos_emb_head_dim)
    splits = [
        node
        for node, output in consumers
        if output == KEY_OUTPUT and tuple(getattr(node, "_saved_split_sizes", ())) == sizes
    ]
    if not splits:
        if hidden_states.requires_grad or _trains_down_projection(attention):
            warn_left_alone(ID, NOT_FOUND)
        return None
    if _leads_to_all_reduce(consumers[splits[0], KEY_OUTPUT], consumers):
        setattr(attention, IS_RIGHT, True)
        return None
    return splits[0]


def _trains_down_projection(attention: MLASelfAttention) -> bool:
    return any(p.requires_grad for name, p in attention.named_parameters() if "kv_down" in name)


def _map_graph(last: Node, stop_at: Node | None) -> Consumers:
    """The graph from the key back to the layer's input, nearest nodes first."""
    consumers: Consumers = defaultdict(list)
    queue, seen = deque([last]), {last}
    while queue and len(seen) < MOST_NODES:
        node = queue.popleft()
        for producer, output in node.next_functions:
            if producer is None or producer is stop_at:
                continue
            consumers[producer, output].append(node)
            if producer not in seen:
                seen.add(producer)
                queue.append(producer)
    return dict(consumers)


def _leads_to_all_reduce(nodes: list[Node], consumers: Consumers) -> bool:
    """Whether any of these nodes, or of those between them and the key, all-reduces."""
    if any(name in node.name() for node in nodes for name in ALL_REDUCING_NODES):
        return True
    following = {each for (node, _), users in consumers.items() if node in nodes for each in users}
    return bool(following) and _leads_to_all_reduce(list(following), consumers)


def _all_reduce_key_gradient(
    tp_group: ProcessGroup, gradients: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    import torch

    latent_gradient, key_gradient = gradients
    key_gradient = key_gradient.clone(memory_format=torch.contiguous_format)
    torch.distributed.all_reduce(key_gradient, group=tp_group)
    return latent_gradient, key_gradient
