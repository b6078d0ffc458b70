"""Rounding reroutes all copies of a token alike, as in rows that begin with the same prompt."""

from types import SimpleNamespace

import pytest
import torch

from mcore_fixes.check import measuring
from mcore_fixes.check.assembling import BlockSketch
from mcore_fixes.check.noise import Noise
from mcore_fixes.record.files import FORWARD, ROUTING, SHARPNESSES
from mcore_fixes.record.tokens import ANGLES, TOTALS, Tokens, project

ONE_RANK = SimpleNamespace(tensor_model_parallel_size=1, context_parallel_size=1)
LENGTH, ROWS, EXPERTS, LAYERS = 128, 64, 8, 12


def sketch(vectors):
    tokens = Tokens(vectors, ONE_RANK, None, False)
    row = tokens.sketch(project(vectors), torch.ones(LENGTH * ROWS, dtype=torch.bool)).numpy()
    waves = row[TOTALS + ANGLES :].reshape(len(SHARPNESSES), -1)
    return BlockSketch(*row[:TOTALS], row[TOTALS : TOTALS + ANGLES], waves)


def judge_router(prompt, is_rerouted):
    """Of the last layer. All rows share their first `prompt` tokens."""
    torch.manual_seed(0)
    outputs = torch.randn(LAYERS, LENGTH, ROWS, 32)
    outputs[:, :prompt] = outputs[:, :prompt, :1]
    scores = outputs[-1, ..., :EXPERTS]
    routes = (scores >= scores.topk(2).values[..., 1:]).float()
    blocks = {(f"decoder.layers.{n}.mlp", FORWARD): sketch(o) for n, o in enumerate(outputs)}
    router = f"decoder.layers.{LAYERS - 1}.mlp", ROUTING
    sequences = float(Tokens(routes, ONE_RANK, None, False).sequences)
    run, reference = (
        SimpleNamespace(
            blocks={**blocks, router: sketch(each)},
            routed={router[0]: each.sum((0, 1))[None].numpy()},
            sequences=sequences,
        )
        for each in (torch.where(is_rerouted[..., None], routes.roll(1, -1), routes), routes)
    )
    repeats = measuring.measure_repeats(reference)
    assert repeats.copies == pytest.approx(1 + prompt / LENGTH * (ROWS - 1), rel=0.1)
    noise = Noise("bf16", False, False, repeats)
    return list(noise.judge(measuring.measure_blocks(run, reference), {}, topk=2))[-1]


@pytest.mark.parametrize("prompt", [1, 4, 64, LENGTH])
def test_one_token_of_the_prompt_that_goes_elsewhere_is_rounding(prompt):
    is_first = (torch.arange(LENGTH) == 0)[:, None].expand(-1, ROWS)
    assert not judge_router(prompt, is_first).departs


@pytest.mark.parametrize("prompt", [0, 4, 64, LENGTH])
def test_every_other_token_is_not(prompt):
    is_even = (torch.arange(LENGTH) % 2 == 0)[:, None].expand(-1, ROWS)
    found = judge_router(prompt, is_even)
    assert found.departs and found.distance == pytest.approx(0.5, abs=0.2)
