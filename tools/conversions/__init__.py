"""One step of a model that Megatron-Bridge has converted, judged by `check --against-hf`."""

from __future__ import annotations

import json
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, Iterator

from .. import environments

PRETRAINED = "HuggingFaceTB/SmolLM2-135M"


@dataclass
class Case:
    family: str  # a model_type of transformers', or "pretrained"
    seed: int = 0
    package: str = ""  # of Bridge's, for a family that is not imported anyway
    dtype: str = "bfloat16"
    original: dict[str, Any] = field(default_factory=dict)  # fields of the Hugging Face config
    megatron: dict[str, Any] = field(default_factory=dict)  # fields to set on Bridge's provider
    data_parallel_size: int = 1
    length: int = 128  # of a row; a microbatch has two, and a step has two microbatches
    is_packed: bool = False
    padding: int = 0  # tokens at the end of each row
    takes_logits: bool = False  # and computes the loss by itself, as RL trainers do
    lora: bool = False
    recorded_step: int = 1
    activations: str = "1"  # MCORE_FIXES_RECORD_ACTIVATIONS
    bug: str = ""
    fixes_off: tuple[str, ...] = ()

    @property
    def world_size(self) -> int:
        kinds = "tensor_model", "pipeline_model", "context"
        tp, pp, cp = (self.megatron.get(f"{kind}_parallel_size", 1) for kind in kinds)
        return int(tp * pp * cp * self.data_parallel_size)


@contextmanager
def checker(keep_in: Path | None = None, bridge: str = "0.8.0") -> Iterator[Callable[[Case], Any]]:
    """A function from a case to the JSON of `check`, with `status`. Bridge is imported once."""
    setup = environments.setup_of(environments.BRIDGE, bridge)
    variables = {"MCORE_FIXES_RECORD": ".work/records", "TORCHDYNAMO_DISABLE": "1"}
    with subprocess.Popen(
        [setup.base.interpreter(), "-m", __name__, *([keep_in] if keep_in else [])],
        env={**setup.environment(), **variables},
        cwd=environments.ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    ) as process:

        def check(case: Case) -> Any:
            print(json.dumps(vars(case)), file=process.stdin, flush=True)
            answer = process.stdout and process.stdout.readline()
            if not answer:
                raise RuntimeError(f"`python -m {__name__}` died on {case}")
            return json.loads(answer)

        yield check
