"""All of the way to NCCL that can be gone without a GPU."""

import json
import subprocess
import sys

import pytest

SPAWNING = """
import sys
from mcore_fixes.cli import main
from mcore_fixes.ranks import placement

where = placement.Placement()
where.start_method, placement.here = "spawn", lambda backend: where
sys.exit(main(["verify", "--json", "--deadline", "2", "reduce-noncontiguous"]))
"""


@pytest.mark.beyond_ci
def test_spawned_ranks_import_before_the_deadline_starts(affected):
    done = affected.run("-c", SPAWNING)
    assert [row["verdict"] for row in json.loads(done.stdout)["results"]] == ["cured"]


@pytest.mark.parametrize("command", ["tools.gpu --out unused", "mcore_fixes verify --backend nccl"])
def test_nccl_without_a_gpu_says_so(affected, command):
    done = affected.run("-m", *command.split(), CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1 and "NCCL needs a GPU" in done.stderr


def test_rehearsal_on_gloo(affected, tmp_path):
    done = affected.run("-m", "tools.gpu", "--rehearse", "--out", tmp_path, "scatter-noncontiguous")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "verdict: cured" in done.stdout and done.stdout.endswith("1 passed, 0 failed\n")
    [row] = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    assert (row["name"], row["failures"]) == ("scatter-noncontiguous", [])
    merging = subprocess.run(
        [sys.executable, "-m", "tools.gpu", "--merge", tmp_path], capture_output=True
    )
    assert merging.returncode == 1 and b"holds a rehearsal" in merging.stderr


def test_it_refuses_to_start_without_megatron(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tools.gpu", "--out", tmp_path], capture_output=True
    )
    assert done.returncode == 1 and b"megatron-core is not installed" in done.stderr


@pytest.mark.beyond_ci
def test_rehearsal_of_whole_models(affected, tmp_path):
    arguments = ["-m", "tools.gpu", "--rehearse", "--out", tmp_path, "--models", "tf32+tp", "ep"]
    done = affected.beside("transformer-engine==2.16.1").run(*arguments)
    assert "verdict: agrees" in done.stdout
    assert done.stdout.endswith("1 passed, 1 failed\n")  # one rank refuses EP=2


@pytest.mark.beyond_ci
def test_deadline_stops_the_run(affected, tmp_path):
    done = affected.run("-m", "tools.gpu", "--rehearse", "--out", tmp_path, "--deadline", "3")
    assert done.returncode == 1 and "not finished by the deadline" in done.stdout
