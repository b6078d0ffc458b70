"""All heads share one rotary key, `k_pos_emb`, so its gradient needs an all-reduce over TP.

Only a duplicated down projection with sequence parallelism has one. `k_pos_emb` is a local variable
that no wrapper can reach, so we find the autograd node that made it. The graph also
shows whether a backport or a trainer has added the all-reduce already. A trainer's hook is not in
the graph, so we sum as late as we can, at the down projection, and only if the ranks still differ.
"""

from __future__ import annotations

from collections import defaultdict, deque
from typing import TYPE_CHECKING, Any, Dict, List, Tuple

from ....engine.gate import (
    is_on,
    never_raises,
    note_entered,
    should_fix,
    should_fix_uncounted,
    warn_skipped,
)
from ....fix import Function
from ... import _summing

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
    "has only its own heads' part. The fix sums it, unless the trainer does."
)
NOT_FOUND = (
    "The fix cannot find where MLA splits off its rotary key, so that key's gradient may be wrong "
    "at TP>1. If you compile this method before importing mcore_fixes, import mcore_fixes first."
)
IS_RIGHT = "_mcore_fixes_rotary_key_is_all_reduced"  # the attention's attribute
ALL_REDUCING_NODES = ("CopyToModelParallelRegion", "GatherFromSequenceParallelRegion", "AllReduce")
PROJECTING_NODES = ("Linear", "MmBackward", "mmBackward", "GatherFromModelParallelRegion")
KEY_OUTPUT = 1  # the split gives (kv_compressed, k_pos_emb)
MOST_NODES = 500


class LateSum:
    """The hooks of one backward pass through one layer, in the order in which they run."""

    def __init__(self, tp_group: ProcessGroup, width: int) -> None:
        self.tp_group = tp_group
        self.width = width  # the rotary columns are the last ones, in the key and in the projection
        self.of_own_heads: Tensor | None = None
        self.at_the_split: Tensor | None = None

    def note_key(self, gradient: Tensor) -> None:
        self.of_own_heads = gradient[..., : -self.width].flatten(0, -2).sum(0)

    def note_split(self, gradients: tuple[Tensor, Tensor]) -> None:
        self.at_the_split = gradients[KEY_OUTPUT]

    def sum_last_columns(self, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        import torch

        gradient, *others = gradients
        if gradient is None or self.of_own_heads is None or self.at_the_split is None:
            return gradients
        own = gradient[..., -self.width :].flatten()
        rows = _summing.gather(torch.cat([own, self.of_own_heads.to(own.dtype)]), self.tp_group)
        shared, of_heads = rows[:, : len(own)], rows[:, len(own) :]
        # Under a loss such as key.sum(), all heads get the same gradient without any all-reduce.
        is_telling = ~_summing.are_equal(of_heads) | (own != self.at_the_split.flatten()).any()
        right = torch.where(_summing.are_equal(shared) & is_telling, own, shared.sum(0))
        columns = gradient[..., : -self.width], right.view(*gradient.shape[:-1], self.width)
        return (torch.cat(columns, dim=-1), *others)


def wrap(original: Function) -> Function:
    import torch

    def call_and_hook(self: MLASelfAttention, hidden_states: Tensor, *args: Any, **kw: Any) -> Any:
        outputs = original(self, hidden_states, *args, **kw)
        split = _find_split_without_all_reduce(self, hidden_states, outputs)
        if split is None:
            return outputs
        projections = _find_projections(self, split, stop_at=hidden_states.grad_fn)
        if projections and should_fix(ID, MESSAGE):
            late_sum = LateSum(_get_tp_group(self), self.config.qk_pos_emb_head_dim)
            outputs[1].register_hook(late_sum.note_key)
            split.register_prehook(late_sum.note_split)
            for projection in projections:
                projection.register_prehook(late_sum.sum_last_columns)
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
            warn_skipped(ID, NOT_FOUND)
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


def _find_projections(attention: MLASelfAttention, split: Node, stop_at: Node | None) -> list[Node]:
    """The last nodes that get the whole gradient of the split's input. LoRA makes it two.

    There are none if an all-reduce lies on the way to them.
    """
    [(nearest, _)] = split.next_functions
    found, waiting = [], [nearest]
    while waiting:
        node = waiting.pop()
        if node is None or node in found:
            continue
        if any(name in node.name() for name in ALL_REDUCING_NODES):
            setattr(attention, IS_RIGHT, True)
            return []
        if any(name in node.name() for name in PROJECTING_NODES):
            found.append(node)
        elif node is stop_at or not node.next_functions:  # it is a projection that we do not know
            return [nearest] if nearest else []
        else:
            waiting += [producer for producer, _ in node.next_functions]
    return found
