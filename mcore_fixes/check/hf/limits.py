"""When the original says nothing about a run, and what a comparison leaves out."""

from __future__ import annotations

from typing import Iterator, Sequence

from ...engine import settings
from ...record import sample_files as names
from ...record.files import Header
from ...record.sample_files import About
from ..result import CannotJudge, Finding
from .measuring import Measured
from .original import PRECISIONS, Original
from .rules import NEAR
from .sample import Sample

EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
WINDOWS = ("sliding_window", "attention_chunk_size")


def require_repeatable(about: About, header: Header) -> None:
    if header.precision not in PRECISIONS:
        raise CannotJudge("The original cannot show the rounding of fp8. Record a step in bf16.")
    if about.dropout:
        raise CannotJudge(
            f"The run has dropout or a router's jitter, at a rate of {about.dropout:g}, which the "
            f"original cannot repeat. Record it with {settings.COMPARABLE}=1, which turns that off."
        )


def require_same_shape(sample: Sample, original: Original) -> None:
    config, about = original.config, sample.about
    width = sample.require(f"{names.name_layer(0)}.{names.INPUT}").size(1)
    sizes = {"layers": (about.layers, original.layers), "channels": (width, config.hidden_size)}
    experts = next(filter(None, (getattr(config, name, None) for name in EXPERTS)), None)
    routes = [sample.read(f"{name}.{names.ROUTES}") for name in about.layers_with_experts[:1]]
    if experts and routes and routes[0] is not None:
        sizes["experts"] = routes[0].size(1), experts
    if sample.tokens.max() >= original.vocabulary:
        sizes["tokens in its vocabulary"] = about.vocabulary, original.vocabulary
    for what, (own, other) in sizes.items():
        if own != other:
            raise CannotJudge(
                f"The run's model has {own} {what}, and {original.name} has {other}. Name the "
                "model that the run was converted from."
            )


def require_same_weights(
    findings: Sequence[Finding], measured: Measured, about: About, step: int
) -> None:
    """Other weights explain any finding. Without a finding they have done no harm."""
    if not findings:
        return
    changed = [name for name, gap in measured.weights.items() if 0 < gap <= NEAR]
    foreign = [name for name, gap in measured.weights.items() if gap > NEAR]
    if 2 * len(foreign) > len(measured.weights):
        why = "most of its weights are not the original's at all, as when none were loaded"
    elif about.trained_adapters:
        why = f"the adapter in {about.trained_adapters[0]} is not zero"
    elif changed:
        why = f"{changed[0]} is only near the original's weights, as after training"
    elif step > 1:
        why = f"it was recorded at step {step}, after training"
    else:
        return
    raise CannotJudge(
        f"The run departs from the original at {findings[0].tensor}, but {why}. Record the first "
        "step after the conversion, or export these weights to Hugging Face's format and name that "
        "folder."
    )


def list_gaps(sample: Sample, original: Original) -> Iterator[tuple[str | None, str]]:
    windows = [getattr(original.config, name, None) for name in WINDOWS]
    window = max(filter(None, [sample.about.window, *windows]), default=0)
    longest = int(sample.offsets[sample.counts].max()) + 1
    if longest <= window:
        yield (
            None,
            f"The window of {window} tokens was not tested, since the longest sequence in the "
            f"sample has {longest}. Record a step with longer ones.",
        )
    if sample.about.mtp_layers:
        yield "mtp", "transformers does not run MTP layers."
    yield None, "The weights' gradients and updates are not compared with the original's."
