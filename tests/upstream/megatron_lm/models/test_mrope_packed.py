import importlib.util

import pytest
import torch

from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils

HAVE_TE = importlib.util.find_spec('transformer_engine') is not None


class KeepsTheQuery(torch.nn.Identity):
    """In place of the core of attention."""

    def forward(self, query, *others, **more):
        self.query = query
        return query


def rotate(t, angles, interleaved=False):
    """As complex numbers. `angles` has one for each token and pair of channels."""
    real, imaginary = (t[..., 0::2], t[..., 1::2]) if interleaved else t.chunk(2, -1)
    turned = torch.complex(real, imaginary) * torch.polar(torch.ones_like(angles), angles)[:, None]
    parts = turned.real, turned.imag
    return torch.stack(parts, -1).flatten(-2) if interleaved else torch.cat(parts, -1)


def own_tokens(lengths, cp):
    """Their places in the whole row."""
    rank = parallel_state.get_context_parallel_rank()
    documents = [each.chunk(2 * cp) for each in torch.arange(sum(lengths)).split(lengths)]
    return torch.cat([torch.cat([chunks[rank], chunks[-1 - rank]]) for chunks in documents]).cuda()


class TestMropePacked:
    def teardown_method(self):
        Utils.destroy_model_parallel()

    @pytest.mark.parametrize('is_fused', [True, False])
    @pytest.mark.parametrize('lengths', [[8, 16, 8], [16]])
    @pytest.mark.parametrize('cp', [1, 2, 4])
    def test_each_token_is_turned_by_its_own_position(self, cp, lengths, is_fused):
        if is_fused and not HAVE_TE:
            pytest.skip('needs Transformer Engine')
        if cp > 1 and not hasattr(GPTModel, '_preprocess'):
            pytest.skip('this release raises for mRoPE at CP>1')
        Utils.initialize_model_parallel(1, 1, context_parallel_size=cp)
        torch.manual_seed(1)
        if torch.cuda.is_available():
            tensor_parallel.model_parallel_cuda_manual_seed(1)
        config = TransformerConfig(
            num_layers=1,
            hidden_size=12,
            num_attention_heads=2,
            context_parallel_size=cp,
            mrope_section=[1, 1, 1],
            hidden_dropout=0,
            init_method_std=0.3,
            use_cpu_initialization=True,
        )
        config.apply_rope_fusion = is_fused
        spec = gpt_layer_specs.get_gpt_layer_local_spec()
        spec.submodules.self_attention.submodules.core_attention = KeepsTheQuery
        model = GPTModel(config, spec, 8, 32, position_embedding_type='mrope').cuda()
        own = own_tokens(lengths, cp)
        tokens = torch.randint(8, (1, len(own))).cuda()
        positions = torch.randint(20, (3, 1, sum(lengths))).cuda()
        bounds = torch.tensor([0, *lengths]).cumsum(0).int().cuda()
        packing = PackedSeqParams('thd', bounds, bounds, max_seqlen_q=16, max_seqlen_kv=16)

        def query_at(position_ids):
            model(tokens, position_ids, None, packed_seq_params=packing)
            return model.decoder.layers[0].self_attention.core_attention.query

        angles = positions[:, 0, own].T * 10000 ** -(torch.arange(3).cuda() / 3)
        torch.testing.assert_close(query_at(positions), rotate(query_at(0 * positions), angles))
