"""The factors that the router's losses miss, and the releases that miss each."""

from __future__ import annotations

import itertools
import math
from fractions import Fraction

from ....engine.gate import warn_skipped
from ....fix import Releases

ID = "aux-loss-scale"
CORE = "megatron-core"

MISSES_CP = Releases(fixed_in="0.16")  # without per-token loss; all others are with it
MISSES_TOKENS = Releases(fixed_in="0.12")  # of all microbatches
MISSES_TP_CP = Releases(fixed_in="0.19")
MISSES_BATCH = Releases("0.16", fixed_in="0.19")  # the microbatch size, for seq_aux_loss
COUNTS_TP_CP_TWICE = Releases("0.19", fixed_in="0.20")  # with a padding mask


def explain(measured: Fraction, possible: dict[str, Fraction], loss_name: str) -> tuple[str, ...]:
    """Those of the possible causes whose factors make up the measured one.

    If none do, a trainer has changed the loss on purpose. Then we warn, and cure nothing.
    """
    for count in range(len(possible) + 1):
        for names in itertools.combinations(possible, count):
            if math.prod(possible[name] for name in names) == measured:
                return names
    warn_skipped(
        ID,
        f"Other code changes how strongly the router's {loss_name} is scaled, so the fix leaves "
        "it alone. Megatron scales it wrongly in this layout: check that your code allows for "
        f"that, with the table in the catalogue's entry for {ID}.",
    )
    return ()


def describe_cure(loss_name: str, factor: object) -> str:
    return (
        f"Megatron scales the gradient of the router's {loss_name} wrongly. The fix multiplies it "
        f"by {factor}. To keep your tuning, divide the coefficient by that."
    )
