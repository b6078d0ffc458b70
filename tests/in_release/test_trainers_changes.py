"""Runs that are right without the plugin, because a trainer has changed Megatron on purpose."""

import itertools
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mcore_fixes
from mcore_fixes import projects
from mcore_fixes.fixes._upstream import MTP
from mcore_fixes.verify import worker
from mcore_fixes.verify.reproducers import _models, _mtp
from mcore_fixes.verify.reproducers._common import on_device, plain
from mcore_fixes.verify.reproducers.moe import _router
from megatron.core import parallel_state, tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel, gpt_model
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router import TopKRouter

from .conftest import around, import_plugin, needs_the_bug, on_ranks

MINOR = projects.minor(projects.version("megatron-core"))[1]
SCALER = moe_utils.MoEAuxLossAutoScaler
needs_kinds = pytest.mark.skipif(not _router.HAS_KINDS, reason="from 0.14")
only_old = pytest.mark.skipif(MINOR > 11, reason="up to 0.11")
only_without_cp = pytest.mark.skipif(MINOR > 15, reason="later schedules allow for CP")


def without_and_with(work, size=1, **variables):
    """What each rank's `work` returns without the plugin and with it, and rank 0's log lines."""

    def with_plugin():
        logged = import_plugin(**variables)
        return work(), logged

    results, logs = zip(*on_ranks(with_plugin, size))
    return on_ranks(work, size), list(results), logs[0]


def strengths(steps=1, kind="aux_loss", **options):
    """This rank's gradient of the balancing loss in each step, over plain torch's on one rank."""
    router = _router.make(moe_router_load_balancing_type=kind, moe_aux_loss_coeff=1.0, **options)
    found = []
    for _ in range(steps):
        router.zero_grad()
        found.append(_router.relative_gradient(router, on_device([1, 0]).repeat(4, 1, 1)).item())
    return found


@needs_kinds
@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("ramp", [0, 0.001], ids=["constant", "ramp"])
def test_router_that_computes_its_coefficient(tp, ramp):
    def work():
        calls = itertools.count()

        def get_aux_loss_coeff(self, kind):
            return 0.002 + ramp * next(calls) if kind == "aux_loss" else 0.0

        TopKRouter.get_aux_loss_coeff = get_aux_loss_coeff
        parallel_state.initialize_model_parallel(tp)
        return strengths(steps=3, calculate_per_token_loss=True)

    without, fixed, logged = without_and_with(work, tp)
    missing = tp if MINOR < 19 else 1  # what upstream's own code gets wrong
    assert fixed == [[missing * each for each in rank] for rank in without]
    assert len(logged) == (missing > 1)


@pytest.mark.parametrize("cp", [1, pytest.param(2, marks=only_without_cp)])
def test_wrapper_that_weakens_the_scale(cp):
    def work():
        around(SCALER, "set_loss_scale", lambda inner, scale: inner(scale / 8))
        parallel_state.initialize_model_parallel(context_parallel_size=cp)
        return strengths(steps=2)

    without, fixed, logged = without_and_with(work, cp)
    assert fixed == without and without[0][0] == pytest.approx(1 / 8 / cp)
    assert ["leaves it alone" in line for line in logged] == [True] * (cp - 1)


@only_without_cp
def test_own_cure_of_the_scale():
    def work():
        around(SCALER, "set_loss_scale", lambda inner, scale: inner(scale * 2))
        parallel_state.initialize_model_parallel(context_parallel_size=2)
        return strengths()

    without, fixed, logged = without_and_with(work, 2)
    assert fixed == without == [[pytest.approx(1)]] * 2 and logged == []


@needs_kinds
@needs_the_bug("aux-loss-scale")
@pytest.mark.parametrize("factor", [2, 0.3], ids=["own cure", "own taste"])
@pytest.mark.parametrize("on_instance", [False, True])
def test_wrapper_that_scales_the_attached_loss(factor, on_instance):
    name = "attach_and_log_load_balancing_loss"

    def scaled(inner, router, activation, coefficient, loss, *args, **kwargs):
        return inner(router, activation, coefficient, loss * factor, *args, **kwargs)

    def wrapping_each_router(inner, router, *args, **kwargs):
        inner(router, *args, **kwargs)
        setattr(router, name, lambda *a, **k: scaled(getattr(TopKRouter, name), router, *a, **k))

    def work():
        around(TopKRouter, *(("__init__", wrapping_each_router) if on_instance else (name, scaled)))
        parallel_state.initialize_model_parallel(2)
        return strengths(calculate_per_token_loss=True)

    without, fixed, logged = without_and_with(work, 2)
    assert fixed == without
    assert len(logged) == (MINOR < 19 and (on_instance or factor != 2))


