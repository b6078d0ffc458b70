"""Whole training steps under parallel layouts, against one rank."""

import pytest

from mcore_fixes.check import judge
from mcore_fixes.engine import registry
from tools import detection, sweep
from tools.environments import setup_of
from tools.oracle.known_cases import LOCAL_SPEC, WITH_TE
from tools.oracle.options import case_of
from tools.oracle.planted import table

# CI takes each kind of parallelism and of layer, and a resume in each direction.
LOCAL_IN_CI = ["vpp+dp+uneven", "sp+etp1", "dp+dist-opt+resume"]
TE_IN_CI = [
    "vs-local+grouped+biases+swiglu+rmsnorm",
    "te+sp+pp+swiglu+rmsnorm+fused-wgrad",
    "cp+moe+mtp+untied+uneven+empty+defer",
    "grouped+sp+ep+etp1+alltoall+biases",
    "bf16+grouped+sp+ep+etp1+alltoall+mla+all-experts",
]
# 0.14 has no attention sinks or hybrid layers, and refuses experts with biases.
TE_ON_0_14 = [name for name in WITH_TE if not {"sinks", "hybrid", "biases"} & {*name.split("+")}]
NEEDS = {**LOCAL_SPEC, **WITH_TE}
BEYOND = pytest.mark.beyond_ci
# The experts gain or lose an optimizer of their own.
RESHARDING = ["sp+etp1+reshard", "dp+etp1+dist-opt+reshard"]
# The experts have fewer replicas than the dense weights, as many, and more.
NO_SHARD = [f"{each}+no-shard+te" for each in ("dp+ep", "sp+dp+ep+etp1", "sp+dp+etp1", "sp+etp1")]
WITHOUT_REPLICAS = [f"{each}+fsdp+fused-wgrad+untied" for each in ("sp+te", "dp+ep")]


def setup_for(version, te=None):
    setup = setup_of("megatron-core", version)
    return setup.beside(f"transformer-engine=={te}") if te else setup


@pytest.mark.parametrize(
    "version, te, names",
    [
        ("0.16.1", None, LOCAL_IN_CI + RESHARDING[:1]),
        pytest.param("0.16.1", None, RESHARDING[1:], marks=BEYOND),
        ("0.16.1", "2.16.1", TE_IN_CI),
        pytest.param("0.16.1", None, sorted({*LOCAL_SPEC} - {*LOCAL_IN_CI}), marks=BEYOND),
        pytest.param("0.16.1", "2.16.1", sorted({*WITH_TE} - {*TE_IN_CI}), marks=BEYOND),
        pytest.param("0.14.0", "2.8.0", TE_ON_0_14, marks=BEYOND),
        pytest.param("0.21.0", None, list(LOCAL_SPEC), marks=BEYOND),
        pytest.param("0.21.0", "2.21.0", list(WITH_TE), marks=BEYOND),
        pytest.param("0.21.0", "2.21.0", NO_SHARD + WITHOUT_REPLICAS, marks=BEYOND),
    ],
)
def test_every_step_agrees(version, te, names):
    with sweep.oracle(setup_for(version, te)) as verdict:
        found = {name: verdict(name) for name in names}
        assert verdict("ep")["kind"] == "refused"  # one rank cannot hold two experts' ranks
    assert {name: v for name, v in found.items() if v["kind"] != "agrees"} == {}
    assert {name: v for name, v in found.items() if v["left_alone"]} == {}
    for name in found.keys() & NEEDS.keys():
        hits = found[name]["hits"]
        assert sweep.false_triggers(name, hits, version, te) == [], name
        if version == "0.16.1":
            assert set(hits) == {i for i in NEEDS[name] if registry.fixes()[i].observable}, name


def test_a_false_trigger_is_found():
    assert sweep.false_triggers("vpp", [], "0.16.1") == ["pipeline-order"]
    assert sweep.false_triggers("pp", ["pipeline-order"], "0.16.1") == ["pipeline-order"]


@pytest.mark.beyond_ci
def test_without_the_plugin_it_finds_a_bug_and_shrinks_the_case():
    with sweep.oracle(setup_for("0.16.1"), MCORE_FIXES_DISABLE="all") as verdict:
        assert "gradient of decoder.layers" in verdict("sp+etp1")["detail"]
        assert sweep.shrunk("vpp+uneven", verdict) == "vpp"


