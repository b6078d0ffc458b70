"""Launching ranks, and the verdict on what they report."""

import multiprocessing
import os
import time

import pytest

from mcore_fixes import verify
from mcore_fixes.ranks.launch import Result, launch
from mcore_fixes.verify import verdict_of

RIGHT, WRONG, SILENT = Result("value", [1]), Result("value", [2]), Result("value", None)
ERROR, CRASH, HANG = (Result(kind, kind) for kind in ("error", "crash", "hang"))


def meet(role):
    os.environ["ROLE"] = role
    time.sleep({"late": 60, "slow to import": 2.5}.get(role, 0))


def work():
    role = os.environ["ROLE"]
    if role == "hangs":
        time.sleep(60)
    if role == "aborts":
        import faulthandler

        faulthandler.disable()
        os.abort()
    return {"answers": 42, "slow to import": 43}[role]


@pytest.mark.parametrize(
    "roles, deadline, expected",
    [
        (["answers", "answers"], 30, [("value", 42), ("value", 42)]),
        (["answers", "hangs"], 2, [("value", 42), ("hang", "hangs (stopped after 2 s)")]),
        (["answers", "slow to import"], 2, [("value", 42), ("value", 43)]),
        (["aborts", "hangs"], 30, [("crash", "crashes (SIGABRT)"), ("value", None)]),
        (["raises"], 30, [("error", "KeyError: 'raises'")]),
    ],
)
def test_outcomes(roles, deadline, expected):
    start = time.monotonic()
    assert launch(meet, work, roles, deadline) == expected
    assert time.monotonic() - start < 55, "it should not wait for a rank that hangs"
    assert multiprocessing.active_children() == []


def test_ranks_that_never_meet_are_no_hang():
    unmet = "error", "the ranks did not meet within 0.5 s"
    assert launch(meet, work, ["hangs", "late"], 30, time_to_meet=0.5) == [unmet, unmet]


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
        ([ERROR, HANG], [RIGHT, RIGHT], "could not run"),
        ([HANG, ERROR], [HANG, ERROR], "could not run"),
        ([WRONG, WRONG], [RIGHT, ERROR], "could not run"),
    ],
)
def test_verdict(without, with_fix, verdict):
    assert verdict_of(without, with_fix, [1]) == verdict


def test_error_is_shown_and_not_its_peers_hang():
    assert (
        verify._describe([HANG, Result("error", "OSError: no such file")])
        == "OSError: no such file"
    )
