"""Cases of a bug beyond those of its upstream-style test, which has to run on every release."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import mcore_fixes
from mcore_fixes.standins import training as training_on_cpu
from megatron.core.distributed.fsdp.src.megatron_fsdp.fully_shard import fully_shard
from tools.oracle import building, training
from tools.oracle.options import case_of

from .conftest import import_plugin, on_ranks

FULL = case_of("recompute").config


def selective(module):
    return {"recompute_granularity": "selective", "recompute_modules": [module]}


def gradients(case, trains, has_plugin):
    """Of a model in which only the parameters with `trains` in their names do."""

    def work():
        training_on_cpu.install()
        if has_plugin:
            import_plugin()
        models, optimizer = building.build(case.with_(num_layers=2))
        for name, parameter in models[0].named_parameters():
            parameter.requires_grad_(trains in name)
        calls = []
        models[0].module.decoder.layers[0].register_forward_hook(lambda *args: calls.append(1))
        training.forward_and_backward(case, models, optimizer, 0)
        found = [p.main_grad.flatten() for p in models[0].parameters() if p.requires_grad]
        return torch.cat(found).tolist(), len(calls)

    return on_ranks(work, 1)[0]


@pytest.mark.parametrize(
    "model, recompute, trains",
    [("moe", selective("moe"), "experts"), ("", FULL, "layers.1."), ("mtp", FULL, "mtp.")],
    ids=["experts", "upper layer", "MTP"],
)
def test_frozen_input(model, recompute, trains):
    expected, _ = gradients(case_of(model), trains, has_plugin=False)
    found, calls = gradients(case_of(model).with_(**recompute), trains, has_plugin=True)
    assert any(expected) and found == pytest.approx(expected, rel=1e-4, abs=1e-7)
    assert calls == 4, "a frozen lower layer should not be recomputed"


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.experts = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)

    def forward(self, hidden):
        return self.experts(self.dense(hidden).tanh())


def test_fsdp_with_one_expert_on_each_rank():
    def work():
        import_plugin()
        torch.manual_seed(0)
        model = torch.nn.Sequential(Layer())
        plain = copy.deepcopy(model)
        model, optimizer = fully_shard(
            model,
            torch.optim.SGD(model.parameters(), lr=0.1),
            device_mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("dp", "tp")),
            expt_device_mesh=init_device_mesh("cpu", (2, 1, 1), mesh_dim_names=("ep", "dp", "tp")),
            dp_shard_dim="dp",
            tp_dim="tp",
            fsdp_unit_modules=[Layer],
            device=torch.device("cpu"),
        )
        torch.manual_seed(dist.get_rank())
        inputs = torch.randn(3, 2, 4, requires_grad=True)
        for _ in range(3):
            for batch in inputs:
                model(batch).square().mean().backward()
                (plain(batch).square().mean() / 2).backward()
            for parameter in plain[0].dense.parameters():
                dist.all_reduce(parameter.grad)
            for each in (optimizer, torch.optim.SGD(plain.parameters(), lr=0.1)):
                each.step()
                each.zero_grad()
        torch.testing.assert_close(model(inputs[0]), plain(inputs[0]))
        return mcore_fixes.status()["fsdp-lone-rank-grad"]["hits"]

    assert all(on_ranks(work))