@BEYOND
@pytest.mark.parametrize("te, cases", [(None, LOCAL_SPEC), ("2.16.1", WITH_TE)])
def test_without_the_plugin_it_finds_each_bug(te, cases):
    with sweep.oracle(setup_for("0.16.1", te), MCORE_FIXES_DISABLE="all") as verdict:
        for name in (name for name, needs in cases.items() if needs):
            assert verdict(name)["kind"] == "differs", name


@pytest.mark.parametrize("setup, bugs", detection.by_setup().items(), ids=str)
@BEYOND
def test_check_finds_and_names_each_bug_in_fp32(setup, bugs):
    with sweep.oracle(setup_for(*setup)) as verdict:
        for bug in bugs:
            assert verdict(bug.case)["kind"] == "agrees", bug
            found = verdict(bug.case_with_bug)
            assert found["kind"] == "differs", bug
            assert bug.name in found["suspects"] or bug.is_planted, bug


@pytest.mark.beyond_ci
def test_check_finds_planted_bugs_and_blames_no_fix():
    with sweep.oracle(setup_for("0.16.1")) as verdict:
        for name in ("tp+times-1.1", "tp+bf16+times-1.25", "sp+dropped-all-reduce"):
            found = verdict(name)
            assert (found["kind"], found["suspects"]) == ("differs", []), name
        assert "replicas" in found["findings"]
        for bug, cause in [
            ("dp+bug:sum-for-mean-over-dp", "All gradients are off by a factor of 2, which is DP"),
            ("sp+bug:norms-not-summed-over-tp", "Only norms"),
            ("pp+untied+bug:gradient-halved-between-stages", "Only pipeline stage 0"),
        ]:
            assert cause in verdict(bug)["cause"], bug
        assert verdict("dp+bf16+bug:weights-not-copied-back")["first"][1] == "weight"
        found = verdict("dp+ep+expert-bias+bug:expert-bias-moves-backwards")
        assert found["first"][2].endswith("router.expert_bias")


@pytest.mark.parametrize("layers, middle", [("+six-layers", 3), pytest.param("", 17, marks=BEYOND)])
def test_the_pretrained_model_in_bf16(layers, middle, tmp_path):
    case = f"pretrained{layers}+tp3+bf16"
    blocks = {
        "third-of-heads-dropped": f"{middle}.self_attention",
        "softmax-scale-times-1.1": f"{middle}.self_attention",
        "mlp-times-1.05": f"{middle}.mlp",
        "rope-base-10000": "0.self_attention",
    }
    with sweep.oracle(setup_for("0.16.1"), keep_in=tmp_path) as verdict:
        assert verdict(case)["kind"] == "agrees"
        assert judge(tmp_path / case / "reference").exit_status == 0
        for bug, block in list(blocks.items())[: 2 if layers else None]:
            found = verdict(f"{case}+bug:{bug}")["first"]
            assert found == ["differs", "forward", f"decoder.layers.{block}"], bug


@BEYOND
def test_updates_that_16_bits_round_away_still_have_to_move_the_weights():
    [bug] = [bug for bug in table.NEW if bug.name == "weights-not-copied-back"]
    with sweep.oracle(setup_for(*detection.USUAL)) as verdict:
        assert verdict(bug.case())["first"][1] == "weight"


@BEYOND
def test_nine_in_ten_of_the_planted_bugs_are_found():
    with sweep.oracle(setup_for(*detection.USUAL)) as verdict:
        found = [verdict(bug.case())["kind"] == "differs" for bug in table.NEW]
    assert len(found) >= 40 and sum(found) >= 0.9 * len(found)


def test_recording_many_experts_launches_few_operations():
    done = setup_for("0.16.1").run("-m", "tools.counted_operations", 2000)
    assert int(done.stdout.split()[-1]) < 5 * 2000  # where 0.3.0 launched 500 for each tensor


def test_random_cases_are_seeded_and_none_is_its_own_reference():
    def accept(name):
        return {"kind": "agrees"}

    first, again, other = (list(sweep.random_cases(seed, 200, accept)) for seed in (1, 1, 2))
    assert first == again != other
    cases = list(map(case_of, first))
    assert {case.world_size for case in cases} == {2, 3, 4, 6, 8}
    for setting in ("bf16", "num_moe_experts"):
        assert sum(setting in case.config for case in cases) == 100
    assert sum("expert_model_parallel_size" in case.config for case in cases) > 50
