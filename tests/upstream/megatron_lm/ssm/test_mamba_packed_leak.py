import pytest
import torch
import torch.nn.functional as F

from megatron.core import package_info, tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.ssm import mamba_mixer
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils


def plain_scan(zxBCdt, conv_weight, conv_bias, dt_bias, A, D, headdim, seq_idx, **unused):
    """The kernel's recurrence for one group and one row, which restarts where seq_idx changes."""
    heads = len(A)
    z, xBC, dt = zxBCdt[0].split([heads * headdim, len(conv_weight), heads], -1)
    outputs = []
    for i in range(len(z)):
        if i == 0 or (seq_idx is not None and seq_idx[0, i] != seq_idx[0, i - 1]):
            state, recent = 0, torch.zeros_like(conv_weight)
        recent = torch.cat([recent[:, 1:], xBC[i, :, None]], 1)
        mixed = F.silu((recent * conv_weight).sum(1) + conv_bias)
        x, (B, C) = mixed[: heads * headdim].view(heads, -1), mixed[heads * headdim :].chunk(2)
        step = F.softplus(dt[i] + dt_bias)[:, None, None]
        state = state * (step * A[:, None, None]).exp() + step * x[..., None] * B
        outputs.append((state @ C + D[:, None] * x).flatten() * F.silu(z[i]))
    return torch.stack(outputs)[None]


@pytest.fixture
def mixer(monkeypatch):
    if not mamba_mixer.HAVE_MAMBA_SSM or not torch.cuda.is_available():
        monkeypatch.setattr(mamba_mixer, 'HAVE_MAMBA_SSM', True)
        monkeypatch.setattr(mamba_mixer, 'mamba_split_conv1d_scan_combined', plain_scan, False)
        monkeypatch.setattr(
            mamba_mixer, '_check_mamba_sequence_packing_support', lambda **unused: (True, None)
        )
    Utils.initialize_model_parallel(1, 1)
    torch.manual_seed(1)
    if torch.cuda.is_available():
        tensor_parallel.model_parallel_cuda_manual_seed(1)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=16,
        num_attention_heads=2,
        mamba_state_dim=8,
        mamba_head_dim=4,
        mamba_num_groups=1,
        init_method_std=0.3,
        use_cpu_initialization=True,
    )
    yield mamba_mixer.MambaMixer(
        config,
        mamba_mixer.MambaMixerSubmodules(
            in_proj=tensor_parallel.ColumnParallelLinear, out_proj=tensor_parallel.RowParallelLinear
        ),
        config.hidden_size,
        rmsnorm=False,
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    ).cuda()
    Utils.destroy_model_parallel()


def boundaries(values):
    return torch.tensor(values, dtype=torch.int).cuda()


def assert_as_one_by_one(mixer, packing, lengths):
    row = torch.randn(sum(lengths), 1, 16).cuda()
    alone = torch.cat([mixer(document)[0] for document in row.split(lengths)])
    packed, _ = mixer(row, packed_seq_params=packing)
    torch.testing.assert_close(packed, alone, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    'real, padded, total_tokens, lengths',
    [
        ([0, 5, 12], None, None, [5, 7]),
        ([0, 5, 12], None, 12, [5, 7]),
        ([0, 12], None, None, [12]),
        ([0, 3, 3, 9], None, None, [3, 6, 3]),
        ([0, 3, 9], [0, 4, 12], None, [4, 8]),
    ],
)
def test_each_document_gives_what_it_gives_alone(mixer, real, padded, total_tokens, lengths):
    if total_tokens and not hasattr(PackedSeqParams, 'total_tokens'):
        pytest.skip('this release has no total_tokens')
    packing = PackedSeqParams(
        qkv_format='thd',
        cu_seqlens_q=boundaries(real),
        cu_seqlens_q_padded=padded and boundaries(padded),
        **({'total_tokens': total_tokens} if total_tokens else {}),
    )
    assert_as_one_by_one(mixer, packing, lengths)


def test_boundaries_that_are_refilled_in_place(mixer):
    packing = PackedSeqParams(qkv_format='thd', cu_seqlens_q=boundaries([0, 5, 12]))
    assert_as_one_by_one(mixer, packing, [5, 7])
    packing.cu_seqlens_q.data[1] = 8  # As a broadcast does, this leaves the tensor's version alone.
    assert_as_one_by_one(mixer, packing, [8, 4])


def test_boundaries_that_were_made_in_inference_mode(mixer):
    with torch.inference_mode():
        packing = PackedSeqParams(qkv_format='thd', cu_seqlens_q=boundaries([0, 5, 12]))
    assert_as_one_by_one(mixer, packing, [5, 7])


@pytest.mark.skipif(not 17 <= package_info.MINOR < 20, reason='this release raises on them')
def test_boundaries_with_a_batch_dimension(mixer):
    packing = PackedSeqParams(qkv_format='thd', cu_seqlens_q=boundaries([[0, 5, 12]]))
    assert_as_one_by_one(mixer, packing, [5, 7])
