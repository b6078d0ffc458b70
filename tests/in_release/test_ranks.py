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
from mcore_fixes.engine import ranks, reports
from mcore_fixes.verify import worker
from mcore_fixes.verify.reproducers import _common
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import p2p_communication

from .conftest import has_bug, import_plugin, needs_the_bug, on_ranks


def error_of(function, *args):
    try:
        function(*args)
    except RuntimeError as error:
        return str(error)
    return None


def test_fix_holds_in_a_full_compiled_graph_and_logs_once(warm_compiler):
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
    is_faulty = has_bug("reduce-noncontiguous")
    assert on_ranks(work) == [(right, right, is_faulty, is_faulty)] * 2


def test_compiled_exchange_of_messages_gains_no_graph_break(warm_compiler):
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
            tensor_parallel.layers.LinearWithFrozenWeight.backward = print
            ranks.__version__ = "0.0.1"
        return error_of(mcore_fixes.check_ranks), error_of(mcore_fixes.check_ranks, alone)

    (first, in_subgroup), (second, _) = on_ranks(work)
    assert first == second
    assert "mcore-fixes: 0.0.1 on rank 1" in first
    assert "disabled fixes: label-smoothing on rank 1" in first
    assert "frozen-weight-bias: failed on rank 1" in first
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
        tensor_parallel.layers.LinearWithFrozenWeight.backward = print
        return error_of(mcore_fixes.check_ranks), logged

    for error, logged in on_ranks(work):
        assert "frozen-weight-bias is not in force" in (error if strict else logged[0])
        assert bool(error) == bool(strict)


def test_check_ranks_on_the_fake_backend():
    def work():
        import_plugin()
        _common.start_fake_group(rank=5, size=64)
        return error_of(mcore_fixes.check_ranks)

    assert on_ranks(work, 1, backend=None) == [None]


@pytest.mark.parametrize("is_checked", ["", "1"])
def test_start_of_a_job(is_checked, capfd):
    def work():
        odd_one = "label-smoothing" * dist.get_rank()
        import_plugin(MCORE_FIXES_CHECK_RANKS=is_checked, MCORE_FIXES_DISABLE=odd_one)
        error = error_of(parallel_state.initialize_model_parallel)
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel()
        return error, [each["state"] for each in mcore_fixes.status().values()].count("applied")

    (error, in_force), (other_error, _) = on_ranks(work)
    assert error == other_error and bool(error) == bool(is_checked)
    assert not error or "label-smoothing on rank 1" in error
    [line] = [line for line in capfd.readouterr().err.splitlines() if "in force" in line]
    assert line.startswith(f"mcore-fixes {mcore_fixes.__version__} on megatron-core 0.")
    assert f": {in_force} fixes in force" in line


@needs_the_bug("mla-tp-gradients")
@pytest.mark.parametrize("ask", [mcore_fixes.status, reports.write])
def test_asking_on_one_rank_does_not_split_the_ranks(ask, tmp_path):
    def work():
        import_plugin(MCORE_FIXES_REPORT=str(tmp_path))
        first = worker.run("mla-tp-gradients", "megatron-core")
        finalize = sys.modules["megatron.core.distributed.finalize_model_grads"]
        finalize._allreduce_non_tensor_model_parallel_grads = print
        if dist.get_rank() == 0:
            ask()
        parallel_state.destroy_model_parallel()
        return first, worker.run("mla-tp-gradients", "megatron-core")

    assert on_ranks(work) == [(None, None), (1, 1)]