@pytest.mark.skipif(not _router.HAS_GLOBAL_LOSS, reason="from 0.15")
@pytest.mark.parametrize("dp", [1, 2])
def test_wrapper_that_weakens_the_global_loss(dp):
    def weaker(inner, router, activation, coefficient, loss, *args, **kwargs):
        return inner(router, activation, coefficient, loss / 8, *args, **kwargs)

    def work():
        around(TopKRouter, "attach_and_log_load_balancing_loss", weaker)
        parallel_state.initialize_model_parallel()
        return strengths(kind="global_aux_loss")

    without, fixed, [line] = without_and_with(work, dp)
    assert fixed == without and "leaves it alone" in line


@only_old
@pytest.mark.parametrize("pp", [1, 2])
@pytest.mark.parametrize("counts_tokens", [False, True])
def test_per_token_loss_goes_by_what_the_loss_function_returns(pp, counts_tokens):
    """Gradients are divided by the tokens only if it counts them. Here each stage is a router."""

    def work():
        parallel_state.initialize_model_parallel(1, pp)
        router = _router.make(
            moe_aux_loss_coeff=1.0, calculate_per_token_loss=True, pipeline_dtype=torch.float32
        )
        received = []
        router.set_input_tensor, router.model_type = received.extend, ModelType.encoder_or_decoder
        count = [torch.tensor(4)] if counts_tokens else []

        def forward_step(data, model):
            output = 0 * model(on_device([1, 0]).repeat(4, 1, 1))[0].sum() + torch.zeros(4, 1, 2)
            output = output if received[-1] is None else output + received[-1]
            return output, lambda output: (output.sum(), *count, {})

        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=None,
            model=router,
            num_microbatches=2,
            seq_length=4,
            micro_batch_size=1,
        )
        return router.weight.grad[0, 0].item()

    without, fixed, logged = without_and_with(work, pp)
    assert all(without) and fixed == [each * (8 if counts_tokens else 1) for each in without]
    assert len(logged) == counts_tokens


@pytest.mark.skipif(MINOR not in (14, 15), reason="other releases go by mtp_num_layers alone")
def test_model_that_is_built_without_its_mtp_block():
    def work():
        config = _models.start(cp=2)
        config.mtp_num_layers = 1
        weight = on_device(1).requires_grad_()
        model = mock.Mock(config=config, post_process=True, mtp_process=False, training=True)
        model.cp_group = parallel_state.get_context_parallel_group()
        model.output_layer = lambda hidden, **unused: (hidden, None)
        model.compute_language_model_loss = lambda labels, logits: 1 * logits
        mask = on_device([[[1, 1, 0, 0]], [[1, 1, 1, 1]]][dist.get_rank()])
        hidden = weight * on_device([1, 1, 1, 1])
        GPTModel._postprocess(
            model, hidden, None, None, mask.long(), None, None, None, loss_mask=mask
        ).sum().backward()
        return weight.grad.item()

    assert without_and_with(work, 2) == ([4, 4], [4, 4], [])


@needs_the_bug("mtp-cp-loss")
@pytest.mark.parametrize("second_mask", [[0, 1, 1, 1], [0, 0, 0, 0]], ids=["uneven", "empty"])
def test_roll_tensor_that_averages_its_count(second_mask):
    def averaging(inner, *args, **kwargs):
        rolled, count = inner(*args, **kwargs)
        if count is None:
            return rolled, count
        count = count.float()
        dist.all_reduce(count, group=parallel_state.get_context_parallel_group())
        return rolled, count / 2

    def work():
        for module in (sys.modules[MTP], gpt_model):
            if hasattr(module, "roll_tensor"):
                around(module, "roll_tensor", averaging)
        values, mask = [([8, 9, 9, 9], [0, 1, 0, 1]), ([0, 0, 0, 9], second_mask)][dist.get_rank()]
        return _models.mean_over_ranks(_mtp.gradient(_models.start(cp=2), values, mask))

    without, fixed, logged = without_and_with(work, 2)
    assert fixed == without == [plain(17 / (2 + sum(second_mask)))] * 2 and logged == []


@pytest.mark.skipif(MINOR < 13, reason="older layers take no group")
@needs_the_bug("uninitialized-grad-norm")
def test_uninitialised_layer_on_a_group_of_one_rank():
    def work():
        config = _models.start(tp=2, perform_initialization=False)
        alone, _ = dist.new_subgroups(1)
        layer = tensor_parallel.ColumnParallelLinear(
            2, 2, config=config, init_method=None, bias=False, tp_group=alone
        )
        with mock.patch.object(dist, "get_rank", return_value=0):  # so that both have gradient 3
            return _models.norm_of_3_and_4(config, layer)

    assert without_and_with(work, 2) == ([3, 3], [3, 3], [])


@pytest.mark.skipif(MINOR > 17, reason="the tracker is another one")
@pytest.mark.parametrize("stage", [0, 1])
def test_only_the_logging_stage_tracks_metrics_and_there_are_none(stage):
    def work():
        import_plugin()
        parallel_state.initialize_model_parallel(1, 2)
        logged = {}
        more = {"num_layers": 2} if MINOR > 11 else {}
        for step in range(2 if dist.get_rank() == stage else 0):
            moe_utils.track_moe_metrics(1, step, mock.Mock(), None, logged, **more)
        return logged

    assert on_ranks(work) == [{}, {}]


