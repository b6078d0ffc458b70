"""A GPTDataset of one document, read in order, in samples of four tokens."""

from __future__ import annotations

import tempfile
from types import SimpleNamespace
from unittest import mock

import numpy
import torch

from megatron.core.datasets import gpt_dataset, indexed_dataset, utils


def samples(tokens: list[int], pad: int, eod: int) -> list[dict[str, torch.Tensor]]:
    count = len(tokens) // 4
    config = gpt_dataset.GPTDatasetConfig(
        random_seed=0,
        sequence_length=4,
        tokenizer=SimpleNamespace(pad=pad, eod=eod, unique_identifiers={}, vocab_size=10),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    # Building these takes a compiled helper, which a source checkout may lack.
    document_index = numpy.zeros(1, int)
    sample_index = numpy.array([(0, 4 * n) for n in range(count + 1)])
    shuffle_index = range(count)
    indices = document_index, sample_index, shuffle_index
    kind = gpt_dataset.GPTDataset
    given = mock.patch.object(kind, "_build_document_sample_shuffle_indices", return_value=indices)
    with tempfile.TemporaryDirectory() as folder, given:
        builder = indexed_dataset.IndexedDatasetBuilder(f"{folder}/text.bin")
        builder.add_document(torch.tensor(tokens), [len(tokens)])
        builder.finalize(f"{folder}/text.idx")
        text = indexed_dataset.IndexedDataset(f"{folder}/text")
        dataset = kind(text, folder, document_index, None, utils.Split.train, config)
        return [dataset[index] for index in range(count)]
