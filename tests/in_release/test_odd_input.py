"""What a wrapper does not understand gets upstream's own answer, whatever that is."""

import inspect
import sys
from argparse import Namespace

import pytest
import torch

from mcore_fixes.engine import registry, unwrapping, wrapping
from mcore_fixes.fix import NotNeeded, Releases
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig

from .conftest import CASES, has_bug, import_plugin, on_ranks

PLACES = [
    (target, place)
    for fix, project in CASES
    for target in fix.targets_for(project)
    for place in target.locations
    if place.module in sys.modules
    and unwrapping.find_slot(sys.modules[place.module], place).function
]


class Hostile:
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        raise OSError(f"looked at {name}")


def odd_values():
    loop = {}
    loop["itself"] = loop
    odd = [None, 3, "text", [], [None], {"a": Namespace(device_mesh=None)}, loop, Hostile()]
    return [*odd, Namespace(), torch.zeros(()), torch.eye(2).to_sparse()]


def test_every_wrapper_passes_odd_arguments_through():
    """Upstream's function is a recorder here, since only what reaches it is in question."""

    def work():
        import_plugin()
        for target, place in PLACES:
            calls, odd = [], None

            def recorder(*args, **kwargs):
                calls.append((args, kwargs))  # noqa: B023
                return odd  # noqa: B023

            recorder.__signature__ = inspect.Signature(
                inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD)
                for name in place.positional
            )
            slot = unwrapping.find_slot(sys.modules[place.module], place)
            if not unwrapping.is_our_wrapper(slot.function):
                continue
            try:
                wrapper = wrapping.make_wrapper(target, recorder, slot.attribute)
            except NotNeeded:  # the wrapper that is there is another fix's
                continue
            calls.clear()  # of a probe
            for odd in odd_values():
                args = (odd,) * max(len(place.positional), 1)
                kwargs = dict.fromkeys([*place.keywords, "unknown"], odd)
                returned = wrapper(*args, **kwargs)
                passed, passed_by_name = calls.pop()
                assert returned is odd or place.name.endswith("__init__"), (str(place), odd)
                assert len(passed) == len(args) and passed_by_name.keys() == kwargs.keys()
                assert all(each is odd for each in (*passed, *passed_by_name.values())), (
                    str(place),
                    odd,
                )
                assert not calls, (str(place), odd)

    on_ranks(work, 1)


@pytest.mark.skipif(
    "group" in tensor_parallel.mappings._reduce.__code__.co_varnames[:2],
    reason="from 0.13 the caller passes the group",
)
def test_converter_that_sets_sizes_and_makes_no_group():
    def work():
        logged = import_plugin()
        parallel_state.set_tensor_model_parallel_world_size(1)
        tensor = torch.ones(2, 3).t()
        return tensor_parallel.mappings._reduce(tensor) is tensor, logged

    assert on_ranks(work, 1, backend=None) == [(True, [])]


def expert_layer():
    sizes = {"num_layers": 1, "hidden_size": 2, "num_attention_heads": 2}
    config = TransformerConfig(**sizes, use_cpu_initialization=True)
    options = {"config": config, "init_method": torch.nn.init.ones_, "is_expert": True}
    return tensor_parallel.ColumnParallelLinear(2, 2, **options)


def test_expert_layer_in_a_converter():
    def work():
        logged = import_plugin()
        for kind in ("tensor_model_parallel", "expert_tensor_parallel"):
            getattr(parallel_state, f"set_{kind}_world_size", id)(1)
            getattr(parallel_state, f"set_{kind}_rank", id)(0)
        return expert_layer().weight.allreduce, logged

    assert on_ranks(work, 1, backend=None) == [(True, [])]


@pytest.mark.skipif(has_bug("expert-grad-group"), reason="the layers themselves need that group")
def test_release_without_expert_tensor_parallelism():
    """Up to 0.9, and in checkouts such as 0.10.0rc0 whose number makes us wrap their layers."""

    def work():
        registry.fixes()["expert-grad-group"].affected["megatron-core"] = Releases("0.1")
        logged = import_plugin()
        parallel_state.initialize_model_parallel()
        assert unwrapping.is_our_wrapper(tensor_parallel.ColumnParallelLinear.__init__)
        return expert_layer().weight.allreduce, logged

    assert on_ranks(work, 1) == [(True, [])]
