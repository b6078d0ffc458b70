"""A fix that observes counts and logs what it meets, and changes nothing."""

import pytest
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import mcore_fixes
from mcore_fixes.verify import worker
from mcore_fixes.verify.reproducers import _common

from .conftest import each_case, import_plugin, results_on_ranks


class Writes(TorchDispatchMode):
    """Lists the operations that make or change a tensor, collectives among them."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view:
            self.names.append(str(operation))
        return operation(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def no_rounding(monkeypatch):
    monkeypatch.setattr(_common, "DECIMALS", 30)


@each_case
def test_same_bits_as_the_unfixed_run(fix, project, tmp_path):
    reproducer = worker.reproducer(fix.id)

    def run(name, **variables):
        def work():
            logged = import_plugin(**variables)
            # In a file, since the bug may end this rank or its peer.
            logged.path = tmp_path / f"{name}-{dist.get_rank() if dist.is_initialized() else 0}"
            with Writes() as writes:
                seen = worker.run(fix.id, project)
            return seen, writes.names, mcore_fixes.status()[fix.id]

        backend = None if getattr(reproducer, "BACKEND", None) else "gloo"
        results = results_on_ranks(
            work, reproducer.RANKS, backend, getattr(reproducer, "DEADLINE", 60)
        )
        return results, "".join(log.read_text() for log in tmp_path.glob(f"{name}-*"))

    unfixed, _ = run("off", MCORE_FIXES_DISABLE="all")
    observed, log = run("observing", MCORE_FIXES_OBSERVE="all")
    is_wrong = any(
        r.kind != "value" or r.content[0] not in (None, reproducer.RIGHT) for r in unfixed
    )
    # That one cannot count where it cures, but can where it would stop the job.
    counts = fix.observable or fix.id == "overlap-early-reduce"
    assert [r.kind for r in observed] == [r.kind for r in unfixed]
    if all(result.kind == "value" for result in unfixed):
        for (seen, writes, _), (expected, plain, _) in zip(
            *([r.content for r in rs] for rs in (observed, unfixed))
        ):
            assert seen == expected
            assert [w for w in writes if "c10d" in w] == [w for w in plain if "c10d" in w]
            rest = iter(writes)  # which may also hold a probe's, on values of its own
            assert all(write in rest for write in plain)
        states = [result.content[2] for result in observed]
        assert all(s["state"] == "disabled" and "only observes" in s["reason"] for s in states)
        assert fix.observable or "cannot be observed" in states[0]["reason"]
        assert not is_wrong or any(state["hits"] for state in states) == counts
    if is_wrong:
        assert (f"{fix.id}: " in log and "only observes" in log) == counts
