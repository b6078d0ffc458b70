"""The operations that recording launches on a rank with many experts.

    python -m tools.counted_operations TENSORS

prints how many there are around the optimizer's step, without views, which launch no kernel.
"""

from __future__ import annotations

import os
import sys
from functools import partial
from typing import Any

from mcore_fixes.ranks.placement import ON_GLOO

from . import oracle
from .oracle.case import Case
from .oracle.options import case_of


def count(case: Case) -> int:
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    from mcore_fixes.record.forwards import Forwards
    from mcore_fixes.record.step import RecordedStep

    from .oracle import building, weights

    class Counting(TorchDispatchMode):
        launches = 0

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            self.launches += not func.is_view
            return func(*args, **(kwargs or {}))

    weights.seed = lambda *unused: None  # which would take minutes
    models, optimizer = building.build(case)
    counting = Counting()  # type: ignore[no-untyped-call]
    with counting, torch.no_grad():
        RecordedStep(optimizer, models, [Forwards(models[0])]).finish(was_skipped=False, norm=None)
    return counting.launches


def main(tensors: str) -> None:
    os.environ.update(ON_GLOO, TORCHDYNAMO_DISABLE="1")
    oracle.prepare("gloo")
    case = case_of("moe+bf16+dist-opt").with_(num_layers=50, num_moe_experts=int(tensors) // 100)
    [result] = oracle.on_ranks(case, partial(count, case), deadline=600)
    print(f"\n{result.content}")


if __name__ == "__main__":
    main(*sys.argv[1:])
