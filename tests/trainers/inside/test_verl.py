"""verl's patches of Megatron, beneath and above the plugin's wrappers."""

from functools import partial

import pytest
import torch

import mcore_fixes
from mcore_fixes.verify.reproducers import _models, _mtp
from megatron.core.models.gpt import GPTModel
from tests.in_release.conftest import on_ranks
from tools import oracle
from tools.oracle import training
from tools.oracle.options import case_of

from .conftest import in_a_fresh_process


def apply_verls_patches():
    from verl.models.mcore import patch
    from verl.utils.megatron import router_replay_patch

    patch.apply_patch()
    patch.apply_mtp_inference_patch()
    patch.apply_patch_megatron_recomputation_backward()
    router_replay_patch.apply_router_replay_patch()


def test_a_right_run_keeps_every_bit(with_theirs):
    case = case_of("pp+grouped+mla+expert-bias+recompute")

    def weights(**variables):
        with_theirs(apply_verls_patches, **variables)
        results = oracle.on_ranks(case, partial(training.train, case, ""))
        assert [(r.content.hits, r.content.left_alone) for r in results] == [([], [])] * 2
        return [r.content.weights for r in results]

    off = in_a_fresh_process(partial(weights, MCORE_FIXES_DISABLE="all"))
    assert in_a_fresh_process(weights) == off


@pytest.mark.parametrize(
    "name, hits",
    [
        ("te+sp+z-loss+per-token+recompute+frozen", {"aux-loss-scale", "frozen-input-recompute"}),
        ("te+tp+mla", {"mla-tp-gradients", "duplicated-linear-norm"}),
    ],
)
def test_the_fixes_reach_through_its_patches(with_theirs, name, hits):
    def work():
        with_theirs(apply_verls_patches)
        failed = [i for i, each in mcore_fixes.status().items() if each["state"] == "failed"]
        return failed, oracle.check(case_of(name))

    assert in_a_fresh_process(work) == ([], oracle.Verdict("agrees", hits=hits))


def test_its_own_mtp_loss_is_cured(with_theirs):
    """This is the catalogue's example, whose right gradient is 2."""

    def work():
        logged = with_theirs(apply_verls_patches)
        from verl.models.mcore.mtp_patch import _megatron_gptmodel_postprocess

        class OutputLayer(torch.nn.Module):
            def forward(self, hidden_states, **unused):
                return hidden_states, None

        def postprocess(self, hidden_states, labels, loss_mask):
            self.output_layer = OutputLayer()
            unused = dict.fromkeys(["rotary_pos_emb", "rotary_pos_cos", "rotary_pos_sin"])
            return _megatron_gptmodel_postprocess(
                self, hidden_states, None, None, labels, loss_mask=loss_mask, **unused
            )

        config = _models.start(cp=2)
        first, second = ([8, 9, 9, 9], [0, 1, 0, 0]), ([0, 0, 0, 9], [0, 1, 1, 1])
        inputs = second if torch.distributed.get_rank() else first
        through_megatron = _models.mean_over_ranks(_mtp.gradient(config, *inputs))
        assert not any("code of its own" in line for line in logged)
        GPTModel._postprocess, megatrons = postprocess, GPTModel._postprocess
        through_verl = _models.mean_over_ranks(_mtp.gradient(config, *inputs))
        GPTModel._postprocess = megatrons
        assert mcore_fixes.status()["mtp-own-loss"]["hits"] == 1
        return through_megatron, through_verl

    assert on_ranks(work) == [(2, 2)] * 2
