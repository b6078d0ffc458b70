"""Whole training steps under parallel layouts, against one rank."""

import pytest

from tools import sweep
from tools.environments import setup_of

# Each with the fixes that it needs, on the releases that have their faults.
AGREEING = {
    "tp+pp+swiglu+gqa+qk-norm+selective": [],
    "vpp+dp+uneven": ["pipeline-order"],
    "dp+overlap-p2p+overlap-grad+untied": [],
    "dp+cp+overlap-param+recompute+per-token+uneven": [],
    "sp+pp+mtp+untied": [],
    "pp+mla": [],
    "sp+etp1": ["expert-grad-group"],
    "sp+ep+etp1+alltoall+expert-bias+biases": ["expert-row-bias", "expert-grad-norm"],
    "sp+cp+z-loss+seq-aux+shared-expert+per-token": ["aux-loss-scale"],
    "dp+ep+global-aux+dist-opt": ["global-aux-loss"],
}


def setup_for(version):
    return setup_of("megatron-core", version)


@pytest.mark.parametrize("version", ["0.16.1", pytest.param("0.21.0", marks=pytest.mark.beyond_ci)])
def test_every_step_agrees(version):
    with sweep.oracle(setup_for(version)) as verdict:
        found = {name: verdict(name) for name in AGREEING}
    assert {name: v for name, v in found.items() if v["kind"] != "agrees"} == {}
    if version == "0.16.1":
        assert {name: set(v["hits"]) for name, v in found.items()} == {
            name: set(needs) for name, needs in AGREEING.items()
        }


def test_without_the_plugin_it_finds_each_fault_and_shrinks_one():
    with sweep.oracle(setup_for("0.16.1"), MCORE_FIXES_DISABLE="all") as verdict:
        for name in (name for name, needs in AGREEING.items() if needs):
            assert verdict(name)["kind"] == "differs", name
            assert verdict(name)["detail"].startswith("step 1: the "), name
        assert "gradient of decoder.layers" in verdict("sp+etp1")["detail"]
        assert sweep.shrunk("vpp+dp+uneven", verdict) == "vpp"


def test_wrong_norm_alone_is_found_and_a_resume_agrees():
    with sweep.oracle(setup_for("0.16.1"), MCORE_FIXES_DISABLE="expert-grad-norm") as verdict:
        assert verdict("sp+ep+etp1+biases")["detail"].startswith("step 1: the gradient norm is")
        assert verdict("pp+resume")["kind"] == "agrees"
        assert verdict("ep")["kind"] == "refused"  # one rank cannot hold two experts' ranks


def test_random_cases_are_seeded():
    first, again, other = (sweep.random_cases(seed) for seed in (1, 1, 2))
    drawn = [next(first) for _ in range(20)]
    assert drawn == [next(again) for _ in range(20)] != [next(other) for _ in range(20)]
