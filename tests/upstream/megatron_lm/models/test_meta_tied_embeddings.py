import pytest
import torch

from megatron.core import parallel_state, tensor_parallel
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


@pytest.mark.parametrize('is_tied, mtp_layers', [(True, None), (True, 1), (False, 1)])
def test_the_last_stage_gets_the_first_stages_values(is_tied, mtp_layers):
    def count_up(weight):
        return weight.data.copy_(torch.arange(weight.numel(), device=weight.device).view_as(weight))

    options = {'init_model_with_meta_device': True, 'mtp_num_layers': mtp_layers}
    with torch.device('meta'):
        stage = build_stage(is_tied, init_method=count_up, **options)
    assert stage.config.init_model_with_meta_device
    assert stage.shared_embedding_or_output_weight().flatten().tolist() == list(range(128))
