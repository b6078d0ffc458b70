"""`audit` gives each trainer its own names and defaults, and derives what Megatron derives."""

import json
import shlex

import pytest

from mcore_fixes import recipe
from mcore_fixes.recipe.settings import Unreadable

TP, CP, DP = (f"{kind}_parallel_size" for kind in ("tensor_model", "context", "data"))
VPP = "virtual_pipeline_model_parallel_size"
UNKNOWN = "unknown"
ACTOR = "actor_rollout_ref.actor"


def assert_settings(job, trainer, **right):
    assert job.trainer == trainer
    assert {name: job.settings.get(name, UNKNOWN) for name in right} == right


def read_file(tmp_path, text, name="input.yaml", *more):
    (tmp_path / name).write_text(text)
    [job] = recipe.read(tmp_path / name, *more)
    return job


@pytest.mark.parametrize(
    "command, trainer, right",
    [
        ("--num-experts 8", "megatron-lm", {"bf16": False, TP: 1, DP: UNKNOWN}),
        ("--hf-checkpoint /m --num-experts 8", "slime", {"bf16": True, TP: 1}),
        ("--hf-checkpoint /m --fp16", "slime", {"bf16": False, "fp16": True}),
        ("--actor-num-nodes 2 --actor-num-gpus-per-node 8 --num-layers 2", "slime", {DP: 16}),
        (
            "megatron sft --tensor_model_parallel_size 8",
            "ms-swift",
            {"perform_initialization": False, TP: 8, "num_experts": UNKNOWN},
        ),
        ("megatron sft --disable_bias_linear false", "ms-swift", {"add_bias_linear": True}),
        ("megatron sft --no_initialization false", "ms-swift", {"perform_initialization": True}),
        ("megatron sft --config a.yaml --bf16 true", "ms-swift", {TP: UNKNOWN}),
        ("NNODES=2 NPROC_PER_NODE=8 megatron pt --context_parallel_size 4", "ms-swift", {DP: 4}),
        (
            f"python -m verl.trainer.main_ppo {ACTOR}.megatron.{CP}=2 trainer.nnodes=1 "
            f"trainer.n_gpus_per_node=8 actor_rollout_ref.rollout.{TP}=4 "
            f"+{ACTOR}.optim.override_optimizer_config.optimizer_cpu_offload=True",
            "verl",
            {CP: 2, TP: 1, DP: 4, "optimizer_cpu_offload": True, "bf16": True},
        ),
        (f"--config-name=mine {ACTOR}.megatron.{CP}=2", "verl", {CP: 2, TP: UNKNOWN}),
        (f"python run.py model.{TP}=2", "other", {TP: 2, CP: UNKNOWN}),
        ("CP=4 bash submit.sh --mtp-num-layers 1", "other", {CP: UNKNOWN, "mtp_num_layers": 1}),
        ("sbatch job.sbatch --num-layers 2", "other", {CP: UNKNOWN}),
        ("python fork.py --mtp-num-layers 1", "other", {CP: UNKNOWN}),
        ("torchrun --nproc_per_node 8 pretrain_gpt.py --bf16", "megatron-lm", {DP: 8}),
        (
            "torchrun --nnodes 1:4 --nproc-per-node 8 pretrain_t5.py --bf16",
            "megatron-lm",
            {DP: UNKNOWN},
        ),
        ("--hybrid-layer-pattern M-M*/M*/M*", "megatron-lm", {"mtp_num_layers": 2, "mamba": True}),
        (
            "--hybrid-layer-pattern M|*|M|* --pipeline-model-parallel-size 2",
            "megatron-lm",
            {VPP: 2},
        ),
        ("--pipeline-model-parallel-layout E(t|)*3L --bf16", "megatron-lm", {VPP: UNKNOWN}),
        ("--moe-layer-recompute", "megatron-lm", {"recompute_granularity": "selective"}),
        (
            "--experimental-attention-variant gated_delta_net",
            "megatron-lm",
            {"gated_delta_net": True},
        ),
        ("--use-megatron-fsdp", "megatron-lm", {"use_distributed_optimizer": True}),
        ("--position-embedding-type yarn", "megatron-lm", {"apply_rope_fusion": False}),
        ("--bf16 --context-parallel-size 2 --context-parallel-size 4", "megatron-lm", {CP: 4}),
    ],
)
def test_command(command, trainer, right):
    for typed in (shlex.split(command), [command]):
        [job] = recipe.read(None, typed)
        assert_settings(job, trainer, **right)


@pytest.mark.parametrize(
    "release, flag, is_grouped",
    [
        ("0.20", "--bf16", False),
        ("0.21", "--bf16", True),
        ("0.21", "--no-moe-grouped-gemm", False),
        ("0.21", "--disable-moe-grouped-gemm", False),
    ],
)
def test_a_default_follows_the_release(release, flag, is_grouped):
    [job] = recipe.read(None, ["--num-experts", "8", flag], release=release)
    assert_settings(job, "megatron-lm", moe_grouped_gemm=is_grouped)


