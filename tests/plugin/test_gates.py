"""`--require`, and what `status` prints."""

import pytest

from mcore_fixes.engine import states

FIX = "reduce-noncontiguous"
OTHERS = ",".join(states.fixes.keys() - {FIX})
NOISY = """
    import logging, sys, warnings
    warnings.warn("noise"); logging.warning("noise"); print("noise", file=sys.stderr)
    def _reduce(input_, group): pass
"""


def run(sandbox, *arguments, **variables):
    variables = {"MCORE_FIXES_DISABLE": OTHERS, **variables}
    return sandbox.python("-m", "mcore_fixes", *arguments, **variables)


@pytest.fixture
def core(sandbox):
    sandbox.package("megatron/core", "0.16.1")
    sandbox.write("megatron/core/tensor_parallel/mappings.py", NOISY)
    return sandbox


@pytest.mark.parametrize("command", ["status", "verify"])
@pytest.mark.parametrize("name", ["megatron-core", FIX])
def test_without_megatron(sandbox, command, name):
    done = run(sandbox, command, "--require", name)
    assert done.returncode == 1 and "megatron-core" in done.stderr


def test_met_quietly_and_a_line_for_each_fix(core):
    done = run(core, "status", "--require", f"Megatron_Core,{FIX}", COLUMNS="80")
    assert (done.returncode, done.stderr) == (0, "")
    lines = done.stdout.partition("\n\n")[2].splitlines()
    assert [line.split()[0] for line in lines] == list(states.fixes)
    assert max(map(len, lines)) <= 100


@pytest.mark.parametrize("variable", ["MCORE_FIXES_DISABLE", "MCORE_FIXES_OBSERVE"])
def test_fix_that_is_not_in_force(core, variable):
    assert run(core, "status", **{variable: "all"}).returncode == 0
    done = run(core, "status", "--require", FIX, **{variable: "all"})
    assert done.returncode == 1 and f"{FIX} is required, but it is disabled" in done.stderr


def test_release_that_is_too_old_to_be_cured(core):
    core.package("megatron/core", "0.3.0")
    assert run(core, "status").returncode == 0
    assert "the fault may be there" in run(core, "status", "--require", FIX).stderr


def test_unknown_name(sandbox):
    done = run(sandbox, "status", "--require", "megatron-cor")
    assert done.returncode == 2 and "the nearest is 'megatron-core'" in done.stderr
