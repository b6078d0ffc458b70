"""The backend, and each rank's GPU and environment, for any number of GPUs."""

import pytest

from mcore_fixes.ranks import placement


@pytest.fixture
def place(monkeypatch):
    def with_gpus(count, backend, ranks=2):
        monkeypatch.setattr(placement, "_gpus", lambda: count)
        return placement.Placement(backend, ranks)

    return with_gpus


@pytest.mark.parametrize("gpus, backend", [(0, "gloo"), (1, "gloo"), (2, "nccl")])
def test_default_backend(place, gpus, backend):
    where = place(gpus, None)
    assert (where.backend, where.remark) == (backend, None)
    assert where.start_method == {"gloo": "fork", "nccl": "spawn"}[backend]


def test_nccl_without_a_gpu(place):
    with pytest.raises(placement.NoBackend, match="needs a GPU"):
        place(0, "nccl")


def test_each_rank_with_a_gpu_of_its_own_gets_only_its_local_rank(place):
    seats = place(8, "nccl").seats(2, "folder")
    assert [seat.environment for seat in seats] == [{"LOCAL_RANK": "0"}, {"LOCAL_RANK": "1"}]


@pytest.mark.parametrize("gpus, devices", [(1, [0, 0, 0, 0]), (2, [0, 1, 0, 1])])
def test_ranks_that_share_gpus_seem_to_be_on_different_hosts(place, gpus, devices):
    where = place(gpus, "nccl", ranks=4)
    seats = where.seats(4, "folder")
    assert [seat.device for seat in seats] == devices
    assert [int(seat.environment["LOCAL_RANK"]) for seat in seats] == devices
    assert len({seat.environment["NCCL_HOSTID"] for seat in seats}) == 4
    assert all(seat.environment["NCCL_P2P_DISABLE"] == "1" for seat in seats)
    assert where.environment["NCCL_SOCKET_IFNAME"] == "lo" and "share" in where.remark


def test_gloo_ignores_the_gpus(place):
    assert [seat.environment for seat in place(8, "gloo").seats(2, "folder")] == [{}, {}]
