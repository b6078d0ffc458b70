"""Asks for NCCL options on the tensor-parallel group of a fake world."""

from __future__ import annotations

import inspect
import tempfile

from megatron.core import parallel_state

from .._common import start_fake_group

RANKS = 1
BACKEND = "fake"
RIGHT = "a group of 2"


def run() -> object:
    start_fake_group(rank=0, size=2)
    initialize = parallel_state.initialize_model_parallel
    with tempfile.NamedTemporaryFile("w", buffering=1) as file:
        options: dict[str, object] = {"high_priority_stream_groups": ["tp"]}
        if not options.keys() <= inspect.signature(initialize).parameters.keys():
            file.write("tp: {max_ctas: 8}\n")  # the only way to ask before megatron-core 0.13
            options = {"nccl_communicator_config_path": file.name}
        try:
            initialize(2, **options)
        except (TypeError, AttributeError) as error:  # the second on a CPU build of torch
            if "options" not in str(error).lower() and "ProcessGroupNCCL" not in str(error):
                raise
            return type(error).__name__
    return f"a group of {parallel_state.get_tensor_model_parallel_world_size()}"
