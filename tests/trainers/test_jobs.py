"""Real trainers train, save and resume a tiny model, each through its own entry point."""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from mcore_fixes import audit, recipe
from mcore_fixes.check import judge
from mcore_fixes.engine import registry
from mcore_fixes.record import files
from tests.integration.conftest import last_json
from tools.environments import BASES, FOR_NEMO_2, FOR_TRAINERS, Base, Setup

from .jobs import Run

BEYOND = pytest.mark.beyond_ci
TE = "2.16.1"
# Each run then records beside its own folder.
RECORDING = {"MCORE_FIXES_RECORD": "1", "MCORE_FIXES_RECORD_STEPS": "1-4"}


class Trainer(NamedTuple):
    job: str
    core: str
    base: Base
    packages: tuple = ()

    def run(self, *runs, **variables):
        """By run, each rank's outcome."""
        releases = (*self.packages, f"megatron-core=={self.core}", f"transformer-engine=={TE}")
        setup = Setup(self.base, releases)
        job = f"tests.trainers.jobs.{self.job}"
        return last_json(setup.run("-m", job, json.dumps(runs), **variables))

    def audit(self, *what):
        releases = ["--release", self.core, "--transformer-engine", TE]
        command = [sys.executable, "-m", "mcore_fixes", "audit", "--json", *releases, *what]
        done = subprocess.run(command, capture_output=True, text=True)
        return {row["id"]: row["verdict"] for row in json.loads(done.stdout)["results"]}


MEGATRON_LM = Trainer("megatron_lm", "0.17.1", BASES["2.8.0"])
BRIDGE = Trainer("megatron_bridge", "0.16.1", FOR_TRAINERS, ("megatron-bridge==0.3.1",))
NEMO = Trainer("nemo_2", "0.14.0", FOR_NEMO_2, ("nemo-toolkit==2.5.3",))


def fixes_that(ranks, condition):
    return {i for rank in ranks for i, status in rank["status"].items() if condition(status)}


def fired(ranks):
    return fixes_that(ranks, lambda status: status["hits"])


def of_steps(rank, name):
    return [step[name] for step in rank["steps"]]


def check(run, reference=None):
    """The exit status, and the fixes that it names."""
    result = judge(Path(f"{run}-records"), reference and Path(f"{reference}-records"))
    assert result.findings or not (result.not_checked or result.cannot_judge), result
    return result.exit_status, {fix_id for each in result.findings for fix_id in each.fixes}


def assert_audit_reads_all_of(run, trainer):
    """The log and the checkpoint agree, and no verdict waits for a setting that they hold."""
    [log], [checkpoint] = recipe.read(Path(f"{run}.log")), recipe.read(run)
    assert log.trainer == checkpoint.trainer == trainer.job.replace("_", "-")
    shared = log.settings.keys() & checkpoint.settings.keys()
    assert len(shared) > 50
    assert [
        n for n in shared if (log.settings[n] or None) != (checkpoint.settings[n] or None)
    ] == []
    versions = {"megatron-core": trainer.core, "transformer-engine": TE}
    for job in (log, checkpoint):
        held = {key.rpartition(".")[-1] for key in job.source.texts} - {"data_parallel_size"}
        for fix in registry.fixes().values():
            assert held.isdisjoint(audit.judge(fix, job.settings, versions).missing)


def runs_that_meet_bugs(folder):
    """One rank trains, and a job at TP=2 resumes from there with a lower learning rate."""
    first = Run(str(folder / "first"), mla=True)
    resumed = first._replace(folder=str(folder / "resumed"), load=first.folder)
    resumed = resumed._replace(tp=2, sequence_parallel=True, perform_initialization=False)
    return first, resumed._replace(lr=0.001, override_lr=True)


@pytest.mark.parametrize(
    "trainer, record, bugs",
    [
        (MEGATRON_LM, "resumed.log", {"uninitialized-grad-norm"}),
        pytest.param(
            BRIDGE, "resumed", {"uninitialized-grad-norm", "duplicated-linear-norm"}, marks=BEYOND
        ),
    ],
    ids=["megatron-lm", "megatron-bridge"],
)
def test_the_fixes_that_audit_names_fire(trainer, record, bugs, tmp_path):
    [one_rank], resumed = trainer.run(*runs_that_meet_bugs(tmp_path), **RECORDING)
    verdicts = trainer.audit(tmp_path / record)
    assert {i for i, verdict in verdicts.items() if verdict == "exposed"} == bugs
    assert_audit_reads_all_of(tmp_path / "resumed", trainer)
    assert verdicts["resume-lr"] == "depends"  # on the learning rate that the checkpoint has
    assert (fired([one_rank]), fired(resumed)) == (set(), {*bugs, "resume-lr"})
    assert fixes_that(resumed, lambda status: status["state"] == "failed") == set()
    assert fixes_that(resumed, lambda status: "does not reach" in status["reason"]) == set()
    for rank in resumed:
        assert of_steps(rank, "lr") == [0.001, 0.001]
        assert of_steps(rank, "norm")[0] == pytest.approx(of_steps(one_rank, "norm")[2], rel=1e-5)

    assert check(tmp_path / "resumed") == (0, set())
    # Its gradients are right, and its updates follow the new learning rate.
    result = judge(tmp_path / "resumed-records", tmp_path / "first-records")
    assert {(each.step, each.quantity) for each in result.findings} == {(3, "update")}
    assert result.findings[0].scale == pytest.approx(0.1, rel=0.01)


