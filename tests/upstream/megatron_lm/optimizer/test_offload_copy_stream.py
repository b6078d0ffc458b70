from unittest import mock

import pytest
import torch

from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer


@pytest.mark.parametrize('fraction', [1, 0.5])
def test_the_last_wait_comes_after_the_last_copy(fraction):
    weights = [torch.nn.Parameter(torch.ones(4).cuda()) for _ in range(4)]
    optimizer = HybridDeviceOptimizer(
        weights,
        offload_fraction=fraction,
        cpu_optimizer_cls=torch.optim.SGD,
        gpu_optimizer_cls=torch.optim.SGD,
        overlap_cpu_optimizer_d2h_h2d=True,
        lr=0.5,
    )
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    seen_at_waits = []

    def record_event():
        """The event stands for the copies that were queued before it."""
        torch.cuda.synchronize()
        values = torch.cat(weights).tolist()
        return mock.Mock(wait=lambda stream: seen_at_waits.append(values))

    with mock.patch.object(optimizer._h2d_stream, 'record_event', record_event):
        optimizer.step()
    assert seen_at_waits[-1:] == [[0.5] * 16]
