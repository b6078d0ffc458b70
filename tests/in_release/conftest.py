"""Tests of the plugin itself that run inside a real release's interpreter.

Megatron is imported once, with every fix off. Each test forks its ranks from that, and turns the
plugin on in them at the moment of its choice.
"""

import importlib
import logging
import os
import tempfile
from functools import partial

os.environ.update(MCORE_FIXES_DISABLE="all", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
os.environ.update(TORCH_GLOO_LAZY_INIT="1")

import pytest
import torch

from mcore_fixes import projects, verify
from mcore_fixes.engine import hooks, registry
from mcore_fixes.ranks.joining import join_process_group
from mcore_fixes.ranks.launch import launch
from mcore_fixes.ranks.placement import Placement
from mcore_fixes.standins import cuda as cuda_on_cpu
from mcore_fixes.verify import worker

cuda_on_cpu.install()

# Each fix whose reproducer can run here, with its project.
CASES = [
    (fix, project)
    for fix, project in verify.find_cases(list(registry.fixes().values()), named=False)
    if worker.load(fix.id, project).kind == "value"
]
each_case = pytest.mark.parametrize(
    "fix, project",
    [pytest.param(fix, project, id=fix.id) for fix, project in CASES],
)


@pytest.fixture(scope="session")
def warm_compiler():
    """The first compilation takes seconds, which each forked rank would spend again."""
    weight = torch.ones(2, requires_grad=True)
    torch.compile(lambda x: (x * x).sum(), backend="aot_eager")(weight)
    importlib.import_module("torch._inductor.compile_fx")


class Log(list):
    path = None  # a file that gets the lines too

    def emit(self, record):
        self.append(record.getMessage())
        if self.path:
            self.path.write_text("\n".join(self))


def has_bug(fix_id):
    return (
        registry.fixes()[fix_id]
        .affected["megatron-core"]
        .include(projects.version("megatron-core"))
    )


def needs_the_bug(fix_id):
    return pytest.mark.skipif(not has_bug(fix_id), reason="this release does not have the bug")


def import_plugin(**variables):
    """Do what a first `import mcore_fixes` would do now. Returns the list of its log lines."""
    fixes, logged = list(registry.fixes().values()), Log()
    registry.records.clear()
    os.environ.update({"MCORE_FIXES_DISABLE": "", **variables})
    handler = logging.Handler()
    handler.emit = logged.emit
    logging.getLogger("mcore_fixes").addHandler(handler)
    hooks.install(fixes)
    return logged


def around(holder, name, call):
    """A closure without `__wrapped__`, as ms-swift writes them."""
    inner = getattr(holder, name)

    def theirs(*args, **kwargs):
        return call(inner, *args, **kwargs)

    is_static = isinstance(vars(holder)[name], staticmethod)
    setattr(holder, name, staticmethod(theirs) if is_static else theirs)


def results_on_ranks(work, size=2, backend="gloo", deadline=60):
    with tempfile.TemporaryDirectory() as folder:
        seats = Placement().seats(size, folder)
        return launch(partial(join_process_group, backend), work, seats, deadline)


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
