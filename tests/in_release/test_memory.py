"""With Python's collector off, as under --manual-gc, the plugin keeps no tensor alive."""

import gc
import math
import time
from types import FunctionType

import pytest
import torch

import mcore_fixes
from mcore_fixes.standins import training as training_on_cpu
from mcore_fixes.verify import worker
from tools.oracle import building, training
from tools.oracle.options import case_of

from .conftest import each_case, import_plugin, on_ranks


def count_tensors(expected):
    """gloo's threads can hold a finished collective's tensor a little longer, so this waits."""
    for _ in range(200):
        count = sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects())
        if count <= expected:
            break
        time.sleep(0.01)
    return count


def live_tensors_by_step(case, mode, folder):
    """How many there are after each step, and the fixes that fired."""
    training_on_cpu.install()
    if mode != "off":
        import_plugin(MCORE_FIXES_OBSERVE="all" if mode == "observing" else "")
    if mode == "recording":
        training.start_recording(folder, "1-4")
    models, optimizer = building.build(case.with_(num_layers=2))
    gc.freeze()  # so that what is older does not count, and counting is quick
    gc.disable()
    counts = []
    for step in range(4):
        training.forward_and_backward(case, models, optimizer, step)
        optimizer.step()
        counts.append(count_tensors(counts[0] if counts else math.inf))
    return counts, {fix_id for fix_id, each in mcore_fixes.status().items() if each["hits"]}


@pytest.mark.parametrize(
    "name, fired",
    [
        ("", set()),
        ("pp+recompute+frozen", {"frozen-input-recompute"}),
        ("cp+uneven+mtp+untied", {"mtp-cp-loss"}),
        ("sp+etp1+z-loss+per-token", {"aux-loss-scale", "expert-grad-group"}),
        ("dp+global-aux+expert-bias", {"global-aux-loss"}),
        ("tp+mla", {"mla-tp-gradients"}),
    ],
)
def test_a_step_leaves_as_many_tensors_as_without_the_plugin(name, fired, tmp_path):
    case = case_of(name)

    def measure(mode):
        ranks = on_ranks(lambda: live_tensors_by_step(case, mode, tmp_path), case.world_size)
        assert mode == "off" or fired <= set().union(*(hits for _, hits in ranks))
        # From the first step on, since a cure can give more parameters a gradient and a state.
        return [[max(count - counts[0], 0) for count in counts] for counts, _ in ranks]

    without = measure("off")
    for mode in ("on", "observing", "recording"):
        assert measure(mode) == without, mode


def is_ours(value):
    owner = (
        value.__globals__.get("__name__") if type(value) is FunctionType else type(value).__module__
    )
    return str(owner).startswith(("mcore_fixes.fixes", "mcore_fixes.engine"))


def reachable_from(start, among):
    found, waiting = {}, [start]
    while waiting:
        for each in gc.get_referents(waiting.pop()):
            if id(each) in among and id(each) not in found:
                found[id(each)] = each
                waiting.append(each)
    return found


@pytest.mark.beyond_ci
@each_case
def test_no_cure_puts_a_tensor_into_a_cycle(fix, project):
    reproducer = worker.reproducer(fix.id)

    def work():
        import_plugin()
        gc.freeze()
        gc.disable()
        worker.run(fix.id, project)
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        garbage = {id(each) for each in gc.garbage}
        for value in filter(is_ours, gc.garbage):
            held = reachable_from(value, garbage)
            has_tensors = any(issubclass(type(each), torch.Tensor) for each in held.values())
            assert not (id(value) in held and has_tensors), value

    on_ranks(work, reproducer.RANKS, None if getattr(reproducer, "BACKEND", None) else "gloo")
