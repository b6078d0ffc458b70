"""A fix that adds a sum over TP, beside a trainer that makes that sum itself."""

import pytest
import torch
import torch.distributed as dist

from mcore_fixes import status
from mcore_fixes.standins import transformer_engine as te_on_cpu
from mcore_fixes.verify import worker
from megatron.core import distributed, parallel_state, tensor_parallel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from tests.upstream.megatron_lm.distributed import test_expert_grad_group as experts
from tests.upstream.megatron_lm.transformer import test_mla_tp_gradients as mla

from .conftest import around, import_plugin, needs_the_bug, on_ranks

ROTARY = 16  # the last columns of MLA's key, and of its down projection


def sum_rotary_columns(gradient):
    columns = gradient[..., -ROTARY:].contiguous()
    dist.all_reduce(columns, group=parallel_state.get_tensor_model_parallel_group())
    return torch.cat([gradient[..., :-ROTARY], columns], -1)


class SumsRotaryColumns(torch.autograd.Function):
    forward = staticmethod(lambda ctx, values: values.clone())
    backward = staticmethod(lambda ctx, gradient: sum_rotary_columns(gradient))


def by_megatrons_function(values):
    rotary = tensor_parallel.copy_to_tensor_model_parallel_region(values[..., -ROTARY:])
    rotary = rotary * 1  # whose gradient is contiguous, or reduce-noncontiguous would be needed
    return torch.cat([values[..., :-ROTARY], rotary], -1)


def by_a_hook(values):
    values.register_hook(sum_rotary_columns)
    return values


def in_the_down_projection(cure, attention):
    """The projection returns all of its columns, as Transformer Engine's does."""

    def gather_and_cure(layer, inputs, result):
        return cure(tensor_parallel.gather_from_tensor_model_parallel_region(result[0])), None

    attention.linear_kv_down_proj.register_forward_hook(gather_and_cure)


def on_the_returned_key(cure, attention):
    inner = attention.get_query_key_value_tensors

    def cured(hidden):
        query, key, value, *_ = inner(hidden)
        return query, cure(key), value

    attention.get_query_key_value_tensors = cured


@pytest.mark.parametrize("cure", [by_megatrons_function, by_a_hook, SumsRotaryColumns.apply])
@pytest.mark.parametrize("place", [in_the_down_projection, on_the_returned_key])
def test_mlas_rotary_key(place, cure):
    def work():
        te_on_cpu.name_missing_classes()
        right = mla.gradients("local", 1)
        without = mla.gradients("local", 2, change=lambda attention: place(cure, attention))
        import_plugin()
        found = mla.gradients("local", 2, change=lambda attention: place(cure, attention))
        torch.testing.assert_close(found, right, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(found, without, rtol=0, atol=0)

    on_ranks(work)


@needs_the_bug("gdn-norm-gradient")
@pytest.mark.parametrize("trainer_sums", [False, True])
def test_gated_delta_nets_norm(trainer_sums):
    def finalize_and_step(inner, model):
        optimizer = get_megatron_optimizer(OptimizerConfig(lr=0, clip_grad=0), model)
        inner(model)
        if trainer_sums:
            dist.all_reduce(model[0].module.out_norm.weight.main_grad)
        optimizer.step()

    def work():
        import_plugin()
        around(distributed, "finalize_model_grads", finalize_and_step)
        return worker.reproducer("gdn-norm-gradient").run()

    assert on_ranks(work) == [3 + 4] * 2


def step_an_expert(after_finalize, is_sharded=False, is_marked=False):
    config = experts.make_config(2, 1, sequence_parallel=True)
    expert, dense = experts.Expert(config, bias=False), torch.nn.Linear(4, 4)
    for weight in expert.parameters():
        weight.sequence_parallel = is_marked
    ddp_config = distributed.DistributedDataParallelConfig(use_distributed_optimizer=is_sharded)
    layers = torch.nn.Sequential(expert, dense)
    model = distributed.DistributedDataParallel(config, ddp_config, layers)
    settings = OptimizerConfig(lr=0, clip_grad=0, use_distributed_optimizer=is_sharded)
    optimizer = get_megatron_optimizer(settings, [model])
    for parameter in model.parameters():
        parameter.main_grad.fill_([1, 10][dist.get_rank()])
    distributed.finalize_model_grads([model])
    after_finalize(expert, model)
    optimizer.step()
    return float(expert.up.weight.main_grad[0, 0])


def sum_the_experts(expert, model):
    for weight in expert.parameters():
        dist.all_reduce(weight.main_grad)


@needs_the_bug("expert-grad-group")
@pytest.mark.parametrize("is_sharded", [False, True])
def test_experts_that_are_summed_after_finalize_stop_the_job(is_sharded):
    def work():
        import_plugin()
        with pytest.raises(RuntimeError, match=r"count twice.*DISABLE=expert-grad-group"):
            step_an_expert(sum_the_experts, is_sharded)

    on_ranks(work)


@needs_the_bug("expert-grad-group")
def test_scaling_all_gradients_is_no_second_sum():
    def work():
        import_plugin()
        return step_an_expert(lambda expert, model: model.scale_gradients(2))

    assert on_ranks(work) == [2 * 11] * 2


@needs_the_bug("expert-grad-group")
def test_experts_that_the_trainer_marks_are_left_alone_in_silence():
    def work():
        logged = import_plugin()
        gradient = step_an_expert(lambda expert, model: None, is_marked=True)
        return gradient, status()["expert-grad-group"]["hits"], logged

    assert on_ranks(work) == [(11, 0, [])] * 2
