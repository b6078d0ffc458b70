from itertools import accumulate

import pytest
import torch

from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import multi_token_prediction as mtp
from tests.unit_tests.test_utilities import Utils


class TestMTPPackedTargets:
    def teardown_method(self):
        Utils.destroy_model_parallel()

    @pytest.mark.parametrize('cp', [1, 2, 4])
    @pytest.mark.parametrize('lengths', [(3, 7), (8, 16), (8, 3), (1, 9, 5)], ids=str)
    def test_each_document_moves_by_one_token(self, cp, lengths):
        Utils.initialize_model_parallel(1, 1, context_parallel_size=cp)
        group = parallel_state.get_context_parallel_group()
        padded = [-(-length // 8) * 8 for length in lengths]

        def own_part(shift):
            parts = []
            for index, (length, size) in enumerate(zip(lengths, padded)):
                tokens = [100 * index + 1 + n for n in range(shift, length)]
                chunks = torch.tensor(tokens + [0] * (size - len(tokens))).view(2 * cp, -1)
                parts += [chunks[group.rank()], chunks[2 * cp - 1 - group.rank()]]
            return torch.cat(parts).view(1, -1).cuda()

        unpadded = torch.tensor([0, *accumulate(lengths)]).int().cuda()
        places = torch.tensor([0, *accumulate(padded)]).int().cuda()
        packing = PackedSeqParams('thd', cu_seqlens_q=unpadded, cu_seqlens_q_padded=places)
        tokens = own_part(0)
        for shift in (1, 2):
            tokens, total = mtp.roll_tensor(tokens, cp_group=group, packed_seq_params=packing)
            assert tokens.tolist() == own_part(shift).tolist()
            assert int(total) == int(tokens.sum()) or not tokens.any()
        assert packing.cu_seqlens_q is unpadded
