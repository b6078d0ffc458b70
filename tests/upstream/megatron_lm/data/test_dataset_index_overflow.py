import numpy
import pytest
import torch

from megatron.core.datasets import indexed_dataset


def merged(folder, dtype, parts):
    """Each part is the lengths of its sequences. Only one token of data is written for each."""
    whole = indexed_dataset.IndexedDatasetBuilder(f'{folder}/whole.bin', dtype)
    for number, lengths in enumerate(parts):
        part = indexed_dataset.IndexedDatasetBuilder(f'{folder}/{number}.bin', dtype)
        part.add_document(torch.tensor([number]), lengths)
        part.finalize(f'{folder}/{number}.idx')
        whole.add_index(f'{folder}/{number}')
    whole.finalize(f'{folder}/whole.idx')
    return indexed_dataset._IndexReader(f'{folder}/whole.idx', multimodal=False)


class TestDatasetIndexOverflow:
    """These fail only with numpy 2."""

    @pytest.mark.parametrize('dtype', [numpy.uint16, numpy.int32])
    @pytest.mark.parametrize(
        'parts', [[[2**28]] * 5, [[2**30, 7], [2**31 - 1], [1]], [[3, 1], [2]]], ids=str
    )
    def test_offsets_are_the_sums_of_the_lengths(self, dtype, parts, tmp_path):
        index = merged(tmp_path, dtype, parts)
        lengths = [length for part in parts for length in part]
        size = numpy.dtype(dtype).itemsize
        assert index.sequence_lengths.tolist() == lengths
        expected = [size * sum(lengths[:count]) for count in range(len(lengths))]
        assert index.sequence_pointers.tolist() == expected

    def test_a_small_merge_can_be_read(self, tmp_path):
        merged(tmp_path, numpy.uint16, [[1], [1], [1]])
        dataset = indexed_dataset.IndexedDataset(f'{tmp_path}/whole')
        assert [dataset[index].tolist() for index in range(3)] == [[0], [1], [2]]
