"""Every fix, found by its place: `AREA/NAME.py` has the declaration, `FIX`, and the wrappers.

An area's docstring is its title. None of these modules imports a framework until it is called.
"""

from __future__ import annotations

import importlib
import os

from ..fix import Fix

# The fixes that wrap a function which another fix wraps too. An earlier one is nearer to upstream's
# code: it sees the arguments last, and the result first.
ORDER = """
chunked-aux-loss replay-recompute frozen-input-recompute padding-mask-dropped overlap-early-reduce
deferred-wgrad fsdp-lone-rank-grad fsdp-fused-wgrad expert-bias-counts expert-bias-rounded
padding-takes-capacity meta-tied-embeddings mtp-embedding-lr
optimizer-mixed-dtypes dataset-loss-mask dataset-pad-is-eod fsdp-bf16-scale fsdp-zero1-gradient
fsdp-sync-reduce
z-loss-padding gdn-norm-gradient aux-loss-scale cp-masked-loss empty-microbatch mtp-packed-targets
expert-grad-group expert-grad-norm expert-row-bias global-aux-loss seq-aux-loss-length
duplicated-linear-norm muon-gated-qkv muon-duplicated-linear
offload-adam-step offload-stale-weights resume-adam-step
resume-lr uninitialized-grad-norm mtp-learned-positions pipeline-dtype pipeline-shape
fused-rope mla-tp-gradients mrope-packed yarn-packed bridge-group-routing bridge-ignored-settings
indexer-loss-scale resume-without-is-loading
""".split()  # noqa: SIM905


def find() -> list[Fix]:
    found = []
    for area in _public_names(__path__[0]):
        for name in _public_names(os.path.join(__path__[0], area)):
            fix = importlib.import_module(f"{__name__}.{area}.{name}").FIX
            fix.area, fix.order = area, ORDER.index(fix.id) if fix.id in ORDER else 0
            found.append(fix)
    return found


def _public_names(folder: str) -> list[str]:
    names = {os.path.splitext(entry)[0] for entry in os.listdir(folder)}
    return sorted(name for name in names if name.isidentifier() and not name.startswith("_"))
