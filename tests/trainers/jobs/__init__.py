from __future__ import annotations

from typing import NamedTuple


class Run(NamedTuple):
    """Four steps of a tiny model in the TE spec, with a checkpoint after every second one."""

    folder: str  # for its checkpoints; rank 0's log goes beside it
    load: str | None = None  # the folder of an earlier run, from whose second step to resume
    tp: int = 1
    pp: int = 1
    sequence_parallel: bool = False
    bf16: bool = False
    mla: bool = False
    perform_initialization: bool = True
    lr: float = 0.01
    override_lr: bool = False
    lora: bool = False  # on the weights of `load`; only for Megatron-Bridge
    original: str | None = None  # the folder of a Hugging Face model
    converted: str | None = None  # Megatron's checkpoint of that

    @property
    def ranks(self):
        return self.tp * self.pp
