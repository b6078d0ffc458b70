"""Launching ranks, and the verdict on what they report."""

import multiprocessing
import os
import time

import pytest

from mcore_fixes.verify import verdict_of
from mcore_fixes.verify.launch import Result, launch

RIGHT, WRONG, SILENT = Result("value", [1]), Result("value", [2]), Result("value", None)
ERROR, CRASH, HANG = (Result(kind, kind) for kind in ("error", "crash", "hang"))


def meet(role):
    os.environ["ROLE"] = role
    if role == "late":
        time.sleep(60)


def work():
    role = os.environ["ROLE"]
    if role == "hangs":
        time.sleep(60)
    if role == "aborts":
        import faulthandler

        faulthandler.disable()
        os.abort()
    return {"answers": 42}[role]


@pytest.mark.parametrize(
    "roles, deadline, expected",
    [
        (["answers", "answers"], 30, [("value", 42), ("value", 42)]),
        (["answers", "hangs"], 4, [("value", 42), ("hang", "hangs (stopped after 4 s)")]),
        (["aborts", "hangs"], 30, [("crash", "crashes (SIGABRT)"), ("value", None)]),
        (["raises"], 30, [("error", "KeyError: 'raises'")]),
        (["late"], 0.2, [("error", "the ranks did not meet within 0.2 s")]),
    ],
)
def test_outcomes(roles, deadline, expected):
    start = time.monotonic()
    assert launch(meet, work, roles, deadline) == expected
    assert time.monotonic() - start < 20
    assert multiprocessing.active_children() == []


def test_spawn_as_used_on_gpus():
    assert launch(meet, work, ["answers"], 60, start_method="spawn") == [("value", 42)]


@pytest.mark.parametrize(
    "without, with_fix, verdict",
    [
        ([WRONG, RIGHT], [RIGHT, RIGHT], "cured"),
        ([ERROR, CRASH], [SILENT, RIGHT], "cured"),
        ([HANG, RIGHT], [RIGHT, RIGHT], "cured"),
        ([RIGHT, SILENT], [RIGHT, SILENT], "not affected"),
        ([WRONG, WRONG], [RIGHT, WRONG], "still wrong"),
        ([RIGHT, RIGHT], [RIGHT, HANG], "still wrong"),
        ([SILENT, SILENT], [SILENT, SILENT], "still wrong"),
        ([ERROR, RIGHT], [RIGHT, RIGHT], "could not run"),
        ([WRONG, WRONG], [RIGHT, ERROR], "could not run"),
    ],
)
def test_verdict(without, with_fix, verdict):
    assert verdict_of(without, with_fix, [1]) == verdict
