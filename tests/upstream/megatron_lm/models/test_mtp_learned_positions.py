import pytest
import torch

from megatron.core import tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils


@pytest.mark.parametrize(
    'positions, is_first_stage, is_frozen, is_refused',
    [
        ('learned_absolute', False, False, True),
        ('learned_absolute', True, False, False),
        ('learned_absolute', False, True, False),
        ('rope', False, False, False),
    ],
)
def test_only_a_second_table_that_trains_is_refused(
    positions, is_first_stage, is_frozen, is_refused
):
    Utils.initialize_model_parallel(1, 1)
    if torch.cuda.is_available():
        tensor_parallel.model_parallel_cuda_manual_seed(1)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=8,
        num_attention_heads=2,
        mtp_num_layers=1,
        use_cpu_initialization=True,
    )
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=False)
    stage = GPTModel(
        config,
        spec,
        8,
        8,
        pre_process=is_first_stage,
        position_embedding_type=positions,
        mtp_block_spec=gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, False),
    ).cuda()
    stage.embedding.requires_grad_(not is_frozen)
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), stage)
    if is_refused:
        with pytest.raises(ValueError, match='learned position embeddings'):
            get_megatron_optimizer(OptimizerConfig(lr=0), [model])
    else:
        assert len(get_megatron_optimizer(OptimizerConfig(lr=0), [model]).param_groups) > 0
    Utils.destroy_model_parallel()
