import importlib
import importlib.util
from types import SimpleNamespace

import pytest
import torch

from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.spec_utils import ModuleSpec
from tests.unit_tests.test_utilities import Utils

vars(moe_utils).setdefault('te_general_gemm', None)  # Some releases need the name even without TE.


@pytest.fixture(autouse=True)
def groups():
    Utils.initialize_model_parallel(1, 1)
    if torch.cuda.is_available():
        tensor_parallel.model_parallel_cuda_manual_seed(1)
    yield
    Utils.destroy_model_parallel()


def build(**options):
    torch.manual_seed(1)
    usual = {'num_layers': 1, 'hidden_size': 8, 'num_attention_heads': 2, 'num_moe_experts': 4}
    quiet = {'hidden_dropout': 0, 'attention_dropout': 0, 'add_bias_linear': False}
    config = TransformerConfig(
        **{**usual, **quiet, **options}, use_cpu_initialization=True, init_method_std=0.5
    )
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=False)
    mtp = config.mtp_num_layers and gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, False)
    return GPTModel(config, spec, 16, 8, mtp_block_spec=mtp or None).cuda()


def run(model, **inputs):
    tokens = torch.arange(16).view(2, 8).cuda()
    future = torch.ones(1, 1, 8, 8).triu(1).bool().cuda()
    return model(tokens, tokens % 8, future, labels=tokens, **inputs)


FULL = {'recompute_granularity': 'full', 'recompute_method': 'uniform', 'recompute_num_layers': 1}


def mask_of(*lengths):
    return (torch.arange(8) >= torch.tensor(lengths)[:, None]).cuda()


def watch(module):
    """Gets the mask of each call of the routers in it, as [batch, sequence]."""
    masks = []

    def note(router, inputs):
        masks.append(None if inputs[1] is None else inputs[1].T.tolist())

    for name, each in module.named_modules():
        if name.endswith('router'):
            each.register_forward_pre_hook(note)
    return masks


def test_the_overlapped_schedule():
    from megatron.core.models.gpt import fine_grained_callables

    layer = build(moe_token_dispatcher_type='alltoall').decoder.layers[0]
    masks = watch(layer)
    first_step = fine_grained_callables.build_transformer_layer_callables(layer)[0][0]
    for mask in (mask_of(3, 6), None, mask_of(5, 1)):  # the microbatches share the layer
        unset = 'rotary_pos_emb rotary_pos_cos rotary_pos_sin packed_seq_params sequence_len_offset'
        future = torch.ones(1, 1, 8, 8).triu(1).bool().cuda()
        state = SimpleNamespace(**dict.fromkeys(unset.split()), attention_mask=future)
        state.padding_mask = mask
        node = SimpleNamespace(chunk_state=state, layer_state=SimpleNamespace(), is_mtp=False)
        node.detach = torch.detach
        first_step(node, torch.randn(8, 2, 8).cuda())
    assert masks == [mask_of(3, 6).tolist(), None, mask_of(5, 1).tolist()]


@pytest.mark.skipif(not hasattr(TransformerConfig, 'mlp_chunks_for_training'), reason='needs 0.18')
def test_a_chunked_mlp():
    model = build(mlp_chunks_for_training=4, moe_aux_loss_coeff=1.0, moe_z_loss_coeff=1.0)
    masks = watch(model)
    run(model, padding_mask=mask_of(3, 6)).sum().backward()  # the last chunk is all padding
    assert masks == [each.tolist() for each in mask_of(3, 6).chunk(4, dim=1)]
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize('recompute', [{}, FULL], ids=['plain', 'recomputed'])
def test_mtp(recompute):
    if recompute and hasattr(TransformerConfig, 'mlp_chunks_for_training'):
        pytest.skip('From 0.18 GPTModel hands the mask on.')
    model = build(mtp_num_layers=2, **recompute)
    masks = watch(model.mtp)
    losses = [run(model, padding_mask=mask_of(n, 6)).sum() for n in (3, 4)]
    forward = [mask_of(n - depth, 6 - depth).tolist() for n in (3, 4) for depth in (1, 2)]
    assert masks == forward
    losses[0].backward()
    assert masks[4:] == (forward[1::-1] if recompute else [])


def test_mtp_in_a_hybrid_model():
    if importlib.util.find_spec('megatron.core.models.hybrid'):
        from megatron.core.models.hybrid.hybrid_block import HybridStack as Stack
        from megatron.core.models.hybrid.hybrid_block import HybridStackSubmodules as Submodules
        from megatron.core.models.hybrid.hybrid_model import HybridModel as Model
    else:
        from megatron.core.models.mamba import MambaModel as Model
        from megatron.core.ssm.mamba_block import MambaStack as Stack
        from megatron.core.ssm.mamba_block import MambaStackSubmodules as Submodules
    if 'mtp_block_spec' not in Submodules.__dataclass_fields__:
        pytest.skip('This hybrid model has no MTP.')
    config = build(mtp_num_layers=1).config
    block = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=False)
    [layer] = gpt_layer_specs.get_gpt_mtp_block_spec(config, block, False).layer_specs
    from megatron.core.transformer import multi_token_prediction as mtp

    layer.submodules.mtp_model_layer = None
    mtp_spec = ModuleSpec(
        mtp.MultiTokenPredictionBlock,
        submodules=mtp.MultiTokenPredictionBlockSubmodules(layer_specs=[layer]),
    )
    submodules = Submodules(moe_layer=block.layer_specs[0], mtp_block_spec=mtp_spec)
    spec = ModuleSpec(Stack, params={'post_layer_norm': False}, submodules=submodules)
    model = Model(config, spec, 16, 8, hybrid_layer_pattern='E/E').cuda()
    masks = watch(model.mtp)
    run(model, padding_mask=mask_of(3, 6))
    assert masks == [mask_of(2, 5).tolist()]
