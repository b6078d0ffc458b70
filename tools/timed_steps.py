"""The benchmark's trainer: times one step of a model for each line on its standard input."""

from __future__ import annotations

import os
import sys
import time

from . import small_gpt  # first, for its stand-in

# isort: split
import torch

MODELS = {"GPT": {}, "MoE": {"tensor_model_parallel_size": 1, "num_moe_experts": 4}}


def serve(model: str, requests: int) -> None:
    _, step = small_gpt.build(**MODELS[model])
    while True:
        goes_on = torch.tensor(torch.distributed.get_rank() == 0 and len(os.read(requests, 1)))
        torch.distributed.all_reduce(goes_on := goes_on.int())
        if not goes_on:
            return
        start = time.perf_counter()
        step()
        torch.distributed.barrier()
        if torch.distributed.get_rank() == 0:
            print("seconds", time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    lines = os.dup(0)  # multiprocessing closes the ranks' own
    small_gpt.on_four_ranks(lambda: serve(sys.argv[1], lines))
