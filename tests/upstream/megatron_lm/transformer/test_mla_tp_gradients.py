import importlib.util

import pytest
import torch

from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import MLATransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.spec_utils import build_module
from tests.unit_tests.test_utilities import Utils

HAVE_TE = importlib.util.find_spec('transformer_engine') is not None
needs_te = pytest.mark.skipif(not HAVE_TE, reason='needs Transformer Engine')


class Norm(torch.nn.LayerNorm):
    def __init__(self, config, hidden_size, **unused):
        super().__init__(hidden_size)
        for parameter in self.parameters():
            parameter.sequence_parallel = config.sequence_parallel


def gradients(kind, tp, sp=False, qk_layernorm=False, change=None):
    """Of the projections, whose weights and upstream gradients do not depend on the layout."""
    Utils.initialize_model_parallel(tp, 1)
    if torch.cuda.is_available():
        tensor_parallel.model_parallel_cuda_manual_seed(1)
    sizes = ['q_lora_rank', 'kv_lora_rank', 'qk_head_dim', 'qk_pos_emb_head_dim', 'v_head_dim']
    config = MLATransformerConfig(
        num_layers=1,
        hidden_size=16,
        num_attention_heads=4,
        tensor_model_parallel_size=tp,
        sequence_parallel=sp,
        qk_layernorm=qk_layernorm,
        rope_type='rope',
        use_cpu_initialization=True,
        **dict.fromkeys(sizes, 16),
    )
    make_spec = gpt_layer_specs.get_gpt_layer_local_spec
    if kind == 'te':
        make_spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec
    spec = make_spec(multi_latent_attention=True).submodules.self_attention
    spec.submodules.core_attention = IdentityOp
    if qk_layernorm:
        spec.submodules.q_layernorm = spec.submodules.kv_layernorm = Norm
    attention = build_module(spec, config=config, layer_number=1)
    del attention.linear_proj
    if change:
        change(attention)
    rank, generator = parallel_state.get_tensor_model_parallel_rank(), torch.Generator()

    def is_sharded(name, parameter):
        return 'proj' in name and len(parameter) < {'q_down': 16, 'kv_down': 32}.get(
            name[7:-12], 128
        )

    for name, parameter in attention.named_parameters():
        parts = tp if is_sharded(name, parameter) else 1
        shape = parts * len(parameter), *parameter.shape[1:]
        parameter.data.copy_(torch.randn(shape, generator=generator).chunk(parts)[rank % parts] / 4)
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), attention.cuda())
    hidden = torch.randn(4, 2, 16, generator=generator).chunk(tp if sp else 1)[rank if sp else 0]
    loss = 0
    for output in attention.get_query_key_value_tensors(hidden.cuda())[:3]:
        weights = torch.randn(4, 2, 4, output.size(3), generator=generator).chunk(tp, 2)[rank]
        loss = loss + (output * weights.cuda()).sum()
    loss.backward()
    finalize_model_grads([model])
    found = {}
    for name, parameter in attention.named_parameters():
        found[name] = parameter.main_grad.clone()
        if is_sharded(name, parameter):
            found[name] = tensor_parallel.gather_from_sequence_parallel_region(found[name])
    return found


class TestMLATensorParallelGradients:
    def teardown_method(self):
        Utils.destroy_model_parallel()

    def check(self, kind, tp, sp, qk_layernorm=False):
        expected = gradients(kind, 1, qk_layernorm=qk_layernorm)
        found = gradients(kind, tp, sp, qk_layernorm)
        torch.testing.assert_close(found, expected, rtol=1e-2, atol=2e-2)  # which allows for TF32

    @pytest.mark.parametrize('tp, sp', [(2, False), (2, True), (4, True)])
    @pytest.mark.parametrize('kind', ['local', pytest.param('te', marks=needs_te)])
    def test_same_as_on_one_rank(self, kind, tp, sp):
        self.check(kind, tp, sp)

    @pytest.mark.parametrize('sp', [False, True])
    def test_norms_of_the_latents(self, sp):
        self.check('local', 2, sp, qk_layernorm=True)
