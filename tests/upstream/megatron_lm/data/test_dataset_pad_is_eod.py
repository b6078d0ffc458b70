from types import SimpleNamespace
from unittest import mock

import numpy
import pytest
import torch

from megatron.core import package_info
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


def fields_of(sample):
    return [sample[name].tolist() for name in ('tokens', 'labels', 'loss_mask')]


@pytest.mark.filterwarnings('ignore:The pad token id')
class TestDatasetPadIsEod:
    @pytest.mark.parametrize('eod', [9, 0])
    def test_the_end_of_a_document_is_learnt_and_padding_is_not(self, eod, tmp_path):
        dataset = make_dataset(tmp_path, [5, 6, eod, 7, 8, 1, eod], pad=eod, eod=eod)
        assert fields_of(dataset[0]) == [[5, 6, eod, 7], [6, eod, 7, 8], [1, 1, 1, 1]]
        assert fields_of(dataset[1]) == [[8, 1, eod, 0], [1, eod, 0, 0], [1, 1, 0, 0]]

    @pytest.mark.skipif(package_info.MINOR >= 16, reason='from 0.16 it trains on such padding')
    def test_padding_in_the_data_files_stays_masked(self, tmp_path):
        dataset = make_dataset(tmp_path, [5, 9, 9, 9, 9, 9, 6, 7, 9], pad=9, eod=9)
        assert fields_of(dataset[0]) == [[5, 9, 0, 0], [9, 0, 0, 0], [1, 0, 0, 0]]
        assert fields_of(dataset[1]) == [[9, 0, 6, 7], [0, 6, 7, 9], [0, 1, 1, 1]]

    def test_forked_loader_worker(self, tmp_path):
        dataset = make_dataset(tmp_path, [5, 6, 9, 7, 8], pad=9, eod=9)
        [batch] = torch.utils.data.DataLoader(
            dataset, sampler=[0], num_workers=1, multiprocessing_context='fork'
        )
        assert batch['tokens'].tolist() == [[5, 6, 9, 7]]

    @pytest.mark.parametrize('eod, fields', [(3, {}), (9, {'allow_ambiguous_pad_tokens': True})])
    def test_a_real_or_wanted_pad_token_is_still_masked(self, eod, fields, tmp_path):
        dataset = make_dataset(tmp_path, [5, 6, 9, 7, 8], pad=9, eod=eod, **fields)
        assert fields_of(dataset[0]) == [[5, 6, 0, 7], [6, 0, 7, 8], [1, 0, 1, 1]]
