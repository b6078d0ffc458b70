from unittest import mock

import pytest
import torch

from megatron.core import distributed, parallel_state, tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import get_forward_backward_func, schedules
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils

pytest.importorskip('fused_weight_gradient_mlp_cuda')
MICROBATCHES = 4


class Stage(torch.nn.Module):
    """The last one ends in an output layer, which with MTP it calls twice, as GPTModel does."""

    model_type = ModelType.encoder_or_decoder
    share_embeddings_and_output_weights = False

    def __init__(self, config, vp_stage, post_process):
        super().__init__()
        self.config, self.vp_stage, self.post_process = config, vp_stage, post_process
        self.pre_process = False
        self.embedding = torch.nn.Parameter(torch.ones(1, 1))
        if post_process:
            buffers = {'embedding_activation_buffer': [], 'grad_output_buffer': []}
            vars(self).update(buffers)
            self.output_layer = tensor_parallel.ColumnParallelLinear(
                1, 1, config=config, init_method=torch.nn.init.ones_, bias=False, **buffers
            )

    def set_input_tensor(self, tensors):
        self.received = tensors[0]

    def shared_embedding_or_output_weight(self):
        has_mtp = getattr(self.config, 'mtp_num_layers', None)
        return self.embedding if has_mtp else self.output_layer.weight

    def forward(self, value):
        hidden = self.embedding * (value if self.received is None else self.received)
        if not self.post_process:
            return hidden
        has_mtp = getattr(self.config, 'mtp_num_layers', None)
        extra = 3 * self.output_layer(2 * hidden)[0] if has_mtp else 0
        return self.output_layer(hidden)[0] + extra


def train(chunks=1, overlap=True, aligned=False, **fields):
    """Checks three steps, and returns each step's reductions and drains in their order."""
    virtual = chunks if chunks > 1 else None
    Utils.initialize_model_parallel(1, 2, virtual_pipeline_model_parallel_size=virtual)
    config = TransformerConfig(
        num_layers=4,
        hidden_size=1,
        num_attention_heads=1,
        pipeline_model_parallel_size=2,
        virtual_pipeline_model_parallel_size=virtual,
        pipeline_dtype=torch.float32,
        batch_p2p_comm=False,
        use_cpu_initialization=True,
        gradient_accumulation_fusion=True,
        defer_embedding_wgrad_compute=True,
        **fields,
    )
    is_last = parallel_state.get_pipeline_model_parallel_rank() == 1
    stages = [
        Stage(config, virtual and i, is_last and i == chunks - 1).cuda() for i in range(chunks)
    ]
    ddp_config = distributed.DistributedDataParallelConfig(overlap_grad_reduce=overlap)
    models = [distributed.DistributedDataParallel(config, ddp_config, stage) for stage in stages]

    def of_each(name):
        return [getattr(model, name) for model in models] if virtual else getattr(models[0], name)

    config.no_sync_func = of_each('no_sync') if overlap else None
    config.grad_sync_func = of_each('start_grad_sync') if aligned else None
    config.finalize_model_grads_func = lambda *a, **k: [m.finish_grad_sync() for m in models]
    replica = parallel_state.get_data_parallel_rank()
    mean = (parallel_state.get_data_parallel_world_size() + 1) / 2 * (MICROBATCHES + 1) / 2
    expected = mean * (7 if fields.get('mtp_num_layers') else 1)
    for _ in range(3):
        for model in models:
            model.zero_grad_buffer()
        values = (torch.arange(1.0, MICROBATCHES + 1) * (replica + 1)).view(-1, 1, 1, 1).cuda()
        get_forward_backward_func()(
            forward_step_func=lambda data, model: (model(next(data)), lambda x: (x.sum(), {})),
            data_iterator=[iter(values) for _ in models],
            model=models,
            num_microbatches=MICROBATCHES,
            seq_length=1,
            micro_batch_size=1,
        )
        for parameter in (p for stage in stages for p in stage.parameters()):
            assert parameter.main_grad.item() == expected
        assert config.defer_embedding_wgrad_compute or config.mtp_num_layers
    return is_last


class TestDeferredWgrad:
    def teardown_method(self):
        Utils.destroy_model_parallel()

    @pytest.mark.parametrize(
        'options',
        [
            {'overlap': False},
            {},
            {'aligned': True},
            {'wgrad_deferral_limit': 2},
            {'chunks': 2},
            {'chunks': 2, 'aligned': True},
        ],
        ids=str,
    )
    def test_gradient_is_the_mean_over_the_replicas(self, options):
        train(**options)

    @pytest.mark.parametrize('overlap', [False, True])
    def test_multi_token_prediction(self, overlap):
        if not hasattr(TransformerConfig, 'mtp_num_layers'):
            pytest.skip('this release has no multi-token prediction')
        train(overlap=overlap, mtp_num_layers=1)

    def test_reduction_starts_after_the_drain(self):
        """The values alone could be right by winning the race."""
        calls = []

        def noting(holder, name):
            function = getattr(holder, name)

            def noted(*args, **kwargs):
                calls.append(name)
                return function(*args, **kwargs)

            return mock.patch.object(holder, name, noted)

        drains = noting(schedules, 'drain_embedding_wgrad_compute')
        with drains, noting(torch.distributed, 'all_reduce'):
            is_last = train()
        assert calls == (['drain_embedding_wgrad_compute'] * is_last + ['all_reduce']) * 3
