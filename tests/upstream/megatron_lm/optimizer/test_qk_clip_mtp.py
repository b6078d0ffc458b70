from types import SimpleNamespace

import pytest
import torch

from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer.qk_clip import clip_qk
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils


@pytest.mark.parametrize('only_logs', [False, True])
@pytest.mark.parametrize('mtp_layers', [2, None])
def test_every_attention_is_clipped_by_the_largest_logit_of_any_rank(only_logs, mtp_layers):
    Utils.initialize_model_parallel(1, 1)
    if torch.cuda.is_available():
        tensor_parallel.model_parallel_cuda_manual_seed(1)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=4,
        num_attention_heads=2,
        mtp_num_layers=mtp_layers,
        use_cpu_initialization=True,
        init_method=torch.nn.init.ones_,
    )
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=False)
    mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, False) if mtp_layers else None
    model = GPTModel(config, spec, 8, 8, mtp_block_spec=mtp).cuda()
    config.qk_clip, config.qk_clip_threshold = True, 100
    attentions = [each for each in model.modules() if hasattr(each, 'clip_qk')]
    logits = [400.0, 1600.0, 50.0][: len(attentions)]
    for attention, logit in zip(attentions, logits):
        own = logit if Utils.rank == 1 % Utils.world_size else 1.0
        attention.core_attention.current_max_attn_logits = torch.full((2,), own).cuda()
    largest = clip_qk([SimpleNamespace(module=SimpleNamespace(module=model))], only_logs)
    Utils.destroy_model_parallel()
    assert largest == max(logits)
    right = [1 if only_logs else min(100 / logit, 1) ** 0.5 for logit in logits]
    assert [each.linear_qkv.weight[0, 0].item() for each in attentions] == right
