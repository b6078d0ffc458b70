import inspect

import pytest
import torch

from megatron.core import optimizer, package_info, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, muon
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils


@pytest.fixture(autouse=True)
def emerging_optimizers(monkeypatch):
    """0.16 was written for a release of it that said use_nesterov and mode."""
    pytest.importorskip('transformer_engine')
    base = pytest.importorskip(
        'emerging_optimizers.orthogonalized_optimizers'
    ).OrthogonalizedOptimizer
    if not getattr(optimizer, 'HAVE_EMERGING_OPTIMIZERS', True):
        pytest.skip('This release needs another release of emerging-optimizers.')
    init = base.__init__
    if package_info.MINOR == 16 and 'nesterov' in inspect.signature(init).parameters:
        monkeypatch.setattr(
            base,
            '__init__',
            lambda *args, use_nesterov, **more: init(*args, nesterov=use_nesterov, **more),
        )
        iterate = muon.newton_schulz_tp
        monkeypatch.setattr(
            muon,
            'newton_schulz_tp',
            lambda *args, mode, **more: iterate(*args, tp_mode=mode, **more),
        )
    yield
    Utils.destroy_model_parallel()


@pytest.mark.parametrize(
    'tp, mode, is_rebuilt',
    [
        (2, 'duplicated', False),
        (4, 'distributed', False),
        (2, 'blockwise', False),
        (2, 'duplicated', True),
    ],
)
def test_the_update_is_that_of_the_whole_weight(tp, mode, is_rebuilt):
    from megatron.core.extensions.transformer_engine import TELinear

    Utils.initialize_model_parallel(tp, 1)
    if torch.cuda.is_available():
        tensor_parallel.model_parallel_cuda_manual_seed(1)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=64,
        num_attention_heads=4,
        tensor_model_parallel_size=tp,
        use_cpu_initialization=True,
        bf16=True,
        params_dtype=torch.bfloat16,
    )
    duplicated = TELinear(
        64,
        8,
        parallel_mode='duplicated',
        config=config,
        init_method=torch.nn.init.zeros_,
        bias=False,
        skip_bias_add=False,
        skip_weight_param_allocation=False,
    )
    if is_rebuilt:  # As after the meta device, which replaces the parameters.
        duplicated.to('meta').to_empty(device=torch.cuda.current_device())
        duplicated.reset_parameters()
    layers = torch.nn.Sequential(duplicated, torch.nn.Linear(64, 8).bfloat16()).cuda()
    for layer in layers:
        torch.nn.init.zeros_(layer.weight)
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), layers)
    settings = OptimizerConfig(optimizer='muon', lr=1, bf16=True, muon_tp_mode=mode)
    chain = muon.get_megatron_muon_optimizer(settings, [model])
    gradient = torch.randn(8, 64, generator=torch.Generator().manual_seed(1)).cuda()
    for layer in layers:
        layer.weight.main_grad.copy_(gradient)
    chain.step()

    assert layers[1].weight.abs().max() > 0.1
    torch.testing.assert_close(duplicated.weight, layers[1].weight)
