import inspect
from types import SimpleNamespace

import pytest
import torch

from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
from megatron.core.transformer import TransformerConfig


class Norm(torch.nn.LayerNorm):
    """It has the arguments of Megatron's norms."""

    def __init__(self, config, hidden_size, eps=1e-5):
        super().__init__(hidden_size, eps)


@pytest.mark.parametrize('epsilon', [1e-6, 1e-5, 1e-3])
def test_the_input_norm_takes_the_configs_epsilon(epsilon):
    config = TransformerConfig(
        num_layers=1, hidden_size=8, num_attention_heads=1, layernorm_epsilon=epsilon
    )
    names = inspect.signature(MambaLayer.__init__).parameters
    unused = {'pg_collection', 'model_comm_pgs', 'mamba_ssm_ngroups'} & names.keys()
    layer = MambaLayer(
        config, MambaLayerSubmodules(norm=Norm), **dict.fromkeys(unused, SimpleNamespace(tp=None))
    )
    hidden = 1e-3 * torch.randn(4, 8)
    torch.testing.assert_close(layer.norm(hidden), torch.layer_norm(hidden, [8], eps=epsilon))
