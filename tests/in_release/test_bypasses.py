"""A trainer or a private fork that runs its own copy of a function that a fix wraps."""

import inspect
import json
import os
import subprocess
import sys

import pytest
import torch

import mcore_fixes
from mcore_fixes.engine import reports
from mcore_fixes.standins import training as training_on_cpu
from mcore_fixes.standins import transformer_engine as te_on_cpu
from mcore_fixes.verify.reproducers import _models
from mcore_fixes.verify.reproducers._common import on_device
from megatron.core import distributed, transformer
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from megatron.core.transformer.spec_utils import build_module
from tests.strict import devices, rules
from tools.oracle import building, training
from tools.oracle.options import case_of

from .conftest import import_plugin, on_ranks

BYPASSED = "The trainer runs its own code there"
METHOD = "get_query_key_value_tensors"


def under_ddp(config, module):
    return distributed.DistributedDataParallel(
        config, distributed.DistributedDataParallelConfig(), module
    )


def take_a_step(attention_class, tp, **fields):
    """As a trainer with a schedule of its own would. Returns the fixes that it bypassed."""
    te_on_cpu.name_missing_classes()
    sizes = ["q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"]
    fields.update(dict.fromkeys(sizes, 2), rope_type="rope")
    config = _models.start(tp, config_type=transformer.MLATransformerConfig, **fields)
    spec = get_gpt_layer_local_spec(multi_latent_attention=True).submodules.self_attention
    spec.module, spec.submodules.core_attention = attention_class, IdentityOp
    attention = build_module(spec, config=config, layer_number=1)
    model = under_ddp(config, attention)
    getattr(attention, METHOD)(on_device([[[1, 1, 1, 1]]] * 2))[1].sum().backward()
    distributed.finalize_model_grads([model])
    return {i for i, each in mcore_fixes.status().items() if BYPASSED in each["reason"]}


def with_a_copy():
    copy = inspect.unwrap(getattr(MLASelfAttention, METHOD))
    return type("Forked", (MLASelfAttention,), {METHOD: copy})


class CallingMegatron(MLASelfAttention):
    def get_query_key_value_tensors(self, *args, **kwargs):
        return super().get_query_key_value_tensors(*args, **kwargs)


def test_a_subclass_with_a_copy_is_named_in_the_log_the_status_and_the_report(tmp_path):
    def work():
        logged = import_plugin(MCORE_FIXES_REPORT=str(tmp_path))
        bypassed = take_a_step(with_a_copy(), tp=2, calculate_per_token_loss=True)
        reports.write()
        assert mcore_fixes.status()["mla-tp-gradients"]["state"] == "applied"
        return bypassed, [line.split()[1] for line in logged if METHOD in line]

    assert on_ranks(work) == [({"mla-tp-gradients"}, ["mla-tp-gradients:"])] * 2
    command = [sys.executable, "-m", "mcore_fixes", "report", "--json", tmp_path]
    environment = {name: value for name, value in os.environ.items() if "MCORE" not in name}
    [entry] = json.loads(subprocess.check_output(command, env=environment))["left_alone"]
    assert (entry["id"], entry["ranks"]) == ("mla-tp-gradients", [0, 1])


@pytest.mark.parametrize("make_class, tp", [(lambda: CallingMegatron, 2), (with_a_copy, 1)])
def test_no_warning_if_the_wrapper_ran_or_the_trigger_is_not_met(make_class, tp):
    def work():
        import_plugin()
        return take_a_step(make_class(), tp, calculate_per_token_loss=True)

    assert on_ranks(work, size=tp) == [set()] * tp


def test_a_schedule_of_its_own_bypasses_the_fixes_of_megatrons():
    def work():
        import_plugin()
        return take_a_step(MLASelfAttention, tp=1, cp=2)

    assert on_ranks(work) == [{"cp-masked-loss"}] * 2


def test_a_function_that_is_replaced_after_start_up_is_announced_at_the_first_step():
    def work():
        logged = import_plugin()
        setattr(MLASelfAttention, METHOD, vars(with_a_copy())[METHOD])
        take_a_step(MLASelfAttention, tp=1)
        return [line for line in logged if "mla-tp-gradients is not in force" in line]

    [warnings] = on_ranks(work, size=1)
    assert len(warnings) == 1