def test_the_trainer_can_be_named():
    [slime], [other] = (
        recipe.read(None, ["--num-experts", "8"], name) for name in ("slime", "other")
    )
    assert_settings(slime, "slime", bf16=True)
    assert_settings(other, "other", bf16=UNKNOWN)


def test_bridges_dataset_says_nothing_of_the_layout(tmp_path):
    text = f"""
_target_: megatron.bridge.training.config.ConfigContainer
dataset: {{{CP}: null, {DP}: 1}}
model:
  {CP}: 2
  gated_linear_unit: true
  activation_func: {{_call_: false, _target_: torch.nn.functional.silu}}
"""
    job = read_file(tmp_path, text)
    assert_settings(job, "megatron-bridge", **{CP: 2, DP: UNKNOWN, "swiglu": True})


def test_nemo_1(tmp_path):
    text = f"""
trainer: {{devices: 8, num_nodes: 4}}
model: {{{TP}: 2, pipeline_model_parallel_size: 4, {CP}: 1, optim: {{overlap_grad_sync: true}}}}
"""
    assert_settings(read_file(tmp_path, text), "nemo-1", **{DP: 4, "overlap_grad_reduce": True})


def test_nemo_rl_with_the_config_that_it_builds_on(tmp_path):
    base = f"policy: {{precision: bfloat16, megatron_cfg: {{enabled: false, {TP}: 1, {CP}: 2}}}}"
    with pytest.raises(Unreadable, match="does not train with Megatron"):
        read_file(tmp_path, base, "base.yaml")
    text = f"""
defaults: base.yaml
policy:
  megatron_cfg: {{enabled: true, {TP}: 4, model_overrides: {{num_moe_experts: 16}}}}
  generation: {{vllm_cfg: {{{TP}: 8}}}}
"""
    right = {TP: 4, CP: 2, "num_experts": 16, "bf16": True, "calculate_per_token_loss": True}
    assert_settings(read_file(tmp_path, text), "nemo-rl", **right)
    (tmp_path / "base.yaml").unlink()
    assert_settings(read_file(tmp_path, text), "nemo-rl", **{TP: 4, CP: UNKNOWN})


def test_ms_swifts_output_folder(tmp_path):
    saved = {
        "swift_version": "4.0",
        TP: 2,
        "perform_initialization": False,
        "torch_dtype": "bfloat16",
    }
    (tmp_path / "args.json").write_text(json.dumps(saved))
    [job] = recipe.read(tmp_path)
    assert_settings(job, "ms-swift", perform_initialization=False, bf16=True)


def test_flags_add_to_a_file(tmp_path):
    job = read_file(tmp_path, f"model: {{{TP}: 2}}", "input.yaml", ["--num-experts", "8"])
    assert_settings(job, "other", **{TP: 2, "num_experts": 8, CP: UNKNOWN})


@pytest.mark.parametrize(
    "value", ["${oc.env:TP}", "${oc.env:TP,1}", "${model.loop}", "${absent}", "${model.env}"]
)
def test_a_reference_never_reads_our_environment(tmp_path, monkeypatch, value):
    monkeypatch.setenv("TP", "1")
    text = f"model: {{{TP}: '{value}', loop: '${{model.{TP}}}', env: '${{oc.env:TP}}'}}"
    assert_settings(read_file(tmp_path, text), "other", **{TP: UNKNOWN})


