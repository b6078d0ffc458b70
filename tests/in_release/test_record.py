"""Recording inside a real release: the sketches, and what recording leaves untouched."""

import itertools
import os
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mcore_fixes.check import judge
from mcore_fixes.record import files, sketching
from mcore_fixes.record.sketching import Block, sketch
from mcore_fixes.standins import training as training_on_cpu
from megatron.core import tensor_parallel
from megatron.core.transformer import MegatronModule
from tools.oracle import building, layers, training
from tools.oracle.options import case_of

from .conftest import import_plugin, on_ranks


def random_tensor(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def sketch_of(tensor, offset=None):
    block = Block("weight", offset or [0] * tensor.dim(), tensor.shape)
    return sketch(block, tensor.reshape(-1)).buckets


@pytest.mark.parametrize("shape", [(300,), (6, 10), (300, 70), (4, 6, 10)])
def test_the_sketches_of_any_split_add_up_to_that_of_the_whole(shape, monkeypatch):
    whole = random_tensor(*shape)
    right = sketch_of(whole)
    monkeypatch.setattr(sketching, "MOST_VALUES", 100)
    monkeypatch.setattr(sketching, "MOST_COLUMNS", 7)
    monkeypatch.setattr(sketching, "MOST_ROWS", 270)
    for axis, size in enumerate(shape):
        offset = [size // 2 if each == axis else 0 for each in range(len(shape))]
        first, second = whole.chunk(2, axis)
        torch.testing.assert_close(sketch_of(first) + sketch_of(second, offset), right)
    block, ends = Block("weight", [0] * len(shape), shape), [0, 3, 5, 47, whole.numel()]
    ranges = [sketch(block, whole.view(-1)[a:b], start=a) for a, b in zip(ends, ends[1:])]
    torch.testing.assert_close(sum(each.buckets for each in ranges), right)
    assert sum(each.squares for each in ranges) == pytest.approx(whole.double().square().sum())


def test_rows_of_padding_change_no_sketch():
    rows = random_tensor(50, 8)
    torch.testing.assert_close(sketch_of(torch.cat([rows, torch.zeros(206, 8)])), sketch_of(rows))


@pytest.mark.parametrize("kind", ["random", "of rank one", "one value", "constant"])
def test_a_sketch_keeps_the_norm(kind):
    tensor = {
        "random": random_tensor(512, 512),
        "of rank one": random_tensor(512, 1) * random_tensor(1, 512),
        "one value": torch.eye(1, 512),
        "constant": torch.ones(512, 512),
    }[kind]
    for seed in range(20):
        found = sketch(Block(str(seed), [0, 0], tensor.shape), tensor.view(-1))
        assert 0.6 < found.buckets.norm() / tensor.norm() < 1.4


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.counts[str(operation)] += "c10d" in str(operation)
        return operation(*args, **(kwargs or {}))


def train(case, folder=None, steps="", before=None, **variables):
    """Each rank's weights, generator, collectives and warnings."""

    def work():
        training_on_cpu.install()
        logged = import_plugin(**variables)
        if folder:
            training.start_recording(folder, steps)
        if before:
            before()
        torch.manual_seed(1)
        with Collectives() as collectives:
            weights = training.train(case).weights
        return weights, torch.get_rng_state().tolist(), +collectives.counts, list(logged)

    return on_ranks(work, case.world_size)


@pytest.mark.parametrize("variables", [{}, {"MCORE_FIXES_DISABLE": "all"}], ids=["on", "off"])
def test_recording_changes_no_bit_and_adds_no_collective(tmp_path, variables):
    case = case_of("dp+ep+bf16+overlap-param").with_(hidden_dropout=0.1, num_layers=1)
    plain = train(case, **variables)
    assert plain[0][2] and train(case, tmp_path, **variables) == plain
    assert len(os.listdir(tmp_path)) == 4
    result = judge(tmp_path)
    assert (result.exit_status, result.not_checked) == (0, [])
    for path in tmp_path.iterdir():
        assert path.stat().st_size < 1100 * len(files.read(path)[0].shards) + 2000


@pytest.mark.parametrize("folder, steps, cause", [("file/run", "", "file"), ("run", "1;2", "1;2")])
def test_an_error_is_one_warning_and_the_job_goes_on(tmp_path, folder, steps, cause):
    (tmp_path / "file").touch()
    [(*plain, _)] = train(case_of(""))
    [(*recorded, [warning])] = train(case_of(""), tmp_path / folder, steps)
    assert recorded == plain
    assert "recording has stopped" in warning and cause in warning


def test_named_steps(tmp_path):
    train(case_of(""), tmp_path, steps="2")
    assert os.listdir(tmp_path) == ["model0-step2-rank0.record"]


def test_by_default_it_records_past_the_steps_that_fp16_skips(tmp_path):
    def take_more_steps():
        training.STEPS = 5

    case = case_of("fp16").with_(initial_loss_scale=2.0**18, hysteresis=1)
    train(case, tmp_path / "run", before=take_more_steps)
    result = judge(tmp_path / "run")
    assert (result.exit_status, result.not_checked) == (0, [])
    skipped = [files.read(path)[0].was_skipped for path in (tmp_path / "run").glob("*rank0*")]
    assert skipped.count(False) == 2 and any(skipped)


def test_two_models_in_one_process(tmp_path):
    def train_another_model():
        training.train(case_of("tp+moe+sp"))

    train(case_of("sp"), tmp_path, before=train_another_model)
    first, second = judge(tmp_path).remarks
    assert "model 0" in first and "model 1" in second and judge(tmp_path).exit_status == 0


class Adapted(MegatronModule):
    """LoRA around a column-parallel layer."""

    def __init__(self, layer):
        super().__init__(layer.config)
        options = {"config": layer.config, "bias": False, "init_method": torch.nn.init.normal_}
        self.layer = layer
        self.a = tensor_parallel.ColumnParallelLinear(16, 4, gather_output=True, **options)
        self.b = tensor_parallel.ColumnParallelLinear(4, layer.output_size, **options)

    def forward(self, x):
        output, bias = self.layer(x)
        return output + self.b(self.a(x)[0])[0], bias


def add_lora():
    def adapt(case, model):
        model.requires_grad_(False)
        for layer in model.decoder.layers:
            layer.mlp.linear_fc1 = Adapted(layer.mlp.linear_fc1)

    def seed(model, number):
        seed_weights(model, number)
        for layer in model.decoder.layers:
            layer.mlp.linear_fc1.b.weight.data.zero_()

    layers.change_as_a_trainer = adapt
    seed_weights, building.weights.seed = building.weights.seed, seed


def test_lora_on_frozen_weights(tmp_path):
    for name, steps in itertools.product(["tp", ""], ["", "1"]):
        train(case_of(name), tmp_path / f"{name}-{steps}", steps, before=add_lora)
    result = judge(tmp_path / "tp-", tmp_path / "-")
    assert (result.findings, result.cannot_judge, result.not_checked) == ([], [], [])
    assert len(result.distances) == 4  # at the first step only the second matrices have gradients
    first_step = judge(tmp_path / "tp-1", tmp_path / "-1")
    assert first_step.exit_status == 0
    assert [each.tensor.endswith(".a.weight") for each in first_step.not_checked] == [True] * 4


def test_a_model_under_fsdp_cannot_be_judged(tmp_path):
    def call_the_wrapper_fsdp():
        """Recording tells FSDP by its wrapper's name, and then reads nothing of its layout."""
        building.DistributedDataParallel.__name__ = "FullyShardedDataParallel"

    train(case_of(""), tmp_path, before=call_the_wrapper_fsdp)
    result = judge(tmp_path)
    assert result.exit_status == 2
    assert "FSDP is not supported" in result.cannot_judge[0]
