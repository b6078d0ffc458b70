"""ms-swift's patches of Megatron, and its models, which are those of the package mcore-bridge."""

import importlib
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import mcore_fixes
from mcore_fixes.verify.reproducers import _models
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from tests.in_release.conftest import import_plugin, on_ranks
from tools import oracle
from tools.oracle import building, training
from tools.oracle.options import case_of

from .conftest import in_a_fresh_process


def import_ms_swift():
    """Also has the oracle build and call mcore-bridge's models in place of Megatron's."""
    importlib.import_module("swift.megatron")
    mcore_bridge = importlib.import_module("mcore_bridge")

    def forward(case, data, model):
        tokens, labels, mask, positions = next(data)

        def loss(losses):
            total, count = (losses.float() * mask).sum(), mask.sum().int()
            return total, count, (total.item(), count.item())

        return model(tokens, positions, labels=labels, loss_mask=mask), loss

    def make_configs(case):
        """mcore-bridge's config asks for the process groups."""
        building.start(SimpleNamespace(**case.config))
        return make_oracles_configs(case)

    make_oracles_configs, building.make_configs = building.make_configs, make_configs
    building.TransformerConfig = mcore_bridge.ModelConfig
    building.MLATransformerConfig = mcore_bridge.MLAModelConfig
    building._chunk = lambda case, config, stage: mcore_bridge.get_mcore_model(config)[stage or 0]
    training.forward = forward


def case_in_ms_swift(name):
    model_type = "deepseek_v3" if "mla" in name else "qwen2"
    return case_of(f"te+{name}").with_(
        hf_model_type=model_type,
        padded_vocab_size=32,
        max_position_embeddings=8,
        overlap_p2p_comm=False,
        persist_layer_norm=False,
        add_qkv_bias=False,
    )


def check(with_theirs, name):
    def work():
        with_theirs(import_ms_swift)
        failed = [i for i, each in mcore_fixes.status().items() if each["state"] == "failed"]
        assert failed == []
        return oracle.check(case_in_ms_swift(name))

    return in_a_fresh_process(work)


def test_a_right_run_keeps_every_bit(with_theirs):
    case = case_in_ms_swift("pp+mtp+untied+grouped+expert-bias")

    def weights(**variables):
        with_theirs(import_ms_swift, **variables)
        results = oracle.on_ranks(case, partial(training.train, case, ""))
        assert [(r.content.hits, r.content.left_alone) for r in results] == [([], [])] * 2
        return [r.content.weights for r in results]

    off = in_a_fresh_process(partial(weights, MCORE_FIXES_DISABLE="all"))
    assert in_a_fresh_process(weights) == off


def test_the_fixes_reach_its_deepseek(with_theirs):
    verdict = check(with_theirs, "sp+ep+etp1+grouped+mla+qk-norm")
    hits = {"uninitialized-grad-norm", "duplicated-linear-norm", "expert-grad-norm"}
    assert verdict == oracle.Verdict("agrees", hits=hits)


@pytest.mark.parametrize("loss", ["", "+per-token"])
def test_its_own_mtp_loss_is_cured(with_theirs, loss):
    verdict = check(with_theirs, f"cp+mtp+untied+uneven{loss}")
    assert verdict.kind == "agrees" and "mtp-own-loss" in verdict.hits and not verdict.left_alone


def test_its_own_mla_cannot_run_where_the_rotary_key_would_be_wrong(with_theirs):
    verdict = check(with_theirs, "tp+mla")
    assert verdict.kind == "broke" and "must match the size" in verdict.detail


@pytest.mark.parametrize("lr, enabled", [(0.01, ""), (0.001, ""), (0.001, "resume-lr")])
def test_a_new_learning_rate_stops_the_job_or_takes_effect(lr, enabled):
    def build(config, lr):
        from swift.megatron.utils.megatron_lm_utils import get_optimizer_param_scheduler

        model = torch.nn.Linear(2, 2)
        model = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
        optimizer = get_megatron_optimizer(OptimizerConfig(lr=lr, min_lr=0), [model])
        args = SimpleNamespace(lr=lr, min_lr=0, lr_warmup_init=0, lr_decay_style="constant")
        vars(args).update(train_iters=4, global_batch_size=1, lr_warmup_iters=0)
        vars(args).update(start_weight_decay=0, end_weight_decay=0)
        vars(args).update(weight_decay_incr_style="constant", lr_wsd_decay_style=None)
        vars(args).update(lr_decay_iters=None, lr_wsd_decay_iters=None, lr_warmup_fraction=None)
        return optimizer, get_optimizer_param_scheduler(args, optimizer)

    def work():
        import_plugin(MCORE_FIXES_ENABLE=enabled)
        config = _models.start()
        saving, resuming = build(config, 0.01), build(config, lr)
        for saved, resumed in zip(saving, resuming):
            resumed.load_state_dict(saved.state_dict())
        if lr != 0.01 and not enabled:
            with pytest.raises(RuntimeError, match="MCORE_FIXES_ENABLE=resume-lr"):
                resuming[0].step()
        else:
            resuming[0].step()
            assert resuming[0].param_groups[0]["lr"] == lr

    on_ranks(work, size=1)
