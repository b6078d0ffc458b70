import importlib.util
import inspect
import multiprocessing
import os
import shutil
import signal
import tempfile
from unittest import mock

import pytest
import torch
from torch.distributed.checkpoint import CheckpointException

from megatron.core import dist_checkpointing
from tests.unit_tests.test_utilities import Utils

NAME = 'megatron.core.dist_checkpointing.strategies.filesystem_async'  # up to 0.19
WRITER = importlib.import_module(NAME) if importlib.util.find_spec(NAME) else dist_checkpointing
pytestmark = pytest.mark.filterwarnings('ignore')
FORKS = hasattr(getattr(WRITER, 'FileSystemWriterAsync', None), 'write_preloaded_data_multiproc')
needs_processes = pytest.mark.skipif(not FORKS, reason='this release writes in threads')


@pytest.fixture
def folder():
    """One for all ranks. A forked manager starts faster than the one that Megatron would spawn."""
    Utils.initialize_model_parallel(1, 1)
    shared = [tempfile.mkdtemp() if Utils.rank == 0 else None]
    torch.distributed.broadcast_object_list(shared)
    manager = multiprocessing.get_context('fork').Manager()
    with manager, mock.patch.object(WRITER, '_results_queue', manager.Queue(), create=True):
        yield shared[0]
    Utils.destroy_model_parallel()
    if Utils.rank == 0:
        shutil.rmtree(shared[0])


def state(value):
    place = 0, Utils.rank, Utils.world_size
    tensors = {name: torch.full((4,), float(value)).cuda() for name in 'ab'}
    return {
        n: dist_checkpointing.ShardedTensor.from_rank_offsets(n, t, place)
        for n, t in tensors.items()
    }


def save(folder, asynchronous, patience=10):
    def give_up(*unused):
        pytest.fail('the save hangs')

    previous = signal.signal(signal.SIGALRM, give_up)
    signal.alarm(patience)
    try:
        request = dist_checkpointing.save(
            state(Utils.rank), folder, async_sharded_save=asynchronous
        )
        if asynchronous:
            calls = dist_checkpointing.strategies.async_utils.AsyncCallsQueue()
            calls.schedule_async_request(request)
            calls.maybe_finalize_async_calls(blocking=True)
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)


def killed(*args, **kwargs):
    os.kill(os.getpid(), signal.SIGKILL)


@needs_processes
@pytest.mark.parametrize(
    'name, failure, asynchronous',
    [
        ('_process_memory', RuntimeError('psutil is not installed'), False),
        ('_write_item', killed, False),
        ('_write_item', killed, True),
    ],
    ids=['no psutil', 'killed', 'killed in the background'],
)
def test_dead_writer_is_an_error_on_every_rank(name, failure, asynchronous, folder):
    """The last rank's writers die. A hang is reported by that rank first."""
    effect = failure if Utils.rank == Utils.world_size - 1 else getattr(WRITER, name)
    broken = mock.patch.object(WRITER, name, side_effect=effect)
    with broken, pytest.raises((RuntimeError, CheckpointException)):
        save(folder, asynchronous)
    assert not dist_checkpointing.check_is_distributed_checkpoint(folder)
    assert '.metadata' not in os.listdir(folder)


def test_healthy_save(folder):
    asked = FORKS and 'serialization_format' in inspect.signature(WRITER._write_item).parameters
    if asked and 'serialization_format' not in inspect.getsource(WRITER):
        pytest.skip('this release cannot write checkpoints with this torch')
    save(folder, asynchronous=False, patience=100)
    torch.distributed.barrier()
    loaded = dist_checkpointing.load(state(-1), folder)
    assert loaded['a'].tolist() == loaded['b'].tolist() == [Utils.rank] * 4
    assert WRITER.__dict__.get('mp', torch.multiprocessing) is torch.multiprocessing
