from types import SimpleNamespace
from unittest import mock

import numpy
import pytest
import torch

from megatron.core.datasets import indexed_dataset
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.utils import Split


def make_dataset(folder, tokens, pad, eod, **fields):
    """One document in samples of four tokens. The last one is padded if need be."""
    builder = indexed_dataset.IndexedDatasetBuilder(f'{folder}/text.bin')
    builder.add_document(torch.tensor(tokens), [len(tokens)])
    builder.finalize(f'{folder}/text.idx')
    tokenizer = SimpleNamespace(pad=pad, eod=eod, unique_identifiers={}, vocab_size=10)
    flags = dict.fromkeys(['reset_position_ids', 'reset_attention_mask', 'eod_mask_loss'], False)
    config = GPTDatasetConfig(random_seed=0, sequence_length=4, tokenizer=tokenizer, **flags)
    vars(config).update(fields)
    starts = [*range(0, len(tokens) - 1, 4), len(tokens) - 1]
    in_order = numpy.zeros(1, int), numpy.array([(0, n) for n in starts]), range(len(starts) - 1)
    with mock.patch.object(
        GPTDataset, '_build_document_sample_shuffle_indices', lambda _: in_order
    ):
        text = indexed_dataset.IndexedDataset(f'{folder}/text')
        return GPTDataset(text, str(folder), in_order[0], None, Split.train, config)


TOKENS = [1, 2, 3, 8, 8, 4, 5, 6, 7, 8, 1, 2, 3, 4, 5]
MASKS = [[1, 1, 0, 0], [1, 1, 1, 1], [0, 1, 1, 1], [1, 1, 0, 0]]


class TestDatasetLossMask:
    @pytest.mark.parametrize('order', [(0, 1, 2, 3), (1, 0, 1, 2), (3, 1), (None, 1)], ids=str)
    def test_a_mask_depends_on_its_sample_alone(self, order, tmp_path):
        dataset = make_dataset(tmp_path, TOKENS, pad=8, eod=9)
        samples = [dataset[index] for index in order]  # all before any is used, as for a batch
        expected = [[0] * 4 if index is None else MASKS[index] for index in order]
        assert [sample['loss_mask'].tolist() for sample in samples] == expected

    def test_forked_loader_workers(self, tmp_path):
        dataset = make_dataset(tmp_path, TOKENS, pad=8, eod=9)
        loader = torch.utils.data.DataLoader(
            dataset, batch_size=2, sampler=range(4), num_workers=2, multiprocessing_context='fork'
        )
        assert torch.cat([batch['loss_mask'] for batch in loader]).tolist() == MASKS

    def test_masks_that_are_not_cached(self, tmp_path):
        dataset = make_dataset(tmp_path, TOKENS, pad=8, eod=5, eod_mask_loss=True)
        assert [dataset[index]['loss_mask'].tolist() for index in (0, 1)] == [
            MASKS[0],
            [1, 1, 0, 1],
        ]
