"""Tests of the plugin itself that run inside a real release's interpreter.

Megatron is imported once, with every fix off. Each test forks its ranks from that, and turns the
plugin on in them at the moment of its choice.
"""

import logging
import os
import tempfile
from functools import partial

os.environ.update(MCORE_FIXES_DISABLE="all", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")

import pytest

from mcore_fixes import hooks, projects, states
from mcore_fixes.verify import cuda_on_cpu, worker
from mcore_fixes.verify.launch import launch
from mcore_fixes.verify.placement import Placement

cuda_on_cpu.install()


def has_fault(fix_id):
    return states.fixes[fix_id].affected["megatron-core"].include(projects.version("megatron-core"))


def import_plugin(**variables):
    """Do what a first `import mcore_fixes` would do now. Returns the list of its log lines."""
    fixes, logged = list(states.fixes.values()), []
    states.fixes.clear()
    states.disabled.clear()
    os.environ.update({"MCORE_FIXES_DISABLE": "", **variables})
    handler = logging.Handler()
    handler.emit = lambda record: logged.append(record.getMessage())
    logging.getLogger("mcore_fixes").addHandler(handler)
    hooks.install(fixes)
    return logged


def results_on_ranks(work, size=2, backend="gloo", deadline=120):
    with tempfile.TemporaryDirectory() as folder:
        seats = Placement().seats(size, folder)
        return launch(partial(worker.take_seat, backend), work, seats, deadline)


def on_ranks(work, size=2, backend="gloo"):
    """What `work` returns on each rank. Its assertions count."""
    results = results_on_ranks(work, size, backend)
    assert all(result.kind == "value" for result in results), results
    return [result.content for result in results]


@pytest.fixture(params=["above ours", "beneath ours"])
def with_theirs(request):
    """Calls someone else's patching function after the plugin's import, or before it."""

    def in_order(theirs, **variables):
        if request.param == "beneath ours":
            theirs()
        logged = import_plugin(**variables)
        if request.param == "above ours":
            theirs()
        return logged

    return in_order
