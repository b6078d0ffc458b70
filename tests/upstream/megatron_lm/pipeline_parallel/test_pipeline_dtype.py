import pytest
import torch

from megatron.core import parallel_state, tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.pipeline_parallel import get_forward_backward_func, p2p_communication
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils

SHAPE = (3, 2, 4)
UNBATCHED = {'batch_p2p_comm': False}
SCHEDULES = {
    'batched': (2, None, {}),
    'unbatched': (2, None, UNBATCHED),
    'variable': (2, None, {'variable_seq_lengths': True, 'moe_token_dispatcher_type': 'alltoall'}),
    'interleaved': (4, 2, {}),
    'overlapped': (2, 2, {'overlap_p2p_comm': True, **UNBATCHED}),
}


class Stage(torch.nn.Module):
    """A pipeline stage that applies `function` to what it received, or else to its data."""

    model_type = ModelType.encoder_or_decoder

    def __init__(self, config, function, vp_stage=None):
        super().__init__()
        self.config, self.function, self.vp_stage = config, function, vp_stage

    def set_input_tensor(self, tensors):
        self.received = tensors[0]

    def forward(self, data):
        return self.function(data if self.received is None else self.received)


def make_config(pp, chunks, posted, **options):
    Utils.initialize_model_parallel(options.get('tensor_model_parallel_size', 1), pp, chunks)
    return TransformerConfig(
        **{'num_layers': pp * (chunks or 1), 'hidden_size': 4, 'num_attention_heads': 2, **options},
        pipeline_model_parallel_size=pp,
        virtual_pipeline_model_parallel_size=chunks,
        pipeline_dtype=posted,
    )


def call(config, name, *args, **kwargs):
    """Call a function of p2p_communication, which newer releases have as a method."""
    if hasattr(p2p_communication, name):
        return getattr(p2p_communication, name)(*args, config=config, **kwargs)
    group = parallel_state.get_pipeline_model_parallel_group()
    return getattr(p2p_communication.P2PCommunicator(group, config), name)(*args, **kwargs)


def run_schedule(stages, forward, inputs, shape):
    return get_forward_backward_func()(
        forward_step_func=lambda data, stage: (
            forward(stage, next(data)),
            lambda y: (y.float().mean(), y.float().mean().item()),
        ),
        data_iterator=[iter(inputs) for _ in stages],
        model=stages,
        num_microbatches=len(inputs),
        seq_length=shape[0],
        micro_batch_size=shape[1],
    )


