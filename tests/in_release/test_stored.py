"""What a run has stored without the plugin serves one with it, and the reverse."""

import os
from argparse import Namespace
from types import SimpleNamespace

import numpy
import pytest
import torch

from mcore_fixes import recipe
from mcore_fixes.standins import training as training_on_cpu
from megatron.core import dist_checkpointing
from megatron.core.datasets import indexed_dataset
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.utils import Split
from tools.oracle import building, resuming, training
from tools.oracle.options import case_of

from .conftest import has_bug, import_plugin, on_ranks

both_ways = pytest.mark.parametrize("writes", [False, True], ids=["old files", "new files"])


def run(has_plugin, work, size=1):
    def on_a_rank():
        if has_plugin:
            import_plugin()
        return work()

    return on_ranks(on_a_rank, size)


@both_ways
@pytest.mark.parametrize("sharded", [False, True], ids=["plain", "distributed"])
def test_checkpoint(writes, sharded, tmp_path):
    """In one bucket, which is what the unfixed release can write."""
    case = case_of("dp").with_(
        num_layers=1, use_distributed_optimizer=sharded, resume_in_another_layout=True
    )

    def after_a_step(step, then):
        training_on_cpu.install()
        models, optimizer = building.build(case)
        training.forward_and_backward(case, models, optimizer, step)
        optimizer.step()
        then(case, models, optimizer, str(tmp_path))
        states = [(p, optimizer.optimizer.state[p]) for p in optimizer.get_parameters()]
        return [[p.tolist(), s["exp_avg"].tolist(), s["step"].item()] for p, s in states]

    saved = run(writes, lambda: after_a_step(0, resuming.save), 2)
    assert run(not writes, lambda: after_a_step(1, resuming.load), 2) == saved


def dataset_in(folder, tokens, pad):
    """Of one document, merged from an index of its own. It keeps its caches in the folder."""
    if not (folder / "text.idx").exists():
        part = indexed_dataset.IndexedDatasetBuilder(f"{folder}/part.bin")
        part.add_document(torch.tensor(tokens), [len(tokens)])
        part.finalize(f"{folder}/part.idx")
        whole = indexed_dataset.IndexedDatasetBuilder(f"{folder}/text.bin")
        whole.add_index(f"{folder}/part")
        whole.finalize(f"{folder}/text.idx")
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=4,
        tokenizer=SimpleNamespace(pad=pad, eod=9, unique_identifiers={}, vocab_size=10),
        path_to_cache=str(folder / "cache"),
        **dict.fromkeys(["reset_position_ids", "reset_attention_mask", "eod_mask_loss"], False),
    )
    text = indexed_dataset.IndexedDataset(f"{folder}/text")
    return GPTDataset(
        text, f"{folder}/text", numpy.zeros(1, numpy.int32), None, Split.train, config
    )


@both_ways
def test_index_and_its_caches(writes, tmp_path):
    def read():
        dataset = dataset_in(tmp_path, [1, 2, 3, 4, 5, 6, 7, 8, 9], pad=9)
        files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.*")}
        return [dataset[index]["tokens"].tolist() for index in range(len(dataset))], files

    [(samples, files)] = run(writes, read)
    assert sorted(samples) == [[1, 2, 3, 4], [5, 6, 7, 8]]
    assert any(path.suffix == ".npy" for path in files)
    assert run(not writes, read) == [(samples, files)]


def test_spawned_loader_worker_that_does_not_import_the_plugin(tmp_path):
    def read():
        os.environ["TORCH_CUDA_ARCH_LIST"] = "9.0"  # which 0.15 needs to import without a GPU
        datasets = []
        for pad, tokens in ((8, [1, 2, 3, 8, 8, 4, 5, 6, 7]), (9, [5, 6, 9, 7, 8])):
            (tmp_path / str(pad)).mkdir()
            datasets.append(dataset_in(tmp_path / str(pad), tokens, pad))
        order = [*numpy.argsort(datasets[0].shuffle_index), 2]
        loader = torch.utils.data.DataLoader(
            torch.utils.data.ConcatDataset(datasets),
            sampler=order,
            num_workers=1,
            multiprocessing_context="spawn",
        )
        return [(batch["tokens"][0].tolist(), batch["loss_mask"][0].tolist()) for batch in loader]

    assert run(True, read) == [
        [([1, 2, 3, 0], [1, 1, 0, 0]), ([0, 4, 5, 6], [1] * 4), ([5, 6, 9, 7], [1] * 4)]
    ]


def test_audit_reads_the_arguments_of_a_real_checkpoint(tmp_path):
    def save():
        arguments = Namespace(bf16=True, num_experts=8, params_dtype=torch.bfloat16)
        weight = dist_checkpointing.ShardedTensor.from_rank_offsets("weight", torch.ones(2))
        resuming.start_manager()
        dist_checkpointing.save({"args": arguments, "weight": weight}, str(tmp_path))

    run(False, save)
    [job] = recipe.read(tmp_path)
    assert job.settings.items() >= {"bf16": True, "num_experts": 8}.items()


@pytest.mark.parametrize(
    "optimizer", [{}, {"bf16": True}, {"use_distributed_optimizer": True}], ids=str
)
@pytest.mark.parametrize("saved_in, loaded_in", [("sp+etp1", "dp+etp1"), ("dp+etp1", "sp+etp1")])
def test_experts_gain_or_lose_their_own_optimizer(saved_in, loaded_in, optimizer, tmp_path):
    if not has_bug("expert-grad-group"):
        pytest.skip("upstream's own limit applies")

    def step_and(name, seed, then):
        training_on_cpu.install()
        case = case_of(name).with_(**optimizer, num_layers=1, resume_in_another_layout=True)
        models, chain = building.build(case)
        for step in range(seed):
            training.forward_and_backward(case, models, chain, step)
            chain.step()
        then(case, models, chain, str(tmp_path))
        states = [s for part in chain.chained_optimizers for s in part.optimizer.state.values()]
        return len(chain.chained_optimizers), {float(state["step"]) for state in states}

    [(saved_length, _), _] = run(True, lambda: step_and(saved_in, 2, resuming.save), 2)
    assert (
        run(True, lambda: step_and(loaded_in, 1, resuming.load), 2) == [(3 - saved_length, {2})] * 2
    )
