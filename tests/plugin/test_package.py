"""The real fixes, without the real frameworks."""

import json
from pathlib import Path

import pytest
import wrapt

from mcore_fixes.engine import registry
from mcore_fixes.engine.ranks import list_differences


def test_import_loads_no_framework_and_none_of_the_tools(sandbox):
    for name in ("torch", "numpy", "nemo", "megatron/core", "megatron_fsdp"):
        sandbox.write(f"{name}/__init__.py", "raise SystemExit('imported')")
    sandbox.run(
        """
        import sys, mcore_fixes
        tools = [name for name in sys.modules if name.endswith((".verify", ".cli", ".bundle"))]
        assert not tools, tools
        states = {found["state"] for found in mcore_fixes.status().values()}
        assert states == {"waiting", "not needed"}  # some bugs need Transformer Engine
    """,
        MCORE_FIXES_ENABLE="all",
    )


def test_autoload_finds_a_wrapt_that_is_not_on_the_path_yet(sandbox):
    later, root = Path(wrapt.__file__).parents[1], Path(__file__).parents[2]
    code = f"""
import site, sys
site.getsitepackages = lambda: [{str(later)!r}]
sys.path.append({str(root / "autoload")!r})
before = list(sys.path)
import _mcore_fixes_autoload
_mcore_fixes_autoload.load()
assert "mcore_fixes" in sys.modules and sys.path == before
"""
    done = sandbox.python("-S", "-c", code, MCORE_FIXES_AUTOLOAD="1")
    assert done.returncode == 0, done.stderr


def test_unknown_id_in_the_disable_list(sandbox):
    log = sandbox.run("import mcore_fixes", MCORE_FIXES_DISABLE="pipline_dtype")
    assert "no fix 'pipline-dtype'; the nearest is 'pipeline-dtype'" in log


@pytest.mark.parametrize("command", [["verify"], ["patch", "apply"]])
def test_unknown_id_on_the_command_line(sandbox, command):
    done = sandbox.python("-m", "mcore_fixes", *command, "label-smothing")
    assert done.returncode == 2
    assert "the nearest is 'label-smoothing'" in done.stderr


def status_of(sandbox, fix_id):
    others = ",".join(registry.fixes().keys() - {fix_id})
    done = sandbox.python("-m", "mcore_fixes", "status", "--json", MCORE_FIXES_DISABLE=others)
    report = json.loads(done.stdout)
    return done.returncode, report, report["fixes"][fix_id]


@pytest.mark.parametrize(
    "source, code, state, reason",
    [
        ("print('noise')\ndef _reduce(input_, group, new=1): pass", 0, "applied", "_reduce"),
        ("def _reduce(tensor): pass", 1, "failed", "unknown signature"),
        ("import triton_is_missing", 1, "failed", "ModuleNotFoundError"),
    ],
)
def test_status_command(sandbox, source, code, state, reason):
    sandbox.package("megatron/core", "0.16.1")
    sandbox.write("megatron/core/tensor_parallel/mappings.py", source)
    returned, report, found = status_of(sandbox, "reduce-noncontiguous")
    assert (returned, found["state"]) == (code, state)
    assert reason in found["reason"]
    assert report["versions"]["megatron-core"] == "0.16.1"
    assert "megatron-core" not in report["untested"]


def test_status_calls_a_newer_release_untested(sandbox):
    sandbox.package("megatron/core", "0.30.0")
    code, report, found = status_of(sandbox, "pipeline-dtype")
    assert (code, found["state"]) == (1, "failed")
    assert "megatron-core" in report["untested"]
    assert "megatron-core is untested" in sandbox.python("-m", "mcore_fixes", "status").stdout


def test_status_of_a_project_that_is_not_installed(sandbox):
    code, _, found = status_of(sandbox, "nemo-stage-dtype")
    assert code == 0
    assert found == {"state": "not needed", "reason": "nemo-toolkit is not installed.", "hits": 0}


def test_verify_says_what_to_install(sandbox):
    done = sandbox.python("-m", "mcore_fixes", "verify", "pipeline-dtype", "--json")
    assert done.returncode == 1
    assert "install megatron-core" in done.stderr
    assert json.loads(done.stdout)["ok"] is False


def test_odd_ranks_among_ten_thousand_fit_a_few_lines():
    facts = {rank: {"torch": "2.8.0", "disabled fixes": "none"} for rank in range(10_000)}

    def found():
        return list_differences((each, [rank]) for rank, each in facts.items())

    assert found() == []
    for rank in [*range(8, 16), 4711]:
        facts[rank]["torch"] = "2.9.1"
    assert found() == ["torch: 2.9.1 on ranks 8-15, 4711, against 2.8.0 on 9991 others"]
    for rank in range(1, 10_000, 2):
        facts[rank]["disabled fixes"] = "all"
    for rank in range(5000):
        facts[rank]["torch"] = f"2.8.0+{rank}"
    assert "(5000 in all)" in found()[1]
    assert len("".join(found())) < 400


@pytest.mark.parametrize("name", ["nemo", "megatron", "megatron.core", "torch"])
@pytest.mark.parametrize("stub", ["MagicMock()", "types.ModuleType(name)", "None", "object()"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_stub_in_place_of_a_project(sandbox, name, stub, when):
    put = f"sys.modules[name] = {stub}"
    code = f"""
        import sys, types
        from unittest.mock import MagicMock
        name = {name!r}
        {put if when == "before" else ""}
        import mcore_fixes
        {put}
        states = {{found["state"] for found in mcore_fixes.status().values()}}
        assert states == {{"waiting", "not needed"}}  # some bugs need Transformer Engine
    """
    assert sandbox.run(code, MCORE_FIXES_STRICT="1", MCORE_FIXES_ENABLE="all") == ""


@pytest.mark.parametrize("strict", ["", "1"])
def test_autoload_of_a_broken_plugin(sandbox, strict):
    sandbox.write("wrapt.py", "raise ImportError('half installed')")
    folder = str(Path(__file__).parents[2] / "autoload")
    code = f"import site; site.addsitedir({folder!r}); print('trains')"
    done = sandbox.python("-S", "-c", code, MCORE_FIXES_AUTOLOAD="1", MCORE_FIXES_STRICT=strict)
    assert "half installed" in done.stderr
    assert (done.returncode, done.stdout) == ((1, "") if strict else (0, "trains\n"))
