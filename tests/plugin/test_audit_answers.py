"""Which release `audit` judges, and how it helps a person decide."""

import json

import pytest

from mcore_fixes.cli import main
from mcore_fixes.engine import registry
from mcore_fixes.fix import Damage

from .test_audit import LOG, written

ROUTER_LOSS = ["--num-experts=8", "--moe-aux-loss-coeff=0.01", "--context-parallel-size=2"]
PADDING = ["--use-distributed-optimizer", "--dist-ckpt-optim-fully-reshardable", "--bf16"]
PADDING += ["--overlap-grad-reduce", "--save=/run"]
PLUGIN = (
    "mcore-fixes 0.3.0 on megatron-core 0.17.1, torch 2.8.0: 30 fixes in force, 5 waiting for "
    "their modules, 3 off, 0 failed."
)


@pytest.fixture
def audit(capsys):
    """Returns the exit status, and the text as one line, or the JSON with its results by id."""

    def run(*arguments):
        code = main(["audit", *map(str, arguments)])
        out, error = capsys.readouterr()
        if "--json" not in arguments or error:
            return code, " ".join((out + error).split())
        found = json.loads(out)
        return code, {**found, **{each["id"]: each for each in found["results"]}}

    return run


@pytest.mark.parametrize(
    "release, verdict",
    [
        ("0.15.0rc2", "exposed"),
        ("0.16.0rc0", "depends"),
        ("0.16.0.dev3", "depends"),
        ("0.16.0+1a2b3c", "depends"),
        ("0.16.0", "not exposed"),
        ("0.16.1+1a2b3c", "not exposed"),
    ],
)
def test_a_source_build_may_predate_the_fix(audit, release, verdict):
    _, found = audit("--json", "--release", release, "--", *ROUTER_LOSS)
    assert found["aux-loss-scale"]["verdict"] == verdict


@pytest.mark.parametrize("number, hint", [("25.09", "--release 0.14"), ("2.5.3", "pip show")])
def test_a_number_that_is_no_release(audit, number, hint):
    code, error = audit("--release", number, "--", "--bf16")
    assert code == 2 and hint in error


def test_the_log_names_its_release(audit, tmp_path):
    lines = "> Megatron-Core version .......... 0.19.2\n> Transformer Engine version ... 2.14.0\n"
    log = written(tmp_path, lines + LOG)
    _, found = audit("--json", log)
    assert "versions" not in found
    assert found["jobs"][0]["versions"] == {
        "megatron-core": "0.19.2",
        "transformer-engine": "2.14.0",
    }
    code, text = audit("--release", "0.21", log)
    assert code == 1 and "names megatron-core 0.19.2, and --release says 0.21" in text
    assert "megatron-core 0.20 ends the exposure" in text


def test_each_job_of_a_log_has_its_own_release_and_plugin(audit, tmp_path):
    log = written(tmp_path, f"> Megatron-Core version .... 0.21.0\n{LOG}{LOG}{PLUGIN}\n")
    _, found = audit("--json", log)
    assert [job["plugin_line"] for job in found["jobs"]] == [None, PLUGIN]
    assert found["uninitialized-grad-norm"]["verdict"] == "exposed"
    _, text = audit(log)
    assert "holds 2 different jobs" in text and "exposed: uninitialized-grad-norm, in job 2" in text
    assert f'One of the jobs had the plugin loaded: "{PLUGIN}"' in text


def test_the_worst_that_the_settings_allow_comes_first(audit):
    code, found = audit("--json", "--release", "0.16", "--", *PADDING)
    first = found["results"][0]
    assert (code, first["id"], first["missing"]) == (0, "optimizer-checkpoint-padding", [])
    damages = [Damage(each["damage"]) for each in found["results"] if each["only_if"]]
    assert damages == sorted(damages, key=list(Damage).index)
    assert found["warnings"] == []
    balanced = "--num-experts", "8", "--moe-router-load-balancing-type", "seq_aux_loss"
    [warning] = audit("--json", "--release", "0.20", "--", *balanced)[1]["warnings"]
    assert "each packed row" in warning

    code, text = audit("--fail-on", "depends", "--release", "0.16", "--", *PADDING)
    assert code == 1 and "layout TP 1, PP 1, CP 1, EP 1, DP unknown" in text
    assert "only if a gradient bucket other than the last is padded to check" in text


def test_what_the_input_lacks_is_named(audit):
    flags = "--defer-embedding-wgrad-compute", "--overlap-grad-reduce"
    found = audit("--json", "--release", "0.21", "--", *flags)[1]["deferred-wgrad"]
    assert (found["missing"], found["only_if"]) == (["data_parallel_size"], [])
    assert "missing data_parallel_size" in audit("--release", "0.21", "--", *flags)[1]


def test_what_no_recipe_meets_fails_nothing(audit):
    arguments = "--fail-on", "depends", "--release", "0.21", "--", "--disable-bias-linear"
    code, text = audit(*arguments)
    assert code == 0 and "depends:" not in text and "gather-noncontiguous" in text
    assert len(audit("--json", *arguments)[1]["results"]) == len(registry.fixes())


@pytest.mark.parametrize("rate, verdict", [("0", "not exposed"), ("1e-4", "exposed")])
def test_a_bias_that_never_moves_is_not_steered(audit, rate, verdict):
    flags = "--bf16 --num-experts 8 --moe-router-enable-expert-bias"
    flags += f" --moe-router-bias-update-rate {rate}"
    _, found = audit("--json", "--release", "0.16", "--", flags)
    assert found["expert-bias-counts"]["verdict"] == verdict


@pytest.mark.parametrize("fallback, verdict", [(2, "exposed"), (1, "depends")])
def test_a_scripts_fallback_exposes_but_never_clears(audit, tmp_path, fallback, verdict):
    text = "python pretrain_gpt.py --no-initialization"
    text += f" --tensor-model-parallel-size ${{TP:-{fallback}}}"
    _, found = audit("--json", "--release", "0.16", written(tmp_path, text, "job.sh"))
    assert found["uninitialized-grad-norm"]["verdict"] == verdict
