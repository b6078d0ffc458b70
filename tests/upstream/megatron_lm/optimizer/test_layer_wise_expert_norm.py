import pytest
import torch

from megatron.core import parallel_state
from megatron.core.optimizer import OptimizerConfig
from megatron.core.optimizer.layer_wise_optimizer import LayerWiseDistributedOptimizer
from megatron.core.package_info import MINOR
from megatron.core.process_groups_config import ProcessGroupCollection
from tests.unit_tests.test_utilities import Utils


@pytest.mark.parametrize('tp, ep', [(4, 2), (4, 4), (2, 2), (1, 2)])
@pytest.mark.parametrize('is_bias', [False, True][: 1 + (MINOR >= 19)])
def test_each_parameter_counts_once(tp, ep, is_bias):
    """Before 0.19 no optimizer knows the group by which to count an expert's bias."""
    Utils.initialize_model_parallel(
        tp, 1, expert_model_parallel_size=ep, expert_tensor_parallel_size=1
    )
    weights = [torch.nn.Parameter(torch.zeros(1, 1).bfloat16().cuda()) for _ in range(8)]
    dense, experts = weights[:4], weights[4:]
    for weight in dense:
        weight.main_grad = torch.full((1, 1), 3.0).cuda()
    for weight in experts:
        vars(weight).update(allreduce=False, tensor_model_parallel=not is_bias)
        number = 1.0 + parallel_state.get_expert_model_parallel_rank()
        weight.main_grad = torch.full((1, 1), number).cuda()
    groups = [{'params': dense}, {'params': experts, 'is_expert_parallel': True}]
    optimizer = LayerWiseDistributedOptimizer(
        [torch.optim.SGD(groups, lr=0)],
        OptimizerConfig(bf16=True),
        ProcessGroupCollection.use_mpu_process_groups(),
    )
    optimizer.prepare_grads()
    norm = float(optimizer.get_grad_norm())
    Utils.destroy_model_parallel()
    assert norm**2 == pytest.approx(4 * 9 + 4 * sum(n * n for n in range(1, ep + 1)))
