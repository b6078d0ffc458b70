"""Each fix with other people's wrappers above and beneath it, as trainers install them."""

import importlib
import inspect
import sys

import pytest
import torch
import torch.distributed as dist

import mcore_fixes
from mcore_fixes import projects
from mcore_fixes.engine import unwrapping
from mcore_fixes.verify import worker
from mcore_fixes.verify.reproducers import _pipeline
from mcore_fixes.verify.reproducers._common import on_device, plain
from mcore_fixes.verify.reproducers.loss import gathered_logits_loss, label_smoothing
from mcore_fixes.verify.reproducers.moe import _model
from megatron.core import tensor_parallel
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.pipeline_parallel import p2p_communication as p2p
from megatron.core.tensor_parallel import cross_entropy

from .conftest import around, each_case, has_bug, import_plugin, needs_the_bug, on_ranks

COMMUNICATOR = getattr(p2p, "P2PCommunicator", p2p)


def passing_through(inner, *args, **kwargs):
    return inner(*args, **kwargs)


@each_case
def test_closure_around_every_target(fix, project, with_theirs):
    reproducer = worker.reproducer(fix.id)
    # Such closures could change the shapes, so the fix rightly dares only to warn.
    shaping = ("_communicate", "get_tensor_shapes") if fix.id == "pipeline-shape" else ()

    def theirs():
        for place in (place for target in fix.targets for place in target.locations):
            if place.module in sys.modules and not place.name.endswith(shaping):
                slot = unwrapping.find_slot(sys.modules[place.module], place)
                if slot.function is not None:
                    around(slot.holder, slot.attribute, passing_through)

    for module in filter(projects.has_module, fix.modules(project)):
        importlib.import_module(module)

    def work():
        with_theirs(theirs, MCORE_FIXES_STRICT="1")
        assert mcore_fixes.status()[fix.id]["state"] in ("applied", "not needed")
        return worker.run(fix.id, project)

    backend = None if getattr(reproducer, "BACKEND", None) else "gloo"
    seen = [each for each in on_ranks(work, reproducer.RANKS, backend) if each is not None]
    assert seen and all(each == reproducer.RIGHT for each in seen)


def test_closure_around_the_usual_name_of_a_torch_function(with_theirs):
    def work():
        with_theirs(lambda: around(dist, "scatter", passing_through))
        return worker.run("scatter-noncontiguous", "torch")

    assert on_ranks(work) == [None, [1, 0, 2, 0, 3, 0]]


def swapping(*names):
    def call(inner, *args, **kwargs):
        if all(kwargs[name] is not None for name in names):
            kwargs.update(zip(names, [kwargs[name] for name in reversed(names)]))
        return inner(*args, **kwargs)

    return call


def swap_first_two(inner, *args, **kwargs):
    """Of a function, or of a method."""
    this, (first, second, *rest) = (args[:1], args[1:]) if COMMUNICATOR is not p2p else ((), args)
    both = first is not None and second is not None
    return inner(*this, *((second, first) if both else (first, second)), *rest, **kwargs)


def unbatched(inner, *, group, **given):
    """As slime replaces it."""
    peer = 1 - dist.get_rank()
    order = ["send_next", "recv_prev", "send_prev", "recv_next"]
    posted = [(getattr(dist, f"i{name[:4]}"), given[f"tensor_{name}"]) for name in order]
    return [post(tensor, peer, group) for post, tensor in posted if tensor is not None]


def copying(inner, **given):
    sends = ("tensor_send_next", "tensor_send_prev")
    return inner(**{k: v.clone() if k in sends and v is not None else v for k, v in given.items()})


SWAP_SENDS = swapping("tensor_send_next", "tensor_send_prev")
BATCH, SHAPES = (p2p, "_batched_p2p_ops"), (COMMUNICATOR, "_communicate_shapes")
ORDER_PATCHES = {
    "passes through": [(*BATCH, lambda inner, **given: inner(**{**given, "group": None}))],
    "copies": [(*BATCH, copying)],
    "swaps the sends": [(*BATCH, SWAP_SENDS)],
    "swaps the sends and the shapes": [(*BATCH, SWAP_SENDS), (*SHAPES, swap_first_two)],
    "swaps the receives": [(*BATCH, swapping("tensor_recv_next", "tensor_recv_prev"))],
    "swaps in _communicate": [(COMMUNICATOR, "_communicate", SWAP_SENDS)],
    "swaps for the schedule": [
        (COMMUNICATOR, "send_forward_backward_recv_forward_backward", swap_first_two)
    ],
    "does not batch": [(*BATCH, unbatched)],
}


