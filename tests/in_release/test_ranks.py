"""`check_ranks`, and the plugin under torch.compile."""

import inspect
import pickle
import shutil
import sys

import pytest
import torch
import torch.distributed as dist

import mcore_fixes
from mcore_fixes import projects
from mcore_fixes.verify.reproducers import _common
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import p2p_communication

from .conftest import has_fault, import_plugin, on_ranks


def error_of(function, *args):
    try:
        function(*args)
    except RuntimeError as error:
        return str(error)
    return None


def test_fix_holds_in_a_full_compiled_graph_and_logs_once():
    def work():
        logged = import_plugin()
        reduce = tensor_parallel.mappings._reduce
        assert pickle.loads(pickle.dumps(reduce)) is reduce
        group = [dist.group.WORLD] * ("group" in inspect.signature(reduce).parameters)
        parallel_state.initialize_model_parallel(2)
        function = torch.compile(
            lambda x: reduce(x.t(), *group), fullgraph=True, backend="aot_eager"
        )
        values = torch.tensor([[1, 2], [3, 4]]) * 10 ** dist.get_rank()
        results = function(values).tolist(), function(values).tolist()
        assert all(line.endswith(f"[rank {dist.get_rank()}]") for line in logged)
        return *results, len(logged), mcore_fixes.status()["reduce-noncontiguous"]["hits"]

    right = [[11, 33], [22, 44]]
    is_faulty = has_fault("reduce-noncontiguous")
    assert on_ranks(work) == [(right, right, is_faulty, is_faulty)] * 2


def test_compiled_exchange_of_messages_gains_no_graph_break():
    def exchange(tensor):
        received, peer = torch.zeros_like(tensor), 1 - dist.get_rank()
        pair = [dist.P2POp(dist.isend, tensor, peer), dist.P2POp(dist.irecv, received, peer)]
        for handle in dist.batch_isend_irecv(pair):
            handle.wait()
        return received + 1

    def graphs(plugin):
        if plugin:
            import_plugin()
        return torch._dynamo.explain(exchange)(torch.ones(2)).graph_count

    assert on_ranks(lambda: graphs(True)) == on_ranks(lambda: graphs(False))


def test_waiting_against_applied_is_no_difference():
    def work():
        import_plugin()
        if dist.get_rank():  # as on a stage that has not imported the module
            del sys.modules[p2p_communication.__name__]
        return mcore_fixes.status()["pipeline-dtype"]["state"], error_of(mcore_fixes.check_ranks)

    assert on_ranks(work) == [("applied", None), ("waiting", None)]


def test_every_rank_raises_the_same_error():
    def work():
        import_plugin(MCORE_FIXES_DISABLE="label-smoothing" * dist.get_rank())
        alone, _ = dist.new_subgroups(1)
        if dist.get_rank():
            tensor_parallel.mappings._reduce = print
            mcore_fixes.__version__ = "0.0.1"
        return error_of(mcore_fixes.check_ranks), error_of(mcore_fixes.check_ranks, alone)

    (first, in_subgroup), (second, _) = on_ranks(work)
    assert first == second
    assert "mcore-fixes: 0.0.1 on rank 1" in first
    assert "disabled fixes: label-smoothing on rank 1" in first
    assert "reduce-noncontiguous: failed on rank 1" in first
    assert in_subgroup is None


def test_rank_whose_source_is_patched(tmp_path):
    folder = shutil.copytree(projects.folder("megatron-core"), tmp_path / "megatron/core")
    with open(folder / "tensor_parallel/cross_entropy.py", "a") as file:
        file.write("# patched\n")

    def work():
        import_plugin()
        if dist.get_rank():
            sys.modules["megatron.core"].__spec__.origin = str(folder / "__init__.py")
        return error_of(mcore_fixes.check_ranks)

    first, second = on_ranks(work)
    assert first == second and first.count("source of") == 1
    assert "cross_entropy: " in first and "on rank 1" in first


@pytest.mark.parametrize("strict", ["", "1"])
def test_failure_that_all_ranks_share(strict):
    def work():
        logged = import_plugin(MCORE_FIXES_STRICT=strict)
        tensor_parallel.mappings._reduce = print
        return error_of(mcore_fixes.check_ranks), logged

    for error, logged in on_ranks(work):
        assert "reduce-noncontiguous is not in force" in (error if strict else logged[0])
        assert bool(error) == bool(strict)


def test_check_ranks_on_the_fake_backend():
    def work():
        import_plugin()
        _common.start_fake_group(rank=5, size=64)
        return error_of(mcore_fixes.check_ranks)

    assert on_ranks(work, 1, backend=None) == [None]
