"""Observes what each attention and MLP block adds to the residual stream, forward and backward.

A block's output is projected when it is computed, and sketched when its gradient arrives. So it
counts once, whatever is recomputed. A token counts only if it gets a gradient, which tells padding
apart even on a pipeline stage that sees neither the tokens nor the loss mask.

The hooks only read. They add no node to the graph, which would change the order of its sums.
"""

from __future__ import annotations

import re
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import Module

from .files import BACKWARD, EMBEDDING, FORWARD, OUTPUT_LAYER, ROUTING, SHARPNESSES
from .guard import looking
from .tokens import ANGLES, TOTALS, Tokens, project

# Each kind of block, in the order of a layer, with the norm that gets its input.
NORMS = {
    "self_attention": "input_layernorm",
    "cross_attention": "pre_cross_attn_layernorm",
    "mixer": "norm",
    "mlp": "pre_mlp_layernorm",
}
IN_A_STACK = re.compile(r"(.*)(decoder|encoder)\.layers\.\d+")


class Sums:
    """Of one chunk in one step. It holds no module, since tensors' hooks hold it."""

    def __init__(self) -> None:
        self.rows: dict[tuple[str, str], Tensor] = {}  # by the block and the pass
        self.order: dict[str, None] = {}  # the blocks, as the forward pass meets them
        self.routed: dict[str, Tensor] = {}  # each expert's tokens: all, and those that count
        self.sequences: dict[str, Tensor] = {}  # by the block: how many its router has seen

    def add(self, name: str, which_pass: str, row: Tensor) -> None:
        self.rows[name, which_pass] = row + self.rows.get((name, which_pass), 0)

    def list_blocks(self) -> list[tuple[str, str]]:
        """A router comes before its block's output."""
        passes = ROUTING, FORWARD, BACKWARD
        return [(name, each) for name in self.order for each in passes if (name, each) in self.rows]


def make_entries(of_chunks: list[Sums]) -> dict[str, Tensor]:
    entries = {f"routed.{name}": n for sums in of_chunks for name, n in sums.routed.items()}
    for sums in of_chunks:
        entries.update({f"sequences.{name}": n for name, n in sums.sequences.items()})
    rows = [sums.rows[block] for sums in of_chunks for block in sums.list_blocks()]
    if rows:
        sizes = [TOTALS, ANGLES, 2 * ANGLES * len(SHARPNESSES)]
        totals, weighted, waves = torch.stack(rows).split(sizes, 1)
        entries["blocks.totals"] = totals
        entries["blocks.weighted"] = weighted.float()
        entries["blocks.sketch"] = waves.float().view(len(rows), len(SHARPNESSES), -1)
    return entries


class LayerCall:
    """One microbatch in one layer, from its forward pass until its gradients have come."""

    def __init__(self, layer: LayerHooks, tokens: Tokens) -> None:
        self.sums, self.blocks, self.tokens = layer.sums, layer.blocks, tokens
        self.embedding, self.output_layer = layer.embedding, layer.output_layer
        self.outputs: dict[str, list[Tensor]] = {}  # an MLP can be called in chunks
        self.routes: dict[str, list[Tensor]] = {}
        # The stream's gradient before each block, and after the last.
        self.gradients: dict[int, Tensor] = {}

    def watch(self, stream: Tensor, index: int) -> None:
        if stream.requires_grad:
            stream.register_hook(partial(self.take_gradient, index))

    @looking
    def take_gradient(self, index: int, gradient: Tensor | None) -> None:
        if gradient is None or index in self.gradients:
            return
        projected = self.gradients[index] = project(gradient)
        counts = (projected != 0).any(1)
        if index == len(self.blocks) and self.output_layer:
            self._add(self.output_layer, BACKWARD, projected, counts, unit=projected)
        if index > 0:
            self._add_outputs(self.blocks[index - 1], counts)
        if index == 1 and self.embedding:
            self._add_outputs(self.embedding, counts)
        after = self.gradients.get(index + 1)
        if after is not None:
            self._add(self.blocks[index], BACKWARD, projected - after, (after != 0).any(1), after)

    def _add_outputs(self, name: str, counts: Tensor) -> None:
        if name in self.outputs:
            self._add(name, FORWARD, torch.cat(self.outputs.pop(name)), counts)
        routes = torch.cat(self.routes.pop(name)) if name in self.routes else None
        if routes is not None and len(routes) == len(counts):
            self._add(name, ROUTING, project(routes.float()), counts)
            routed = torch.stack([routes.sum(0), (routes & counts[:, None]).sum(0)]).double()
            self.sums.routed[name] = self.tokens.weight * routed + self.sums.routed.get(name, 0)
            self.sums.sequences[name] = self.tokens.sequences + self.sums.sequences.get(name, 0)

    def _add(
        self, name: str, which: str, vectors: Tensor, counts: Tensor, unit: Tensor | None = None
    ) -> None:
        if len(vectors) == len(counts) == len(self.tokens.hashes):
            self.sums.add(name, which, self.tokens.sketch(vectors, counts, unit))