def with_torch_norms(model):
    """Where Transformer Engine or apex is installed, even the local spec gets their norms."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if name.endswith('layernorm') and hasattr(child, 'weight'):
                setattr(parent, name, torch.nn.LayerNorm(child.weight.shape))
    return model.cuda()


def make_gpt(pp):
    config = make_config(
        pp,
        None,
        torch.bfloat16,
        num_layers=2,
        hidden_size=32,
        tensor_model_parallel_size=2,
        add_bias_linear=False,
        enable_autocast=True,
        autocast_dtype=torch.bfloat16,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        init_method_std=0.1,
    )
    torch.manual_seed(1)
    if torch.cuda.is_available():
        tensor_parallel.model_parallel_cuda_manual_seed(1)
    rank = parallel_state.get_pipeline_model_parallel_rank()
    ends = {'pre_process': rank == 0, 'post_process': rank == pp - 1}
    model = with_torch_norms(GPTModel(config, get_gpt_layer_local_spec(), 32, 8, **ends))
    model.model_type = ModelType.encoder_or_decoder
    names = {n.replace('layers.0', f'layers.{rank}'): p for n, p in model.named_parameters()}
    return model, names


def run_gpt(model):
    batches = torch.randint(32, (4, 2, 8), generator=torch.Generator().manual_seed(2)).cuda()
    positions, mask = torch.arange(8).expand(2, 8).cuda(), torch.ones(1, 1, 8, 8).triu(1).bool()

    def forward(model, tokens):
        return model(tokens, positions, mask.cuda(), labels=tokens.roll(-1, 1))

    return run_schedule([model], forward, list(batches), shape=(8, 2))


class TestPipelineDtype:
    def teardown_method(self):
        Utils.destroy_model_parallel()

    @pytest.mark.parametrize('batched', [True, False])
    @pytest.mark.parametrize('direction', ['forward', 'backward'])
    def test_message_arrives_as_posted(self, batched, direction):
        config = make_config(4, None, torch.bfloat16, batch_p2p_comm=batched)
        rank = parallel_state.get_pipeline_model_parallel_rank()
        sender = (rank + (-1 if direction == 'forward' else 1)) % 4
        values = torch.arange(24.0).view(4, 2, 3).transpose(0, 2).cuda()
        dtypes = (torch.float16, torch.bfloat16, torch.float32)
        for config.pipeline_dtype in dtypes:
            for dtype in dtypes:
                for message in ((values + rank).to(dtype).contiguous(), (values + rank).to(dtype)):
                    name = f'send_{direction}_recv_{direction}'
                    received = call(config, name, message, True, SHAPE)
                    assert torch.equal(received, (values + sender).to(config.pipeline_dtype))

    @pytest.mark.parametrize('schedule', SCHEDULES)
    @pytest.mark.parametrize('deallocate', [False, True])
    @pytest.mark.parametrize(
        'produced, posted', [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)]
    )
    def test_schedule_matches_autograd(self, schedule, deallocate, produced, posted):
        pp, chunks, options = SCHEDULES[schedule]
        config = make_config(pp, chunks, posted, deallocate_pipeline_outputs=deallocate, **options)
        weights = [
            torch.tensor(1 + i / 7).cuda().requires_grad_() for i in range(config.num_layers)
        ]
        layers = [lambda x, w=w: (w * x.float() + 1).to(produced) for w in weights]
        inputs = [torch.arange(24.0).view(SHAPE).cuda() / (3 + i) for i in range(8)]

        outputs = [layers[0](x) for x in inputs]
        for layer in layers[1:]:
            outputs = [layer(y.to(posted)) for y in outputs]
        expected = [y.float().mean() for y in outputs]
        expected_grads = torch.autograd.grad(sum(expected) / len(inputs), weights)

        rank = parallel_state.get_pipeline_model_parallel_rank()
        stages = [Stage(config, layer, i) for i, layer in enumerate(layers[rank::pp])]
        losses = run_schedule(stages, Stage.__call__, inputs, SHAPE)
        assert losses == ([loss.item() for loss in expected] if rank == pp - 1 else [])
        torch.testing.assert_close([w.grad for w in weights[rank::pp]], expected_grads[rank::pp])

    def test_right_message_is_not_copied(self, monkeypatch):
        config = make_config(2, None, torch.bfloat16)
        sent = []
        monkeypatch.setattr(
            torch.distributed, 'batch_isend_irecv', lambda ops: sent.extend(ops) or []
        )
        for dtype in (torch.bfloat16, torch.int64):
            output = torch.ones(SHAPE, dtype=dtype).cuda()
            call(config, 'send_forward_recv_forward', output, False, SHAPE)
            assert sent.pop().tensor is output

    def test_gpt_without_biases_matches_one_stage(self):
        whole, expected = make_gpt(pp=1)
        expected_losses = run_gpt(whole)
        stage, parameters = make_gpt(pp=2)
        for name, parameter in parameters.items():
            parameter.data.copy_(expected[name])
        losses = run_gpt(stage)

        # The residual is rounded to bfloat16 once more, between the stages.
        assert losses == (pytest.approx(expected_losses, abs=5e-3) if stage.post_process else [])
        for name, parameter in parameters.items():
            error = (parameter.grad - expected[name].grad).norm() / expected[name].grad.norm()
            assert error < 0.03, name
