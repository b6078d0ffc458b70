"""Each planted bug, with the case that it runs in."""

from __future__ import annotations

from typing import NamedTuple

MODELS = {
    "SmolLM2": "pretrained+tp3",
    "SmolLM2, 6 layers": "pretrained+six-layers+tp3",
    "dense": "trained+te",
    "MoE": "trained+te+ep+alltoall+expert-bias+shared-expert+dp",
    "MLA": "trained+te+mla+qk-norm+sp",
}
WHOLE, CUT, DENSE, MOE, MLA = MODELS


class Planted(NamedTuple):
    name: str
    kind: str
    model: str
    layout: str = ""

    def case(self, has_bug: bool = True) -> str:
        words = MODELS[self.model], self.layout, "bf16", f"bug:{self.name}" if has_bug else ""
        return "+".join(filter(None, words))


def _of_kind(kind: str, *rows: tuple[str, ...]) -> list[Planted]:
    return [Planted(name, kind, *rest) for name, *rest in rows]


# The rule was designed with these in mind. Each is in the model's middle layer, or in all.
KNOWN = _of_kind(
    "forward",
    ("third-of-heads-dropped", WHOLE),
    ("softmax-scale-times-1.1", WHOLE),
    ("mlp-times-1.05", WHOLE),
    ("rope-base-10000", WHOLE),
    ("residual-times-0.9", DENSE, "sp"),
)
# These were written after the rule was fixed.
NEW = [
    *_of_kind(
        "forward",
        ("gate-and-up-swapped", CUT),
        ("norm-epsilon-0.001", CUT),
        ("gelu-for-silu", CUT),
        ("one-rank-left-out-of-the-sum", CUT),
        ("embedding-times-1.05", CUT),
        ("two-experts-swapped", MOE),
        ("shared-expert-dropped", MOE),
        ("softmax-scale-without-rotary-channels", MLA),
        ("latent-norm-weight-ignored", MLA),
    ),
    *_of_kind(
        "backward",
        ("mlp-gradient-times-1.1", CUT),
        ("key-gradient-dropped", CUT),
        ("input-gradient-not-reduced", CUT),
        ("lookup-gradient-dropped", CUT),
        ("gradient-halved-between-stages", DENSE, "pp"),
        ("recomputed-with-another-scale", DENSE, "sp+recompute"),
        ("router-gradient-dropped", MOE),
        ("key-gradient-halved", MLA),
    ),
    *_of_kind(
        "loss",
        ("logits-times-1.1", CUT),
        ("labels-shifted", CUT),
        ("loss-times-1.02", CUT),
        ("z-loss-added", DENSE, "dp"),
        ("balancing-loss-times-10", MOE),
    ),
    *_of_kind(
        "mask",
        ("window-of-48", CUT),
        ("sees-the-next-token", CUT),
        ("first-token-hidden", CUT),
        ("last-tokens-left-out-of-the-loss", DENSE, "sp"),
        ("documents-leak", DENSE, "sp+packed"),
    ),
    *_of_kind(
        "positions",
        ("one-layer-without-rope", CUT),
        ("positions-restart-halfway", CUT),
        ("keys-one-position-late", DENSE, "sp"),
        ("cp-ranks-count-from-zero", DENSE, "cp"),
    ),
    *_of_kind(
        "accumulation",
        ("only-the-last-microbatch", DENSE, "sp"),
        ("gradients-not-zeroed", DENSE, "sp"),
        ("sum-for-mean-over-dp", DENSE, "dp"),
        ("norms-not-summed-over-tp", MLA),
        ("tied-embeddings-not-summed", DENSE, "pp"),
        ("experts-gradients-doubled", MOE),
    ),
    *_of_kind(
        "routing",
        ("expert-bias-ignored", MOE),
        ("routing-weights-times-1.1", MOE),
        ("one-experts-tokens-dropped", MOE),
        ("expert-bias-moves-backwards", MOE),
    ),
    *_of_kind(
        "optimizer",
        ("learning-rate-times-1.25", CUT),
        ("adam-epsilon-0.0001", DENSE, "dp"),
        ("weights-not-copied-back", DENSE, "dp"),
        ("one-layer-not-updated", MLA),
        ("clipping-skipped", DENSE, "dp"),
    ),
]
