"""`mcore-fixes verify` and `status` on a real release, when things go wrong too."""

import json
import signal
import subprocess
import time
from pathlib import Path

import pytest

from mcore_fixes.cli import main
from mcore_fixes.engine import registry
from tools.environments import setup_of

from .conftest import LOOPBACK, last_json

MAPPINGS = "megatron/core/tensor_parallel/mappings.py"


def verify(setup, *arguments, launcher=(), **options):
    done = setup.run(*launcher, "-m", "mcore_fixes", "verify", "--json", *arguments, **options)
    return done.returncode, json.loads(done.stdout)["results"]


def append(path, text):
    path.write_text(path.read_text() + text)


def test_disabled_fix_is_still_wrong(affected):
    ids = "Label_Smoothing", "global-aux-loss"
    code, [row, other] = verify(affected, *ids, MCORE_FIXES_DISABLE="label-smoothing")
    assert other["verdict"] == "cured"
    assert (code, row["verdict"], row["with_fix"]) == (1, "still wrong", "0.972 / 0.372")
    assert "disabled" in row["note"]


def test_release_that_does_not_import(affected, tree):
    (tree / "megatron/core/__init__.py").write_text("import triton_is_missing")
    code, rows = verify(affected, "pipeline-dtype", "scatter-noncontiguous", ahead=[tree])
    assert (code, [row["verdict"] for row in rows]) == (1, ["could not run", "cured"])
    assert "triton_is_missing" in rows[0]["note"]


@pytest.mark.parametrize(
    "variables, complaint",
    [
        ({"TORCHDYNAMO_DISABLE": "0"}, ""),
        ({"MCORE_FIXES_OBSERVE": "all"}, "are required, but they are disabled"),
        # 0.16 does not have the first one's bug, so that one may be off.
        pytest.param(
            {"MCORE_FIXES_DISABLE": "fsdp-first-step,resume-rl"},
            "there is no fix 'resume-rl'",
            marks=pytest.mark.beyond_ci,
        ),
    ],
    ids=["in force", "observing", "mistyped"],
)
def test_require_all(affected, variables, complaint):
    done = affected.run("-m", "mcore_fixes", "status", "--require", "all", **variables)
    assert done.returncode == bool(complaint) and complaint in done.stderr
    assert "fsdp-first-step" not in done.stderr


def test_published_release_gets_no_fix_for_a_bug_that_it_lacks():
    code = """
import json, mcore_fixes, megatron.core, torch
from megatron.core.tensor_parallel.mappings import _reduce
wrapped = [hasattr(f, "_mcore_fixes") for f in (_reduce, torch.distributed.batch_isend_irecv)]
print(json.dumps([wrapped, mcore_fixes.status()]))
"""
    wrapped, found = last_json(setup_of("megatron-core", "0.21.0").run("-c", code))
    assert wrapped == [False, False]
    for fix in registry.fixes().values():
        if "megatron-core" in fix.affected and not fix.only_with:
            is_fixed = fix.affected["megatron-core"].fixed_in is not None
            assert (found[fix.id]["state"] == "not needed") == is_fixed, fix.id


@pytest.mark.beyond_ci
def test_status_and_verify_on_a_patched_tree(affected, tree, patchable, request):
    assert main(["patch", "apply", "--target", str(tree)]) == 0
    some = ["aux-loss-scale", "mtp-cp-loss", "pipeline-dtype", "reduce-noncontiguous"]
    verified = patchable if request.config.getoption("--all") else some
    code, rows = verify(affected, *verified, ahead=[tree])
    assert (code, {row["verdict"] for row in rows}) == (0, {"not affected"})

    done = affected.run("-m", "mcore_fixes", "status", "--json", ahead=[tree])
    fixes = json.loads(done.stdout)["fixes"]
    assert done.returncode == 0
    assert [i for i, found in fixes.items() if "has its patch" in found["reason"]] == patchable
    assert fixes["reduce-noncontiguous"]["state"] == "not needed"


def test_disabling_does_not_turn_a_patch_off(affected, tree):
    assert main(["patch", "apply", "expert-grad-group", "--target", str(tree)]) == 0
    done = affected.run("-m", "mcore_fixes", "status", ahead=[tree], MCORE_FIXES_DISABLE="all")
    text = " ".join(done.stdout.split())
    assert text.count("patch revert expert-grad-group") == 1
    assert text.count("patch revert") == 3  # with the two patches that it relies on


@pytest.mark.beyond_ci
def test_pre_release_without_megatron_fsdp():
    code = "import mcore_fixes, megatron.core; print(mcore_fixes.status()['fsdp-key-order'])"
    done = setup_of("megatron-core", "0.14.0rc4").run("-c", code, MCORE_FIXES_STRICT="1")
    assert "'state': 'not needed'" in done.stdout, done.stderr


@pytest.mark.beyond_ci
def test_under_torchrun_with_a_rank_to_spare(affected):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=3", *LOOPBACK]
    code, [row] = verify(affected, "scatter-noncontiguous", launcher=torchrun)
    assert (code, row["verdict"]) == (0, "cured")


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


@pytest.mark.parametrize(
    "ending, in_import",
    [
        (signal.SIGKILL, False),
        ("deadline", False),
        pytest.param(signal.SIGINT, False, marks=pytest.mark.beyond_ci),
        pytest.param(signal.SIGKILL, True, marks=pytest.mark.beyond_ci),
    ],
)
def test_hang_leaves_no_process_behind(affected, tree, tmp_path, ending, in_import):
    pids = tmp_path / "pids"
    hang = f"""
def _reduce(input_, group):
    import os, time
    if type(group).__name__ == "ProbeGroup":  # the plugin's probe
        return input_
    print(os.getpid(), os.getppid(), file=open({str(pids)!r}, "a"), flush=True)
    time.sleep(600)
"""
    append(tree / MAPPINGS, hang + "_reduce(None, None)\n" * in_import)
    command = [affected.base.interpreter(), "-m", "mcore_fixes", "verify", "reduce-noncontiguous"]
    with subprocess.Popen(
        [*command, "--deadline", "3" if ending == "deadline" else "300"],
        env=affected.environment([tree]),
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        if ending != "deadline":
            while process.poll() is None and not (
                pids.exists() and pids.read_text().count("\n") > 1
            ):
                time.sleep(0.1)
            process.send_signal(ending)
        output, _ = process.communicate(timeout=120)
    assert process.returncode == {"deadline": 1, signal.SIGINT: 130, signal.SIGKILL: -9}[ending]
    assert ("hangs" in output and "1 still wrong" in output) == (ending == "deadline")
    started, patience = pids.read_text().split(), time.monotonic() + 60
    while any(map(is_running, started)) and time.monotonic() < patience:
        time.sleep(0.1)
    assert started and not any(map(is_running, started))
