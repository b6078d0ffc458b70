"""`check --against-hf`, on models that Megatron-Bridge 0.8 has converted."""

import json
import shutil
import stat
from dataclasses import replace
from pathlib import Path

import pytest

from mcore_fixes.cli import main
from tools import against_hf
from tools.against_hf import EP, PRETRAINED, TP
from tools.conversions import Case, checker
from tools.environments import BRIDGE, setup_of

BEYOND = pytest.mark.beyond_ci
RECOMPUTE = against_hf.LAYOUTS["recompute"]["megatron"]
WINDOW = {"use_sliding_window": True, "sliding_window": 48, "max_window_layers": 3}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 4.0}
PATTERN = ["full_attention", "sliding_attention", "sliding_attention", "full_attention"]
HONOURED = [
    ("qwen2", WINDOW),
    ("qwen3_moe", WINDOW),
    ("qwen3", {"rope_parameters": LINEAR}),
    ("llama", {"rope_parameters": {**YARN, "attention_factor": 1.5}}),
    ("olmoe", {"norm_topk_prob": True}),
    ("gpt_oss", {"swiglu_limit": 1.0}),
    ("gpt_oss", {"layer_types": PATTERN}),
    ("gpt_oss", {"rope_parameters": YARN}),
    ("gpt_oss", {"rope_parameters": LINEAR}),
    ("gemma3_text", {"layer_types": PATTERN, "num_hidden_layers": 4}),
]
REFUSED = [
    ("qwen3", {"attention_bias": True}),
    ("deepseek_v3", {"attention_bias": True}),
    ("deepseek_v3", {"norm_topk_prob": False}),
    ("deepseek_v3", {"rope_interleave": False}),
    ("deepseek_v3", {"topk_group": 1}),
    ("olmoe", {"clip_qkv": 0.5}),
    ("gemma3_text", {"final_logit_softcapping": 3.0}),
]
OF_THE_CONVERTER = ("bridge-ignored-settings", "bridge-group-routing")


def found(result):
    return [(each["quantity"], each["tensor"]) for each in result["findings"]]


def left_out(result):
    return " ".join(each["reason"] for each in result["not_checked"])


def require_right(result):
    assert result["status"] == 0, result
    assert len(result["blocks"]) >= 11
    return result


def test_through_the_converter(tmp_path, request):
    """These share one import of Megatron-Bridge."""
    with checker(tmp_path) as check:
        bugs_are_found_and_described(check)
        the_files_are_private_and_change_no_bit(check, tmp_path)
        if request.config.getoption("--all"):
            right_runs_pass(check)
            what_cannot_be_judged_is_said(check)


def right_runs_pass(check):
    split = {TP: 2, "sequence_parallel": True, EP: 2, "expert_tensor_parallel_size": 1}
    with_experts = Case("qwen3_moe", megatron={**split, "moe_aux_loss_coeff": 0.5}, padding=20)
    assert "auxiliary loss" in left_out(require_right(check(with_experts)))
    with_mtp = Case("deepseek_v3", original={"num_nextn_predict_layers": 1}, megatron=RECOMPUTE)
    assert "MTP" in left_out(require_right(check(with_mtp)))
    stages = {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2}
    require_right(check(Case("gpt_oss", megatron=stages)))
    require_right(check(Case("qwen3", megatron={"context_parallel_size": 2}, lora=True)))
    short = Case("gemma3_text", length=32, takes_logits=True)
    assert "window of 48 tokens was not tested" in left_out(require_right(check(short)))


def bugs_are_found_and_described(check):
    three_layers = {"num_hidden_layers": 3}
    packed = Case("pretrained", original=three_layers, length=48, is_packed=True)
    result = check(replace(packed, bug="documents-see-each-other"))
    assert found(result) == [("forward", "decoder.layers.2")]
    assert "after the first document" in result["findings"][0]["detail"]

    result = check(Case("qwen3", original=WINDOW, fixes_off=OF_THE_CONVERTER))
    assert found(result) == [("forward", "decoder.layers.3")]
    assert "from position 48" in result["findings"][0]["detail"]
    assert "bridge-ignored-settings" in result["findings"][0]["fixes"]
    require_right(check(Case("qwen3", original=WINDOW)))

    result = check(Case("llama", bug="attention-gradient-halved"))
    assert found(result) == [("backward", "decoder.layers.2")]
    result = check(Case("deepseek_v3", bug="expert-bias-halved"))
    assert found(result) == [("routing", "decoder.layers.2")]


def what_cannot_be_judged_is_said(check):
    for case, cause in [
        (Case("llama", recorded_step=2), "as after training"),
        (Case("llama", recorded_step=3, lora=True), "adapter"),
        (Case("llama", megatron={"hidden_dropout": 0.1}), "dropout"),
        (Case("llama", activations="0.0001GB"), "holds no activations"),
    ]:
        result = check(case)
        assert (result["status"], result["findings"]) == (2, []), result
        assert cause in result["cannot_judge"][0]