@BEYOND
@pytest.mark.parametrize("trainer", [MEGATRON_LM, BRIDGE, NEMO], ids=lambda trainer: trainer.job)
def test_without_the_plugin_that_recipe_is_wrong(trainer, tmp_path):
    runs = runs_that_meet_bugs(tmp_path)
    [one_rank], [resumed, _] = trainer.run(*runs, MCORE_FIXES_DISABLE="all", **RECORDING)
    status, suspects = check(tmp_path / "resumed")
    assert status == 1 and "uninitialized-grad-norm" in suspects
    assert of_steps(resumed, "lr") == [0.01, 0.01]
    assert of_steps(resumed, "norm")[0] != pytest.approx(of_steps(one_rank, "norm")[2], rel=1e-3)


@BEYOND
def test_nemo_stops_at_a_new_learning_rate(tmp_path):
    with pytest.raises(AssertionError, match="loading has put back the checkpoint's max_lr"):
        NEMO.run(*runs_that_meet_bugs(tmp_path))


@BEYOND
def test_nemo_gets_the_right_norm(tmp_path):
    first, second = runs_that_meet_bugs(tmp_path)
    [one_rank], resumed = NEMO.run(first, second._replace(lr=first.lr))
    verdicts = NEMO.audit("--", "--tensor-model-parallel-size=2", "--no-initialization")
    [log] = recipe.read(tmp_path / "resumed.log")
    assert (log.trainer, log.settings["tensor_model_parallel_size"]) == ("nemo-2", 2)
    assert fired(resumed) == {i for i, verdict in verdicts.items() if verdict == "exposed"}
    for rank in resumed:
        assert of_steps(rank, "norm") == pytest.approx(of_steps(one_rank, "norm")[2:], rel=1e-4)
        assert of_steps(rank, "lr") == [0.01, 0.01]
        assert not rank["status"]["resume-lr"]["hits"]


@BEYOND
@pytest.mark.parametrize("trainer", [MEGATRON_LM, BRIDGE, NEMO], ids=lambda trainer: trainer.job)
def test_a_right_recipe_keeps_every_bit(trainer, tmp_path):
    by_mode = []
    for mode in ("DISABLE", "OBSERVE", "ENABLE"):
        first = Run(str(tmp_path / mode), tp=2, pp=2, sequence_parallel=True, bf16=True)
        resumed = first._replace(folder=f"{first.folder}-resumed", load=first.folder)
        variables = {f"MCORE_FIXES_{mode}": "all", **(RECORDING if mode == "ENABLE" else {})}
        whole, second_half = trainer.run(first, resumed, **variables)
        assert fired(whole + second_half) == set()
        assert [rank["steps"][2:] for rank in whole] == [rank["steps"] for rank in second_half]
        by_mode.append([rank["steps"] for rank in whole])
    off, observing, on = by_mode
    assert len(set(of_steps(whole[0], "weights"))) == 4
    assert off == observing == on
    assert check(resumed.folder, first.folder) == (0, set())


@BEYOND
def test_check_finds_a_learning_rate_that_a_resume_ignores(tmp_path):
    first = Run(str(tmp_path / "first"))
    resumed = first._replace(load=first.folder, lr=0.001, override_lr=True)
    off, on = (resumed._replace(folder=str(tmp_path / name)) for name in ("off", "on"))
    MEGATRON_LM.run(first, off, MCORE_FIXES_DISABLE="resume-lr", **RECORDING)
    MEGATRON_LM.run(on, **RECORDING)
    assert check(off.folder, on.folder) == (1, {"resume-lr"})


@BEYOND
def test_check_places_the_adapters_of_bridges_lora(tmp_path):
    first = Run(str(tmp_path / "first"))
    tuned = Run(str(tmp_path / "tuned"), load=first.folder, tp=2, lora=True)
    BRIDGE.run(first, tuned, **RECORDING)
    assert check(tuned.folder) == (0, set())
    shards = files.read(tmp_path / "tuned-records" / files.name_of(0, 2, 0)).shards
    trained = [shard.name for shard in shards if shard.role == files.TRAINABLE]
    assert len(trained) == 8 and all(".adapter." in name for name in trained)
