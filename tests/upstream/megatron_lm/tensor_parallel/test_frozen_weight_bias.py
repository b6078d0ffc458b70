import pytest
import torch

from megatron.core import ModelParallelConfig
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from tests.unit_tests.test_utilities import Utils


def make_layer(layer_class, tp, sequence_parallel=False, **options):
    config = ModelParallelConfig(
        tensor_model_parallel_size=tp,
        sequence_parallel=sequence_parallel,
        use_cpu_initialization=True,
    )
    torch.manual_seed(1)
    layer = layer_class(4, 8, config=config, init_method=torch.nn.init.normal_, **options)
    torch.nn.init.normal_(layer.bias)
    return layer.cuda()


def run(layer, frozen, width=4, autocast=False):
    layer.weight.requires_grad = not frozen
    layer.zero_grad(set_to_none=True)
    torch.manual_seed(2 + Utils.rank)
    inputs = torch.randn(3, 2, width).cuda().requires_grad_()
    with torch.autocast('cuda', dtype=torch.bfloat16, enabled=autocast):
        output, _ = layer(inputs)
    grad_output = torch.randn(output.shape).cuda().to(output.dtype)
    output.backward(grad_output)
    return output, inputs.grad, layer.bias.grad, grad_output


class TestFrozenWeightBias:
    def teardown_method(self):
        Utils.destroy_model_parallel()

    @pytest.mark.parametrize('tp, sequence_parallel', [(1, False), (2, False), (4, True)])
    @pytest.mark.parametrize('autocast', [False, True])
    def test_bias_gets_its_gradient(self, tp, sequence_parallel, autocast):
        Utils.initialize_model_parallel(tp, 1)
        layer = make_layer(ColumnParallelLinear, tp, sequence_parallel)
        _, _, grad_bias, grad_output = run(layer, frozen=True, autocast=autocast)
        assert grad_bias is not None
        torch.testing.assert_close(grad_bias, grad_output.sum((0, 1)).float())
        assert layer.weight.grad is None

    def test_freezing_changes_nothing_else(self):
        Utils.initialize_model_parallel(2, 1)
        column = make_layer(ColumnParallelLinear, 2)
        torch.testing.assert_close(run(column, frozen=True), run(column, frozen=False))
        row = make_layer(
            RowParallelLinear, 2, bias=True, input_is_parallel=True, skip_bias_add=False
        )
        torch.testing.assert_close(run(row, True, width=2), run(row, False, width=2))

    def test_only_the_bias_trains(self):
        Utils.initialize_model_parallel(2, 1)
        layer = make_layer(ColumnParallelLinear, 2)
        layer.weight.requires_grad = False
        layer(torch.ones(3, 1, 4).cuda())[0].sum().backward()
        assert layer.bias.grad is not None
        assert layer.bias.grad.tolist() == [3, 3, 3, 3]

    def test_frozen_bias_gets_none(self):
        Utils.initialize_model_parallel(2, 1)
        layer = make_layer(ColumnParallelLinear, 2)
        layer.bias.requires_grad = False
        assert run(layer, frozen=True)[2] is None
