"""Converts a Hugging Face model with Megatron-Bridge 0.8, and fine-tunes it in Bridge's loop."""

from . import _running  # isort: skip

import os

import torch

from megatron.bridge import AutoBridge
from megatron.bridge.peft.lora import LoRA
from megatron.bridge.training import config as bridge
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain
from megatron.core.transformer.enums import AttnBackend
from tools.conversions import Case, originals, training

training.import_bridge()


def provide_model(run, load_weights):
    provider = AutoBridge.from_hf_pretrained(run.original).to_megatron_provider(load_weights)
    fields = {
        **training.WITHOUT_FUSIONS,
        "seq_length": 64,
        "use_cpu_initialization": True,
        "attention_backend": AttnBackend.auto,
        "tensor_model_parallel_size": run.tp,
        "pipeline_model_parallel_size": run.pp,
        "sequence_parallel": run.sequence_parallel,
        "pipeline_dtype": torch.bfloat16,
    }
    for name, value in fields.items():
        setattr(provider, name, value)
    return provider


def convert(run):
    """The first run makes the original, and Megatron's checkpoint of it."""
    originals.save(Case("qwen3_moe"), run.original)
    provider = provide_model(run, load_weights=True)
    provider.finalize()
    provider.initialize_model_parallel(seed=1)
    models = provider.provide_distributed_model(wrap_with_ddp=False)
    AutoBridge.from_hf_pretrained(run.original).save_megatron_model(models, run.folder)


def train(run):
    if not os.path.exists(run.original):
        return convert(run)
    config = bridge.ConfigContainer(
        model=provide_model(run, load_weights=False),
        train=bridge.TrainingConfig(micro_batch_size=2, global_batch_size=4, train_iters=4),
        validation=bridge.ValidationConfig(eval_iters=0, eval_interval=100),
        optimizer=bridge.OptimizerConfig(
            lr=run.lr, min_lr=0, bf16=True, use_distributed_optimizer=True
        ),
        ddp=bridge.DistributedDataParallelConfig(use_distributed_optimizer=True),
        scheduler=bridge.SchedulerConfig(
            lr_decay_style="constant", start_weight_decay=0.01, end_weight_decay=0.01
        ),
        dataset=bridge.MockGPTDatasetConfig(
            seq_length=64,
            random_seed=1,
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
            dataloader_type="single",
            num_workers=0,
        ),
        tokenizer=bridge.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=511),
        logger=bridge.LoggerConfig(log_interval=1),
        checkpoint=bridge.CheckpointConfig(
            pretrained_checkpoint=run.converted,
            save=run.folder,
            save_interval=2,
            async_save=False,
            load=run.load,
            ckpt_step=2 if run.load else None,
        ),
        dist=bridge.DistributedInitConfig(distributed_backend="gloo"),
        peft=LoRA(dim=4, alpha=4) if run.lora else None,
    )
    pretrain(config, forward_step)


if __name__ == "__main__":
    _running.main(train)
