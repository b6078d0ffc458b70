"""Observing, opting in and counting."""

import pytest

from .test_engine import PLUGIN, toy  # noqa: F401

pytestmark = pytest.mark.usefixtures("toy")
TWICE = "import plugin, toy.maths; results = [toy.maths.double(2) for _ in range(2)]\n"


def declare(sandbox, options):
    sandbox.write("plugin.py", PLUGIN.replace("targets=[target]", f"targets=[target], {options}"))


@pytest.mark.parametrize(
    "variables, state, result, hits",
    [
        ({}, "applied", 4, 2),
        ({"OBSERVE": "add-one"}, "disabled", 3, 2),
        ({"OBSERVE": "ALL"}, "disabled", 3, 2),
        ({"OBSERVE": "static"}, "applied", 4, 2),
        ({"OBSERVE": "all", "DISABLE": "add-one"}, "disabled", 3, 0),
        ({"ENABLE": "Add_One"}, "applied", 4, 2),
        ({"ENABLE": "all", "OBSERVE": "add-one"}, "disabled", 3, 2),
        ({"ENABLE": "all", "DISABLE": "add-one"}, "disabled", 3, 0),
    ],
)
def test_what_a_fix_does(sandbox, variables, state, result, hits):
    observes = bool(hits) and state == "disabled"
    code = (
        f"{TWICE}found = plugin.status()['add-one']\n"
        f"assert (found['state'], results, found['hits']) == {state, [result] * 2, hits}, found\n"
        f"assert ('only observes' in found['reason']) == {observes}"
    )
    log = sandbox.run(code, **{f"MCORE_FIXES_{name}": value for name, value in variables.items()})
    assert log.count("add-one: It is one short.") == bool(hits)
    assert ("only observes, so nothing was changed" in log) == observes


def test_bug_that_only_a_collective_could_detect(sandbox):
    declare(sandbox, "observable=False")
    code = f"{TWICE}assert results == [3, 3] and 'cannot be observed' in plugin.reason()"
    sandbox.run(code, MCORE_FIXES_OBSERVE="all")


def test_observer_that_cannot_be_installed_says_so_and_stops_no_job(sandbox):
    sandbox.write("toy/maths.py", "")
    code = "import plugin, toy.maths; assert 'failed, and sees nothing' in plugin.reason()"
    sandbox.run(code, MCORE_FIXES_OBSERVE="all", MCORE_FIXES_STRICT="1")


@pytest.mark.parametrize("variable", ["MCORE_FIXES_OBSERVE", "MCORE_FIXES_ENABLE"])
def test_unknown_id(sandbox, variable):
    log = sandbox.run("import mcore_fixes", **{variable: "pipline-order"})
    assert f"{variable}: there is no fix 'pipline-order'; the nearest is 'pipeline-order'" in log


@pytest.mark.parametrize("variable", ["RANK", "SLURM_PROCID"])
def test_log_line_names_the_rank(sandbox, variable):
    assert sandbox.run(TWICE, **{variable: "4711"}).endswith("one short. [rank 4711]\n")
