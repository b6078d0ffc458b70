"""Converting a model with Megatron-Bridge, and training it until one step is recorded."""

from __future__ import annotations

import functools
import hashlib
import importlib
import os
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Iterator

import torch
from torch import Tensor

from mcore_fixes.engine import registry, settings
from mcore_fixes.engine.registry import Mode
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.enums import AttnBackend

from ..oracle import layers
from . import PRETRAINED, Case, bugs

MICROBATCHES = 2
FAMILIES = ("llama", "qwen", "deepseek", "gemma", "gpt_oss", "olmoe")
# The stand-ins have none of these kernels.
WITHOUT_FUSIONS = dict.fromkeys(
    [
        "apply_rope_fusion",
        "masked_softmax_fusion",
        "moe_permute_fusion",
        "moe_shared_expert_overlap",
        "cross_entropy_loss_fusion",
        "gradient_accumulation_fusion",
    ],
    False,
)


def import_bridge() -> None:
    for name in ("conversion", *FAMILIES):
        importlib.import_module(f"megatron.bridge.models.{name}")
    importlib.import_module("mcore_fixes.check.hf")


@functools.lru_cache(maxsize=None)
def read_tokens(is_pretrained: bool) -> Tensor:
    """English, from Python's manual. The small models take bytes."""
    text = " ".join(" ".join(topics.values()).split())[:100_000]
    if not is_pretrained:
        return torch.tensor(list(text.encode("ascii", "ignore")))
    from tokenizers import Tokenizer

    return torch.tensor(Tokenizer.from_pretrained(PRETRAINED).encode(text).ids)


def build(case: Case, original: str) -> list[Any]:
    from megatron.bridge import AutoBridge

    dtype = getattr(torch, case.dtype)
    provider = AutoBridge.from_hf_pretrained(original).to_megatron_provider()
    fields = {
        **WITHOUT_FUSIONS,
        **dict.fromkeys(["params_dtype", "pipeline_dtype", "autocast_dtype"], dtype),
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "use_cpu_initialization": True,
        "attention_backend": AttnBackend.auto,
        "finalize_model_grads_func": finalize_model_grads,
        **case.megatron,
    }
    for name, value in fields.items():
        setattr(provider, name, value)
    provider.finalize()
    sizes = ["tensor_model", "pipeline_model", "virtual_pipeline_model", "context", "expert_model"]
    parallel_state.initialize_model_parallel(
        **{f"{n}_parallel_size": getattr(provider, f"{n}_parallel_size") for n in sizes},
        expert_tensor_parallel_size=provider.expert_tensor_parallel_size,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    torch.manual_seed(1)
    if case.lora:
        from megatron.bridge.peft.lora import LoRA

        provider.register_pre_wrap_hook(partial(LoRA(dim=8, alpha=16), training=True))
    ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    return list(provider.provide_distributed_model(ddp_config=ddp_config))


def batches(case: Case, step: int) -> Iterator[tuple[Tensor, ...]]:
    text = read_tokens(case.family == "pretrained")
    seed = 1000 * case.seed + 10 * step + parallel_state.get_data_parallel_rank()
    generator = torch.Generator().manual_seed(seed)
    group = parallel_state.get_context_parallel_group()
    chunks = torch.arange(case.length).view(2 * group.size(), -1)
    own = chunks[[group.rank(), -1 - group.rank()]].flatten()
    for _ in range(MICROBATCHES):
        rows = 1 if case.is_packed else 2
        starts = torch.randint(len(text) - case.length, (rows, 1), generator=generator)
        # The first eighth is a prompt, which has no loss.
        mask = (own >= case.length // 8) & (own < case.length - case.padding)
        tokens = torch.where(own < case.length - case.padding, text[starts + own], 0)
        yield tokens, text[starts + own + 1], mask.repeat(rows, 1), own.repeat(rows, 1)


def forward(case: Case, data: Iterator[tuple[Tensor, ...]], model: Any) -> object:
    tokens, labels, mask, positions = next(data)
    inputs: dict[str, Any] = {} if case.takes_logits else {"labels": labels, "loss_mask": mask}
    if case.is_packed:
        bounds = torch.tensor([0, case.length // 4 + 1, case.length], dtype=torch.int32)
        longest: dict[str, Any] = dict.fromkeys(["max_seqlen_q", "max_seqlen_kv"], case.length)
        inputs["packed_seq_params"] = PackedSeqParams("thd", bounds, bounds, **longest)

    def loss(output: Tensor) -> object:
        if case.takes_logits:
            output = tensor_parallel.vocab_parallel_cross_entropy(output.float() / 0.7, labels)
        return (output.float() * mask).sum(), mask.sum().int(), {}

    return model(tokens, positions, None, **inputs), loss


def train(case: Case, original: str, records: Path) -> dict[str, Any]:
    os.environ[settings.RECORD] = str(records)
    os.environ[settings.RECORD_STEPS] = str(case.recorded_step)
    os.environ[settings.RECORD_ACTIVATIONS] = case.activations
    for fix_id in case.fixes_off:
        registry.records[fix_id].mode = Mode.DISABLE
    if case.package:
        importlib.import_module(f"megatron.bridge.models.{case.package}")
    layers.multiply_in_fp32()
    models = build(case, original)
    config = models[0].config
    precision = {name: getattr(config, name) for name in ("bf16", "fp16", "params_dtype")}
    of_optimizer = OptimizerConfig(lr=3e-3, loss_scale=64 if config.fp16 else None, **precision)
    optimizer = get_megatron_optimizer(of_optimizer, models)
    config.grad_scale_func = optimizer.scale_loss
    if case.bug:
        bugs.plant(case.bug, models[0])
    for step in range(case.recorded_step):
        for model in models:
            model.zero_grad_buffer()
        optimizer.zero_grad()
        get_forward_backward_func()(
            forward_step_func=partial(forward, case),
            data_iterator=[batches(case, step) for _ in models],
            model=models,
            num_microbatches=MICROBATCHES,
            seq_length=case.length,
            micro_batch_size=1 if case.is_packed else 2,
        )
        optimizer.step()
    digest = hashlib.sha256()
    for parameter in (each for model in models for each in model.parameters()):
        digest.update(parameter.detach().flatten().view(torch.uint8).numpy())
    hits = [record.fix.id for record in registry.records.values() if record.hits]
    return {"weights": digest.hexdigest(), "hits": hits}
