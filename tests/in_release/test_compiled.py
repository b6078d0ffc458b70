"""Each fix that sits in a forward pass, with the code around it under torch.compile."""

import importlib

import pytest
import torch

import mcore_fixes
from mcore_fixes.engine import registry
from mcore_fixes.verify import worker
from mcore_fixes.verify.reproducers._common import on_device
from mcore_fixes.verify.reproducers.moe import _router
from megatron.core import parallel_state
from megatron.core.transformer.moe.router import TopKRouter

from .conftest import has_bug, import_plugin, needs_the_bug, on_ranks

ROUTER = "transformer.moe.router:TopKRouter.forward"
MTP = "transformer.multi_token_prediction"
MTP_LOSS = f"{MTP}:process_mtp_loss", "models.gpt.gpt_model:GPTModel._postprocess"
# By fix: the function to compile. Of several, the first that the release has.
CALLERS = {
    "aux-loss-scale": [ROUTER],
    "global-aux-loss": [ROUTER],
    "expert-bias-counts": [ROUTER],
    "mla-tp-gradients": [
        "transformer.multi_latent_attention:MLASelfAttention.get_query_key_value_tensors"
    ],
    "mtp-cp-loss": MTP_LOSS,
    "empty-microbatch": MTP_LOSS,
    "mtp-packed-targets": [f"{MTP}:roll_tensor"],
    "gathered-logits-loss": [
        "models.common.language_module.language_module:LanguageModule.compute_language_model_loss"
    ],
    "label-smoothing": ["tensor_parallel:vocab_parallel_cross_entropy"],
    "frozen-weight-bias": ["tensor_parallel.layers:ColumnParallelLinear.forward"],
    "frozen-input-recompute": ["transformer.transformer_block:TransformerBlock.forward"],
}


@pytest.fixture(autouse=True)
def no_inductor(monkeypatch, warm_compiler):
    """Megatron's own fused functions would be compiled to C++."""
    monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")  # a plain constant
    # Upstream changes the expert bias's dtype here, which cannot be traced.
    name = "_maintain_float32_expert_bias"
    monkeypatch.setattr(TopKRouter, name, torch.compiler.disable(getattr(TopKRouter, name)))
    with torch.compiler.set_stance(force_backend="aot_eager"):
        yield


def compile_first_of(places):
    """Returns a list that gets an entry for each call."""
    for place in places:
        module, _, name = place.partition(":")
        holder = importlib.import_module(f"megatron.core.{module}")
        class_name, _, name = name.rpartition(".")
        holder = getattr(holder, class_name) if class_name else holder
        if hasattr(holder, name):
            break
    compiled, calls = torch.compile(getattr(holder, name)), []

    def counted(*args, **kwargs):
        calls.append(name)
        return compiled(*args, **kwargs)

    setattr(holder, name, counted)
    return calls


@pytest.mark.parametrize("fix_id", [each for each in CALLERS if has_bug(each)])
def test_cures_when_compiled(fix_id):
    reproducer = worker.reproducer(fix_id)

    def work():
        import_plugin()
        calls = compile_first_of(CALLERS[fix_id])
        seen = reproducer.run()
        assert calls and mcore_fixes.status()[fix_id]["state"] == "applied"
        assert all("cannot count" in note.text for note in registry.records[fix_id].notes)
        return seen

    seen = [each for each in on_ranks(work, reproducer.RANKS) if each is not None]
    assert seen and all(each == reproducer.RIGHT for each in seen)


@needs_the_bug("global-aux-loss")
def test_the_global_loss_keeps_its_strength_over_microbatches():
    def work():
        import_plugin()
        parallel_state.initialize_model_parallel()
        options = {"moe_router_load_balancing_type": "global_aux_loss", "moe_aux_loss_coeff": 1.0}
        router, found = _router.make(**options), []
        router.compile()
        for _ in range(3):
            router.zero_grad()
            found.append(_router.relative_gradient(router, on_device([[[1, 0]]] * 4)).item())
        return found

    assert on_ranks(work, 1) == [pytest.approx([1, 1, 1])]


@needs_the_bug("global-aux-loss")
@pytest.mark.beyond_ci
def test_counters_of_a_router_that_the_trainer_has_cast():
    def work():
        import_plugin()
        parallel_state.initialize_model_parallel()
        router = _router.make(
            moe_router_load_balancing_type="global_aux_loss", moe_aux_loss_coeff=1.0
        )
        torch.compile(router.bfloat16())(on_device([[[1, 0]]] * 257).bfloat16())
        return router.global_tokens_per_expert.tolist()

    assert on_ranks(work, 1) == [[257, 0]]


@needs_the_bug("aux-loss-scale")
@pytest.mark.parametrize("kind", ["aux_loss", "seq_aux_loss"])
@pytest.mark.beyond_ci
def test_compiled_router_over_steps_of_other_sizes(kind):
    """The second size makes the shapes dynamic, and the third step reuses that graph."""

    def work():
        import_plugin()
        parallel_state.initialize_model_parallel(2)
        router = _router.make(
            moe_router_load_balancing_type=kind,
            moe_aux_loss_coeff=1.0,
            calculate_per_token_loss=True,
        )
        router.compile()
        found = []
        for length, batch in ((2, 2), (3, 3), (4, 3)):
            router.zero_grad()
            strength = _router.relative_gradient(router, on_device([1, 0]).repeat(length, batch, 1))
            found.append(strength.item() / (length * batch))
        return found

    assert on_ranks(work) == [pytest.approx([1, 1, 1])] * 2


@needs_the_bug("aux-loss-scale")
@pytest.mark.parametrize(
    "tp", [pytest.param(1, marks=pytest.mark.beyond_ci), 2], ids=["right", "with the bug"]
)
def test_router_gains_no_graph_break(tp):
    def count_graphs(has_plugin):
        if has_plugin:
            import_plugin()
        parallel_state.initialize_model_parallel(tp)
        router = _router.make(
            moe_aux_loss_coeff=1.0, moe_z_loss_coeff=1.0, calculate_per_token_loss=True
        )
        tokens = on_device([1, 0]).repeat(4, 1, 1)
        _router.relative_gradient(router, tokens)  # which sets the scale, as any first step does
        with torch.compiler.set_stance("default"):
            return torch._dynamo.explain(router)(tokens).graph_count

    without = on_ranks(lambda: count_graphs(False), tp)
    assert on_ranks(lambda: count_graphs(True), tp) == without