@needs_the_bug("pipeline-order")
@pytest.mark.parametrize("lengths", [None, (3, 1, 4, 2)], ids=["fixed", "variable"])
@pytest.mark.parametrize("patch", ORDER_PATCHES)
def test_pipeline_order_beside(patch, lengths, with_theirs):
    def work():
        with_theirs(lambda: [around(*each) for each in ORDER_PATCHES[patch]])
        inputs = (torch.full((n, 1, 1), x + 1.0) for x, n in enumerate(lengths or [1] * 4))
        weights = [on_device(w + dist.get_rank()).requires_grad_() for w in (2, 4)]
        outputs = _pipeline.run_schedule(
            [lambda x, w=w: w * (next(inputs) if x is None else x) + 1 for w in weights],
            shape=(1, 1, 1),
            microbatches=4,
            forward_only=False,
            variable_seq_lengths=bool(lengths),
        )
        assert mcore_fixes.status()["pipeline-order"]["state"] == "applied"
        return [plain(output.mean()) for output in outputs], plain(weights[0].grad)

    (_, first_gradient), (losses, _) = on_ranks(work)
    assert losses == [206, 326, 446, 566]
    assert (
        first_gradient == 3 * 4 * 5 * sum(n * (x + 1) for x, n in enumerate(lengths or [1] * 4)) / 4
    )


@needs_the_bug("pipeline-order")
def test_own_cure_of_the_order_is_not_reported_as_ours(with_theirs):
    def work():
        logged = with_theirs(lambda: around(*BATCH, SWAP_SENDS))
        return worker.run("pipeline-order", "megatron-core"), logged

    (_, first), (losses, second) = on_ranks(work)
    assert losses == [206, 326, 446, 566]
    assert first + second == []


def test_stages_that_other_code_has_agree_on_full_precision(with_theirs):
    def in_full_precision(inner, *args, **kwargs):
        config = args[0].config if args else kwargs["config"]
        before, config.pipeline_dtype = config.pipeline_dtype, torch.float32
        try:
            return inner(*args, **kwargs)
        finally:
            config.pipeline_dtype = before

    def work():
        logged = with_theirs(lambda: around(COMMUNICATOR, "_communicate", in_full_precision))
        stage = [lambda x: on_device([[[1.001]]]) if x is None else x]
        return plain(_pipeline.run_schedule(stage, (1, 1, 1), torch.bfloat16)), logged

    assert on_ranks(work) == [([], []), ([[[[1.001]]]], [])]


def test_overflow_in_float16_is_announced():
    def work():
        logged = import_plugin()
        stage = [lambda x: on_device([[[70000]]]) if x is None else x]
        return [x.item() for x in _pipeline.run_schedule(stage, (1, 1, 1), torch.float16)], logged

    (_, [line]), (received, _) = on_ranks(work)
    assert received == [float("inf")] and "overflow to inf" in line


def test_wider_buffer_gets_a_warning_and_no_refusal(with_theirs):
    def wider(inner, *args, tensor_shape, **kwargs):
        return inner(*args, tensor_shape=tensor_shape and (1, 1, 2), **kwargs)

    def work():
        logged = with_theirs(lambda: around(COMMUNICATOR, "_communicate", wider))
        stage = [lambda x: on_device([[[1, 2]]]) if x is None else x]
        return plain(_pipeline.run_schedule(stage, (1, 1, 1))), logged

    (_, [line]), (received, _) = on_ranks(work)
    assert received == [[[[1, 2]]]] and "may not fit" in line


def own_slice(inner, model, labels, logits):
    return inner(model, labels, tensor_parallel.scatter_to_tensor_model_parallel_region(logits))


def plain_torch(inner, model, labels, logits):
    if logits.size(-1) < 0:
        return inner(model, labels, logits)
    return torch.nn.functional.cross_entropy(logits.permute(1, 2, 0), labels, reduction="none")


@pytest.mark.parametrize("cure", [own_slice, plain_torch])
def test_own_cure_of_gathered_logits(cure, with_theirs):
    def work():
        logged = with_theirs(lambda: around(LanguageModule, "compute_language_model_loss", cure))
        return gathered_logits_loss.run(), logged

    assert on_ranks(work) == [("off by 0", [])] * 2


