"""`--require`, and what `status` prints."""

import pytest

from mcore_fixes.engine import registry

FIX = "reduce-noncontiguous"
OTHERS = ",".join(registry.fixes().keys() - {FIX})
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
@pytest.mark.parametrize("name", ["megatron-core", FIX, "all"])
def test_without_megatron(sandbox, command, name):
    done = run(sandbox, command, "--require", name)
    assert done.returncode == 1 and "megatron-core" in done.stderr


def test_summary_and_groups(core):
    done = run(core, "status", "--require", f"Megatron_Core,{FIX}", COLUMNS="80")
    assert (done.returncode, done.stderr) == (0, "")
    summary, off, active = done.stdout.split("\n\n")
    count = len(registry.fixes()) - 1
    assert "megatron-core 0.16.1" in summary
    assert summary.endswith(f"\n0 failed, {count} off, 1 active, 0 not needed")
    assert active.split() == [
        *["Active,", "for", "a", "bug", "that", "this", "release", "has", "(1):"],
        FIX,
    ]
    assert off.count("Off, because MCORE_FIXES_DISABLE names it.") == count


def test_long_reason_is_given_whole(core):
    parameters = ", ".join(f"parameter_{number}" for number in range(20))
    core.write("megatron/core/tensor_parallel/mappings.py", f"def _reduce({parameters}): pass")
    output = run(core, "status").stdout
    assert f"({parameters})." in " ".join(output.split())
    assert max(map(len, output.splitlines())) <= 100


@pytest.mark.parametrize("variable", ["MCORE_FIXES_DISABLE", "MCORE_FIXES_OBSERVE"])
def test_fix_that_is_not_in_force(core, variable):
    assert run(core, "status", **{variable: "all"}).returncode == 0
    done = run(core, "status", "--require", FIX, **{variable: "all"})
    assert done.returncode == 1 and f"{FIX} is required, but it is disabled" in done.stderr


def test_release_that_is_too_old_to_be_cured(core):
    core.package("megatron/core", "0.3.0")
    assert run(core, "status").returncode == 0
    assert "The bug may be there" in run(core, "status", "--require", FIX).stderr


def test_measured_release_from_before_the_bug_meets_the_requirement(core):
    others = ",".join(registry.fixes().keys() - {"fsdp-first-step"})
    done = run(core, "status", "--require", "fsdp-first-step", MCORE_FIXES_DISABLE=others)
    assert (done.returncode, done.stderr) == (0, "")


def test_unknown_name(sandbox):
    done = run(sandbox, "status", "--require", "megatron-cor")
    assert done.returncode == 2 and "the nearest is 'megatron-core'" in done.stderr
