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
    done = run(core, "status", "--require", FIX.upper(), COLUMNS="80")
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


def test_a_project_is_required_with_its_fixes(core):
    done = run(core, "status", "--require", "Megatron_Core", MCORE_FIXES_DISABLE="all")
    assert done.returncode == 1 and f"{FIX}, " in done.stderr and len(done.stderr.splitlines()) == 1


def test_one_import_error_is_shown_once(core):
    core.write("megatron/core/__init__.py", "raise ValueError('no driver')")
    done = run(core, "status", "--require", "all", MCORE_FIXES_DISABLE="")
    assert (
        done.returncode == 1
        and " ".join((done.stdout + done.stderr).split()).count("no driver") == 1
    )


@pytest.mark.parametrize(
    "variables, said",
    [
        (
            {"ENABLED": FIX},
            "no variable 'MCORE_FIXES_ENABLED'; the nearest is 'MCORE_FIXES_ENABLE'",
        ),
        ({"ENABLE": "frozen-routr-bias"}, "the nearest is 'frozen-router-bias'"),
        ({"ENABLE": FIX, "DISABLE": FIX}, f"names {FIX}, but MCORE_FIXES_DISABLE overrules"),
        ({"OBSERVE": FIX, "DISABLE": "all"}, f"names {FIX}, but MCORE_FIXES_DISABLE overrules"),
    ],
)
def test_a_mistaken_variable_is_named_and_stops_a_strict_job(core, variables, said):
    variables = {f"MCORE_FIXES_{name}": value for name, value in variables.items()}
    assert said in core.run("import mcore_fixes", **variables)
    done = core.python("-c", "import mcore_fixes", MCORE_FIXES_STRICT="1", **variables)
    assert done.returncode == 1 and said in done.stderr
    done = run(core, "status", "--require", "all", MCORE_FIXES_STRICT="1", **variables)
    assert done.returncode == 1 and said in done.stderr and "Traceback" not in done.stderr


def test_observing_all_but_one_is_no_mistake(sandbox):
    variables = {"MCORE_FIXES_OBSERVE": "all", "MCORE_FIXES_DISABLE": FIX}
    assert not sandbox.run("import mcore_fixes", MCORE_FIXES_STRICT="1", **variables)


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
