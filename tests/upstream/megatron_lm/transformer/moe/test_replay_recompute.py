import pytest
import torch

from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction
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


FULL = {'recompute_granularity': 'full', 'recompute_method': 'uniform', 'recompute_num_layers': 2}
SELECTIVE = {'recompute_granularity': 'selective', 'recompute_modules': ['moe']}


def gradients(habit, **recompute):
    """Of two microbatches that are both in flight, as in a pipeline."""
    RouterReplay.clear_global_router_replay_instances()
    model = build(num_layers=2, moe_enable_routing_replay=True, **recompute)
    generator = torch.Generator().manual_seed(2)

    def forward():
        routes = torch.rand(2, 16, 4, generator=generator).topk(2).indices.cuda()
        RouterReplay.set_replay_data(list(routes))
        return run(model).sum()

    RouterReplay.set_global_router_replay_action(RouterReplayAction.REPLAY_FORWARD)
    with torch.no_grad():  # as for log-probabilities
        forward()
    if habit != 'never clears the queue':
        RouterReplay.clear_global_indices()
    losses = forward(), forward()
    if habit == 'clears the action':
        RouterReplay.clear_global_router_replay_action()
    elif habit != 'stays in forward':
        RouterReplay.set_global_router_replay_action(RouterReplayAction.REPLAY_BACKWARD)
    for loss in losses:
        loss.backward()
    if habit == 'right' and recompute:
        replays = RouterReplay.global_router_replay_instances
        assert [each.replay_backward_list for each in replays] == [[], []]
    RouterReplay.clear_global_router_replay_instances()
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize('recompute', [FULL, SELECTIVE], ids=['full', 'selective'])
@pytest.mark.parametrize(
    'habit', ['never clears the queue', 'stays in forward', 'clears the action', 'right']
)
def test_the_gradients_are_those_without_recompute(habit, recompute):
    torch.testing.assert_close(gradients(habit, **recompute), gradients('right'))
