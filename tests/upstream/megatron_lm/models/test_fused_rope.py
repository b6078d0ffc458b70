import pytest
import torch

from megatron.core import package_info, parallel_state
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.transformer import TransformerConfig, attention
from tests.unit_tests.test_utilities import Utils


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


class TestFusedRope:
    def teardown_method(self):
        Utils.destroy_model_parallel()

    @pytest.mark.parametrize('interleaved, mscale', [(True, 1.0), (False, 1.0), (False, 1.3)])
    @pytest.mark.parametrize('is_packed, cp', [(True, 1), (False, 1), (True, 2)])
    def test_it_is_a_scaled_rotation(self, is_packed, cp, interleaved, mscale):
        pytest.importorskip('transformer_engine')
        needs_the_kernel = mscale == 1.0 and not (is_packed and interleaved)
        if needs_the_kernel and rope_utils.fused_apply_rotary_pos_emb_thd is None:
            pytest.skip('this release does not find the kernels of this Transformer Engine')
        Utils.initialize_model_parallel(1, 1, context_parallel_size=cp)
        config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1)
        vars(config).update(apply_rope_fusion=True, rotary_interleaved=interleaved)
        torch.manual_seed(1)
        lengths = [4, 8] if is_packed else [8]
        angles = torch.arange(8)[:, None].cuda() * torch.rand(4).cuda()
        table = angles.repeat_interleave(2, -1) if interleaved else angles.repeat(1, 2)
        positions = torch.cat([torch.arange(each) for each in lengths]).cuda()
        positions = positions[own_tokens(lengths, cp)]
        t = torch.randn(len(positions), 2, 8).cuda().requires_grad_()

        found = attention.apply_rotary_pos_emb(
            t if is_packed else t[:, None],
            table[:, None, None],
            config=config,
            cu_seqlens=torch.tensor([0, 4, 12], dtype=torch.int).cuda() if is_packed else None,
            mscale=mscale,
        ).reshape(t.shape)
        right = mscale * rotate(t, angles[positions], interleaved)
        torch.testing.assert_close(found, right)
        torch.testing.assert_close(*[torch.autograd.grad(each.sum(), t) for each in (found, right)])

    @pytest.mark.parametrize('interleaved', [False, True])
    @pytest.mark.parametrize('device', ['meta', None])
    def test_a_padded_row_is_rotated_in_part_and_without_a_host_read(self, device, interleaved):
        pytest.importorskip('transformer_engine')
        if rope_utils.fused_apply_rotary_pos_emb_thd is None:
            pytest.skip('this release does not find the kernels of this Transformer Engine')
        if package_info.MINOR >= 20:
            pytest.skip('this release has its own unfused path for these')
        if device == 'meta' and torch.cuda.is_available():
            pytest.skip('the real kernel takes no meta tensors')
        Utils.initialize_model_parallel(1, 1)
        config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1)
        vars(config).update(apply_rope_fusion=True, rotary_interleaved=interleaved)
        angles = torch.arange(8)[:, None].cuda() * torch.rand(2).cuda()
        table = angles.repeat_interleave(2, -1) if interleaved else angles.repeat(1, 2)
        t, bounds = torch.randn(16, 2, 8).cuda(), torch.tensor([0, 4, 12], dtype=torch.int).cuda()
        found = attention.apply_rotary_pos_emb(
            t.to(device),
            table[:, None, None].to(device),
            config=config,
            cu_seqlens=bounds.to(device),
            mscale=1.3,
        )
        assert found.shape == t.shape
        if device is None:
            turned = rotate(t[:12, :, :4], torch.cat([angles[:4], angles]), interleaved)
            torch.testing.assert_close(found[:12], torch.cat([1.3 * turned, t[:12, :, 4:]], -1))
