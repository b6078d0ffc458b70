import pytest
import torch

from megatron.core import optimizer, parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils


@pytest.fixture(autouse=True)
def groups():
    Utils.initialize_model_parallel(1, 2)
    if torch.cuda.is_available():
        tensor_parallel.model_parallel_cuda_manual_seed(1)
    yield
    Utils.destroy_model_parallel()


def build_stage(is_tied, **options):
    config = TransformerConfig(
        num_layers=2,
        hidden_size=8,
        num_attention_heads=2,
        pipeline_model_parallel_size=2,
        pipeline_dtype=torch.float32,
        **options,
    )
    is_last = parallel_state.is_pipeline_last_stage()
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=False)
    has_mtp = is_last and config.mtp_num_layers
    mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, False) if has_mtp else None
    return GPTModel(
        config,
        spec,
        16,
        8,
        pre_process=not is_last,
        post_process=is_last,
        position_embedding_type='none',
        share_embeddings_and_output_weights=is_tied,
        mtp_block_spec=mtp,
    )


@pytest.mark.parametrize('is_tied', [True, False])
@pytest.mark.parametrize('decoupled_lr', [0.01, None])
def test_both_copies_get_the_embeddings_rate(is_tied, decoupled_lr):
    stage = build_stage(is_tied, mtp_num_layers=1, use_cpu_initialization=True).cuda()
    model = DistributedDataParallel(stage.config, DistributedDataParallelConfig(), stage)
    settings = optimizer.OptimizerConfig(lr=1, min_lr=0, decoupled_lr=decoupled_lr)
    overrides = {}
    if hasattr(optimizer, 'get_standard_config_overrides'):
        overrides['config_overrides'] = optimizer.get_standard_config_overrides(settings)
    groups = optimizer.get_megatron_optimizer(settings, [model], **overrides).param_groups
    rates = {parameter: group['max_lr'] for group in groups for parameter in group['params']}
    assert rates[stage.embedding.word_embeddings.weight] == (decoupled_lr or 1)
    assert rates[stage.decoder.layers[0].mlp.linear_fc2.weight] == 1