def resume(saved_lr=6, flags=None, after_loading=lambda optimizer: None):
    """The rate of the first step of a job that asks for 1. Its checkpoint has decayed by half."""
    config = _models.start()
    saved, resumed = (
        get_megatron_optimizer(
            OptimizerConfig(lr=lr, min_lr=0), [under_ddp(config, torch.nn.Linear(1, 1))]
        )
        for lr in (saved_lr, 1)
    )
    for group in saved.param_groups:
        group["lr"] = saved_lr / 2
    if flags is not None:
        schedulers = [
            OptimizerParamScheduler(each, 0, lr, 0, 0, 2, "linear", 0, 0, 9, "constant", **flags)
            for each, lr in ((saved, saved_lr), (resumed, 1))
        ]
        schedulers[0].step(1)
    resumed.load_state_dict(saved.state_dict())
    if flags is not None:
        schedulers[1].load_state_dict(schedulers[0].state_dict())
    after_loading(resumed)
    resumed.step()
    return resumed.param_groups[0]["lr"]


@pytest.mark.parametrize("flags", [None, {}], ids=["NeMo 2", "ms-swift"])
def test_a_new_rate_that_would_be_ignored_stops_the_job(flags):
    def work():
        import_plugin()
        with pytest.raises(
            RuntimeError, match=r"max_lr=1.*checkpoint's max_lr=6.*For the new ones"
        ):
            resume(flags=flags)

    on_ranks(work, size=1)


def set_the_rate(optimizer):
    for group in optimizer.param_groups:
        group["lr"] = 1


@pytest.mark.parametrize(
    "options, enabled, rate",
    [
        ({"saved_lr": 1}, "", 0.5),
        ({"saved_lr": 1, "flags": {}}, "", 0.5),
        ({"after_loading": set_the_rate}, "", 1),
        ({"flags": {}}, "resume-lr", 0.5),
        ({"flags": {"use_checkpoint_opt_param_scheduler": True}}, "", 3),
    ],
)
def test_the_ways_to_either_rate(options, enabled, rate):
    def work():
        import_plugin(MCORE_FIXES_ENABLE=enabled)
        return resume(**options)

    assert on_ranks(work, size=1) == [rate]


def finish_two_steps(case_name, prepare):
    """Returns the fixes that they bypassed."""
    training_on_cpu.install()
    case = case_of(case_name)
    [model], optimizer = building.build(case)
    prepare(model.module)
    for step in range(2):
        training.forward_and_backward(case, [model], optimizer, step)
    return {i for i, each in mcore_fixes.status().items() if BYPASSED in each["reason"]}


@pytest.mark.parametrize("is_training", [False, True])
def test_a_frozen_router_counts_only_in_training_mode(is_training):
    def prepare(model):
        for router in (layer.mlp.router for layer in model.decoder.layers):
            router.requires_grad_(False).train(is_training)
            router._apply_global_aux_loss = lambda probs, *args, **kwargs: probs  # its own copy

    def work():
        import_plugin()
        return finish_two_steps("dp+global-aux", prepare)

    assert on_ranks(work) == [{"global-aux-loss"} if is_training else set()] * 2


def test_a_bypass_is_found_without_a_wait_while_a_graph_is_captured():
    def prepare(model):
        for router in (layer.mlp.router for layer in model.decoder.layers):
            router._apply_global_aux_loss = lambda probs, *args, **kwargs: probs

    def work():
        training_on_cpu.install()
        import_plugin()
        with devices.apart(is_capturing=True) as mode:
            bypassed = finish_two_steps("dp+global-aux", prepare)
        rules.assert_no_fault(mode.notes)
        return bypassed

    assert on_ranks(work) == [{"global-aux-loss"}] * 2


@pytest.mark.parametrize("is_frozen", [False, True])
def test_an_mtp_block_that_the_step_skips(is_frozen):
    def prepare(model):
        model.mtp.requires_grad_(not is_frozen)
        model._postprocess = lambda hidden_states, **unused: hidden_states.sum(-1).T

    def work():
        import_plugin()
        return finish_two_steps("mtp+untied", prepare)

    assert on_ranks(work, size=1) == [set()]
