"""Whole models, trained with the plugin and without."""

import pytest

from tools import counted_calls
from tools.environments import setup_of

from .conftest import last_json


@pytest.mark.parametrize("version", ["0.16.1", pytest.param("0.21.0", marks=pytest.mark.beyond_ci)])
def test_right_run_keeps_every_bit_and_gains_no_operation(version):
    setup = setup_of("megatron-core", version)
    job = "tests/integration/jobs/count_operations.py", "tp+pp", "sp+pp+moe+z-loss"
    done = setup.run(*job)
    without = last_json(setup.run(*job, MCORE_FIXES_DISABLE="all"))
    assert "mcore-fixes:" not in done.stderr
    assert done.stderr.count("fixes in force") == 2, "one line for each job, from its first rank"
    for (kind, plain), (_, fixed) in zip(without, last_json(done)):
        assert kind == "value", plain
        assert plain["applied"] == [] and "pipeline-dtype" in fixed["applied"]
        assert len(set(plain["weights"])) == 3, "each step should change the weights"
        assert fixed["weights"] == plain["weights"]
        assert {"synchronize", "c10d.allreduce_.default"} <= plain["operations"].keys()
        assert fixed["operations"] == plain["operations"]


def test_python_calls_that_the_plugin_adds_to_a_step():
    """0.3.0 added 596 and 1,510. This leaves a little room for new fixes."""
    added = counted_calls.count_added_calls(setup_of("megatron-core", "0.16.1"))
    assert 0 < added["GPT"] <= 220 and 0 < added["MoE"] <= 420, added


# 1.20 needs nemo-stage-dtype. Its torch cannot all-reduce bfloat16 on gloo, so it runs at TP=1.
@pytest.mark.parametrize(
    "version, tp, fix_id",
    [
        pytest.param("1.23.0", 2, "pipeline-dtype", marks=pytest.mark.beyond_ci),
        pytest.param("1.20.0", 1, "nemo-stage-dtype", marks=pytest.mark.beyond_ci),
    ],
)
def test_nemo_trains_with_the_settings_that_hung(version, tp, fix_id):
    done = setup_of("nemo-toolkit", version).run("tests/integration/jobs/nemo_fit.py", tp)
    outcomes = last_json(done)
    assert ["crash", "crashes (SIGABRT)"] in outcomes["broken"]
    while_broken = done.stdout.split("=== broken")[1].split("=== cured")[0]
    assert "sanity check started" in while_broken and "sanity check ended" not in while_broken

    assert f"{fix_id}: A pipeline stage produced torch.float32" in done.stdout + done.stderr
    (_, losses), (_, expected) = outcomes["cured"][0], outcomes["one stage"][0]
    assert expected[-1] < expected[0] - 1
    assert losses == pytest.approx(expected, abs=5e-3)
