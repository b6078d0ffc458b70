"""Each trainer's profile: how to recognise it, where it keeps its settings, and its defaults.

Megatron-LM's defaults are tested against its argument parser. The others were read from the
trainers' sources. A setting that comes from a Hugging Face config has no default here.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Callable

from . import layouts
from .aliases import NOT_UNDERSTOOD, VIRTUAL
from .candidates import Candidates, Form
from .settings import DEFAULTS, Settings

# As Megatron-LM, Megatron-Bridge and NeMo nest their configs. The empty one is the top level.
SECTIONS = """
model model.transformer model.config config cfg model.data cfg.data data dataset train ddp
trainer.strategy.ddp dist optimizer model.optim cfg.optim optim.config scheduler checkpoint
language_model model_parallel
"""
# What these sections set, the trainer copies over the model's own.
OVERRIDING = "comm_overlap mixed_precision trainer.strategy trainer.plugins trainer"


@dataclass(frozen=True)
class Trainer:
    name: str
    signs: str  # a pattern that finds it in a command or among the keys
    sections: tuple[str, ...] = ("", *SECTIONS.split())  # where two disagree, nothing is known
    overriding: tuple[str, ...] = tuple(OVERRIDING.split())
    defaults: Settings = field(default_factory=dict)  # if the input is all that the trainer got
    adjust: Callable[[Settings], None] | None = None  # sets what it sets whatever it is given
    prepare: Callable[[layouts.Texts], layouts.Texts] = dict  # rewrites its own ways into keys
    switch: str = ""  # a key that is false, or names another backend, in a job without Megatron
    hints: str = ""  # a pattern that suggests it, but that other trainers share
    converts_with_bridge: bool | None = False  # None if it may
    remark: str = ""


def _defaults_of(names: str) -> Settings:
    """Those that a trainer shares with Megatron-LM."""
    return {name: DEFAULTS[name] for name in names.split()}


def _adjust_megatron_lm(settings: Settings) -> None:
    kind = settings.get("position_embedding_type", NOT_UNDERSTOOD)
    if kind not in ("rope", NOT_UNDERSTOOD) and not settings.get("use_rotary_position_embeddings"):
        settings["apply_rope_fusion"] = False
    if settings.get("use_torch_fsdp2") or settings.get("use_megatron_fsdp"):  # on some GPUs
        groups = settings.get("high_priority_stream_groups")
        settings["high_priority_stream_groups"] = groups or NOT_UNDERSTOOD


def _adjust_slime(settings: Settings) -> None:
    _adjust_megatron_lm(settings)
    fp16 = settings.get("fp16", False)
    settings["bf16"] = fp16 if fp16 is NOT_UNDERSTOOD else not fp16
    settings.update(
        use_distributed_optimizer=True, use_persistent_ckpt_worker=True, variable_seq_lengths=True
    )


def _adjust_bridge(settings: Settings) -> None:
    settings.setdefault("fake_process_group", False)


def _adjust_nemo_rl(settings: Settings) -> None:
    settings.update(calculate_per_token_loss=True, perform_initialization=True)
    settings.setdefault("moe_router_bias_update_rate", NOT_UNDERSTOOD)  # 0 in most of its recipes


_ONE_RANK = f"""
tensor_model_parallel_size pipeline_model_parallel_size context_parallel_size
expert_model_parallel_size {VIRTUAL} optimizer_cpu_offload use_precision_aware_optimizer
transformer_impl use_megatron_fsdp fake_process_group defer_embedding_wgrad_compute
"""
_ACTOR, _POLICY = "actor_rollout_ref.actor", "policy.megatron_cfg"
_SKYRL = "trainer.policy.megatron_config"

SLIME = Trainer(
    "slime",
    r"\bactor_num_nodes\b|--hf-checkpoint\b",
    defaults={**DEFAULTS, "micro_batch_size": 1},
    adjust=_adjust_slime,
    converts_with_bridge=None,
)
MS_SWIFT = Trainer(
    "ms-swift",
    r"\bmegatron (sft|pt|rlhf)\b|swift/cli/_megatron|\bswift_version\b",
    hints=r"\b(tuner_type|train_type)\b",
    defaults={
        **_defaults_of(f"{_ONE_RANK} sequence_parallel overlap_grad_reduce async_save load"),
        **_defaults_of("use_cpu_initialization dist_ckpt_optim_fully_reshardable no_load_optim"),
        **_defaults_of("moe_aux_loss_coeff moe_z_loss_coeff mtp_num_layers overlap_p2p_comm"),
        **_defaults_of("recompute_modules cross_entropy_fusion_impl"),
        "micro_batch_size": 1,
        "perform_initialization": False,
        "recompute_granularity": "selective",
        "use_distributed_optimizer": True,
    },
)
VERL = Trainer(
    "verl",
    r"\bactor_rollout_ref\.|\bverl\.(trainer|workers)\b",
    sections=(
        "trainer",
        f"{_ACTOR}.megatron",
        f"{_ACTOR}.optim.override_optimizer_config",
        "engine",
        "optim.override_optimizer_config",
    ),
    overriding=tuple(
        f"{engine}.override_{part}_config"
        for engine in (f"{_ACTOR}.megatron", "engine")
        for part in ("transformer", "ddp")
    ),
    defaults={
        **_defaults_of(f"{_ONE_RANK} expert_tensor_parallel_size fp16 recompute_granularity"),
        "bf16": True,
        "sequence_parallel": True,
        "use_distributed_optimizer": True,
        "variable_seq_lengths": True,
    },
    converts_with_bridge=None,
    remark="Only verl's actor is judged. A critic has a layout of its own.",
)
NEMO_RL = Trainer(
    "nemo-rl",
    r"\bpolicy\.megatron_cfg\.",
    sections=(
        "cluster",
        "policy.generation.colocated",
        _POLICY,
        *(f"{_POLICY}.{part}" for part in ("optimizer", "scheduler", "checkpoint")),
        f"{_POLICY}.distributed_data_parallel_config",
    ),
    overriding=("policy", f"{_POLICY}.model_overrides"),
    adjust=_adjust_nemo_rl,
    switch=f"{_POLICY}.enabled",
    converts_with_bridge=True,
)
SKYRL = Trainer(
    "skyrl",
    r"\btrainer\.policy\.megatron_config\.",
    sections=(
        "trainer",
        "trainer.placement",
        *(f"{_SKYRL}{part}" for part in ("", ".ddp_config", ".optimizer_config_kwargs")),
    ),
    overriding=(f"{_SKYRL}.transformer_config_kwargs",),
    switch="trainer.strategy",
    converts_with_bridge=None,
    remark="Only SkyRL's policy is judged.",
)
AREAL = Trainer(
    "areal",
    r"(^| )(actor\.backend|allocation_mode)\b",
    sections=("actor", "actor.megatron", "actor.megatron.ddp"),
    overriding=(),
    prepare=layouts.read_areals_layout,
    switch="actor.backend",
    converts_with_bridge=None,
    remark="Only AReaL's actor is judged.",
)
ROLL = Trainer(
    "roll",
    r"\.strategy_args\.strategy_(name|config)\b",
    sections=tuple(
        f"{worker}.{part}"
        for worker in ("actor_train", "sft_train", "student", "student_train")
        for part in ("model_args", "strategy_args.strategy_config")
    ),
    overriding=(),
    switch="(actor_train|sft_train|student|student_train).strategy_args.strategy_name",
    remark="Only the model that ROLL trains is judged, and not a critic.",
)
PRIMUS = Trainer(
    "primus",
    r"\bmodules\.(pre|post|sft)_trainer\.",
    sections=tuple(f"modules.{kind}_trainer.overrides" for kind in ("pre", "post", "sft")),
    overriding=(),
    switch="modules.(pre|post|sft)_trainer.framework",
    converts_with_bridge=None,
    remark="Only Primus's overrides are read, and not the model's file or the module's.",
)
OPENEUROLLM = Trainer(
    "openeurollm",
    r"\bbackend\.megatron\.",
    sections=("backend.megatron",),
    overriding=(),
    prepare=layouts.forget_what_a_sweep_replaces,
)
FLAGSCALE = Trainer(
    "flagscale",
    r"(^| |train\.)system\.(\w+_parallel_size|precision\.)",
    sections=(
        "system",
        "system.precision",
        "system.checkpoint",
        "system.recompute",
        "model",
        "data",
    ),
    overriding=("model.optimizer",),
    prepare=layouts.read_flagscales_task,
    switch="experiment.task.backend",
)
BRIDGE = Trainer(
    "megatron-bridge",
    r"\bmegatron\.bridge\.",
    adjust=_adjust_bridge,
    prepare=layouts.read_bridges_peft,
    converts_with_bridge=True,
)
NEMO_2 = Trainer(
    "nemo-2",
    r"\btrainer\.strategy\.|\bnemo\.(lightning|collections\.llm)\b",
    prepare=layouts.read_nemos_callback,
)
NEMO_1 = Trainer("nemo-1", r"\b(exp_manager\.|trainer\.devices\b|nemo\.collections\.nlp\b)")
MEGATRON_LM = Trainer(
    "megatron-lm",
    r"\bpretrain_\w+\.py\b|\bmegatron\.training\.",
    defaults=DEFAULTS,
    adjust=_adjust_megatron_lm,
)
OTHER = Trainer("other", "", converts_with_bridge=None)
# In the order of recognition.
TRAINERS = {
    trainer.name: trainer
    for trainer in (
        *(PRIMUS, OPENEUROLLM, FLAGSCALE, ROLL, SKYRL, AREAL, SLIME, MS_SWIFT, VERL, NEMO_RL),
        *(BRIDGE, NEMO_2, NEMO_1, MEGATRON_LM, OTHER),
    )
}


def recognise(candidates: Candidates) -> tuple[Trainer, bool]:
    """The trainer, and whether that is certain."""
    clues = " ".join([candidates.clues, *candidates.texts])
    found = next(trainer for trainer in TRAINERS.values() if re.search(trainer.signs, clues))
    if found is not OTHER:
        return found, True
    for trainer in TRAINERS.values():
        if trainer.hints and re.search(trainer.hints, clues):
            return trainer, False
    if candidates.form in (Form.ARGUMENTS, Form.FLAGS):
        return MEGATRON_LM, True
    return (MEGATRON_LM, False) if candidates.resembles_megatron_lm else (OTHER, True)
