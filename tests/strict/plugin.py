"""With PYTEST_PLUGINS=tests.strict.plugin, tests run under the strict stand-in."""

import sys

import pytest
import torch.distributed as dist

from tests.unit_tests import test_utilities

from . import devices, rules

MODE = pytest.StashKey()


def pytest_sessionstart(session):
    if dist.is_initialized():  # in a rank, and not in the process that forks them
        stand_in = devices.apart()
        session.stash[MODE] = stand_in.__enter__()
        session.config.add_cleanup(lambda: stand_in.__exit__(None, None, None))


@pytest.fixture(autouse=True)
def on_the_gpu(request, monkeypatch):
    """Some tests ask torch whether there is a GPU, which it has to deny."""
    if hasattr(request.module, "DEVICE"):
        monkeypatch.setattr(request.module, "DEVICE", str(devices.GPU))
    if make := getattr(request.module, "init_device_mesh", None):
        monkeypatch.setattr(
            request.module, "init_device_mesh", lambda _, *a, **k: make("cpu", *a, **k)
        )
    monkeypatch.setattr(test_utilities, "_new_group", dist.new_group)
    if views := sys.modules.get("tests.upstream.pytorch.views"):
        monkeypatch.setattr(views, "device", lambda: devices.GPU)
    monkeypatch.delenv("PYTEST_PLUGINS")  # a test's own processes have no ranks


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    rules.assert_no_fault(item.session.stash[MODE].notes)
    return result
