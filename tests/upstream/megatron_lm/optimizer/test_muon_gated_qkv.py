import inspect

import pytest
import torch

from megatron.core import package_info
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, muon
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils

GROUPS, QUERY, KEY = 6, 8, 4  # With six groups the wrong split fits too, and raises no error.


@pytest.fixture(autouse=True)
def emerging_optimizers(monkeypatch):
    """0.16 was written for a release of it that said use_nesterov."""
    base = pytest.importorskip(
        'emerging_optimizers.orthogonalized_optimizers'
    ).OrthogonalizedOptimizer
    init = base.__init__
    if package_info.MINOR == 16 and 'nesterov' in inspect.signature(init).parameters:
        monkeypatch.setattr(
            base,
            '__init__',
            lambda *args, use_nesterov, **more: init(*args, nesterov=use_nesterov, **more),
        )


@pytest.mark.parametrize('has_gate', [True, False])
def test_each_projection_is_orthogonalized_alone(has_gate):
    Utils.initialize_model_parallel(1, 1)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=48,
        num_attention_heads=12,
        num_query_groups=GROUPS,
        attention_output_gate=has_gate,
        bf16=True,
    )
    sizes = [QUERY] * (1 + has_gate) + [KEY, KEY]
    layer = torch.nn.Linear(48, GROUPS * sum(sizes))
    layers = torch.nn.ModuleDict({'linear_qkv': layer}).bfloat16().cuda()
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), layers)
    settings = OptimizerConfig(optimizer='muon', lr=1, bf16=True)
    chain = muon.get_megatron_muon_optimizer(settings, [model])
    [inner] = [e.optimizer for e in chain.chained_optimizers if hasattr(e.optimizer, 'split_qkv')]
    # In place of Newton-Schulz, which would hide where a row came from: subtract the mean row.
    inner.scaled_orthogonalize_fn = lambda rows, *unused, **more: rows - rows.mean(0)
    gradient = torch.randn(layer.weight.shape).cuda()
    found = inner.orthogonalize(layer.weight, gradient)
    Utils.destroy_model_parallel()

    parts = gradient.view(GROUPS, sum(sizes), 48).split(sizes, dim=1)
    right = torch.cat([part - part.mean((0, 1)) for part in parts], dim=1)
    torch.testing.assert_close(found, right.view_as(found))
