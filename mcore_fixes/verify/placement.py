"""Where the ranks run and meet: all on this machine, or one beside each rank of a torchrun job."""

from __future__ import annotations

import itertools
import os
import pickle
from datetime import timedelta
from typing import Any, NamedTuple

LOCAL_RANKS = 2  # the most that a reproducer needs
# Lazily, because Megatron makes dozens of groups and uses a few.
ON_GLOO = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TORCH_GLOO_LAZY_INIT": "1"}
PATIENCE = timedelta(minutes=15)


class Seat(NamedTuple):
    """One rank of one run of a reproducer."""

    rank: int
    size: int
    device: int
    meeting: str  # a file, or a key prefix in the store at `address`
    address: tuple[str, int] | None = None


class Placement:
    """All ranks are children of this process, and meet on loopback."""

    rank = 0
    most_ranks = LOCAL_RANKS

    def __init__(self) -> None:
        self.environment = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        self.backend = "nccl" if _gpus() >= LOCAL_RANKS else "gloo"
        self._runs = itertools.count()

    def seats(self, size: int, folder: str) -> list[Seat]:
        meeting = os.path.join(folder, f"meeting-{next(self._runs)}")
        return [Seat(rank, size, rank, meeting) for rank in range(size)]

    def share(self, items: list[Any]) -> list[Any]:
        """The items of all the processes that run `verify` together, in order."""
        return items

    def leave(self) -> None:
        """Wait until every process has finished, printing included."""


class TorchrunPlacement(Placement):
    """Each of torchrun's ranks starts one rank of a reproducer."""

    def __init__(self) -> None:
        from torch.distributed import PrefixStore, rendezvous

        store, self.rank, self.most_ranks = next(rendezvous("env://", timeout=PATIENCE))
        self._prefix = f"mcore-fixes/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        self._store = PrefixStore(self._prefix, store)
        self._runs = itertools.count()
        self._shares = itertools.count()
        self.environment = {}
        enough = self.share([_gpus() >= int(os.environ["LOCAL_WORLD_SIZE"])])
        self.backend = "nccl" if all(enough) else "gloo"

    def seats(self, size: int, folder: str) -> list[Seat]:
        # Ranks that lie far apart form a group, so that its messages cross between nodes.
        run, groups = next(self._runs), self.most_ranks // size
        member, group = divmod(self.rank, groups)
        if member >= size:
            return []
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        meeting = f"{self._prefix}/run/{run}/{group}"
        return [Seat(member, size, int(os.environ["LOCAL_RANK"]), meeting, address)]

    def share(self, items: list[Any]) -> list[Any]:
        key = next(self._shares)
        self._store.set(f"{key}/{self.rank}", pickle.dumps(items))
        if self.rank == 0:
            parts = [pickle.loads(self._store.get(f"{key}/{r}")) for r in range(self.most_ranks)]
            self._store.set(f"{key}/all", pickle.dumps([item for part in parts for item in part]))
        shared: list[Any] = pickle.loads(self._store.get(f"{key}/all"))
        return shared

    def leave(self) -> None:
        # torchrun ends all ranks when one exits with an error, and rank 0 may host the store.
        self.share([])
        self._store.set(f"left/{self.rank}", "")
        if self.rank == 0:
            self._store.wait([f"left/{rank}" for rank in range(self.most_ranks)])


def here() -> Placement:
    return TorchrunPlacement() if "TORCHELASTIC_RUN_ID" in os.environ else Placement()


def _gpus() -> int:
    import torch

    return int(torch.cuda.device_count()) if torch.distributed.is_nccl_available() else 0
