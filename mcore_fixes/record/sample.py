"""Keeps a few whole sequences of one step, with all that a layer gets and gives for them.

`check --against-hf` gives those to the layers of the original model. Only the first data-parallel
replica takes part. The hooks only read.
"""

from __future__ import annotations

import importlib.util
import math
import re
from functools import partial
from pathlib import Path
from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import Module

from megatron.core import parallel_state

from ..engine import settings
from ..engine.log import warn_once
from . import sample_files as names
from .guard import looking
from .sample_files import About
from .sample_sites import Site, Store

KEPT_LOGITS = 1024  # of the vocabulary, where the trainer computes the loss by itself
ADAPTER = re.compile(r"lora_|adapter\.")
CHANGE_THE_EXPERTS = (
    "moe_expert_capacity_factor",
    "moe_router_force_load_balancing",
    "moe_enable_routing_replay",
)


def begin(chunk: Module) -> Sample | None:
    """None on a rank that has no part in it, and after a warning."""
    if parallel_state.get_data_parallel_rank() > 0:
        return None
    model: Any = chunk
    while hasattr(model, "module"):
        model = model.module
    why = ""
    if not hasattr(getattr(model, "decoder", None), "layers"):
        why = f"{type(model).__name__} is no plain language model with a `decoder`."
    elif importlib.util.find_spec("safetensors") is None:
        why = "That needs safetensors: run `pip install safetensors`."
    if why:
        warn_once(f"{settings.RECORD_ACTIVATIONS}: no activations are recorded. {why}")
        return None
    if parallel_state.get_tensor_model_parallel_rank() > 0 and not model.config.sequence_parallel:
        return None
    return Sample(model)


def _count_bytes_of_a_token(config: Any) -> int:
    size = 4 if config.fp32_residual_connection else config.params_dtype.itemsize
    of_experts = 5 * (config.num_moe_experts or 0)  # the routes, and the gradient of the logits
    of_a_layer = 4 * size * config.hidden_size + of_experts + 4 * 24
    return int((config.num_layers + 1) * of_a_layer + 4 * KEPT_LOGITS)


def _with_graph(look: Callable[..., None]) -> Callable[..., None]:
    """Under recompute, the pass that counts is the second."""

    def hook(*arguments: Any) -> None:
        if torch.is_grad_enabled():
            looking(look)(*arguments)

    return hook


def _first(output: Any) -> Any:
    return output[0] if isinstance(output, (tuple, list)) else output


