"""Recording inside a real release: the sketches, and what recording leaves untouched."""

import itertools
import os
import pickle
import tarfile
from argparse import Namespace
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mcore_fixes.check import judge, reading
from mcore_fixes.check.runs import Run
from mcore_fixes.engine import hooks
from mcore_fixes.record import context, files, recorder, same_start, sketching
from mcore_fixes.record.sketching import Block, Values, sketch_all
from mcore_fixes.standins import training as training_on_cpu
from megatron.core import dist_checkpointing, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.transformer import MegatronModule
from tools.oracle import building, layers, training
from tools.oracle.options import case_of

from .conftest import import_plugin, on_ranks

CPU = torch.device("cpu")


def random_tensor(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def sketch_of(tensor, offset=None, name="weight"):
    block = Block(name, offset or [0] * tensor.dim(), tensor.shape)
    return sketch_all([Values(block, tensor.contiguous())], CPU).buckets[0]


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
    ranges = [Values(block, whole.view(-1)[a:b], start=a) for a, b in zip(ends, ends[1:])]
    buckets, squares = sketch_all(ranges, CPU)
    torch.testing.assert_close(buckets.sum(0), right)
    assert squares.sum() == pytest.approx(whole.double().square().sum())


@pytest.mark.parametrize("shape", [(6, 10), (300, 7)])
def test_a_batch_gives_each_tensor_its_own_sketch(shape):
    tensors = dict(zip("abc", random_tensor(3, *shape)))
    together = sketch_all([Values(Block(n, [0, 0], shape), t) for n, t in tensors.items()], CPU)
    alone = torch.stack([sketch_of(tensor, name=name) for name, tensor in tensors.items()])
    torch.testing.assert_close(together.buckets, alone)
    right = torch.stack(list(tensors.values())).double().square().sum((1, 2))
    torch.testing.assert_close(together.squares, right)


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
        assert 0.6 < sketch_of(tensor, name=str(seed)).norm() / tensor.norm() < 1.4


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
        header, shards, _ = files.read(path)
        assert path.stat().st_size < 1100 * len(shards) + 3000 * len(header.blocks) + 3000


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


def test_every_n_steps_keeps_the_last_few_and_other_steps_have_no_hooks(tmp_path):
    def take_more_steps():
        training.STEPS, recorder.PERIODIC_STEPS_KEPT = 13, 2
        forward = training.forward_and_backward

        def checked(case, models, optimizer, step):
            forward(case, models, optimizer, step)
            has_hooks = any(each._forward_hooks for each in models[0].modules())
            assert has_hooks == (step + 1 in (1, 3, 6, 9, 12))

        training.forward_and_backward = checked

    train(case_of("").with_(num_layers=1), tmp_path, "1, every 3", before=take_more_steps)
    assert sorted(os.listdir(tmp_path)) == sorted(files.name_of(0, n, 0) for n in (1, 9, 12))


def test_a_step_has_the_number_of_the_trainers_log(tmp_path):
    """Adam's count is lower after skipped steps, and is 0 after --no-load-optim."""

    def step_as_megatron_lm():
        scope = {"__name__": "megatron.training.training", "take": training._take_step}
        exec("def train_step(args, *rest): take(*rest)", scope)
        training._take_step = lambda *rest: scope["train_step"](
            Namespace(curr_iteration=70 + rest[-1]), *rest
        )

    train(case_of(""), tmp_path, before=step_as_megatron_lm)
    assert sorted(os.listdir(tmp_path)) == [files.name_of(0, n, 0) for n in (71, 72)]


def test_ranks_share_an_attempt_and_jobs_do_not(tmp_path):
    attempts = []
    for name in "ab":
        train(case_of("dp").with_(num_layers=1), tmp_path / name, "1", SLURM_JOB_ID="77")
        headers = [files.read(path).header for path in (tmp_path / name).iterdir()]
        [attempt] = {(each.job, each.attempt) for each in headers}
        attempts.append(attempt)
    assert attempts[0][0] == attempts[1][0] == "77" and attempts[0] != attempts[1]
    assert judge(tmp_path / "a", tmp_path / "b").exit_status == 0
    (tmp_path / "b" / files.name_of(0, 1, 1)).replace(tmp_path / "a" / files.name_of(0, 1, 1))
    assert "another attempt" in judge(tmp_path / "a").cannot_judge[0]


def compare(folder, case, reference, before=None, **variables):
    train(case, folder / "run", before=before, **variables)
    train(reference, folder / "reference", before=before, **variables)
    return judge(folder / "run", folder / "reference")


@pytest.mark.beyond_ci
def test_padding_counts_on_no_stage(tmp_path):
    """Another pad token, and other microbatches."""
    run = case_of("sp+pp+recompute").with_(padding=(0, 3))
    result = compare(tmp_path, run, run.on_one_rank().with_(padding=(5, 3)))
    assert (result.exit_status, result.not_checked) == (0, [])
    assert len(result.blocks) == 20 and max(each.distance for each in result.blocks) < 1e-4


@pytest.mark.beyond_ci
def test_sequences_may_be_dealt_out_in_any_way(tmp_path):
    def deal_backwards():
        batches = training.batches

        def backwards(case, step):
            whole = [torch.cat(each).flip(0) for each in zip(*batches(case, step))]
            return zip(*(each.chunk(8) for each in whole))

        training.batches = lambda case, step: backwards(case_of(""), step)

    train(case_of("dp").with_(num_microbatches=2), tmp_path / "reference")
    reversed_ = case_of("").with_(micro_batch_size=1, num_microbatches=8)
    train(reversed_, tmp_path / "run", before=deal_backwards)
    result = judge(tmp_path / "run", tmp_path / "reference")
    assert (result.exit_status, result.not_checked) == (0, [])


@pytest.mark.parametrize("name", ["sp+moe+recompute", "pp+dp+moe"])
@pytest.mark.beyond_ci
def test_each_sequence_counts_once(tmp_path, name):
    case = case_of(name).with_(num_layers=2)
    train(case, tmp_path, "1")
    step = Run(tmp_path, 0, reading.find_steps(tmp_path)[0], print).assemble(1)
    assert step.sequences == case.data_parallel_size * case.num_microbatches * case.micro_batch_size


def test_other_tokens_are_another_batch_and_no_finding(tmp_path):
    result = compare(tmp_path, case_of("").with_(padding=(0, 3)), case_of(""))
    assert not result.findings and "different batches" in result.cannot_judge[0]


def test_a_new_run_against_a_reference_of_format_1(tmp_path):
    with tarfile.open(
        Path(__file__).parents[1] / "plugin/stored/records-format-1.tar.xz"
    ) as stored:
        stored.extractall(tmp_path, filter="data")
    for name, status in [("tp", 0), ("tp+times-1.1", 1)]:
        train(case_of(name).with_(num_layers=1), tmp_path / name / "new")
        result = judge(tmp_path / name / "new", tmp_path / "tp+times-1.1" / "reference")
        assert result.exit_status == status
        assert "0.3 wrote" in " ".join(each.reason for each in result.not_checked)


def test_the_digest_of_the_generators_has_megatrons_tracker():
    def work():
        digests = {context.digest_rng()}
        tensor_parallel.get_cuda_rng_tracker().set_states({"dropout": torch.ones(4).byte()})
        assert context.digest_rng() not in digests

    on_ranks(work, 1)


@pytest.mark.parametrize("override, precision", [("", "tf32"), ("0", "fp32")])
def test_tf32_and_its_override(tmp_path, override, precision):
    train(case_of("").with_(tf32=True, num_layers=1), tmp_path, "1", NVIDIA_TF32_OVERRIDE=override)
    assert files.read(tmp_path / files.name_of(0, 1, 0)).header.precision == precision


def test_an_optimizer_in_a_cuda_graph_says_why_nothing_is_recorded(tmp_path):
    def capture():
        torch.cuda.is_current_stream_capturing = lambda: True

    [(*_, [warning])] = train(case_of(""), tmp_path, before=capture)
    assert "--optimizer-cuda-graph" in warning and not os.listdir(tmp_path)


@pytest.mark.beyond_ci
def test_by_default_it_records_past_the_steps_that_fp16_skips(tmp_path):
    def take_more_steps():
        training.STEPS = 5

    case = case_of("fp16").with_(initial_loss_scale=2.0**18, hysteresis=1)
    train(case, tmp_path / "run", before=take_more_steps)
    result = judge(tmp_path / "run")
    assert (result.exit_status, result.not_checked) == (0, [])
    skipped = [files.read(path).header.was_skipped for path in (tmp_path / "run").glob("*rank0*")]
    assert skipped.count(False) == 2 and any(skipped)


@pytest.mark.beyond_ci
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
        self.lora_a = tensor_parallel.ColumnParallelLinear(16, 4, gather_output=True, **options)
        self.lora_b = tensor_parallel.ColumnParallelLinear(4, layer.output_size, **options)

    def forward(self, x):
        output, bias = self.layer(x)
        return output + self.lora_b(self.lora_a(x)[0])[0], bias


BEFORE_ALL_ADAPTERS = "decoder.layers.0.self_attention"  # so no gradient reaches it


def add_lora():
    def adapt(case, model):
        model.requires_grad_(False)
        for layer in model.decoder.layers:
            layer.mlp.linear_fc1 = Adapted(layer.mlp.linear_fc1)

    def seed(model, number):
        seed_weights(model, number)
        for layer in model.decoder.layers:
            layer.mlp.linear_fc1.lora_b.weight.data.zero_()

    layers.change_as_a_trainer = adapt
    seed_weights, building.weights.seed = building.weights.seed, seed


@pytest.mark.beyond_ci
def test_lora_on_frozen_weights(tmp_path):
    for name, steps in itertools.product(["tp", ""], ["", "1"]):
        train(case_of(name), tmp_path / f"{name}-{steps}", steps, before=add_lora)
    result = judge(tmp_path / "tp-", tmp_path / "-")
    assert (result.findings, result.cannot_judge) == ([], [])
    assert [each.tensor for each in result.not_checked] == [BEFORE_ALL_ADAPTERS]
    assert len(result.distances) == 4  # at the first step only the second matrices have gradients
    first_step = judge(tmp_path / "tp-1", tmp_path / "-1")
    assert first_step.exit_status == 0
    unchecked = {each.tensor for each in first_step.not_checked} - {BEFORE_ALL_ADAPTERS}
    assert [name.endswith(".lora_a.weight") for name in unchecked] == [True] * 4


def test_an_adapter_that_all_experts_share_counts_once_in_the_norm(tmp_path):
    """Megatron-Bridge 0.8 saves it once for each of a rank's experts."""

    def describe_it_twice():
        def twice(key, tensor, replica_id, flattened_range):
            shard = partial(ShardedTensor.from_rank_offsets, key, tensor, prepend_axis_num=1)
            return [shard((0, expert, 2)) for expert in (0, 1)]

        def adapt(case, model):
            norm = model.decoder.final_layernorm
            norm.sharded_state_dict = lambda prefix, *args, **kwargs: {
                name: ShardedTensorFactory(f"mlp.experts.experts.{name}", each, twice, sum)
                for name, each in norm.named_parameters()
            }

        layers.change_as_a_trainer, building.weights.seed = adapt, lambda *unused: None

    train(case_of(""), tmp_path, before=describe_it_twice)
    result = judge(tmp_path)
    assert (result.exit_status, result.not_checked) == (0, [])
    assert "mlp.experts.0.weight" in str(files.read(tmp_path / files.name_of(0, 1, 0)).shards)


@pytest.mark.parametrize("name", ["dp+fsdp+swiglu", "dp+zero1+bf16", "dp+fsdp2+swiglu"])
def test_fsdp(tmp_path, name):
    def mend_fsdp2():
        """From 0.16 finalize_model_grads passes it an argument that it does not take."""
        building.TorchFullyShardedDataParallel.finish_grad_sync = lambda self, **unused: None

    case = case_of(name).with_(num_layers=2)
    result = compare(tmp_path, case, case.on_one_rank(), before=mend_fsdp2)
    assert (result.exit_status, result.not_checked) == (0, []), result
    assert result.blocks and len(result.distances) > 20


def start_alike():
    """As the variable would have done, had it been set when the plugin was imported."""
    hooks.install([], same_start.start())
    torch.manual_seed(torch.distributed.get_world_size())


def test_one_variable_makes_two_runs_from_scratch_comparable(tmp_path):
    run = case_of("sp+pp+swiglu").with_(hidden_dropout=0.1, attention_dropout=0.1)
    result = compare(tmp_path, run, run.on_one_rank(), start_alike, MCORE_FIXES_COMPARABLE="1")
    assert (result.exit_status, result.not_checked) == (0, [])


@pytest.mark.beyond_ci
def test_that_variable_draws_an_adapter_anew_and_keeps_what_was_loaded(tmp_path):
    def load_and_adapt():
        def adapt(case, model):
            building.weights.seed(model, 0)  # as loading a checkpoint would
            loaded.append(model.decoder.layers[0].mlp.linear_fc2.weight)
            loaded.append(loaded[0].clone())
            model.requires_grad_(False)
            for layer in model.decoder.layers:
                layer.mlp.linear_fc1 = Adapted(layer.mlp.linear_fc1)
                layer.mlp.linear_fc1.lora_b.weight.data.zero_()

        def take_step(*arguments):
            assert torch.equal(*loaded)
            step(*arguments)

        loaded, step = [], training._take_step
        layers.change_as_a_trainer, training._take_step = adapt, take_step
        start_alike()

    result = compare(
        tmp_path, case_of("tp"), case_of(""), load_and_adapt, MCORE_FIXES_COMPARABLE="1"
    )
    assert result.exit_status == 0
    assert [each.tensor for each in result.not_checked] == [BEFORE_ALL_ADAPTERS]


def test_under_that_variable_nothing_can_be_saved(tmp_path):
    import safetensors.torch
    import torch.distributed.checkpoint as dcp

    real = tmp_path / "checkpoint"
    real.write_text("weeks of training")

    def work():
        start_alike()
        state = {"weight": torch.ones(2)}
        for save in (
            lambda: torch.save(state, real),
            lambda: dist_checkpointing.save(state, str(tmp_path)),
            lambda: dcp.save(state, checkpoint_id=tmp_path),
            lambda: dcp.async_save(state, checkpoint_id=tmp_path),
            lambda: safetensors.torch.save_file(state, real),
        ):
            with pytest.raises(RuntimeError, match="may not save"):
                save()
        assert pickle.loads(pickle.dumps(state))["weight"].sum() == 2

    on_ranks(work, 1)
    assert os.listdir(tmp_path) == [real.name] and real.read_text() == "weeks of training"
