"""Trains an oracle case, and prints each rank's weights as digests and its counts of operations."""

import hashlib
import json
import os
import sys
from collections import Counter

from mcore_fixes import status
from mcore_fixes.ranks.placement import ON_GLOO
from tools import oracle
from tools.oracle.options import case_of

os.environ.update(ON_GLOO, TORCHDYNAMO_DISABLE="1")
oracle.prepare("gloo")

import torch  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from tools.oracle import building, training  # noqa: E402


class Operations(TorchDispatchMode):
    """Counts every tensor operation, which includes allocations, copies and collectives."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.counts[str(operation)] += 1
        return operation(*args, **(kwargs or {}))


def train(case):
    [model], optimizer = building.build(case)
    digests, operations = [], Operations()
    for step in range(3):
        with operations:
            training.forward_and_backward(case, [model], optimizer, step)
            optimizer.step()
        weights = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
        digests.append(hashlib.sha256(weights).hexdigest())
        if step == 0:  # which holds the fixes' probes, on the CPU
            operations.counts.clear()
            torch.cuda.synchronize = lambda device=None: operations.counts.update(["synchronize"])
    applied = [fix_id for fix_id, found in status().items() if found["state"] == "applied"]
    return {"weights": digests, "operations": operations.counts, "applied": applied}


cases = map(case_of, sys.argv[1:])
print("\n" + json.dumps([r for c in cases for r in oracle.on_ranks(c, lambda c=c: train(c))]))
