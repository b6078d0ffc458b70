import pytest
import torch

from megatron.core import optimizer as optimizers
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils

KINDS = {
    'fp32': {},
    'bf16': {'bf16': True},
    'distributed': {'use_distributed_optimizer': True},
    'chained': {'bf16': True},
}


class Run:
    """Two weights of one size, of which one may have a rate of its own, and a bias."""

    def __init__(self, kind, lr, head_lr=None, decay=0.1, override=False):
        dtype = torch.bfloat16 if KINDS[kind].get('bf16') else torch.float32
        shapes = {'body': (32, 32), 'head': (32, 32), 'bias': (1024,), 'expert': (32, 32)}
        self.weights = torch.nn.ParameterDict(
            {name: torch.ones(shape, dtype=dtype) for name, shape in shapes.items()}
        ).cuda()
        self.weights['head'].is_embedding_or_output_parameter = True
        self.weights['expert'].allreduce = kind != 'chained'
        config = TransformerConfig(num_layers=1, hidden_size=4, num_attention_heads=1)
        ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=kind == 'distributed')
        model = DistributedDataParallel(config, ddp_config, self.weights)
        settings = optimizers.OptimizerConfig(lr=lr, min_lr=lr / 2, clip_grad=0, **KINDS[kind])
        more = {}
        if head_lr and hasattr(optimizers, 'ParamKey'):
            head = optimizers.ParamKey(attr='is_embedding_or_output_parameter')
            more['config_overrides'] = {head: {'max_lr': head_lr, 'min_lr': head_lr / 2}}
        elif head_lr:
            settings.decoupled_lr, settings.decoupled_min_lr = head_lr, head_lr / 2
        try:
            self.optimizer = optimizers.get_megatron_optimizer(settings, [model], **more)
        except AssertionError as error:
            if 'Please install Apex' in str(error):
                pytest.skip('this release needs apex or Transformer Engine for that optimizer')
            raise
        rates, decays = (0, lr, lr / 2, 0, 4, 'linear'), (decay, decay, 4, 'constant')
        self.scheduler = OptimizerParamScheduler(
            self.optimizer, *rates, *decays, not override, override
        )
        for part in getattr(self.optimizer, 'chained_optimizers', [self.optimizer]):
            for index, group in enumerate(part.optimizer.param_groups):
                for parameter in group['params']:
                    parameter.grad = torch.full_like(parameter, 1 + index)
            part.optimizer.step()

    def saved(self, folder):
        self.scheduler.step(2)  # half way from the greatest rate to the least
        torch.save([self.optimizer.state_dict(), self.scheduler.state_dict()], folder / 'state')
        return self

    def resumed(self, folder):
        of_optimizer, of_scheduler = torch.load(folder / 'state', weights_only=False)
        self.optimizer.load_state_dict(of_optimizer)
        self.scheduler.load_state_dict(of_scheduler)
        return self

    def groups(self):
        names = 'lr', 'weight_decay', 'max_lr', 'min_lr', 'is_decoupled_lr', 'wd_mult'
        return [[group[name] for name in names] for group in self.optimizer.param_groups]

    def rates(self):
        return sorted({group['lr'] for group in self.optimizer.param_groups})


@pytest.mark.parametrize('kind', KINDS)
class TestResumeLearningRate:
    def setup_method(self):
        Utils.initialize_model_parallel(1, 1)

    def teardown_method(self):
        Utils.destroy_model_parallel()

    @pytest.mark.parametrize('head_lr', [None, 8])
    def test_plain_resume(self, kind, head_lr, tmp_path):
        before = Run(kind, 4, head_lr).saved(tmp_path)
        assert before.rates() == ([3, 6] if head_lr else [3])
        assert Run(kind, 4, head_lr).resumed(tmp_path).groups() == before.groups()

    @pytest.mark.parametrize('head_lr', [None, 8])
    def test_override(self, kind, head_lr, tmp_path):
        Run(kind, 4, head_lr).saved(tmp_path)
        after = Run(kind, 1, head_lr and 2, decay=0.5, override=True).resumed(tmp_path)
        assert after.rates() == ([0.75, 1.5] if head_lr else [0.75])
        assert max(group['weight_decay'] for group in after.optimizer.param_groups) == 0.5

    def test_without_the_override_the_checkpoint_wins(self, kind, tmp_path):
        before = Run(kind, 4, 8).saved(tmp_path)
        assert Run(kind, 1, 2, decay=0.5).resumed(tmp_path).groups() == before.groups()
