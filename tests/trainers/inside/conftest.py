"""Tests that run beside ms-swift and verl. Each starts in a process that has neither's patches."""

from tests.trainers.jobs import _hardware  # isort: skip

_hardware.install()

# The trainers' slow dependencies, so that each test need not import them again.
import datasets  # noqa: E402, F401
import peft  # noqa: E402, F401

from mcore_fixes.ranks.launch import VALUE, launch  # noqa: E402
from tests.in_release.conftest import with_theirs  # noqa: E402, F401
from tools import oracle  # noqa: E402

oracle.prepare("gloo")


def in_a_fresh_process(work):
    [result] = launch(lambda seat: None, work, [None], deadline=600)
    assert result.kind == VALUE, result.content
    return result.content
