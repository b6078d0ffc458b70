import importlib.util

import pytest
import torch

from megatron.core import package_info, parallel_state, tensor_parallel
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


def make_model(cp, is_fused):
    if is_fused and not HAVE_TE:
        pytest.skip('needs Transformer Engine')
    if is_fused and package_info.MINOR < 13:
        pytest.skip('this release cannot call the fused kernel of a released Transformer Engine')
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
    return GPTModel(config, spec, 8, 32, post_process=False, position_embedding_type='mrope').cuda()


def make_packing(lengths):
    bounds = torch.tensor([0, *lengths]).cumsum(0).int().cuda()
    return PackedSeqParams('thd', bounds, bounds, max_seqlen_q=16, max_seqlen_kv=16)


def query_at(model, tokens, position_ids, lengths):
    model(tokens, position_ids, None, packed_seq_params=make_packing(lengths))
    return model.decoder.layers[0].self_attention.core_attention.query


class TestMropePacked:
    def teardown_method(self):
        Utils.destroy_model_parallel()

    @pytest.mark.parametrize('is_fused', [True, False])
    @pytest.mark.parametrize('lengths', [[8, 16, 8], [16]])
    @pytest.mark.parametrize('cp', [1, 2, 4])
    def test_each_token_is_turned_by_its_own_position(self, cp, lengths, is_fused):
        model, own = make_model(cp, is_fused), own_tokens(lengths, cp)
        tokens = torch.randint(8, (1, len(own))).cuda()
        positions = torch.randint(20, (3, 1, sum(lengths))).cuda()
        positions[..., make_packing(lengths).cu_seqlens_q[:-1]] = 0
        angles = positions[:, 0, own].T * 10000 ** -(torch.arange(3).cuda() / 3)
        found, unturned = (query_at(model, tokens, p, lengths) for p in (positions, 0 * positions))
        torch.testing.assert_close(found, rotate(unturned, angles))

    @pytest.mark.parametrize('is_fused', [True, False])
    def test_only_distances_within_a_document_matter(self, is_fused):
        model, tokens = make_model(1, is_fused), torch.randint(8, (1, 16)).cuda()
        positions = torch.randint(20, (3, 1, 16)).cuda()
        found, unturned = (query_at(model, tokens, p, [8, 8]) for p in (positions, 0 * positions))
        right = rotate(unturned, positions[:, 0].T * 10000 ** -(torch.arange(3).cuda() / 3))
        scores = [each[8:, 0] @ each[8:, 0].T for each in (found, right)]
        torch.testing.assert_close(*scores, rtol=1e-4, atol=1e-4)

    @pytest.mark.skipif(package_info.MINOR >= 21, reason='it never starts over')
    def test_text_whose_positions_run_on_keeps_the_bits_of_starting_over(self):
        model, tokens = make_model(1, is_fused=True), torch.randint(8, (1, 32)).cuda()
        running_on = 1000 + torch.arange(32).cuda().expand(3, 1, 32)
        together = query_at(model, tokens, running_on, [16, 16])
        alone = query_at(model, tokens.roll(16), running_on, [32])
        torch.testing.assert_close(together[16:], alone[:16], rtol=0, atol=0)

    @pytest.mark.skipif(package_info.MINOR >= 21, reason='it hands every attention the whole table')
    def test_an_attention_class_of_its_own_gets_this_ranks_rows(self):
        class OwnAttention(torch.nn.Module):
            def forward(self, hidden_states, rotary_pos_emb, **unused):
                self.rows = len(rotary_pos_emb)
                return hidden_states, None

        model = make_model(2, is_fused=False)
        attention = model.decoder.layers[0].self_attention = OwnAttention()
        tokens, positions = torch.randint(8, (1, 4)).cuda(), torch.randint(8, (3, 1, 8)).cuda()
        model(tokens, positions, None, packed_seq_params=make_packing([8]))
        assert attention.rows == 4