def test_own_cure_of_label_smoothing(with_theirs):
    def smoothed(inner, ctx, logits, target, smoothing, *more):
        whole = tensor_parallel.gather_from_tensor_model_parallel_region(logits).log_softmax(-1)
        loss = inner(ctx, logits, target, 0.0, *more)
        ctx.label_smoothing, ctx.vocab_size = smoothing, 4
        return (1 - smoothing * 4 / 3) * loss - smoothing * 4 / 3 * whole.mean(-1)

    def work():
        function = cross_entropy._VocabParallelCrossEntropy
        logged = with_theirs(lambda: around(function, "forward", smoothed))
        return label_smoothing.run(), logged

    assert on_ranks(work) == [(0.472, [])] * 2


def test_own_cure_of_reduce(with_theirs):
    def contiguous(inner, tensor, *args):
        return inner(tensor.contiguous(), *args)

    def work():
        with_theirs(lambda: around(tensor_parallel.mappings, "_reduce", contiguous))
        return worker.run("reduce-noncontiguous", "megatron-core")

    assert on_ranks(work) == [[[11, 55], [22, 66], [33, 77], [44, 88]]] * 2


@pytest.mark.parametrize("fix_id", ["reduce-noncontiguous", "gathered-logits-loss"])
def test_replaced_function_is_never_called_fine(fix_id):
    if not has_bug(fix_id):
        pytest.skip("the fix stays out of this release")

    def work():
        import_plugin()
        tensor_parallel.mappings._reduce = lambda input_, group=None: input_
        LanguageModule.compute_language_model_loss = lambda self, labels, logits: logits
        return mcore_fixes.status()[fix_id]["state"]

    assert on_ranks(work, 1) == ["failed"]


def test_trainer_that_marks_uninitialised_weights_itself(with_theirs):
    def marking(inner, layer, *args, **kwargs):
        inner(layer, *args, **kwargs)
        tensor_parallel.set_tensor_model_parallel_attributes(layer.weight, True, 0, 1)

    def work():
        with_theirs(lambda: around(tensor_parallel.ColumnParallelLinear, "__init__", marking))
        return worker.run("uninitialized-grad-norm", "megatron-core")

    if not has_bug("uninitialized-grad-norm"):
        pytest.skip("upstream's own marks refuse theirs")
    assert on_ranks(work) == [5, 5]


def test_replayed_routes_reach_the_recompute_of_a_model_with_a_frozen_input():
    """Two fixes wrap `checkpoint`, and one of them looks into the function that it is given."""
    replaying = pytest.importorskip("megatron.core.transformer.moe.router_replay")
    replay, action = replaying.RouterReplay, replaying.RouterReplayAction

    def work():
        import_plugin()
        full = {"recompute_method": "uniform", "recompute_num_layers": 1}
        model = _model.build(moe_enable_routing_replay=True, recompute_granularity="full", **full)
        model.embedding.requires_grad_(False)
        replay.set_global_router_replay_action(action.REPLAY_FORWARD)
        replay.set_replay_data([torch.ones(8, 1).long()])
        losses = _model.run(model)
        replay.set_replay_data([torch.zeros(8, 1).long()])
        losses.sum().backward()
        experts = model.decoder.layers[0].mlp.experts.local_experts
        return [bool(each.linear_fc2.weight.grad.any()) for each in experts]

    assert on_ranks(work, 1) == [[False, True]]


def test_capacity_beside_a_trainers_own_routing(with_theirs):
    """verl replaces TopKRouter.routing, and calls the dropping under a name of its own."""
    from megatron.core.transformer.moe import moe_utils
    from megatron.core.transformer.moe.router import TopKRouter

    if "padding_mask" not in inspect.signature(TopKRouter.forward).parameters:
        pytest.skip("This router takes no padding mask.")

    def routing(self, logits, *args, **kwargs):
        probs, routes = moe_utils.topk_routing_with_score_function(logits.flatten(0, 1), 1, True)
        return moe_utils.apply_router_token_dropping(
            probs, routes, router_topk=1, capacity_factor=1
        )

    def work():
        with_theirs(lambda: setattr(TopKRouter, "routing", routing))
        return worker.run("padding-takes-capacity", "megatron-core")

    assert on_ranks(work, 1) == [4]
