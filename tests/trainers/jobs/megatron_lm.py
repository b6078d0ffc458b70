"""Trains through `megatron.training.pretrain`.

The wheel has no `pretrain_gpt.py`, so this file gives the model, the data and the forward step.
"""

from . import _running  # isort: skip

import sys

from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDatasetConfig, MockGPTDataset
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.training import get_args, get_tokenizer, pretrain
from megatron.training.arguments import core_transformer_config_from_args

FLAGS = """
--num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --max-position-embeddings 16
--position-embedding-type rope --no-rope-fusion --use-cpu-initialization --distributed-backend gloo
--hidden-dropout 0 --attention-dropout 0 --micro-batch-size 2 --global-batch-size 4 --train-iters 4
--eval-iters 0 --eval-interval 100 --log-interval 1 --mock-data --tokenizer-type NullTokenizer
--vocab-size 127 --make-vocab-size-divisible-by 8 --num-workers 0 --lr-decay-style constant
--use-distributed-optimizer --dist-ckpt-optim-fully-reshardable --save-interval 2
"""
MLA = """
--multi-latent-attention --rope-type rope --q-lora-rank 8 --kv-lora-rank 8 --qk-head-dim 8
--qk-pos-emb-head-dim 8 --v-head-dim 8
"""


def provide_model(pre_process=True, post_process=True, vp_stage=None, **unused):
    args = get_args()
    config = core_transformer_config_from_args(args)
    return GPTModel(
        config,
        gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=True),
        args.padded_vocab_size,
        args.max_position_embeddings,
        pre_process=pre_process,
        post_process=post_process,
        position_embedding_type=args.position_embedding_type,
        vp_stage=vp_stage,
    )


def provide_data(sizes):
    config = GPTDatasetConfig(
        random_seed=1,
        sequence_length=get_args().seq_length,
        tokenizer=get_tokenizer(),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    return BlendedMegatronDatasetBuilder(MockGPTDataset, sizes, lambda: True, config).build()


provide_data.is_distributed = True  # every rank reads its own batch


def forward_step(batches, model):
    batch = next(batches)

    def compute_loss(losses):
        mask = batch["loss_mask"]
        total, count = (losses.float() * mask).sum(), mask.sum().int()
        return total, count, {"lm loss": (total / count).detach().view(1)}

    inputs = (batch[name] for name in ("tokens", "position_ids", "attention_mask"))
    return model(*inputs, labels=batch["labels"]), compute_loss


def train(run):
    flags = [*FLAGS.split(), f"--lr={run.lr}", f"--save={run.folder}"]
    flags += [f"--tensor-model-parallel-size={run.tp}", f"--pipeline-model-parallel-size={run.pp}"]
    if run.load:
        flags += [f"--load={run.load}", "--ckpt-step=2"]
    for is_on, more in [
        (run.bf16, "--bf16"),
        (run.mla, MLA),
        (run.sequence_parallel, "--sequence-parallel"),
        (run.override_lr, "--override-opt_param-scheduler"),
        (not run.perform_initialization, "--no-initialization"),
    ]:
        flags += more.split() if is_on else []
    sys.argv[1:] = flags
    pretrain(provide_data, provide_model, ModelType.encoder_or_decoder, forward_step)


if __name__ == "__main__":
    _running.main(train)
