"""Where the ranks run and meet: all on this machine, or one beside each rank of a torchrun job."""

from __future__ import annotations

import itertools
import os
import pickle
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

LOCAL_RANKS = 2  # the most that a reproducer needs
# Lazily, because Megatron makes dozens of groups and uses a few.
ON_GLOO = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TORCH_GLOO_LAZY_INIT": "1"}
PATIENCE = timedelta(minutes=15)


# NCCL refuses two ranks on one GPU only if they seem to be on one host. With an NCCL_HOSTID each,
# they have to talk over sockets.
SHARING_A_GPU = {
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_MAX_NCHANNELS": "1",
}


Item = TypeVar("Item")


class NoBackend(Exception):
    """The backend that was asked for cannot run here."""


class Seat(NamedTuple):
    """Where one rank runs, and how it finds the others."""

    rank: int
    size: int
    device: int
    environment: dict[str, str]  # of this rank alone
    meeting: str  # a file, or a key prefix in the store at `address`
    address: tuple[str, int] | None = None


class Placement:
    """All ranks are children of this process, and meet on loopback."""

    rank = 0

    def __init__(self, backend: str | None = "gloo", ranks: int = LOCAL_RANKS) -> None:
        """Without a `backend` it is NCCL if each rank can have a GPU of its own."""
        self.environment = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        self.most_ranks = ranks
        self._runs = itertools.count()
        self._choose_backend(backend, ranks)

    def _choose_backend(self, backend: str | None, local_ranks: int) -> None:
        self._gpus = 0 if backend == "gloo" else _gpus()
        everywhere = self.share([(self._gpus, local_ranks)])
        is_short = any(gpus < ranks for gpus, ranks in everywhere)
        self.backend = backend or ("gloo" if is_short else "nccl")
        if self.backend == "nccl" and not all(gpus for gpus, _ in everywhere):
            raise NoBackend("NCCL needs a GPU and a CUDA build of torch on every node. Use gloo.")
        self._shares_gpus = self.backend == "nccl" and is_short
        # Importing Transformer Engine starts CUDA, which does not survive a fork.
        self.start_method = "fork" if self.backend == "gloo" else "spawn"

    @property
    def remark(self) -> str | None:
        if not self._shares_gpus:
            return None
        return "There are fewer GPUs than ranks, so ranks share them, and NCCL uses sockets."

    def _seat(
        self,
        rank: int,
        size: int,
        local_rank: int,
        meeting: str,
        address: tuple[str, int] | None = None,
    ) -> Seat:
        device = local_rank % max(self._gpus, 1)
        # torch 2.16 takes its GPU from this, whatever set_device said.
        environment = {"LOCAL_RANK": str(device)} if self.backend == "nccl" else {}
        if self._shares_gpus:
            environment.update(SHARING_A_GPU, NCCL_HOSTID=f"mcore-fixes-{rank}")
        return Seat(rank, size, device, environment, meeting, address)

    def seats(self, size: int, folder: str) -> list[Seat]:
        meeting = os.path.join(folder, f"meeting-{next(self._runs)}")
        return [self._seat(rank, size, rank, meeting) for rank in range(size)]

    def share(self, items: list[Item]) -> list[Item]:
        """The items of all the processes that run `verify` together, in order."""
        return items

    def leave(self) -> None:
        """Wait until every process has finished, printing included."""


class TorchrunPlacement(Placement):
    """Each of torchrun's ranks starts at most one rank."""

    def __init__(self, backend: str | None) -> None:
        from torch.distributed import PrefixStore, rendezvous

        store, self.rank, self.most_ranks = next(rendezvous("env://", timeout=PATIENCE))
        self._prefix = f"mcore-fixes/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        self._store: Any = PrefixStore(self._prefix, store)  # its stubs say that it takes no bytes
        self._runs = itertools.count()
        self._shares = itertools.count()
        self.environment = {}
        self._choose_backend(backend, int(os.environ["LOCAL_WORLD_SIZE"]))

    def seats(self, size: int, folder: str) -> list[Seat]:
        # Ranks that lie far apart form a group, so that its messages cross between nodes.
        run, groups = next(self._runs), self.most_ranks // size
        member, group = divmod(self.rank, groups)
        if member >= size:
            return []
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        meeting = f"{self._prefix}/run/{run}/{group}"
        return [self._seat(member, size, int(os.environ["LOCAL_RANK"]), meeting, address)]

    def share(self, items: list[Item]) -> list[Item]:
        key = next(self._shares)
        self._store.set(f"{key}/{self.rank}", pickle.dumps(items))
        if self.rank == 0:
            parts = [pickle.loads(self._store.get(f"{key}/{r}")) for r in range(self.most_ranks)]
            self._store.set(f"{key}/all", pickle.dumps([item for part in parts for item in part]))
        shared: list[Item] = pickle.loads(self._store.get(f"{key}/all"))
        return shared

    def leave(self) -> None:
        # torchrun ends all ranks when one exits with an error, and rank 0 may host the store.
        self.share([])
        self._store.set(f"left/{self.rank}", "")
        if self.rank == 0:
            self._store.wait([f"left/{rank}" for rank in range(self.most_ranks)])


def here(backend: str | None) -> Placement:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return TorchrunPlacement(backend)
    return Placement(backend)


def _gpus() -> int:
    import torch

    return int(torch.cuda.device_count()) if torch.distributed.is_nccl_available() else 0
