"""What tells one start of a job from another, also from a requeued one with the same id."""

from __future__ import annotations

import functools
import os
import sys
import time


@functools.lru_cache(maxsize=None)
def name_attempt(process: int) -> tuple[str, float]:
    """A name and a time that all ranks share. The first rank to ask leaves them in torch's store.

    That is no collective: no rank waits for another.
    """
    dist = sys.modules["torch.distributed"]
    key = f"mcore-fixes/attempt/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    value = f"{os.urandom(6).hex()} {time.time()}"
    if dist.get_backend() != "fake":  # whose store keeps nothing
        value = dist.distributed_c10d._get_default_store().compare_set(key, "", value).decode()
    name, started = value.split()
    return name, float(started)