@pytest.mark.parametrize(
    "text, trainer, right",
    [
        (
            f"modules: {{pre_trainer: {{framework: megatron, overrides: {{{TP}: 2, "
            f"{CP}: '${{PRIMUS_CP:1}}'}}}}}}",
            "primus",
            {TP: 2, CP: UNKNOWN, "bf16": UNKNOWN},
        ),
        (
            f"trainer: {{strategy: megatron, ref: {{megatron_config: {{{TP}: 8}}}}, policy: "
            f"{{megatron_config: {{{TP}: 2, transformer_config_kwargs: {{mtp_num_layers: 1}}}}}}}}",
            "skyrl",
            {TP: 2, "mtp_num_layers": 1},
        ),
        (
            "{rollout: {backend: 'sglang:d4t8'}, actor: {backend: 'megatron:d2p1t4'}}",
            "areal",
            {TP: 4, CP: 1, DP: 2},
        ),
        (
            "actor: {backend: 'megatron:(attn:d4p2t2|ffn:d2p2e4)'}",
            "areal",
            {TP: 2, "expert_model_parallel_size": 4, "expert_tensor_parallel_size": 1},
        ),
        (
            f"backend: {{megatron: {{{TP}: 1, {CP}: '${{aux.cp}}', bf16: true}}}}\naux: {{cp: 1}}\n"
            f"sweep: {{groups: [{{configs: [{{backend.megatron.{TP}: 4}}, {{aux.cp: 2}}]}}]}}",
            "openeurollm",
            {TP: UNKNOWN, CP: UNKNOWN, "bf16": True},
        ),
        (
            "rollout_batch_size: 8\nactor_train: {strategy_args: {strategy_name: megatron_train, "
            f"strategy_config: {{{TP}: 2, variable_seq_lengths: false}}}}}}",
            "roll",
            {TP: 2, "variable_seq_lengths": False, "use_distributed_optimizer": UNKNOWN},
        ),
        (f"system: {{{TP}: 2, precision: {{bf16: true}}}}", "flagscale", {TP: 2, "bf16": True}),
        (
            f"train: {{system: {{{TP}: 2}}, model: {{num_experts: 8}}}}",
            "flagscale",
            {TP: 2, "num_experts": 8},
        ),
        (f"system: {{{TP}: 1, hetero: {{enable_hetero: true}}}}", "flagscale", {TP: UNKNOWN}),
        (
            f"model: {{{TP}: 2}}\npeft: {{_target_: megatron.bridge.peft.lora.LoRA, dim: 8}}",
            "megatron-bridge",
            {"peft": True},
        ),
        (
            f"trainer: {{strategy: {{{TP}: 2}}, callbacks: [{{_target_: a.Timer}}, {{_target_: "
            "nemo.lightning.MegatronCommOverlapCallback, defer_embedding_wgrad_compute: true}]}",
            "nemo-2",
            {"defer_embedding_wgrad_compute": True},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_config(tmp_path, text, trainer, right):
    assert_settings(read_file(tmp_path, text), trainer, **right)


def test_a_fallback_in_a_config_is_only_likely(tmp_path):
    job = read_file(tmp_path, f"modules: {{pre_trainer: {{overrides: {{{TP}: '${{SIZE:2}}'}}}}}}")
    assert job.likely[TP] == 2 and TP not in job.settings


@pytest.mark.parametrize(
    "text",
    [
        "actor: {backend: 'fsdp:d8', dtype: bfloat16}",
        f"trainer: {{strategy: fsdp2, policy: {{megatron_config: {{{TP}: 1}}}}}}",
        "actor_train: {strategy_args: {strategy_name: deepspeed_train}}",
    ],
)
def test_a_job_without_megatron_is_not_judged(tmp_path, text):
    with pytest.raises(Unreadable, match="does not train with Megatron"):
        read_file(tmp_path, text)


@pytest.mark.parametrize("order, size", [("_self_, {train: small}", 2), ("{train: small}", 4)])
def test_hydras_groups(tmp_path, order, size):
    (tmp_path / "train").mkdir()
    (tmp_path / "train/small.yaml").write_text(f"system: {{{TP}: 2, {CP}: 8}}")
    job = read_file(tmp_path, f"defaults: [{order}]\ntrain: {{system: {{{TP}: 4}}}}")
    assert_settings(job, "flagscale", **{TP: size, CP: 8})


@pytest.mark.parametrize(
    "command", ["fork.py --num-layers 2", "fork.py --train_type a --bf16 true"]
)
def test_the_defaults_of_a_trainer_that_is_guessed_clear_nothing(command):
    [job] = recipe.read(None, ["python", *command.split()])
    assert job.likely[TP] == 1 and TP not in job.settings


@pytest.mark.parametrize(
    "config, right",
    [
        ({"model_type": "llama"}, {"num_experts": None, "swiglu": True, "window_size": None}),
        ({"model_type": "new"}, {"num_experts": UNKNOWN, "multi_latent_attention": UNKNOWN}),
        ({"model_type": "new", "text_config": {"num_experts": 8}}, {"num_experts": 8}),
        ({"model_type": "mixtral"}, {"num_experts": UNKNOWN}),
        (
            {"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": False},
            {"window_size": None},
        ),
        ({"model_type": "gpt_oss"}, {"softmax_type": "learnable", "add_bias_linear": True}),
        (
            {"model_type": "deepseek_v3", "n_routed_experts": 256, "num_nextn_predict_layers": 1},
            {"num_experts": 256, "multi_latent_attention": True, "mtp_num_layers": UNKNOWN},
        ),
    ],
)
def test_the_hugging_face_config(tmp_path, config, right):
    (tmp_path / "config.json").write_text(json.dumps(config))
    beside = read_file(tmp_path, f"megatron sft --{TP} 2", "command.txt")
    [named] = recipe.read(tmp_path / "command.txt", model=tmp_path)
    if "mtp_num_layers" in right:  # of which ms-swift's default is known
        [named] = recipe.read(None, [f"{ACTOR}.megatron.{TP}=2"], model=tmp_path)
    assert_settings(named, named.trainer, **right)
    assert "num_experts" not in beside.settings
    assert beside.likely.get("num_experts", UNKNOWN) == named.settings.get("num_experts", UNKNOWN)
