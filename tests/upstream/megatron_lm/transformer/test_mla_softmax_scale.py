import importlib.util
import math

import pytest
import torch

from megatron.core import tensor_parallel
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import MLATransformerConfig
from megatron.core.transformer.spec_utils import build_module
from tests.unit_tests.test_utilities import Utils

HAVE_TE = importlib.util.find_spec('transformer_engine') is not None
YARN = (1 + 0.1 * math.log(40)) ** 2  # As DeepSeek's own code has it, for mscale_all_dim=1.


class Core(torch.nn.Module):
    def __init__(self, softmax_scale=None, **unused):
        super().__init__()
        self.softmax_scale = softmax_scale


@pytest.mark.parametrize('with_te', [False, True])
@pytest.mark.parametrize(
    'softmax_scale, mscale, mscale_all_dim, right',
    [
        (0.1, 1, 0, 0.1),
        (None, 1, 1, 0.25 * YARN),
        (None, 1, 0, 0.25),
        (None, 0.5, 1, 0.25 * YARN),
        (0.1, 1, 1, 0.1 * YARN),
    ],
)
def test_the_scale_of_the_logits(softmax_scale, mscale, mscale_all_dim, right, with_te):
    if with_te and not HAVE_TE:
        pytest.skip('needs Transformer Engine')
    Utils.initialize_model_parallel(1, 1)
    if torch.cuda.is_available():
        tensor_parallel.model_parallel_cuda_manual_seed(1)
    sizes = ['q_lora_rank', 'kv_lora_rank', 'qk_head_dim', 'qk_pos_emb_head_dim', 'v_head_dim']
    config = MLATransformerConfig(
        num_layers=1,
        hidden_size=16,
        num_attention_heads=2,
        rotary_scaling_factor=40,
        mscale=mscale,
        mscale_all_dim=mscale_all_dim,
        use_cpu_initialization=True,
        **dict.fromkeys(sizes, 8),
    )
    config.softmax_scale = softmax_scale
    spec = gpt_layer_specs.get_gpt_layer_local_spec(multi_latent_attention=True)
    spec.submodules.self_attention.submodules.core_attention = Core
    if with_te:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
            multi_latent_attention=True
        )
    core = build_module(
        spec.submodules.self_attention, config=config, layer_number=1
    ).core_attention
    scales = [m.softmax_scale for m in core.modules() if hasattr(m, 'softmax_scale')]
    Utils.destroy_model_parallel()
    assert scales and scales == pytest.approx([right] * len(scales))
