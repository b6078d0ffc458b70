import pytest
import torch

from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils

LENGTHS = [16, 8]
YARN = {
    'rotary_scaling_factor': 4.0,
    'original_max_position_embeddings': 16,
    'beta_fast': 32,
    'beta_slow': 1,
    'mscale': 1.0,
    'mscale_all_dim': 0.0,
    'correction_range_round_to_int': True,
}


class KeepsTheQuery(torch.nn.Identity):
    """In place of the core of attention."""

    def forward(self, query, *others, **more):
        self.query = query
        return query


def rotated_queries(cp):
    """Of this rank's tokens, and their places in the whole row."""
    Utils.initialize_model_parallel(1, 1, context_parallel_size=cp)
    torch.manual_seed(1)
    if torch.cuda.is_available():
        tensor_parallel.model_parallel_cuda_manual_seed(1)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=16,
        num_attention_heads=2,
        context_parallel_size=cp,
        hidden_dropout=0,
        use_cpu_initialization=True,
    )
    vars(config).update({f'yarn_{name}': value for name, value in YARN.items()})
    spec = gpt_layer_specs.get_gpt_layer_local_spec()
    spec.submodules.self_attention.submodules.core_attention = KeepsTheQuery
    model = GPTModel(config, spec, 24, 24, position_embedding_type='yarn').cuda()
    rank = parallel_state.get_context_parallel_rank()
    documents = [each.chunk(2 * cp) for each in torch.arange(24).split(LENGTHS)]
    own = torch.cat([torch.cat([chunks[rank], chunks[-1 - rank]]) for chunks in documents]).cuda()
    bounds = torch.tensor([0, 16, 24]).int().cuda()
    packing = PackedSeqParams('thd', bounds, bounds, max_seqlen_q=16, max_seqlen_kv=16)
    model(own[None], own[None], None, packed_seq_params=packing)
    Utils.destroy_model_parallel()
    return model.decoder.layers[0].self_attention.core_attention.query, own


@pytest.mark.parametrize('cp', [2, 4])
def test_each_token_is_turned_as_on_one_rank(cp):
    (whole, _), (found, own) = rotated_queries(1), rotated_queries(cp)
    torch.testing.assert_close(found, whole[own])
