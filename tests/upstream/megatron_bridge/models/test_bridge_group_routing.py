import pytest
from transformers import DeepseekV3Config

import megatron.bridge.models.deepseek  # noqa: F401
from megatron.bridge import AutoBridge


def convert(experts, groups, of_groups):
    config = DeepseekV3Config(
        architectures=["DeepseekV3ForCausalLM"],
        num_experts_per_tok=experts,
        topk_group=groups,
        n_group=of_groups,
    )
    return AutoBridge.from_hf_config(config).to_megatron_provider(load_weights=False)


@pytest.mark.parametrize("experts, groups", [(8, 2), (4, 4), (6, 2)])
def test_another_score_for_a_group_is_refused(experts, groups):
    with pytest.raises(ValueError, match="topk_group"):
        convert(experts, groups, 8)


@pytest.mark.parametrize("experts, groups, of_groups", [(8, 4, 8), (5, 2, 8), (8, 1, 1), (8, 8, 8)])
def test_the_same_routing_is_accepted(experts, groups, of_groups):
    assert convert(experts, groups, of_groups).moe_router_group_topk == groups
