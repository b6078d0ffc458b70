"""Trains NeMo's MegatronGPTModel with the settings of NVIDIA/NeMo issue 6396.

Usage: nemo_fit.py TP. It trains at PP=1, at PP=2, and at PP=2 with the plugin. Its last line has
each rank's outcome in each, as JSON.
"""

import json
import os
import re
import socket
import sys
import zlib

os.environ["MCORE_FIXES_DISABLE"] = "all"

from mcore_fixes.engine import hooks, registry
from mcore_fixes.ranks import launch
from mcore_fixes.standins import cuda as cuda_on_cpu

cuda_on_cpu.install()

import pytorch_lightning as pl  # noqa: E402
import torch  # noqa: E402
from nemo.collections.nlp.models.language_modeling.megatron_gpt_model import (  # noqa: E402
    MegatronGPTModel,
)
from nemo.collections.nlp.parts.nlp_overrides import NLPDDPStrategy  # noqa: E402
from omegaconf import OmegaConf  # noqa: E402

TP = int(sys.argv[1])
CONFIG = {
    "tensor_model_parallel_size": TP,
    "bias": False,
    "bias_activation_fusion": False,
    "bias_dropout_add_fusion": False,
    "precision": "bf16",
    "micro_batch_size": 2,
    "global_batch_size": 4,
    "encoder_seq_length": 8,
    "max_position_embeddings": 8,
    "num_layers": 2,
    "hidden_size": 32,
    "ffn_hidden_size": 64,
    "num_attention_heads": 2,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "apply_query_key_layer_scaling": False,  # depends on how the layers are numbered
    "masked_softmax_fusion": False,
    "get_attention_mask_from_fusion": False,
    "use_cpu_initialization": True,
    "seed": 1,
    "rampup_batch_size": None,
    "tokenizer": {"library": "byte-level", "type": None, "model": None},
    "optim": {"name": "adamw", "lr": 0.01},
    "data": {"dataloader_type": "single", "num_workers": 0},
}
CONFIG["tokenizer"].update(vocab_file=None, merge_file=None)


def counting_sample(start):
    words = (start + torch.arange(9)) % 16
    return {
        "tokens": words[:-1],
        "labels": words[1:],
        "attention_mask": torch.ones(1, 8, 8).triu(1).bool(),
        "loss_mask": torch.ones(8),
        "position_ids": torch.arange(8),
    }


class Model(MegatronGPTModel):
    def build_train_valid_test_datasets(self):
        self._train_ds = self._validation_ds = self._test_ds = [
            counting_sample(i) for i in range(64)
        ]


class Progress(pl.Callback):
    def __init__(self):
        self.losses = []

    def on_sanity_check_start(self, trainer, model):
        """Give each weight a value that depends on its name in the whole model, and not on PP."""
        stage, shard = divmod(trainer.global_rank, TP)
        for name, weight in model.named_parameters():
            name = re.sub(r"layers\.0", f"layers.{stage}", name)
            name = name[name.index("word_embeddings") :] if "word_embeddings" in name else name
            if weight.dim() > 1:
                seed = zlib.crc32(name.encode()) + shard * ("position" not in name)
                weight.data.normal_(0, 0.05, generator=torch.Generator().manual_seed(seed))
        print("sanity check started", flush=True)

    def on_sanity_check_end(self, trainer, model):
        print("sanity check ended", flush=True)

    def on_train_batch_end(self, trainer, model, outputs, *args):
        self.losses.append(outputs["loss"].item())


def meet(rank):
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "MASTER_PORT": PORT}
    ranks.update(WORLD_SIZE=TP * PP, LOCAL_WORLD_SIZE=TP * PP, MASTER_ADDR="127.0.0.1")
    os.environ.update({name: str(value) for name, value in ranks.items()})
    os.environ["TORCHELASTIC_RUN_ID"] = "nemo"  # tells Lightning that the ranks exist already


def fit():
    progress = Progress()
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=TP * PP,
        strategy=NLPDDPStrategy(no_ddp_communication_hook=True),
        precision="bf16",
        max_steps=6,
        num_sanity_val_steps=2,
        limit_val_batches=2,
        callbacks=[progress],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        **{"use_distributed_sampler" if pl.__version__ >= "2" else "replace_sampler_ddp": False},
    )
    trainer.fit(Model(OmegaConf.create({**CONFIG, "pipeline_model_parallel_size": PP}), trainer))
    return progress.losses


outcomes = {}
for name, PP in {"one stage": 1, "broken": 2, "cured": 2}.items():
    if name == "cured":  # what a first `import mcore_fixes` would do now
        fixes = list(registry.fixes().values())
        registry.records.clear()
        os.environ["MCORE_FIXES_DISABLE"] = ""
        hooks.install(fixes)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        PORT = probe.getsockname()[1]
    print(f"=== {name}", flush=True)
    outcomes[name] = launch.launch(meet, fit, range(TP * PP), deadline=300)
print(json.dumps(outcomes))
