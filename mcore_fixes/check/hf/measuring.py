"""Each part of the original runs on Megatron's input twice: exactly, and in the run's precision.

A token's error is Megatron's distance from the exact result, and its noise is the other result's.
"""

from __future__ import annotations

import gc
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from ...record import sample_files as names
from ...record.files import BACKWARD, FORWARD
from ...record.sample_files import EMBEDDING, FINAL_NORM, GRADIENTS, HEAD, INPUT, OUTPUT
from ..reading import Progress
from ..result import CannotJudge
from . import routing
from .original import Call, Original, explaining, round_parameters
from .routing import Choice, Replay
from .sample import Sample

TOKENS_AT_ONCE = 256  # in the head, whose logits are large
NO_GRADIENT = "Their backward pass was not checked, since no finite gradient was seen at both ends."
NO_REPLAY = "They were not checked, since the run's choice of experts could not be given to them."
HAS_AUXILIARY_LOSS = (
    "An auxiliary loss adds to the gradient of their routers' logits, so that gradient was taken "
    "from the run, and not checked. Set the loss's coefficient to 0 to check it."
)
MIXED_WITH_AUXILIARY_LOSS = (
    "Their backward pass was not checked, since an auxiliary loss adds to it. Set the loss's "
    "coefficient to 0 to check it."
)


class Errors(NamedTuple):
    """Of one pass of one part, relative to what the part adds."""

    name: str
    which_pass: str
    tokens: Tensor  # their indices in the sample
    errors: Tensor
    noise: Tensor
    scale: float  # the median projection on the exact result
    is_handover: bool = False  # True for what happens between the layer before and this one


class Flips(NamedTuple):
    name: str
    is_flipped: Tensor
    margins: Tensor


@dataclass
class Measured:
    least_noise: float
    vocabulary: int  # of the original
    parts: list[Errors | Flips] = field(default_factory=list)  # in the order of the model
    # By the matrix: the distance of its first values from the nearest ones of the original's.
    weights: dict[str, float] = field(default_factory=dict)
    left_out: list[tuple[str | None, str]] = field(default_factory=list)  # a name and the reason


class Results(NamedTuple):
    """Of one part in one precision."""

    outputs: Tensor
    gradients: Tensor | None
    choices: list[Choice]


