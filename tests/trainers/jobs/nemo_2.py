"""Trains NeMo 2's GPTModel through `nemo.lightning.Trainer.fit`, with no LR scheduler."""

from . import _running  # isort: skip

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import lightning
import torch
import torch.distributed as dist

from ._packages import skip_init_files

# Its telemetry would send data elsewhere.
no_telemetry = SimpleNamespace(OneLoggerNeMoCallback=lightning.Callback)
sys.modules["nemo.lightning.one_logger_callback"] = no_telemetry
LLM = "nemo.collections.llm"
skip_init_files("nemo.collections", "nemo.collections.common", LLM)
skip_init_files(f"{LLM}.gpt", f"{LLM}.gpt.model", f"{LLM}.gpt.data", f"{LLM}.modelopt")

from nemo import lightning as nl  # noqa: E402
from nemo.collections.llm.gpt.data.mock import MockDataModule  # noqa: E402
from nemo.collections.llm.gpt.model.base import GPTConfig, GPTModel  # noqa: E402

from megatron.core.optimizer import OptimizerConfig  # noqa: E402

vars(sys.modules[LLM]).update(
    GPTConfig=GPTConfig, GPTModel=GPTModel, SSMConfig=None, MambaModel=None
)


def train(run):
    tokenizer = SimpleNamespace(vocab_size=128)
    dtype = torch.bfloat16 if run.bf16 else torch.float32
    config = GPTConfig(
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
    )
    optimizer = OptimizerConfig(lr=run.lr, min_lr=0, use_distributed_optimizer=True)
    model = GPTModel(config, optim=nl.MegatronOptimizerModule(optimizer), tokenizer=tokenizer)
    strategy = nl.MegatronStrategy(
        tensor_model_parallel_size=run.tp,
        pipeline_model_parallel_size=run.pp,
        sequence_parallel=run.sequence_parallel,
        pipeline_dtype=dtype,
        process_group_backend="gloo",
        ckpt_async_save=False,
        ckpt_parallel_save_optim=True,
    )
    # NeMo makes Megatron's groups only if it has made the world too. The store needs no port.
    strategy.store = dist.PrefixStore("nemo", dist.distributed_c10d._get_default_store())
    os.environ.update(LOCAL_RANK=os.environ["RANK"], MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    dist.destroy_process_group()
    trainer = nl.Trainer(
        accelerator="cpu",
        devices=run.ranks,
        strategy=strategy,
        plugins=nl.MegatronMixedPrecision("bf16-mixed" if run.bf16 else "32", params_dtype=dtype),
        max_steps=4,
        limit_val_batches=0,
        logger=False,
        enable_progress_bar=False,  # on rank 0 alone it would gather the timers
        callbacks=[
            nl.ModelCheckpoint(
                dirpath=run.folder,
                filename="{step}",
                every_n_train_steps=2,
                monitor=None,
                save_top_k=-1,
                save_last=False,
                save_context_on_train_end=False,
            )
        ],
    )
    nl.NeMoLogger(explicit_log_dir=run.folder, update_logger_directory=False).setup(trainer)
    data = MockDataModule(16, tokenizer, micro_batch_size=2, global_batch_size=4, num_workers=0)
    if run.load:  # NeMo's mock data, unlike its real data, keeps no place in a checkpoint
        data.data_sampler.init_consumed_samples = 2 * data.global_batch_size
    second_step = min(Path(run.load).rglob("step=1*")) if run.load else None
    trainer.fit(model, data, ckpt_path=second_step)


if __name__ == "__main__":
    _running.main(train)
