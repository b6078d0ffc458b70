"""Merges five indices that each describe 1 GiB, and reads the offsets. Their data is left out."""

from __future__ import annotations

import tempfile

import numpy
import torch

from megatron.core.datasets import indexed_dataset

from .._common import plain

RANKS = 1
RIGHT = [0, 1, 2, 3, 4]
NOTE = None if int(numpy.__version__.split(".")[0]) > 1 else "The bug shows only with numpy 2."


def run() -> object:
    with tempfile.TemporaryDirectory() as folder:
        part = indexed_dataset.IndexedDatasetBuilder(f"{folder}/part.bin", numpy.int32)
        part.add_document(torch.zeros(1), [2**28])
        part.finalize(f"{folder}/part.idx")
        whole = indexed_dataset.IndexedDatasetBuilder(f"{folder}/whole.bin", numpy.int32)
        for _ in range(5):
            whole.add_index(f"{folder}/part")
        whole.finalize(f"{folder}/whole.idx")
        index = indexed_dataset._IndexReader(f"{folder}/whole.idx", multimodal=False)
        return plain((index.sequence_pointers / 2**30).tolist())
