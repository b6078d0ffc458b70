"""A real GPTModel at TP=2 x PP=2 on four CPU ranks, in a configuration that meets no fault.

Run as a module, it trains and prints each rank's weights and operations as digests.
"""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from collections import Counter
from functools import partial
from typing import Any, Callable

os.environ.update(TORCHDYNAMO_DISABLE="1", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mcore_fixes import status
from mcore_fixes.verify import cuda_on_cpu, worker
from mcore_fixes.verify.launch import Result, launch
from mcore_fixes.verify.placement import Placement

cuda_on_cpu.install()

from megatron.core import parallel_state, pipeline_parallel  # noqa: E402
from megatron.core.enums import ModelType  # noqa: E402
from megatron.core.models.gpt import GPTModel  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402

VOCAB, LENGTH, BATCH, MICROBATCHES = 128, 32, 2, 4


def on_four_ranks(work: Callable[[], Any]) -> list[Result]:
    placement = Placement()
    os.environ.update(placement.environment)
    with tempfile.TemporaryDirectory() as folder:
        return launch(partial(worker.take_seat, "gloo"), work, placement.seats(4, folder), 900)


def build(**options: Any) -> tuple[Any, Callable[[], None]]:
    """This rank's part of the model, and a function that trains it for one step."""
    options = {"tensor_model_parallel_size": 2, **options}
    parallel_state.initialize_model_parallel(options["tensor_model_parallel_size"], 2)
    torch.manual_seed(1)
    config = TransformerConfig(
        num_layers=4,
        hidden_size=64,
        num_attention_heads=4,
        pipeline_model_parallel_size=2,
        pipeline_dtype=torch.float32,
        deallocate_pipeline_outputs=True,
        use_cpu_initialization=True,
        add_bias_linear="num_moe_experts" not in options,
        **options,
    )
    first = parallel_state.get_pipeline_model_parallel_rank() == 0
    spec = get_gpt_layer_local_spec(config.num_moe_experts)
    model = GPTModel(config, spec, VOCAB, LENGTH, pre_process=first, post_process=not first)
    model.model_type = ModelType.encoder_or_decoder
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = torch.Generator().manual_seed(2)
    positions = torch.arange(LENGTH).expand(BATCH, -1)
    mask = torch.ones(1, 1, LENGTH, LENGTH).triu(1).bool()

    def forward(unused: Any, model: Any) -> Any:
        tokens = torch.randint(VOCAB, (BATCH, LENGTH), generator=data)
        output = model(tokens, positions, mask, labels=tokens.roll(-1, 1))
        return output, lambda losses: (losses.mean(), None)

    def step() -> None:
        optimizer.zero_grad()
        pipeline_parallel.get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=None,
            model=model,
            num_microbatches=MICROBATCHES,
            seq_length=LENGTH,
            micro_batch_size=BATCH,
        )
        optimizer.step()

    return model, step


class Operations(TorchDispatchMode):  # type: ignore[misc]
    """Counts every tensor operation, which includes allocations, copies and collectives."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.counts[str(operation)] += 1
        return operation(*args, **(kwargs or {}))


def train() -> dict[str, Any]:
    model, step = build()

    def digest() -> str:
        weights = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
        return hashlib.sha256(weights).hexdigest()

    digests = [digest()]
    operations = Operations()
    torch.cuda.synchronize = lambda device=None: operations.counts.update(["synchronize"])
    with operations:
        for _ in range(5):
            step()
            digests.append(digest())
    applied = [fix_id for fix_id, found in status().items() if found["state"] == "applied"]
    return {"weights": digests, "operations": operations.counts, "applied": applied}


if __name__ == "__main__":
    print(json.dumps(on_four_ranks(train)))
