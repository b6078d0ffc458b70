"""The benchmark's hot paths: four variants of Megatron's functions take turns in one process.

Its argument is a source-patched copy of the megatron-core that it runs on.
"""

from __future__ import annotations

import inspect
import json
import random
import statistics
import sys
import time
import timeit
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Callable, Dict, Tuple

import wrapt

from mcore_fixes import layers, states

from . import small_gpt  # first, for its stand-in

# isort: split
import torch

from mcore_fixes.fixes.pipeline_shape import run as schedule_run
from megatron.core.pipeline_parallel import p2p_communication, schedules
from megatron.core.tensor_parallel import mappings
from megatron.core.transformer import TransformerConfig

HOT_MODULES = ("mappings", "p2p_communication", "schedules", "cross_entropy", "language_module")
Variant = Dict[Tuple[Any, str], Any]  # what to put under which name of which module or class


def make_variants(patched_tree: Path) -> dict[str, Variant]:
    variants: dict[str, Variant] = {
        name: {} for name in ("unpatched", "source-patched", "plugin", "FunctionWrapper")
    }
    twins: dict[str, Any] = {}
    for place, outcome in states.outcomes.items():
        if outcome.state == states.APPLIED and place.module.endswith(HOT_MODULES):
            module = sys.modules[place.module]
            holder, name, value = states.find(module, place)
            if place.module not in twins:
                twins[place.module] = patched_twin(module, patched_tree)
            twin_holder, _, twin = states.find(twins[place.module], place)
            for added in vars(twin_holder).keys() - vars(holder).keys():
                setattr(holder, added, vars(twin_holder)[added])
            ours = states.unbound(value)
            theirs = ours
            while layers.is_ours(theirs):
                theirs = theirs.__wrapped__
            functions = theirs, states.unbound(twin), ours, as_function_wrapper(ours)
            for variant, function in zip(variants.values(), functions):
                variant[holder, name] = function if value is ours else staticmethod(function)
    vars(twins[schedules.__name__])["P2PCommunicator"] = p2p_communication.P2PCommunicator
    return variants


def patched_twin(module: Any, patched_tree: Path) -> Any:
    twin = type(module)(module.__name__)
    twin.__package__ = module.__package__
    exec(
        patched_tree.joinpath(*module.__name__.split(".")).with_suffix(".py").read_text(),
        vars(twin),
    )
    return twin


def as_function_wrapper(ours: Any) -> Any:
    if ours.__name__ == "_reduce":  # its fast path written for wrapt, with no call of ours added

        def fast_path(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
            return (wrapped if args[0].is_contiguous() else ours)(*args, **kwargs)

        return wrapt.FunctionWrapper(inspect.unwrap(ours), fast_path)
    return wrapt.FunctionWrapper(ours, lambda wrapped, _, args, kwargs: wrapped(*args, **kwargs))


def take_turns(variants: dict[str, Variant], rounds: int, once: Callable[[], float]) -> Any:
    times: dict[str, list[float]] = {name: [] for name in variants}
    for number in range(rounds):
        for name in random.Random(number).sample(list(variants), len(variants)):
            for (holder, attribute), value in variants[name].items():
                setattr(holder, attribute, value)
            times[name].append(once())
    return times


def added_nanoseconds(variants: dict[str, Variant], call: Callable[[], Any]) -> dict[str, str]:
    times = take_turns(variants, 200, lambda: timeit.timeit(call, number=1000) * 1e6)
    best = {name: min(values) for name, values in times.items()}
    return {name: f"{value - best['unpatched']:+.0f} ns" for name, value in best.items()}


def reduce_call(variants: dict[str, Variant]) -> dict[str, str]:
    tensor, group = torch.ones(4, 4), SimpleNamespace(size=lambda: 1)
    return added_nanoseconds(variants, lambda: mappings._reduce(tensor, group))


def pipeline_message(variants: dict[str, Variant]) -> dict[str, str]:
    """One send of the interleaved schedule, with nothing on the wire to drown the difference."""
    torch.distributed.P2POp = lambda *args: None
    torch.distributed.batch_isend_irecv = lambda operations: []
    communicator = object.__new__(p2p_communication.P2PCommunicator)
    config = TransformerConfig(num_layers=1, hidden_size=4, num_attention_heads=1)
    config.pipeline_dtype = torch.float32
    vars(communicator).update(config=config, pp_group=None, prev_rank=0, next_rank=0)
    schedule_run.checking = schedule_run.interleaved = True
    tensor, shape = torch.ones(2, 2, 4), [2, 2, 4]
    return added_nanoseconds(
        variants,
        lambda: communicator._communicate(
            tensor_send_next=tensor,
            tensor_send_prev=None,
            recv_prev=False,
            recv_next=False,
            tensor_shape=shape,
        ),
    )


def gpt_step(variants: dict[str, Variant]) -> dict[str, str]:
    _, step = small_gpt.build()

    def once() -> float:
        torch.distributed.barrier()
        start = time.perf_counter()
        step()
        torch.distributed.barrier()
        return time.perf_counter() - start

    times = take_turns({**variants, "source-patched again": variants["source-patched"]}, 200, once)
    limit = times.pop("source-patched")
    figures = {"source-patched": f"{1e3 * statistics.median(limit):.0f} ms"}
    for name, values in times.items():
        ratios = [value / base for value, base in zip(values, limit)]
        error = 2 * statistics.stdev(ratios) / len(ratios) ** 0.5
        figures[name] = f"{statistics.geometric_mean(ratios):.3f} +- {error:.3f}"
    return figures


if __name__ == "__main__":
    all_variants = make_variants(Path(sys.argv[1]))
    kind, steps = small_gpt.on_four_ranks(lambda: gpt_step(all_variants))[0]
    report = {
        "a GPT step": steps if kind == "value" else sys.exit(steps),
        "a _reduce call": reduce_call(all_variants),
        "a pipeline message": pipeline_message(all_variants),
    }
    print(json.dumps(report))
