import importlib
import math

import pytest
from transformers import AutoConfig

from megatron.bridge import AutoBridge
from megatron.core.transformer.utils import is_layer_window_attention

for family in ("deepseek", "gemma", "gpt_oss", "llama", "olmoe", "qwen"):
    importlib.import_module(f"megatron.bridge.models.{family}")

ARCHITECTURES = {
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
    "llama": "LlamaForCausalLM",
    "olmoe": "OlmoeForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
FULL, SLIDING = "full_attention", "sliding_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
HAS_MODEL_CONFIGS = hasattr(AutoBridge, "get_model_config")
needs_0_8 = pytest.mark.skipif(not HAS_MODEL_CONFIGS, reason="needs Megatron-Bridge 0.8")


def bridge_for(model_type, **fields):
    architectures = [ARCHITECTURES[model_type]]
    fields = {"num_hidden_layers": 4, "architectures": architectures, **fields}
    return AutoBridge.from_hf_config(AutoConfig.for_model(model_type, **fields))


def convert(model_type, **fields):
    return bridge_for(model_type, **fields).to_megatron_provider(load_weights=False)


def windows(model):
    """The tokens that each layer sees, or None for all."""
    size, frequency = model.window_size, model.window_attn_skip_freq
    return [
        size[0] + 1 if is_layer_window_attention(size, frequency, n) else None for n in (1, 2, 3, 4)
    ]


@pytest.mark.parametrize(
    "model_type, expected",
    [("qwen2", [None, 48, 48, 48]), ("qwen3", [None, 48, 48, 48]), ("qwen3_moe", [48] * 4)],
)
def test_qwens_window(model_type, expected):
    fields = {"sliding_window": 48, "max_window_layers": 1}
    assert windows(convert(model_type, use_sliding_window=True, **fields)) == expected
    assert windows(convert(model_type, use_sliding_window=False, **fields)) == [None] * 4


@needs_0_8
def test_a_model_config_gets_the_window_too():
    bridge = bridge_for("qwen3", use_sliding_window=True, sliding_window=48, max_window_layers=2)
    assert windows(bridge.get_model_config().transformer) == [None, None, 48, 48]


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3", "qwen3_moe", "olmoe"])
def test_linear_rope(model_type):
    model = convert(model_type, rope_scaling={"rope_type": "linear", "factor": 4.0})
    assert model.seq_len_interpolation_factor == 4
    assert convert(model_type).seq_len_interpolation_factor is None


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gpt_oss"])
def test_yarns_attention_factor(model_type):
    model = convert(model_type, rope_scaling={**YARN, "attention_factor": 1.5})
    assert model.position_embedding_type == "yarn"
    assert (model.yarn_beta_fast, model.yarn_correction_range_round_to_int) == (32, True)
    slope = 0.1 * math.log(model.yarn_rotary_scaling_factor)
    factor = (1 + slope * model.yarn_mscale) / (1 + slope * model.yarn_mscale_all_dim)
    assert factor == pytest.approx(1.5)


@pytest.mark.parametrize("is_normalized", [False, True])
def test_olmoes_probabilities(is_normalized):
    assert convert("olmoe", norm_topk_prob=is_normalized).moe_router_pre_softmax != is_normalized


def test_gpt_oss():
    types = [FULL, SLIDING, SLIDING, FULL]
    model = convert("gpt_oss", swiglu_limit=3.0, layer_types=types, rope_scaling=dict(YARN))
    assert model.activation_func_clamp_value == 3
    assert windows(model) == [None, 128, 128, None]
    assert model.yarn_rotary_scaling_factor == 4
    assert model.yarn_original_max_position_embeddings == 512
    assert model.yarn_correction_range_round_to_int is True


def test_the_released_gpt_oss():
    model = convert("gpt_oss")
    assert (model.activation_func_clamp_value, model.window_attn_skip_freq) == (7, 2)
    assert model.yarn_rotary_scaling_factor == 32
    assert model.yarn_correction_range_round_to_int is False


@needs_0_8
def test_gemmas_layer_types():
    from megatron.bridge.models.gemma.gemma3_provider import _is_local_attn_layer

    pattern = convert("gemma3_text", layer_types=[FULL, SLIDING] * 2).interleaved_attn_pattern
    assert [_is_local_attn_layer(n, pattern) for n in (1, 2, 3, 4)] == [False, True] * 2
    assert tuple(convert("gemma3_text").interleaved_attn_pattern) == (5, 1)


@pytest.mark.parametrize(
    "model_type, name, value",
    [
        ("qwen3", "attention_bias", True),
        ("qwen3_moe", "attention_bias", True),
        ("deepseek_v3", "attention_bias", True),
        ("deepseek_v3", "norm_topk_prob", False),
        ("deepseek_v3", "rope_interleave", False),
        ("olmoe", "clip_qkv", 8.0),
        pytest.param("gemma3_text", "final_logit_softcapping", 30.0, marks=needs_0_8),
    ],
)
def test_what_megatron_cannot_do_is_refused(model_type, name, value):
    with pytest.raises(ValueError, match=name):
        convert(model_type, **{name: value})
