"""A case is data: a few of Megatron-LM's arguments, and fields of Megatron's configs."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

# Large coefficients, active clipping and a large eps, so that a wrong gradient moves the weights
# and rounding does not.
CONFIG_DEFAULTS = {
    "num_layers": 4,
    "hidden_size": 16,
    "ffn_hidden_size": 16,
    "num_attention_heads": 4,
    "kv_channels": 8,  # the least that cuDNN's attention takes
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "use_cpu_initialization": True,
    "lr": 0.05,
    "adam_eps": 1e-2,
    "clip_grad": 0.1,
}
MODEL_PARALLEL_SIZES = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "context_parallel_size",
)
# These must not change the mathematics, so the reference does without them.
LAYOUT = {
    *MODEL_PARALLEL_SIZES,
    "virtual_pipeline_model_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
    "sequence_parallel",
    "recompute_granularity",
    "recompute_method",
    "recompute_num_layers",
    "recompute_modules",
    "overlap_grad_reduce",
    "overlap_param_gather",
    "overlap_p2p_comm",
    "batch_p2p_comm",
    "bucket_size",
    "deallocate_pipeline_outputs",
    "variable_seq_lengths",
    "use_distributed_optimizer",
    "optimizer_cpu_offload",
    "use_precision_aware_optimizer",
    "moe_token_dispatcher_type",
    "cross_entropy_loss_fusion",
    "perform_initialization",
    "defer_embedding_wgrad_compute",
    "wgrad_deferral_limit",
    "gradient_accumulation_fusion",
    "cp_comm_type",
    "cross_entropy_fusion_impl",
    "use_megatron_fsdp",
    "data_parallel_sharding_strategy",
}
# The fields that Megatron accepts only together with that kind of parallelism.
NEEDING = {
    "tensor_model_parallel_size": ["sequence_parallel"],
    "pipeline_model_parallel_size": [
        "virtual_pipeline_model_parallel_size",
        "overlap_p2p_comm",
        "defer_embedding_wgrad_compute",
    ],
    "context_parallel_size": ["cp_comm_type"],
}


@dataclass(frozen=True)
class Case:
    """The names are those of Megatron-LM's arguments, where it has one."""

    # Fields of the model's, DDP's and the optimizer's configs. Building refuses any other name.
    config: dict[str, Any] = field(default_factory=dict)
    transformer_impl: str = "local"
    tf32: bool = False  # TE's fp32 GEMMs round their inputs, as they always do on a GPU
    against_local: bool = False  # the reference takes the local spec, to test TE's stand-ins
    data_parallel_size: int = 1
    micro_batch_size: int = 2
    num_microbatches: int = 4  # on each data-parallel rank
    seq_length: int = 8
    vocab_size: int = 32
    position_embedding_type: str = "rope"
    untie_embeddings_and_output_weights: bool = False
    uneven_masks: bool = False
    empty_masks: bool = False  # nothing of one microbatch counts, nor the middle half of another
    has_shared_prompt: bool = False  # the first half of every row is the same
    freeze_embeddings: bool = False
    freeze_linear_weights: bool = False
    loads_weights_late: bool = False  # after the optimizer was built, as fine-tuning does
    is_packed: bool = False
    label_smoothing: bool = False
    gathers_logits: bool = False
    reduces_a_view: bool = False
    padding: tuple[int, int] | None = None  # the pad token, and how many follow every row's end
    has_padding_mask: bool = False  # for the router
    fsdp: str = ""  # "megatron" or "torch", for that in the place of DDP
    rotary_base: int = 10000
    # These take English text. The second is a file of weights, which `check` trains and writes.
    is_pretrained: bool = False
    trained_in: str = ""
    seed: int = 0  # of the weights and the batches
    fixes_off: tuple[str, ...] = ()

    # Bugs of a fork, which the reference does not have.
    bug: str = ""  # the name of one in `planted`
    planted_scale: float | None = None  # of one gradient
    drops_all_reduce: bool = False  # of the final norm's gradient, under sequence parallelism
    resumes: bool = False  # another job resumes from its checkpoint after two steps
    resume_in_another_layout: bool = False

    def with_(self, **settings: Any) -> Case:
        """A copy with these arguments, and with the other settings in its `config`."""
        arguments = {name: settings.pop(name) for name in vars(self) if name in settings}
        return dataclasses.replace(self, config={**self.config, **settings}, **arguments)

    def without(self, *config_fields: str) -> Case:
        kept = {name: value for name, value in self.config.items() if name not in config_fields}
        return dataclasses.replace(self, config=kept)

    @property
    def world_size(self) -> int:
        sizes: list[int] = [self.config.get(name, 1) for name in MODEL_PARALLEL_SIZES]
        return math.prod(sizes) * self.data_parallel_size

    @property
    def needs_te(self) -> bool:
        has_cp = self.config.get("context_parallel_size", 1) > 1
        return self.transformer_impl != "local" or has_cp or "multi_latent_attention" in self.config

    @property
    def is_hybrid(self) -> bool:
        return "linear_attention_freq" in self.config

    def on_gpus(self) -> Case:
        """There TE's fp32 GEMMs use TF32, and its attention at CP>1 takes only 16 bits."""
        if self.config.get("context_parallel_size", 1) > 1:
            return self.with_(bf16=True, grad_reduce_in_fp32=True)
        return self.with_(tf32=self.needs_te)

    def on_one_rank(self) -> Case:
        """The reference, which takes the same sequences in the same microbatches."""
        reference = self.without(*LAYOUT).with_(
            data_parallel_size=1,
            resumes=False,
            resume_in_another_layout=False,
            fsdp="",
            bug="",
            planted_scale=None,
            drops_all_reduce=False,
        )
        if self.against_local:
            reference = reference.without("moe_grouped_gemm").with_(transformer_impl="local")
        # The global balancing loss is defined on the microbatches of all replicas together.
        if "global_aux_loss" in self.config.get("moe_router_load_balancing_type", ""):
            return reference.with_(micro_batch_size=self.micro_batch_size * self.data_parallel_size)
        return reference.with_(num_microbatches=self.num_microbatches * self.data_parallel_size)

    def after_resuming(self) -> Case:
        """In another layout, one kind of model parallelism gives its ranks to DP, or DP to TP."""
        if not self.resume_in_another_layout:
            return self
        for kind in MODEL_PARALLEL_SIZES:
            size = self.config.get(kind, 1)
            if size > 1:
                return self.without(kind, *NEEDING[kind]).with_(
                    data_parallel_size=self.data_parallel_size * size,
                    num_microbatches=self.num_microbatches // size,
                )
        return self.with_(
            tensor_model_parallel_size=self.data_parallel_size,
            sequence_parallel=self.data_parallel_size > 1,
            data_parallel_size=1,
            num_microbatches=self.num_microbatches * self.data_parallel_size,
        )

    def as_arguments(self) -> dict[str, Any]:
        """The case under Megatron-LM's names, for the fixes' triggers."""
        return {
            **vars(self),
            **CONFIG_DEFAULTS,
            "batch_p2p_comm": True,
            "gradient_accumulation_fusion": False,
            **self.config,
            "num_experts": self.config.get("num_moe_experts"),
            "dist_ckpt_optim_fully_reshardable": self.resume_in_another_layout,
            "gated_delta_net": "experimental_attention_variant" in self.config,
            "nemo_1": False,
            "megatron_bridge": False,
            "save": self.resumes,
            "load": self.resumes,
        }
