"""Trainers carry their own cures of some bugs. With ours too, the result has to stay right."""

import copy
import importlib
from functools import partial

import pytest
import torch.distributed as dist

from mcore_fixes import status
from mcore_fixes.engine import registry
from mcore_fixes.fixes._upstream import FINALIZE
from mcore_fixes.verify import worker
from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax
from megatron.core.models.gpt import GPTModel
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.ssm.mamba_mixer import MambaMixer
from megatron.core.transformer import attention, mlp
from megatron.core.transformer.moe import router
from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionLayer

from .conftest import around, import_plugin, needs_the_bug, on_ranks

finalize = importlib.import_module(FINALIZE)


def reload_every_copy(inner, self, *args, **kwargs):
    inner(self, *args, **kwargs)
    for mains, shards in zip(self.shard_fp32_from_float16_groups, self.shard_float16_groups):
        for main, shard in zip(mains, shards):
            if main is not None:
                self.optimizer.param_to_inner_param[main].data.copy_(main.data.copy_(shard))


def skip_the_count(inner, self, parameter, tensors):
    return inner(self, parameter, {k: v for k, v in tensors.items() if k != "step"})


def index_the_documents(inner, self, zxBCdt, packing):
    packing.total_tokens = len(zxBCdt)
    packing.__post_init__()
    return inner(self, zxBCdt, packing)


def sum_the_norms_gradient(inner, model, *args, **kwargs):
    dist.all_reduce(model[0].module.out_norm.weight.main_grad)
    return inner(model, *args, **kwargs)


def mask_the_scores(inner, self, scores, mask, *args):
    return inner(self, scores.masked_fill(mask, -10000), None, *args)


def clamp_for_the_kernel(inner, values, *args):
    return inner(values.clamp(max=1), *args)


def scale_afterwards(inner, t, freqs, config, mscale=1.0, **kwargs):
    """It relies on the kernel to drop the scale that it still passes."""
    rotated = inner(t, freqs, config=config, mscale=mscale, **kwargs)
    return rotated * mscale if config.apply_rope_fusion else rotated


def leave_the_table_whole(inner, self, *args, **kwargs):
    self.rotary_pos_emb.cp_group = None
    return inner(self, *args, **kwargs)


def count_at_least_one(inner, total_num_tokens, **kwargs):
    return inner(total_num_tokens=total_num_tokens.clamp(min=1), **kwargs)


def roll_the_real_tokens(inner, self, padding_mask, **kwargs):
    input_ids, position_ids, is_real, *others = inner(self, padding_mask=~padding_mask, **kwargs)
    return input_ids, position_ids, ~is_real, *others


def update_at_rate_zero(inner, model, config):
    config = copy.copy(config)
    config.moe_router_bias_update_rate = 0
    return inner(model, config)


# By fix: where a trainer puts its cure, and the cure.
CURES = {
    "offload-stale-weights": (
        DistributedOptimizer,
        "_copy_model_params_to_main_params",
        reload_every_copy,
    ),
    "offload-adam-step": (
        DistributedOptimizer,
        "_set_main_param_and_optimizer_states",
        skip_the_count,
    ),
    "mamba-packed-leak": (MambaMixer, "_ssm_training", index_the_documents),
    "gdn-norm-gradient": (
        finalize,
        "_allreduce_non_tensor_model_parallel_grads",
        sum_the_norms_gradient,
    ),
    "window-drops-mask": (FusedScaleMaskSoftmax, "forward_torch_softmax", mask_the_scores),
    "swiglu-clamp": (mlp, "bias_swiglu_impl", clamp_for_the_kernel),
    "fused-rope": (attention, "apply_rotary_pos_emb", scale_afterwards),
    "mrope-packed": (GPTModel, "_preprocess", leave_the_table_whole),
    "empty-microbatch": (router, "switch_load_balancing_loss_func", count_at_least_one),
    "mtp-padding-mask": (MultiTokenPredictionLayer, "_get_embeddings", roll_the_real_tokens),
    "frozen-router-bias": (finalize, "_update_router_expert_bias", update_at_rate_zero),
}
# Where the other cure is whole and can be seen, ours does nothing.
STANDING_BACK = {"swiglu-clamp", "fused-rope", "mrope-packed", "mtp-padding-mask"}


def load_reproducer(fix_id):
    fix = registry.fixes()[fix_id]
    return importlib.import_module(f"mcore_fixes.verify.reproducers.{fix.area}.{fix.module_name}")


@pytest.mark.parametrize("fix_id", CURES)
def test_two_cures_give_what_one_gives(fix_id, with_theirs):
    reproducer = load_reproducer(fix_id)

    def work():
        with_theirs(partial(around, *CURES[fix_id]))
        return reproducer.run(), status()[fix_id]["hits"]

    for found, hits in on_ranks(work, reproducer.RANKS):
        assert found == reproducer.RIGHT
        assert not (hits and fix_id in STANDING_BACK)


def test_a_table_that_a_trainers_own_code_reads_stays_cut():
    def work():
        logged = import_plugin()
        around(attention, "apply_rotary_pos_emb", lambda inner, *args, **more: inner(*args, **more))
        return load_reproducer("mrope-packed").run(), logged

    (found, logged), _ = on_ranks(work)
    assert found == [0, 2, 0, 2] and "Check the run against one at CP=1" in " ".join(logged)


@needs_the_bug("mamba-packed-leak")
@pytest.mark.parametrize(
    "refusal, said",
    [
        ("seq_idx is only supported for channel last layout", "mamba-ssm 2.3"),
        ("no memory", "^no memory"),
    ],
)
def test_a_mamba_kernel_that_refuses_the_index_is_explained(refusal, said, monkeypatch):
    def kernel(*args, **kwargs):
        raise RuntimeError(refusal)

    def work():
        import_plugin()
        with pytest.raises(RuntimeError, match=said):
            worker.run("mamba-packed-leak", "megatron-core")

    monkeypatch.setattr(worker.reproducer("mamba-packed-leak"), "_count_tokens", kernel)
    on_ranks(work, 1)
