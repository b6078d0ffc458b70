"""Trains through Megatron-Bridge's `pretrain`, with its own model providers and forward step."""

from . import _running  # isort: skip

from functools import partial

import torch

from megatron.bridge.models.gpt_provider import GPTModelProvider
from megatron.bridge.models.mla_provider import MLAModelProvider
from megatron.bridge.peft.lora import LoRA
from megatron.bridge.training import config as bridge
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

MLA_SIZES = ["q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"]


def provide_model(run):
    dtype = torch.bfloat16 if run.bf16 else torch.float32
    mla = {"rope_type": "rope", **dict.fromkeys(MLA_SIZES, 8)} if run.mla else {}
    return (MLAModelProvider if run.mla else GPTModelProvider)(
        num_layers=2,
        hidden_size=32,
        num_attention_heads=4,
        seq_length=16,
        vocab_size=128,
        position_embedding_type="rope",
        hidden_dropout=0,
        attention_dropout=0,
        use_cpu_initialization=True,
        perform_initialization=run.perform_initialization,
        tensor_model_parallel_size=run.tp,
        pipeline_model_parallel_size=run.pp,
        sequence_parallel=run.sequence_parallel,
        bf16=run.bf16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        transformer_layer_spec=partial(get_gpt_decoder_block_spec, use_transformer_engine=True),
        multi_latent_attention=run.mla,
        **mla,
    )


def train(run):
    config = bridge.ConfigContainer(
        model=provide_model(run),
        train=bridge.TrainingConfig(
            micro_batch_size=2, global_batch_size=4, train_iters=4, eval_iters=0, eval_interval=100
        ),
        optimizer=bridge.OptimizerConfig(
            lr=run.lr, min_lr=0, bf16=run.bf16, use_distributed_optimizer=True
        ),
        ddp=bridge.DistributedDataParallelConfig(use_distributed_optimizer=True),
        scheduler=bridge.SchedulerConfig(
            lr_decay_style="constant",
            start_weight_decay=0.01,
            end_weight_decay=0.01,
            override_opt_param_scheduler=run.override_lr,
        ),
        dataset=bridge.MockGPTDatasetConfig(
            seq_length=16,
            random_seed=1,
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
            dataloader_type="single",
            num_workers=0,
        ),
        tokenizer=bridge.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=127),
        logger=bridge.LoggerConfig(log_interval=1),
        checkpoint=bridge.CheckpointConfig(
            save=run.folder,
            save_interval=2,
            load=run.load,
            ckpt_step=2 if run.load else None,
            dist_ckpt_optim_fully_reshardable=True,
        ),
        dist=bridge.DistributedInitConfig(distributed_backend="gloo"),
    )
    if run.lora:
        config.peft = LoRA(dim=4, alpha=4, target_modules=["linear_qkv", "linear_fc2"])
        config.checkpoint.load, config.checkpoint.ckpt_step = None, None
        config.checkpoint.pretrained_checkpoint = run.load
    pretrain(config, forward_step)


if __name__ == "__main__":
    _running.main(train)
