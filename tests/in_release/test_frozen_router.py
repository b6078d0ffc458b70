"""When a frozen router's expert bias is kept still, and when it is saved."""

import sys
from types import SimpleNamespace

import pytest
import torch

from mcore_fixes.standins import training as training_on_cpu
from megatron.core import dist_checkpointing
from tools.oracle import building, training
from tools.oracle.options import case_of
from tools.oracle.resuming import start_manager

from .conftest import import_plugin, on_ranks

CASE = case_of("expert-bias").with_(num_layers=1)


def train_only(name):
    """Returns the model, and whether its bias has moved in a step."""
    training_on_cpu.install()
    [model], optimizer = building.build(CASE)
    model.module.register_parameter("lora_A", torch.nn.Parameter(torch.zeros(1)))
    for each, parameter in model.named_parameters():
        parameter.requires_grad_(name in each or "linear_qkv" in each)
    bias = model.module.decoder.layers[0].mlp.router.expert_bias
    before = bias.clone()
    training.forward_and_backward(CASE, [model], optimizer, 0)
    return model, not bias.equal(before)


def bridge_that_saves(suffix):
    def keep(state, peft):
        return {"model": {k: v for k, v in state["model"].items() if k.endswith(suffix)}}

    return SimpleNamespace(apply_peft_adapter_filter_to_state_dict=keep)


@pytest.mark.parametrize(
    "trains, bridge, enabled, moves",
    [
        ("lora_A", None, "", False),
        ("lora_A", bridge_that_saves(".adapters"), "", False),
        ("lora_A", bridge_that_saves(".router.expert_bias"), "", True),
        ("experts", None, "", True),
        ("experts", None, "frozen-router-bias", False),
    ],
)
def test_the_bias_moves_only_where_it_is_kept(trains, bridge, enabled, moves):
    def work():
        logged = import_plugin(MCORE_FIXES_ENABLE=enabled)
        sys.modules.update({"megatron.bridge.training.checkpointing": bridge} if bridge else {})
        return train_only(trains)[1], len(logged)

    assert on_ranks(work, size=1) == [(moves, not moves)]


def test_a_checkpoint_of_only_what_trains_gains_the_moved_bias(tmp_path):
    def work():
        import_plugin()
        start_manager()
        model, _ = train_only("linear_qkv")
        whole = model.module.sharded_state_dict()
        dist_checkpointing.save(
            {k: v for k, v in whole.items() if "qkv.weight" in k}, str(tmp_path)
        )
        [name] = [key for key in whole if key.endswith("expert_bias")]
        moved = whole[name].data.clone()
        whole[name].data.zero_()
        loaded = dist_checkpointing.load({name: whole[name]}, str(tmp_path))
        assert moved.any() and loaded[name].equal(moved)

    on_ranks(work, size=1)
