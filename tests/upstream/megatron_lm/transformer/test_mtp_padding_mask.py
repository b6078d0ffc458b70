import pytest
import torch

from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils


def make_layer(sp, cp):
    Utils.initialize_model_parallel(sp, 1, context_parallel_size=cp)
    if torch.cuda.is_available():
        tensor_parallel.model_parallel_cuda_manual_seed(1)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=8,
        num_attention_heads=2,
        tensor_model_parallel_size=sp,
        mtp_num_layers=1,
        num_moe_experts=2,
        add_bias_linear=False,
        use_cpu_initialization=True,
    )
    spec = gpt_layer_specs.get_gpt_layer_local_spec(num_experts=2)
    mtp_spec = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, False)
    model = GPTModel(config, spec, 8, 16, mtp_block_spec=mtp_spec)
    config.sequence_parallel = sp > 1  # only now, since torch's own norm would refuse it
    return model.mtp.layers[0]


def own_part(documents, sp, cp):
    """This rank's share of a row's documents, after the cuts for CP and for SP."""
    rank = parallel_state.get_context_parallel_rank()
    chunked = [torch.tensor(each).chunk(2 * cp) for each in documents]
    row = torch.cat([torch.cat([chunks[rank], chunks[-1 - rank]]) for chunks in chunked])
    return row.chunk(sp)[parallel_state.get_tensor_model_parallel_rank() % sp][None].cuda()


class TestMtpPaddingMask:
    def teardown_method(self):
        Utils.destroy_model_parallel()

    @pytest.mark.parametrize('real_lengths', [[3], [8], [3, 8]])
    @pytest.mark.parametrize('sp, cp', [(1, 1), (2, 1), (1, 2), (2, 2)])
    def test_a_place_is_real_only_if_its_next_token_is(self, sp, cp, real_lengths):
        layer = make_layer(sp, cp)

        def padding(shorter_by):
            masks = [[place >= real - shorter_by for place in range(8)] for real in real_lengths]
            return own_part(masks, sp, cp)

        bounds = torch.tensor([0, 8, 16], dtype=torch.int).cuda()
        tokens = own_part([list(range(8))] * len(real_lengths), 1, cp)
        hidden_states = torch.ones(padding(0).size(1), 1, 8).cuda()
        _, _, rolled, *_ = layer._get_embeddings(
            input_ids=tokens,
            position_ids=tokens,
            embedding=lambda **unused: hidden_states,
            hidden_states=hidden_states,
            packed_seq_params=PackedSeqParams('thd', bounds) if len(real_lengths) > 1 else None,
            padding_mask=padding(0),
        )
        assert torch.equal(rolled, padding(1))
