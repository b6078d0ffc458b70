import pytest
import torch

from megatron.core import package_info
from megatron.core.fusions import fused_softmax
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.utils import attention_mask_func

LENGTH = 32
DISTANCE = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)  # from a key to its query
DOCUMENT = torch.arange(LENGTH) // 10
MASKS = {
    'documents': (DISTANCE < 0) | (DOCUMENT[:, None] != DOCUMENT),
    'causal': DISTANCE < 0,
    'none': None,
}


def make_softmax(window, is_fused):
    return fused_softmax.FusedScaleMaskSoftmax(
        input_in_fp16=False,
        input_in_bf16=is_fused,
        attn_mask_type=AttnMaskType.causal,
        scaled_masked_softmax_fusion=is_fused,
        mask_func=attention_mask_func,
        softmax_in_fp32=True,
        scale=None,
        window_size=(window, 0),
    )


def make_scores():
    return torch.randn(1, 4, LENGTH, LENGTH, generator=torch.Generator().manual_seed(1))


def plain_softmax(scores, hidden):
    return scores.float().masked_fill(hidden.to(scores.device), -torch.inf).softmax(-1)


@pytest.mark.parametrize('window', [4, LENGTH])
@pytest.mark.parametrize('kind', MASKS)
def test_both_masks_hold(kind, window):
    scores, mask = make_scores().cuda(), MASKS[kind]
    hidden = DISTANCE.gt(window) | (MASKS['causal'] if mask is None else mask)
    softmax = make_softmax(window, is_fused=False)
    found = softmax(scores.clone(), None if mask is None else mask[None, None].cuda())
    torch.testing.assert_close(found, plain_softmax(scores, hidden))
    assert softmax.window_size == (window, 0)


@pytest.mark.skipif(package_info.MINOR >= 20, reason='it takes every mask for one that hides')
def test_a_mask_of_the_real_tokens_is_not_taken_for_one_that_hides():
    scores, is_real = make_scores().cuda(), torch.ones(1, LENGTH, dtype=torch.bool).cuda()
    found = make_softmax(4, is_fused=False)(scores.clone(), is_real)
    torch.testing.assert_close(found, plain_softmax(scores, (DISTANCE > 4) | (DISTANCE < 0)))


def test_the_window_holds_with_the_fused_softmax_on(monkeypatch):
    """The kernel, which may not be installed, knows only the causal mask."""
    monkeypatch.setattr(
        fused_softmax.ScaledUpperTriangMaskedSoftmax,
        'apply',
        lambda scores, scale: plain_softmax(scores, MASKS['causal']).bfloat16(),
    )
    softmax = make_softmax(4, is_fused=True)
    monkeypatch.setattr(softmax, 'get_batch_per_block', lambda *sizes: 1)
    scores = make_scores().bfloat16().cuda()
    right = plain_softmax(scores, (DISTANCE > 4) | (DISTANCE < 0)).bfloat16()
    torch.testing.assert_close(softmax(scores.clone(), None), right)
