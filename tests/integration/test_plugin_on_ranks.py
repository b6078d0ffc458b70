"""The checks of jobs/on_two_ranks.py, which share one import of Megatron."""

import pytest

from .conftest import last_json


@pytest.fixture(scope="module")
def outcomes(affected):
    done = affected.run("tests/integration/jobs/on_two_ranks.py", CUDA_VISIBLE_DEVICES="")
    report = last_json(done)

    def of(check):
        assert [kind for kind, _ in report[check]] == ["value", "value"], report[check]
        return [content for _, content in report[check]]

    return of


def test_fix_holds_in_a_full_compiled_graph_and_logs_once(outcomes):
    right = [[11, 33], [22, 44]]
    assert outcomes("compiled") == [[right, right, 1]] * 2


def test_waiting_against_applied_is_no_difference(outcomes):
    assert outcomes("ranks_alike") == [["applied", None], ["waiting", None]]


def test_every_rank_raises_the_same_error(outcomes):
    (first, in_subgroup), (second, _) = outcomes("ranks_differ")
    assert first == second
    assert "mcore-fixes: 0.0.1 on rank 1" in first
    assert "disabled fixes: label-smoothing on rank 1" in first
    assert "reduce-noncontiguous: failed on rank 1" in first
    assert in_subgroup is None


def test_check_ranks_on_the_fake_backend(outcomes):
    assert outcomes("ranks_on_the_fake_backend") == [None, None]


def test_no_harm_once_other_code_has_replaced_the_function(outcomes):
    assert outcomes("replaced_by_a_right_function")[1] == [[206, 326, 446, 566], "failed"]


def test_key_order_is_logged_only_if_the_ranks_differ(outcomes):
    assert sorted(outcomes("key_order_log")) == [[0, 0], [0, 1]]


def test_old_weights_load_and_old_optimizer_state_is_refused(outcomes):
    for weights_load, from_fixed_run, from_unfixed_run in outcomes("expert_checkpoint"):
        assert weights_load
        assert from_fixed_run is None and from_unfixed_run is not None
