import pytest
import torch

from megatron.core.models.common.embeddings.rotary_pos_embedding import MultimodalRotaryEmbedding
from tests.unit_tests.test_utilities import Utils


@pytest.mark.parametrize('dtype', [torch.bfloat16, torch.float16, None])
def test_the_angles_are_exact(dtype):
    Utils.initialize_model_parallel(1, 1)
    embedding = MultimodalRotaryEmbedding(12, 1.0)
    positions = torch.tensor([257, 1001, 30001]).cuda()
    with torch.autocast('cuda', dtype, enabled=dtype is not None):
        found = embedding(positions.expand(3, 1, 3), [2, 2, 2])
    Utils.destroy_model_parallel()
    right = positions[:, None] * 10000 ** -(torch.arange(6).cuda() / 6)
    torch.testing.assert_close(found[:, 0, 0], right.repeat(1, 2))
