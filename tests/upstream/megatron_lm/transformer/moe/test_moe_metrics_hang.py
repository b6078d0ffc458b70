import inspect
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron.core import parallel_state
from megatron.core.transformer.moe import moe_utils
from tests.unit_tests.test_utilities import Utils

TAKES = inspect.signature(moe_utils.track_moe_metrics).parameters
NAMES = ['z_loss', 'load_balancing_loss']


@pytest.fixture(autouse=True)
def fresh_tracker(monkeypatch):
    """A stage that brings too short a tensor gets an error here, instead of a hang."""
    all_reduce = dist.all_reduce

    def checked(tensor, *args, group=None, **kwargs):
        lengths = [None] * dist.get_world_size(group)
        dist.all_gather_object(lengths, tensor.numel(), group=group)
        assert len(set(lengths)) == 1, lengths
        return all_reduce(tensor, *args, group=group, **kwargs)

    monkeypatch.setattr(dist, 'all_reduce', checked)
    yield
    Utils.destroy_model_parallel()


@pytest.mark.parametrize('mtp_layers', [None, 2])
@pytest.mark.parametrize('moe_stage', [0, 1])
def test_every_stage_logs_the_one_that_has_experts(moe_stage, mtp_layers):
    if mtp_layers and 'mtp_num_layers' not in TAKES:
        pytest.skip('not in this release')
    Utils.initialize_model_parallel(1, 2)
    for holder in (parallel_state, moe_utils):
        getattr(holder, 'get_moe_layer_wise_logging_tracker', dict)().clear()
    if hasattr(moe_utils, 'get_moe_metrics_tracker'):
        moe_utils.get_moe_metrics_tracker().metrics.clear()
    layers = 4 + (mtp_layers or 0)
    told = {
        'force_initialize': True,
        'track_names': NAMES,
        'num_layers': 4,
        'mtp_num_layers': mtp_layers,
    }
    for step in (1, 2):
        if parallel_state.get_pipeline_model_parallel_rank() == moe_stage:
            for index, name in enumerate(NAMES):
                loss = torch.tensor(float(layers * (step + index))).cuda()
                moe_utils.save_to_aux_losses_tracker(name, loss, 1 + 2 * moe_stage, layers)
        dist.barrier()  # In training, the optimizer's step lies between.
        logged = {}
        moe_utils.track_moe_metrics(
            1, step, mock.Mock(), None, logged, **{k: v for k, v in told.items() if k in TAKES}
        )
        assert [logged.get(name, torch.zeros(())).item() for name in NAMES] == [step, step + 1]
