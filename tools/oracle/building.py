"""A case's model, DDP and optimizer on this rank, wired as `megatron.training` wires them."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import io
import os
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch

from mcore_fixes import projects
from mcore_fixes.engine import settings
from mcore_fixes.fix import Releases
from mcore_fixes.standins import transformer_engine as te_on_cpu
from mcore_fixes.verify.reproducers._common import parameters_of
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    TorchFullyShardedDataParallel,
    finalize_model_grads,
)
from megatron.core.enums import ModelType
from megatron.core.models import backends
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import (
    MLATransformerConfig,
    TransformerConfig,
    torch_norm,
)
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import moe_utils

from . import layers, text, weights
from .case import CONFIG_DEFAULTS, Case

vars(moe_utils).setdefault("te_general_gemm", None)  # 0.16 needs the name even without TE
te_on_cpu.name_missing_classes()

FSDP_GRADIENTS = "megatron_fsdp_main_grads_dtype"


class Refused(Exception):
    """Megatron does not accept the case."""


class Configs(NamedTuple):
    model: TransformerConfig
    ddp: DistributedDataParallelConfig
    optimizer: OptimizerConfig


def make_configs(case: Case) -> Configs:
    """Each config takes those of the case's fields that it has."""
    values = {**CONFIG_DEFAULTS, "pipeline_dtype": torch.float32, **case.config}
    if case.fsdp == "torch":
        values["transformer_impl"] = case.transformer_impl
    if values.get("bf16"):
        values.update(params_dtype=torch.bfloat16, pipeline_dtype=torch.bfloat16)
    if values.get("fp16"):
        values.update(params_dtype=torch.float16, pipeline_dtype=torch.float16)
    if values.get("fp32_residual_connection"):
        values["pipeline_dtype"] = torch.float32
    if values.get("gated_linear_unit"):
        values["activation_func"] = torch.nn.functional.silu
    model = MLATransformerConfig if values.get("multi_latent_attention") else TransformerConfig
    kinds: list[Any] = [model, DistributedDataParallelConfig, OptimizerConfig]
    if case.is_hybrid and "gdn_kernel_backend" in _field_names(model):
        values["gdn_kernel_backend"] = "torch"
    if case.fsdp == "megatron" and FSDP_GRADIENTS in _field_names(DistributedDataParallelConfig):
        values[FSDP_GRADIENTS] = torch.float32
    unknown = values.keys() - {name for kind in kinds for name in _field_names(kind)}
    if case.has_padding_mask and "padding_mask" not in parameters_of(GPTModel.forward, "forward"):
        unknown.add("padding_mask")
    if unknown:
        raise Refused(f"this release has no {', '.join(sorted(unknown))}")
    try:
        made = [kind(**{n: values[n] for n in _field_names(kind) if n in values}) for kind in kinds]
    except (AssertionError, ValueError) as error:
        raise Refused(error) from error
    return Configs(*made)


def _field_names(config_type: type) -> list[str]:
    return [field.name for field in dataclasses.fields(config_type)]


def start(config: TransformerConfig) -> None:
    named = inspect.signature(parallel_state.initialize_model_parallel).parameters
    sizes = {
        name: getattr(config, name)
        for name in named
        if name.endswith("parallel_size") and hasattr(config, name)
    }
    try:
        parallel_state.initialize_model_parallel(**sizes)
    except RuntimeError as error:
        raise Refused(error) from error
    tensor_parallel.model_parallel_cuda_manual_seed(1)


def _load_from_a_rank(pickled: bytes) -> object:
    """On torch 2.16 Megatron's own loader refuses the RNG states that FSDP broadcasts over TP."""
    return torch.load(io.BytesIO(pickled), weights_only=False)


def _make_hybrid_spec(config: TransformerConfig, stage: int | None) -> Any:
    from megatron.core.models.gpt import experimental_attention_variant_module_specs as specs

    os.environ["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] = "0"  # as deterministic mode demands
    spec = specs.get_transformer_block_with_experimental_attention_variant_spec(config, stage)
    if not torch.cuda.is_available():
        layers.do_without_fla()
    return spec


def _chunk(case: Case, config: TransformerConfig, stage: int | None) -> GPTModel:
    use_te = case.transformer_impl == "transformer_engine"
    if case.is_hybrid:
        spec = _make_hybrid_spec(config, stage)
    else:
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(
            config, use_te, config.normalization, vp_stage=stage
        )
    more = {}
    if config.mtp_num_layers:
        more["mtp_block_spec"] = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, use_te, stage)
    model = GPTModel(
        config,
        spec,
        case.vocab_size,
        case.seq_length,
        pre_process=parallel_state.is_pipeline_first_stage(False, stage),
        post_process=parallel_state.is_pipeline_last_stage(False, stage),
        share_embeddings_and_output_weights=not case.untie_embeddings_and_output_weights,
        position_embedding_type=case.position_embedding_type,
        rotary_base=case.rotary_base,
        parallel_output=not case.gathers_logits,
        vp_stage=stage,
        **more,
    )
    model.model_type = ModelType.encoder_or_decoder
    for parameter in model.parameters():
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    for name, module in model.named_modules():
        if use_te:
            break
        if "local_experts" in name and name.endswith("linear_fc2"):
            # The expert adds its bias in place, which at EP=1 raises, as the output is a view.
            module.register_forward_hook(lambda _, __, output: (output[0].clone(), output[1]))
        if config.defer_embedding_wgrad_compute and name.endswith(("qkv", "fc1", "_proj")):
            # Only TE's layers ignore that setting. Megatron's own would ask for buffers.
            module.config = copy.copy(config)
            module.config.defer_embedding_wgrad_compute = False
    layers.change_as_a_trainer(case, model)
    return model.cuda()