class AsOnAGpu(TorchFunctionMode):
    """Multiplies 16-bit matrices in fp32 and rounds the product. Most CPUs' own way is slow."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_product = getattr(func, "__name__", "") in routing.PRODUCTS
        if not (is_product and args[0].itemsize == 2 and args[0].device.type == "cpu"):
            return func(*args, **(kwargs or {}))
        widened = (each.float() if isinstance(each, Tensor) else each for each in args)
        return func(*widened, **(kwargs or {})).to(args[0].dtype)


def measure(sample: Sample, original: Original, progress: Progress) -> Measured:
    meter = Meter(sample, original)
    progress(f"Running the embedding and the head of {original.name}")
    with explaining(f"{original.name} fails on the run's tokens"):
        calls = meter.measure_surroundings()
    at_the_end = meter.found.parts[1:]
    del meter.found.parts[1:]
    for index in range(original.layers):
        progress(f"Running layer {index + 1} of {original.layers}")
        gc.collect()  # a model of transformers' refers to itself
        with explaining(f"Layer {index} of {original.name} cannot be run alone"):
            meter.measure_handover(index)
            meter.measure_layer(index, [each[index] for each in calls])
    meter.found.parts += at_the_end
    return meter.found


class Meter:
    def __init__(self, sample: Sample, original: Original) -> None:
        self.sample, self.original, self.precision = sample, original, original.precision
        self.found = Measured(self.precision.least_noise, original.vocabulary)
        self.is_embedding_shared = False

    def measure_layer(self, index: int, calls: list[Call]) -> None:
        sample, name = self.sample, names.name_layer(index)
        inputs, outputs = (sample.require(f"{name}.{site}") for site in (INPUT, OUTPUT))
        before, after = (self._read_gradients(f"{name}.{site}") for site in (INPUT, OUTPUT))
        routes = sample.read(f"{name}.{names.ROUTES}")
        of_logits = sample.read(f"{name}.{names.ROUTER_LOGITS}", GRADIENTS)
        layer = self.original.load_layer(index)
        self._compare_weights(name, layer)
        replays: list[Replay] = []

        def run(dtype: torch.dtype) -> Results:
            round_parameters(layer, dtype)
            results = []
            for tokens, call in zip(sample.sequences, calls):
                replay = None
                if routes is not None:
                    own_gradient = None if of_logits is None else of_logits[tokens]
                    replay = Replay(routes[tokens].to(self.original.device), own_gradient)
                    replays.append(replay)
                stream = self._place(inputs[tokens], dtype)
                with AsOnAGpu(), replay or nullcontext():
                    output = call.run(layer, stream)
                gradient = _pull_back(output, stream, None if after is None else after[tokens])
                results.append(
                    Results(output[0].detach(), gradient, replay.choices if replay else [])
                )
            return _join(results)

        exact, rounded = run(self.precision.exact), run(self.precision.rounded)
        has_experts = name in sample.about.layers_with_experts
        if has_experts and not (replays and all(each.has_answered for each in replays)):
            self.found.left_out.append((name, NO_REPLAY))
            return
        self._add(name, FORWARD, outputs, exact.outputs, rounded.outputs, inputs)
        if routes is not None:
            self._measure_flips(name, routes, exact.choices, rounded.choices)
        if index == 0 and self.is_embedding_shared:
            reason = "Its backward pass was not checked, since other layers use its input too."
            self.found.left_out.append((name, reason))
            return
        if has_experts and sample.about.has_auxiliary_loss and before is not None:
            if not all(each.has_set_gradient for each in replays):
                self.found.left_out.append((name, MIXED_WITH_AUXILIARY_LOSS))
                return
            self.found.left_out.append((name, HAS_AUXILIARY_LOSS))
        self._add(name, BACKWARD, before, exact.gradients, rounded.gradients, after)

    def _measure_flips(
        self, name: str, routes: Tensor, exact: list[Choice], rounded: list[Choice]
    ) -> None:
        if why := self.sample.about.why_other_experts:
            self.found.left_out.append((name, f"Their choice of experts follows {why}."))
            return
        # Megatron's router may round its scores where the original's does not.
        is_finer = self.sample.about.router_is_fp32
        margins = routing.measure_margins(
            exact, rounded, 1e-6 if is_finer else self.found.least_noise
        )
        is_flipped, counts = (exact[-1].find_best() != routes).any(1), self.sample.counts
        self.found.parts.append(Flips(name, is_flipped[counts], margins[counts]))

    def measure_handover(self, index: int) -> None:
        """A layer has to get what the one before it gave, also across the pipeline."""
        if index == 0:
            return
        name = names.name_layer(index)
        sent, got = f"{names.name_layer(index - 1)}.{OUTPUT}", f"{name}.{INPUT}"
        pairs = {
            FORWARD: (self.sample.require(sent), self.sample.require(got)),
            BACKWARD: (self._read_gradients(got), self._read_gradients(sent)),
        }
        for which_pass, (right, found) in pairs.items():
            if right is not None and found is not None and not torch.equal(right, found):
                # A recomputed layer need not round as it did the first time.
                rounded = right.double() * (1 + 4 * self.found.least_noise)
                self._add(name, which_pass, found, right, rounded, is_handover=True)

    def measure_surroundings(self) -> list[list[Call]]:
        """The embedding, the final norm and the head. Returns each sequence's calls of layers."""
        sample, original = self.sample, self.original
        last_site = f"{names.name_layer(original.layers - 1)}.{OUTPUT}"
        last, normed = sample.require(last_site), sample.require(FINAL_NORM)
        after_norm = self._read_gradients(FINAL_NORM)
        model = original.load_surroundings()
        self._compare_weights(EMBEDDING, model)
        self._compare_weights(HEAD, model)
        calls: list[list[Call]] = []

        def run(dtype: torch.dtype) -> tuple[Tensor, Results, Results | None]:
            round_parameters(model, dtype)
            embedded, of_norm = [], []
            for tokens in sample.sequences:
                stream = self._place(last[tokens], dtype)
                done = self._run_surroundings(model, tokens, stream, None)
                after = None if after_norm is None else after_norm[tokens]
                gradient = _pull_back(done.normed, stream, after)
                embedded.append(done.embedded[0].cpu())
                of_norm.append(Results(done.normed[0].detach(), gradient, []))
                if dtype == self.precision.exact:
                    calls.append(done.calls)
                self.is_embedding_shared |= done.feeds_other_layers
            return torch.cat(embedded), _join(of_norm), self._run_head(model, normed, dtype)

        embedded, norm, head = run(self.precision.exact)
        rounded_embedded, rounded_norm, rounded_head = run(self.precision.rounded)
        first = sample.require(f"{names.name_layer(0)}.{INPUT}")
        self._add(EMBEDDING, FORWARD, first, embedded, rounded_embedded)
        self._add(FINAL_NORM, FORWARD, normed, norm.outputs, rounded_norm.outputs)
        if sample.about.mtp_layers:
            reason = "Their backward pass was not checked, since MTP adds to it."
            self.found.left_out += [(FINAL_NORM, reason), (HEAD, reason)]
        else:
            before = self._read_gradients(last_site)
            self._add(FINAL_NORM, BACKWARD, before, norm.gradients, rounded_norm.gradients)
        self._add_head(after_norm, head, rounded_head)
        return calls

    def _run_surroundings(
        self, model: Module, tokens: slice, last: Tensor, normed: Tensor | None
    ) -> Any:
        ids, positions = (
            each[tokens].to(last.device) for each in (self.sample.tokens, self.sample.positions)
        )
        with AsOnAGpu():
            return self.original.run_surroundings(model, ids, positions, last, normed)

    def _run_head(self, model: Module, normed: Tensor, dtype: torch.dtype) -> Results | None:
        """Each token's loss, or where the trainer computes that by itself, its first logits."""
        labels, logits = self.sample.read(names.LABELS), self.sample.read(names.LOGITS)
        if labels is None and logits is None:
            return None
        weights, results = self._read_gradients(names.LOSS), []
        for start in range(0, len(normed), TOKENS_AT_ONCE):
            tokens = slice(start, start + TOKENS_AT_ONCE)
            stream = self._place(normed[tokens], dtype)
            found = self._run_surroundings(model, tokens, stream.detach(), stream).logits[0]
            if labels is None:
                results.append(Results(found[:, : logits.size(1)].detach().clone(), None, []))  # type: ignore[union-attr]
                continue
            targets = labels[tokens].clamp(0, found.size(1) - 1).to(found.device)
            found = found.to(self.precision.exact)
            losses = torch.nn.functional.cross_entropy(found, targets, reduction="none")
            gradient = _pull_back(losses, stream, None if weights is None else weights[tokens])
            results.append(Results(losses.detach()[:, None], gradient, []))
        return _join(results)

    def _add_head(self, gradients: Tensor | None, exact: Results | None, rounded: Any) -> None:
        sample = self.sample
        losses, labels = sample.read(names.LOSS), sample.read(names.LABELS)
        if exact is None:
            reason = "It was not checked, since the model returned neither losses nor logits."
            self.found.left_out.append((HEAD, reason))
        elif losses is None or labels is None:
            logits = sample.require(names.LOGITS)[:, : exact.outputs.size(1)]
            self._add(HEAD, FORWARD, logits, exact.outputs, rounded.outputs)
            reason = (
                f"The trainer computes the loss by itself, so only the first {logits.size(1)} "
                "logits were checked, and no gradient."
            )
            self.found.left_out.append((HEAD, reason))
        else:
            # With a 1 beside it, a loss near 0 gets an absolute error. An ignored label has none.
            has_label = ((labels >= 0) & (labels < self.original.vocabulary))[:, None]
            found, right, other = (
                torch.nn.functional.pad(each, (0, 1), value=1) * has_label
                for each in (losses[:, None], exact.outputs, rounded.outputs)
            )
            self._add(HEAD, FORWARD, found, right, other)
            if not sample.about.mtp_layers:
                self._add(HEAD, BACKWARD, gradients, exact.gradients, rounded.gradients)

    def _place(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """Padding can hold anything, which attention would spread."""
        return rows[None].to(self.original.device, dtype, copy=True).nan_to_num().requires_grad_()

    def _read_gradients(self, site: str) -> Tensor | None:
        """fp16 overflows while it looks for its loss scale."""
        found = self.sample.read(site, GRADIENTS)
        return found if found is not None and found.isfinite().all() else None

    def _add(
        self,
        name: str,
        which_pass: str,
        found: Tensor | None,
        exact: Tensor | None,
        rounded: Tensor | None,
        residual: Tensor | None = None,
        is_handover: bool = False,
    ) -> None:
        if found is None or exact is None or rounded is None or not (found.any() or exact.any()):
            self.found.left_out.append((name, NO_GRADIENT))
            return
        tokens = (self.sample.counts & (found.any(1) | exact.any(1))).nonzero().flatten()
        found, exact, rounded = (each[tokens].double() for each in (found, exact, rounded))
        if not exact.isfinite().all():
            raise CannotJudge(f"{self.original.name} gives NaN or inf at {name}.")
        added = exact if residual is None else exact - residual[tokens].double()
        sizes = added.norm(dim=1)
        sizes = sizes.clamp(min=max(1e-6 * float(sizes.median()), 1e-30))
        errors, noise = ((each - exact).norm(dim=1) / sizes for each in (found, rounded))
        scale = 1 + float((((found - exact) * added).sum(1) / sizes**2).median())
        errors, noise = errors.nan_to_num(nan=torch.inf), self.precision.share * noise
        self.found.parts.append(Errors(name, which_pass, tokens, errors, noise, scale, is_handover))

    def _compare_weights(self, owner: str, module: Module) -> None:
        """A converter moves whole rows, or whole columns, so a row's start has to turn up."""
        matrices = [p for p in module.parameters() if p.dim() > 1 and not p.is_meta]
        for name, start in self.sample.read_weights(owner).items():
            if start.any():
                starts = [m[..., : len(start)] for each in matrices for m in (each, each.mT)]
                rows = [m.flatten(0, -2).to(start) for m in starts if m.size(-1) == len(start)]
                gaps = (torch.cat([*rows, 0 * start[None]]).float() - start.float()).norm(dim=1)
                self.found.weights[name] = float(gaps.min() / start.float().norm())


def _pull_back(output: Tensor, stream: Tensor, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    return torch.autograd.grad(output, stream, gradient.to(output).view_as(output))[0][0]


def _join(parts: list[Results]) -> Results:
    gradients = [each.gradients for each in parts if each.gradients is not None]
    return Results(
        torch.cat([each.outputs for each in parts]).cpu(),
        torch.cat(gradients).cpu() if gradients else None,
        routing.join([each.choices for each in parts]),
    )