class LayerHooks:
    def __init__(self, path: str, layer: Any, sums: Sums) -> None:
        self.sums = sums
        self.embedding = self.output_layer = ""
        if stack := IN_A_STACK.fullmatch(path):
            path = f"{stack[1]}{stack[2]}.layers.{layer.layer_number - 1}"
            self.embedding = stack[1] + EMBEDDING if layer.layer_number == 1 else ""
            is_last = layer.layer_number == layer.config.num_layers
            self.output_layer = stack[1] + OUTPUT_LAYER if is_last else ""
        self.kinds = _list_kinds(layer)
        self.blocks = [f"{path}.{kind}" for kind in self.kinds]
        self.call: LayerCall | None = None

    def register(self, layer: Module) -> list[Any]:
        handles = [
            layer.register_forward_pre_hook(self.enter, with_kwargs=True),
            layer.register_forward_hook(self.leave),
        ]
        for index, (kind, name) in enumerate(zip(self.kinds, self.blocks)):
            block = layer.get_submodule(kind)
            handles.append(block.register_forward_hook(partial(self.take_output, name)))
            norm, router = getattr(layer, NORMS[kind], None), getattr(block, "router", None)
            if index > 0 and isinstance(norm, Module):
                # First, since FSDP's hook can swap the stream for a view that only the norm uses.
                hook = partial(self.take_stream, index)
                handles.append(norm.register_forward_pre_hook(hook, prepend=True))
            if isinstance(router, Module):
                handles.append(router.register_forward_hook(partial(self.take_routes, name)))
        return handles

    def enter(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._enter(
            layer, args[0] if args else kwargs.get("hidden_states"), kwargs, torch.is_grad_enabled()
        )

    @looking
    def _enter(self, layer: Any, stream: Any, kwargs: dict[str, Any], has_graph: bool) -> None:
        self.call = None
        names = self.embedding, *self.blocks, self.output_layer
        self.sums.order.update(dict.fromkeys(filter(None, names)))
        if has_graph and isinstance(stream, Tensor) and stream.dim() == 3:
            config, packing = layer.config, kwargs.get("packed_seq_params")
            self.call = LayerCall(self, Tokens(stream, config, packing, config.sequence_parallel))
            self.call.watch(stream, 0)
            if self.embedding:
                self.call.outputs[self.embedding] = [project(stream)]

    @looking
    def take_stream(self, index: int, norm: Module, args: tuple[Any, ...]) -> None:
        if self.call and args:
            self.call.watch(args[0], index)

    @looking
    def take_output(self, name: str, block: Module, args: object, output: Any) -> None:
        if self.call and isinstance(tensor := _first(output), Tensor):
            self.call.outputs.setdefault(name, []).append(project(tensor))

    @looking
    def take_routes(self, name: str, router: Module, args: object, output: Any) -> None:
        routing_map = output[1] if isinstance(output, tuple) else None
        if self.call and isinstance(routing_map, Tensor) and routing_map.dtype == torch.bool:
            self.call.routes.setdefault(name, []).append(routing_map.clone())

    @looking
    def leave(self, layer: Module, args: object, output: Any) -> None:
        call, self.call = self.call, None
        if call and isinstance(stream := _first(output), Tensor):
            call.watch(stream, len(self.blocks))


def _first(output: Any) -> Any:
    return output[0] if isinstance(output, (tuple, list)) else output


def _list_kinds(layer: Module) -> list[str]:
    children = dict(layer.named_children())
    return [k for k in NORMS if k in children and next(children[k].parameters(), None) is not None]


def explain_why_not(config: Any) -> str:
    """Can follow "because"."""
    kinds = (getattr(config, name, None) for name in ("enable_cuda_graph", "external_cuda_graph"))
    if any(kinds) or getattr(config, "cuda_graph_impl", "none") != "none":
        return "the layers run as CUDA graphs"
    return ""


def watch(chunk: Module, sums: Sums) -> list[Callable[[], None]]:
    """Returns what takes the hooks off again."""
    handles = []
    for path, module in chunk.named_modules():
        if getattr(module, "layer_number", None) and _list_kinds(module):
            handles += LayerHooks(re.sub(r"^(module\.)+", "", path), module, sums).register(module)
    return [handle.remove for handle in handles]
