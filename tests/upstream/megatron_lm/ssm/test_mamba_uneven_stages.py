from types import SimpleNamespace

import pytest
import torch

from megatron.core import parallel_state
from megatron.core.ssm.mamba_block import MambaStack
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils


@pytest.mark.parametrize(
    'first, last, counts',
    [
        (3, None, [3, 2, 2, 2]),
        (None, None, [2, 2, 2, 2]),
        (1, 2, [1, 4, 4, 2]),
        (None, 1, [3, 3, 3, 1]),
    ],
)
def test_each_layer_is_built_once(first, last, counts):
    Utils.initialize_model_parallel(1, 4)
    config = TransformerConfig(num_layers=sum(counts), hidden_size=4, num_attention_heads=1)
    config.num_layers_in_first_pipeline_stage = first
    config.num_layers_in_last_pipeline_stage = last
    group = parallel_state.get_pipeline_model_parallel_group()
    stack, numbers = SimpleNamespace(config=config, pp_group=group), torch.arange(sum(counts))
    offset, own = MambaStack._select_layers_for_pipeline_parallel(stack, numbers.tolist())
    right = numbers.split(counts)[group.rank()].tolist()
    Utils.destroy_model_parallel()
    assert (offset, own) == (right[0], right)