def _find_wrapper(case: Case) -> Any:
    if case.fsdp and not torch.cuda.is_available():
        layers.put_meshes_on_the_cpu()
    if case.fsdp == "megatron":
        is_whole = case.config.get("data_parallel_sharding_strategy") == "no_shard"
        if is_whole and Releases(fixed_in="0.18").include_installed("megatron-core"):
            raise Refused("before 0.18 the optimizer's step raises under no_shard")
        from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel

        return partial(FullyShardedDataParallel, device=torch.empty(0).cuda().device)
    return TorchFullyShardedDataParallel if case.fsdp else DistributedDataParallel


def _make_optimizer(config: OptimizerConfig, models: list[Any]) -> MegatronOptimizer:
    """Muon is the distributed one, which gives each rank whole weights."""
    if config.optimizer != "muon":
        return get_megatron_optimizer(config, models)
    if not hasattr(config, "use_layer_wise_distributed_optimizer"):
        raise Refused("the oracle runs Muon from megatron-core 0.17")
    config.use_layer_wise_distributed_optimizer = True
    try:
        return get_megatron_optimizer(config, models)
    except ImportError as error:  # emerging-optimizers is not installed
        raise Refused(error) from error


def build(case: Case) -> tuple[list[DistributedDataParallel], MegatronOptimizer]:
    """This rank's chunks under DDP, and their optimizer."""
    if case.needs_te and projects.folder("transformer-engine") is None:
        raise Refused("this case needs Transformer Engine")
    torch.backends.cuda.matmul.allow_tf32 = case.tf32
    if case.is_pretrained and not torch.cuda.is_available():
        layers.multiply_in_fp32()
    config, ddp_config, optimizer_config = make_configs(case)
    if not parallel_state.model_parallel_is_initialized():
        start(config)
    stages = config.virtual_pipeline_model_parallel_size
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch_norm.WrappedTorchNorm, "__new__", layers.norm))
        if case.needs_te:  # Megatron's own core attention has neither CP nor MLA
            from megatron.core.extensions.transformer_engine import TEDotProductAttention

            provider = backends.LocalSpecProvider
            stack.enter_context(
                mock.patch.object(provider, "core_attention", return_value=TEDotProductAttention)
            )
        try:
            chunks: list[Any] = [
                _chunk(case, config, stage) for stage in (range(stages) if stages else [None])
            ]
        except (AssertionError, ValueError) as error:
            raise Refused(error) from error
    for chunk in chunks:
        if case.is_pretrained or os.path.exists(case.trained_in):
            text.load(chunk, case)
        elif not (case.trained_in or settings.is_set(settings.COMPARABLE)):
            weights.seed(chunk, case.seed + case.loads_weights_late)
    if config.bf16 or config.fp16:
        chunks = [Float16Module(config, chunk) for chunk in chunks]
    with mock.patch.object(torch.storage, "_load_from_bytes", _load_from_a_rank):
        models = [
            _find_wrapper(case)(config, ddp_config, chunk, disable_bucketing=index > 0)
            for index, chunk in enumerate(chunks)
        ]
    try:
        optimizer = _make_optimizer(optimizer_config, models)
    except ValueError as error:  # as a fix that stops the job raises it
        raise Refused(error) from error
    if case.loads_weights_late:
        for model in models:
            weights.seed(weights.bare(model), case.seed)
        optimizer.reload_model_params()

    def of_each(name: str) -> object:
        return [getattr(model, name) for model in models] if stages else getattr(models[0], name)

    config.grad_scale_func = optimizer.scale_loss
    config.finalize_model_grads_func = finalize_model_grads
    if ddp_config.overlap_grad_reduce:
        config.no_sync_func, config.grad_sync_func = of_each("no_sync"), of_each("start_grad_sync")
    return models, optimizer