def the_files_are_private_and_change_no_bit(check, tmp_path):
    case = Case("qwen3_moe", data_parallel_size=2)
    plain, kept = check(replace(case, activations="0")), check(replace(case, activations="0.003GB"))
    assert plain["ranks"] == kept["ranks"]
    assert not list(Path(plain["records"]).glob("*.safetensors"))
    [file] = Path(kept["records"]).glob("*.safetensors")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert 1e6 < file.stat().st_size < 3e6
    bad_input_is_refused(Path(kept["records"]), Path(kept["original"]), tmp_path)


REFUSING = """
import json, sys
from pathlib import Path
from mcore_fixes.check import judge_against_hf
results = [judge_against_hf(Path(run), name) for run, name in json.loads(sys.argv[1])]
print(json.dumps([[each.exit_status, *each.cannot_judge] for each in results]))
"""


def bad_input_is_refused(records, original, tmp_path):
    def with_config(name, **fields):
        folder = shutil.copytree(original, tmp_path / name)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({**config, **fields}))
        return folder

    with_code = with_config("code", model_type="own", auto_map={"AutoConfig": "own.Config"})
    (with_code / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    cut_short = shutil.copytree(records, tmp_path / "cut")
    [file] = cut_short.glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-100])
    cases = {
        "has 4 layers": (records, with_config("shallow", num_hidden_layers=3)),
        "has no weights for": (records, with_config("biased", attention_bias=True)),
        "--trust-remote-code": (records, with_code),
        "cannot open": (records, tmp_path / "missing"),
        "cut short": (cut_short, original),
    }
    done = setup_of(BRIDGE, "0.8.0").run("-c", REFUSING, json.dumps([*cases.values()], default=str))
    for cause, (status, *reasons) in zip(cases, json.loads(done.stdout)):
        assert status == 2 and cause in reasons[0], reasons
    assert not (tmp_path / "ran").exists()


def test_without_the_extra_it_says_what_to_install(tmp_path, capsys):
    from tests.plugin.test_check import record

    assert main(["check", str(record(tmp_path)), "--against-hf", "any"]) == 2
    assert "mcore-fixes[hf]" in capsys.readouterr().out


@BEYOND
def test_each_bug_of_the_converter_is_found_and_cured():
    with checker() as check:
        for family, fields in HONOURED + REFUSED:
            case = Case(family, original=fields, dtype="float32")
            result = check(replace(case, fixes_off=OF_THE_CONVERTER))
            assert result["status"] == 1, (case, result)
            assert set(result["findings"][0]["fixes"]) & set(OF_THE_CONVERTER), (case, result)
            if (family, fields) in HONOURED:
                require_right(check(case))
            else:
                assert next(iter(fields)) in check(case)["error"]
        gemma = Case("gemma3_text", dtype="float32")
        result = check(replace(gemma, fixes_off=("bridge-norm-epsilon",)))
        assert result["findings"][0]["fixes"] == ["bridge-norm-epsilon"]
        require_right(check(gemma))


CLAMPING = """
import transformers

class Model(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp.gate_proj.register_forward_hook(lambda m, x, y: y.clamp(max=1))
            layer.mlp.up_proj.register_forward_hook(lambda m, x, y: y.clamp(-1, 1))
"""


@BEYOND
def test_bugs_that_all_layouts_have(tmp_path):
    """On megatron-core 0.17, whose Megatron-Bridge leaves out YaRN's default of `truncate`."""

    def check_with_a_clamp(result):
        folder = Path(shutil.copytree(result["original"], f"{result['records']}-original"))
        config = json.loads((folder / "config.json").read_text())
        config["auto_map"] = {"AutoModelForCausalLM": "own.Model"}
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "own.py").write_text(CLAMPING)
        arguments = result["records"], "--against-hf", folder, "--trust-remote-code", "--json"
        setup, cache = setup_of(BRIDGE, "0.8.0"), str(tmp_path / "modules")
        done = setup.run("-m", "mcore_fixes", "check", *arguments, HF_MODULES_CACHE=cache)
        return {"status": done.returncode, **json.loads(done.stdout)}

    yarn = Case(
        "qwen3",
        original={"rope_parameters": {**YARN, "beta_fast": 32, "beta_slow": 1}},
        dtype="float32",
    )
    fused = replace(yarn, is_packed=True, bug="rope-fusion-on")
    clamp = {"activation_func_clamp_value": 1.0, "bias_activation_fusion": True}
    with checker(tmp_path, bridge="0.4.2") as check:
        for fix_id, case, judge in [
            ("bridge-ignored-settings", yarn, dict),
            ("fused-rope", fused, dict),
            ("swiglu-clamp", Case("llama", megatron=clamp), check_with_a_clamp),
        ]:
            require_right(judge(check(case)))
            result = judge(check(replace(case, fixes_off=(fix_id,))))
            assert found(result)[0] == ("forward", "decoder.layers.0")
            assert fix_id in result["findings"][0]["fixes"]


@BEYOND
def test_right_runs_and_nine_in_ten_of_the_planted_bugs():
    with checker() as check:
        for _, case in against_hf.list_right_cases(seed=2):
            require_right(check(case))
        require_right(check(replace(PRETRAINED, original={})))
        hits = [
            [tensor for _, tensor in found(check(case))] == [where]
            for case, where in against_hf.list_planted_cases()
        ]
    assert len(hits) >= 40 and sum(hits) >= 0.9 * len(hits)