class Sample:
    """Of one chunk."""

    def __init__(self, model: Any) -> None:
        config = model.config
        most_tokens = settings.read_size_of_activations() // _count_bytes_of_a_token(config)
        self.store = Store(config, most_tokens)
        self.about = _describe(model)
        self.is_first_of_tp = parallel_state.get_tensor_model_parallel_rank() == 0
        self.sites: dict[str, Site] = {}
        self.layers_seen: set[str] = set()
        self.removers: list[Callable[[], object]] = []
        self._hook(model, self._enter_model, self._leave_model)
        for layer in model.decoder.layers:
            self._watch_layer(names.name_layer(layer.layer_number - 1), layer)
        norm = getattr(model.decoder, "final_layernorm", None) or getattr(
            model.decoder, "final_norm", None
        )
        if norm is not None:
            self._hook(norm, None, partial(self._take_output, names.FINAL_NORM))

    def _hook(
        self, module: Module, before: Callable[..., None] | None, after: Callable[..., None]
    ) -> None:
        handles = [module.register_forward_hook(_with_graph(after), with_kwargs=True)]
        if before:
            handles.append(module.register_forward_pre_hook(_with_graph(before), with_kwargs=True))
        self.removers += [handle.remove for handle in handles]

    def _watch_layer(self, name: str, layer: Any) -> None:
        leave = partial(self._take_output, f"{name}.{names.OUTPUT}")
        self._hook(layer, partial(self._enter_layer, name), leave)
        router = getattr(getattr(layer, "mlp", None), "router", None)
        if router is None:
            return
        self.about.layers_with_experts.append(name)
        if getattr(layer.config, "mlp_chunks_for_training", 1) > 1:
            return  # which calls the router several times for one microbatch
        self._hook(router, None, partial(self._take_routes, name))
        if self.about.has_auxiliary_loss and "gating" not in vars(router):
            gating, take = router.gating, _with_graph(partial(self._take_router_logits, name))

            def watched_gating(*args: Any, **kwargs: Any) -> Any:
                logits = gating(*args, **kwargs)
                take(logits)
                return logits

            vars(router)["gating"] = watched_gating  # it is a method, and takes no hook
            self.removers.append(partial(vars(router).pop, "gating"))

    def end(self) -> None:
        while self.removers:
            self.removers.pop()()

    def _site(self, name: str, is_in_a_layer: bool = True) -> Site:
        is_split = is_in_a_layer and self.store.config.sequence_parallel
        return self.sites.setdefault(name, Site(self.store, name, is_split))

    def _enter_model(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.store.packings.append(kwargs.get("packed_seq_params"))
        ids = args[0] if args else kwargs.get("input_ids")
        if not (model.pre_process and self.is_first_of_tp and isinstance(ids, Tensor)):
            return
        self._site(names.TOKENS, False).take(ids.T)
        mask = args[2] if len(args) > 2 else kwargs.get("attention_mask")
        is_whole = self.store.config.context_parallel_size == 1 and not self.store.packings[-1]
        self._site(names.MASK, False).take(_read_mask(mask if is_whole else None, ids))
        self._keep_weights(names.EMBEDDING, model.embedding)

    def _leave_model(self, model: Any, args: object, kwargs: dict[str, Any], output: Any) -> None:
        if not (model.post_process and self.is_first_of_tp and isinstance(output, Tensor)):
            return
        labels = kwargs.get("labels")
        if isinstance(labels, Tensor) and output.shape == labels.shape:
            self._site(names.LABELS, False).take(labels.T)
            losses = self._site(names.LOSS, False)
            losses.take(output.detach().T)
            if output.requires_grad:
                losses.watch(output, is_batch_first=True)
        elif output.dim() == 3 and output.size(2) > 1:  # a critic's head has one output
            self._site(names.LOGITS, False).take(output.detach().transpose(0, 1)[..., :KEPT_LOGITS])
        self._keep_weights(names.HEAD, model.output_layer)

    def _enter_layer(self, name: str, layer: Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._site(f"{name}.{names.INPUT}").take(args[0] if args else kwargs["hidden_states"])
        self._keep_weights(name, layer)

    def _take_output(
        self, site: str, module: Module, args: object, kwargs: object, output: Any
    ) -> None:
        self._site(site).take(_first(output))

    def _take_routes(self, name: str, router: Module, args: Any, kwargs: Any, output: Any) -> None:
        stream, routing_map = args[0], output[1]
        if routing_map.dtype != torch.bool:  # from 0.21 it can list each token's experts
            experts = torch.arange(self.store.config.num_moe_experts, device=stream.device)
            routing_map = (routing_map[..., None] == experts).any(-2)
        if stream.dim() == 3:
            self._site(f"{name}.{names.ROUTES}").take(routing_map.view(*stream.shape[:2], -1))

    def _take_router_logits(self, name: str, logits: Tensor) -> None:
        if logits.dim() == 3:
            self._site(f"{name}.{names.ROUTER_LOGITS}").take(logits, keeps_values=False)

    def _keep_weights(self, owner: str, module: Module) -> None:
        """While it runs, since FSDP gathers them only for that."""
        if owner in self.layers_seen or not self.is_first_of_tp:
            return
        self.layers_seen.add(owner)
        adapters = []
        for name, weight in module.named_parameters():
            is_whole = type(weight.data) is Tensor and weight.untyped_storage().nbytes() > 0
            if ADAPTER.search(name):
                adapters.append(bool(weight.any()) if is_whole else True)
            elif is_whole and weight.dim() == 2 and weight.numel():
                start = weight.detach()[0, : names.WEIGHT_VALUES].cpu().clone()
                self.store.tensors[f"{names.WEIGHTS}/{owner}/{name}"] = start
        if 2 * sum(adapters) > len(adapters):  # one of a new adapter's two matrices is zero
            self.about.trained_adapters.append(owner)


def _read_mask(mask: Any, ids: Tensor) -> Tensor:
    """[sequence, batch, 2], from Megatron's mask, in which True hides a key."""
    batch, length = ids.shape
    columns = torch.zeros(batch, length, 2, dtype=torch.bool, device=ids.device)
    is_mask = isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.dim() == 4
    if is_mask and mask.size(3) == length and mask.size(2) in (1, length):
        square = mask[:, 0].expand(batch, length, length)
        columns[..., names.IS_HIDDEN] = square.diagonal(0, 1, 2)
        columns[:, 1:, names.STARTS_A_DOCUMENT] = square.diagonal(-1, 1, 2)
    return columns.transpose(0, 1)


def _describe(model: Any) -> About:
    config = model.config
    window = getattr(config, "window_size", None)
    rates = config.hidden_dropout, config.attention_dropout, config.moe_input_jitter_eps or 0
    coefficients = torch.tensor(config.moe_aux_loss_coeff or 0, device="cpu")  # one, or a list
    return About(
        attempt="",
        layers=config.num_layers,
        mtp_layers=getattr(config, "mtp_num_layers", 0) or 0,
        vocabulary=model.vocab_size,
        window=window[0] + 1 if isinstance(window, (tuple, list)) else window,
        dropout=max(rates),
        router_is_fp32=config.moe_router_dtype is not None,
        why_other_experts=next((n for n in CHANGE_THE_EXPERTS if getattr(config, n, None)), ""),
        layers_with_experts=[],
        has_auxiliary_loss=bool(coefficients.any() or config.moe_z_loss_coeff),
        trained_adapters=[],
    )


def write(path: Path, samples: list[Sample], attempt: str) -> None:
    """The samples are those of a rank's chunks."""
    about, store = samples[0].about, samples[0].store
    if store.shortest_left_out and not any(site.tokens for site in samples[0].sites.values()):
        needed = math.ceil(store.shortest_left_out * _count_bytes_of_a_token(store.config) / 1e9)
        warn_once(
            f"{settings.RECORD_ACTIVATIONS}: no activations are recorded, since one sequence needs "
            f"more than the limit. Set it to {needed}GB, or train on shorter sequences."
        )
        return
    about.attempt = attempt
    for other in samples[1:]:
        about.layers_with_experts += other.about.layers_with_experts
        about.trained_adapters += other.about.trained_adapters
    names.write(path, about, {n: t for each in samples for n, t in each.store.tensors.items()})