def test_the_way_out_that_keeps_the_schedule():
    """What we advise together with --no-load-optim, here after 5 of 8 steps of 4 samples."""

    def rate_after(increments):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=0)
        scheduler = OptimizerParamScheduler(
            optimizer, 0, 1e-3, 0, 0, 32, "linear", 0, 0, 32, "constant"
        )
        for increment in increments:
            scheduler.step(increment=increment)
        return optimizer.param_groups[0]["lr"]

    assert rate_after([4]) == pytest.approx(8.75e-4)
    assert rate_after([16, 4]) == rate_after([4] * 5) == pytest.approx(3.75e-4)


@needs_the_bug("empty-microbatch")
def test_fix_that_cannot_count_says_so():
    def work():
        import_plugin()
        gradient = worker.run("empty-microbatch", "megatron-core")
        return gradient, mcore_fixes.status()["empty-microbatch"]["reason"]

    [(gradient, reason)] = on_ranks(work, 1)
    assert gradient == 2 and "cannot count" in reason


@only_without_cp
def test_loss_function_that_runs_a_teacher_through_the_schedule():
    def work():
        import_plugin()
        parallel_state.initialize_model_parallel(context_parallel_size=2)
        router = _router.make(moe_aux_loss_coeff=1.0)
        router.set_input_tensor, router.model_type = id, ModelType.encoder_or_decoder
        tokens = on_device([1, 0]).repeat(4, 1, 1)

        def run(loss_func, forward_only):
            get_forward_backward_func()(
                forward_step_func=lambda data, model: (model(tokens)[0], loss_func),
                data_iterator=None,
                model=router,
                num_microbatches=1,
                seq_length=4,
                micro_batch_size=1,
                forward_only=forward_only,
            )

        def plain_loss(output):
            return 0 * output.sum(), torch.tensor(1), {}

        def with_teacher(output):
            with torch.no_grad():
                run(plain_loss, forward_only=True)
            return plain_loss(output)

        run(with_teacher, forward_only=False)
        weight = torch.eye(2, requires_grad=True)
        (2 * weight[:, 0].softmax(0)[0]).backward()
        return float(router.weight.grad[0, 0] / weight.grad[0, 0])

    assert on_ranks(work) == [pytest.approx(1)] * 2


@pytest.mark.skipif(not _router.HAS_GLOBAL_LOSS, reason="from 0.15")
@pytest.mark.parametrize("factor, warnings", [(2, 0), (0.3, 1)], ids=["own cure", "own taste"])
def test_a_factor_in_the_coefficient_of_the_global_loss(factor, warnings):
    def work():
        around(TopKRouter, "get_aux_loss_coeff", lambda inner, *args: factor * inner(*args))
        parallel_state.initialize_model_parallel()
        return strengths(steps=2, kind="global_aux_loss")

    without, fixed, logged = without_and_with(work, 2)
    assert fixed == without == [pytest.approx([factor / 2] * 2)] * 2 and len(logged) == warnings


def count_over_cp(mask):
    total = mask.sum()
    dist.all_reduce(total, group=parallel_state.get_context_parallel_group())
    return total


# Each returns its own rank's count.
LOSS_FUNCTIONS = {
    "plain": lambda losses, mask: (losses * mask).sum(),
    "logs over CP": lambda losses, mask: (count_over_cp(mask), (losses * mask).sum())[1],
    "weights its sum": lambda losses, mask: (
        (losses * mask).sum() * (2 * mask.sum() / count_over_cp(mask))
    ),
    "weights by a float": lambda losses, mask: (
        (losses * mask).sum() / float(count_over_cp(mask)) * float(mask.sum()) * 2
    ),
    "weights its mask": lambda losses, mask: (
        losses * (mask * 2 * mask.sum() / count_over_cp(mask))
    ).sum(),
}


@needs_the_bug("cp-masked-loss")
@pytest.mark.parametrize("name", LOSS_FUNCTIONS)
@pytest.mark.parametrize("second_mask", [[1, 1, 1], [0, 0, 0]], ids=["uneven", "empty"])
def test_a_masked_loss_is_corrected_once(name, second_mask):
    def work():
        config, weight = _models.start(cp=2), on_device(1).requires_grad_()
        rows = [([8, 9, 9], [1, 0, 0]), ([0, 0, 0], second_mask)]
        values, mask = map(on_device, rows[dist.get_rank()])

        def loss_func(losses):
            return LOSS_FUNCTIONS[name](losses, mask), mask.sum().int(), {}

        get_forward_backward_func()(
            forward_step_func=lambda data, model: (weight * values, loss_func),
            data_iterator=None,
            model=SimpleNamespace(config=config, model_type=None, set_input_tensor=id),
            num_microbatches=1,
            seq_length=3,
            micro_batch_size=1,
        )
        return _models.mean_over_ranks(weight.grad)

    _, fixed, logged = without_and_with(work, 2)
    assert fixed == [8 / (1 + sum(second_mask))] * 2 and logged == []
