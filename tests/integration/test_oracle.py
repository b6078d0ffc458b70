"""Whole training steps under parallel layouts, against one rank."""

import pytest

from mcore_fixes.engine import registry
from tools import sweep
from tools.environments import setup_of

# Each with the fixes that it needs, on the releases that have their bugs.
AGREEING = {
    "tp+pp+swiglu+gqa+qk-norm+selective": [],
    "vpp+dp+uneven": ["pipeline-order"],
    "dp+overlap-p2p+overlap-grad+untied": [],
    "dp+cp+overlap-param+recompute+per-token+uneven": [],
    "sp+pp+mtp+untied+reshard": [],
    "sp+etp1": ["expert-grad-group"],
    "sp+ep+etp1+alltoall+expert-bias+biases": ["expert-row-bias", "expert-grad-norm"],
    "sp+cp+z-loss+seq-aux+shared-expert+per-token": ["aux-loss-scale"],
    "dp+ep+global-aux+dist-opt": ["global-aux-loss"],
    "tp+no-init+sinks": ["uninitialized-grad-norm", "attention-sink-norm"],
    "pp+moe+recompute+frozen": ["frozen-input-recompute"],
    "dp+overlap-grad+defer": ["deferred-wgrad"],
    "cp+moe+mtp+untied+uneven+empty+defer": ["deferred-wgrad", "mtp-cp-loss"],
    "cp+uneven": ["cp-masked-loss"],
    "mtp+empty": ["empty-microbatch"],
    "sp+ep+etp1+qk-norm+mla": ["mla-tp-gradients"],
    "dp+dist-opt+resume": ["resume-adam-step"],
    "pp+dp+overlap-grad+dist-opt+reshard": ["optimizer-checkpoint-padding", "resume-adam-step"],
}


# CI takes one case of each kind of parallelism, and a resume in each direction.
IN_CI = [
    "tp+pp+swiglu+gqa+qk-norm+selective",
    "vpp+dp+uneven",
    "sp+etp1",
    "sp+ep+etp1+alltoall+expert-bias+biases",
    "cp+moe+mtp+untied+uneven+empty+defer",
    "dp+dist-opt+resume",
]
BEYOND = pytest.mark.beyond_ci
THE_REST = [name for name in AGREEING if name not in IN_CI]
# The experts gain or lose an optimizer of their own.
RESHARDING = ["sp+etp1+reshard", "dp+etp1+dist-opt+reshard"]


def setup_for(version):
    return setup_of("megatron-core", version)


@pytest.mark.parametrize(
    "version, names",
    [
        ("0.16.1", IN_CI + RESHARDING),
        pytest.param("0.16.1", THE_REST, marks=BEYOND),
        pytest.param("0.21.0", list(AGREEING), marks=BEYOND),
    ],
)
def test_every_step_agrees(version, names):
    with sweep.oracle(setup_for(version)) as verdict:
        found = {name: verdict(name) for name in names}
        assert verdict("ep")["kind"] == "refused"  # one rank cannot hold two experts' ranks
    assert {name: v for name, v in found.items() if v["kind"] != "agrees"} == {}
    for name in found.keys() & AGREEING.keys():
        hits = found[name]["hits"]
        assert sweep.false_triggers(name, hits, version) == [], name
        if version == "0.16.1":
            assert set(hits) == {i for i in AGREEING[name] if registry.fixes()[i].observable}


def test_a_false_trigger_is_found():
    assert sweep.false_triggers("vpp", [], "0.16.1") == ["pipeline-order"]
    assert sweep.false_triggers("pp", ["pipeline-order"], "0.16.1") == ["pipeline-order"]


def test_without_the_plugin_it_finds_a_bug_and_shrinks_the_case():
    with sweep.oracle(setup_for("0.16.1"), MCORE_FIXES_DISABLE="all") as verdict:
        assert "gradient of decoder.layers" in verdict("sp+etp1")["detail"]
        assert sweep.shrunk("vpp+uneven", verdict) == "vpp"


@BEYOND
def test_without_the_plugin_it_finds_each_bug():
    with sweep.oracle(setup_for("0.16.1"), MCORE_FIXES_DISABLE="all") as verdict:
        for name in (name for name, needs in AGREEING.items() if needs):
            assert verdict(name)["kind"] == "differs", name


@BEYOND
def test_wrong_norm_alone_is_found():
    with sweep.oracle(setup_for("0.16.1"), MCORE_FIXES_DISABLE="expert-grad-norm") as verdict:
        assert verdict("sp+ep+etp1+biases")["detail"].startswith("step 1: the gradient norm is")


def test_random_cases_are_seeded():
    first, again, other = (sweep.random_cases(seed) for seed in (1, 1, 2))
    drawn = [next(first) for _ in range(20)]
    assert drawn == [next(again) for _ in range(20)] != [next(other) for _ in range(20)]
