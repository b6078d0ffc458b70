import inspect

import pytest
import torch

from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import get_forward_backward_func, p2p_communication, schedules
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils

SEQ, BATCH, HIDDEN = 8, 2, 4
OVERLAPPED = {'batch_p2p_comm': False, 'overlap_p2p_comm': True}
VARIABLE = {'variable_seq_lengths': True, 'moe_token_dispatcher_type': 'alltoall'}
ARGUMENTS = inspect.signature(schedules.forward_backward_pipelining_without_interleaving).parameters

both_modes = pytest.mark.parametrize('forward_only', [False, True])
needs_adjusting = pytest.mark.skipif(
    'adjust_tensor_shapes_fn' not in ARGUMENTS, reason='not in this release'
)


def needs(option):
    return pytest.mark.skipif(not hasattr(TransformerConfig, option), reason='not in this release')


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


def make_stages(chunks=None, tp=1, cp=1, **options):
    Utils.initialize_model_parallel(tp, 2, chunks, context_parallel_size=cp)
    config = TransformerConfig(
        num_layers=2 * (chunks or 1),
        hidden_size=HIDDEN,
        num_attention_heads=2,
        tensor_model_parallel_size=tp,
        context_parallel_size=cp,
        pipeline_model_parallel_size=2,
        virtual_pipeline_model_parallel_size=chunks,
        pipeline_dtype=torch.float32,
    )
    vars(config).update(options)  # only what the schedules see matters here
    one = torch.ones(()).cuda().requires_grad_()
    return [Stage(config, lambda x: one * x, i) for i in range(chunks or 1)]


def run(stages, shapes, forward_only, **arguments):
    """Pass one microbatch of ones of each shape down the pipeline, and check what arrives."""
    sums = get_forward_backward_func()(
        forward_step_func=lambda data, stage: (
            stage(torch.ones(next(data)).cuda()),
            lambda y: (y.sum(), y.sum().item()),
        ),
        data_iterator=[iter(shapes) for _ in stages],
        model=stages,
        num_microbatches=len(shapes),
        seq_length=SEQ,
        micro_batch_size=BATCH,
        forward_only=forward_only,
        **arguments,
    )
    assert sums == ([] if is_first_stage() else [torch.Size(shape).numel() for shape in shapes])


def is_first_stage():
    return parallel_state.get_pipeline_model_parallel_rank() == 0


def adjusted(shape):
    return lambda to_receive, to_send: ([shape], [shape])


class TestRefusals:
    """Only the first stage runs, since the others would wait for it."""

    @pytest.fixture(autouse=True)
    def no_wire(self, monkeypatch):
        self.sent = []

        def record(*, tensor_send_next, **kwargs):
            if tensor_send_next is not None:
                self.sent.append(tuple(tensor_send_next.shape))
                assert self.sent[-1] != self.wrong, 'the wrong shape was sent'
            return []

        monkeypatch.setattr(p2p_communication, '_batched_p2p_ops', record)
        monkeypatch.setattr(p2p_communication, '_p2p_ops', record)
        yield
        Utils.destroy_model_parallel()

    def check(self, stages, shapes, forward_only, posted=(SEQ, BATCH, HIDDEN), **arguments):
        self.wrong = shapes[-1]
        if is_first_stage():
            with pytest.raises(RuntimeError, match='variable_seq_lengths') as error:
                run(stages, shapes, forward_only, **arguments)
            assert 'stage 0' in str(error.value)
            assert str(self.wrong) in str(error.value) and str(posted) in str(error.value)

    @both_modes
    @pytest.mark.parametrize('chunks, options', [(None, {}), (2, {}), (2, OVERLAPPED)])
    def test_wrong_shapes(self, chunks, options, forward_only):
        stages = make_stages(chunks, **options)
        short, long, packed = (SEQ, 1, HIDDEN), (SEQ + 1, BATCH, HIDDEN), (SEQ * BATCH, 1, HIDDEN)
        equally_large = [] if forward_only else [packed, (BATCH, SEQ, HIDDEN)]
        for shape in (short, long, *equally_large):
            self.check(stages, [shape] * 2, forward_only)

    @both_modes
    def test_short_last_batch(self, forward_only):
        self.check(make_stages(), [(SEQ, BATCH, HIDDEN), (SEQ, 1, HIDDEN)], forward_only)
        assert self.sent == ([(SEQ, BATCH, HIDDEN)] if is_first_stage() else [])

    @both_modes
    def test_sequence_that_was_not_split(self, forward_only):
        stages = make_stages(tp=2, sequence_parallel=True)
        self.check(stages, [(SEQ, BATCH, HIDDEN)], forward_only, posted=(SEQ // 2, BATCH, HIDDEN))

    @needs_adjusting
    def test_adjusted_shapes(self):
        arguments = {'posted': (3, 5, 7), 'adjust_tensor_shapes_fn': adjusted((3, 5, 7))}
        self.check(make_stages(), [(SEQ, BATCH, HIDDEN)], forward_only=False, **arguments)


class TestRunsThatWork:
    def teardown_method(self):
        Utils.destroy_model_parallel()

    @both_modes
    @pytest.mark.parametrize('chunks', [None, 2])
    @pytest.mark.parametrize(
        'options, shape',
        [
            ({}, (SEQ, BATCH, HIDDEN)),
            ({'tp': 2}, (SEQ, BATCH, HIDDEN)),
            ({'tp': 2, 'sequence_parallel': True}, (SEQ // 2, BATCH, HIDDEN)),
            ({'cp': 2}, (SEQ // 2, BATCH, HIDDEN)),
            (VARIABLE, (3, 1, HIDDEN)),
            pytest.param({'mtp_standalone': True}, (3, 1, HIDDEN), marks=needs('mtp_standalone')),
            pytest.param(
                {'enable_mhc_connections': True, 'mhc_num_residual_streams': 3},
                (SEQ, BATCH, 3 * HIDDEN),
                marks=needs('enable_mhc_connections'),
            ),
        ],
    )
    def test_configuration(self, options, shape, chunks, forward_only):
        run(make_stages(chunks, **options), [shape] * 4, forward_only)

    @pytest.mark.parametrize('chunks', [None, 2])
    def test_equally_large_message_without_a_gradient(self, chunks):
        run(make_stages(chunks), [(SEQ * BATCH, 1, HIDDEN)] * 2, forward_only=True)

    def test_extra_dimension_of_one(self):
        run(make_stages(), [(1, SEQ, BATCH, HIDDEN)], forward_only=True)

    @needs_adjusting
    @both_modes
    def test_adjusted_shapes(self, forward_only):
        adjust = adjusted((3, 5, 7))
        run(make_stages(), [(3, 5, 7)] * 3, forward_only, adjust_tensor_shapes_fn=adjust)

    @pytest.mark.skipif(
        not hasattr(p2p_communication, 'is_single_shape'), reason='not in this release'
    )
    @both_modes
    def test_adjusted_to_a_bare_shape(self, forward_only):
        def adjust(to_receive, to_send):
            return [(3, 5, 7)], (3, 5, 7) if is_first_stage() else None

        run(make_stages(), [(3, 5, 7)] * 3, forward_only, adjust_tensor_shapes_fn=adjust)

    @needs_adjusting
    def test_only_the_receiver_is_adjusted(self):
        def adjust(to_receive, to_send):
            return [(3, 5, 7)], to_send

        run(make_stages(), [(3, 5, 7)], forward_only=True, adjust_tensor_shapes_fn=adjust)

    @both_modes
    def test_decoder_seq_length(self, forward_only):
        # Releases that have encoder-decoder pipelines use it for those alone.
        has_split = hasattr(parallel_state, 'is_pipeline_stage_before_split')
        shape = (SEQ if has_split else 5, BATCH, HIDDEN)
        run(make_stages(), [shape] * 2, forward_only, decoder_seq_length=5)

    @pytest.mark.skipif(
        not hasattr(parallel_state, 'is_pipeline_stage_before_split'), reason='not in this release'
    )
    @both_modes
    def test_encoder_decoder(self, forward_only):
        """One encoder stage, then decoder stages that also pass the encoder's output on."""
        if hasattr(parallel_state, 'is_inside_encoder'):
            Utils.initialize_model_parallel(1, 3, encoder_pipeline_model_parallel_size=1)
        else:
            Utils.initialize_model_parallel(1, 4, pipeline_model_parallel_split_rank=1)
        config = TransformerConfig(
            num_layers=4, hidden_size=HIDDEN, num_attention_heads=2, pipeline_dtype=torch.float32
        )
        one = torch.ones(()).cuda().requires_grad_()

        class EncoderDecoder(Stage):
            model_type = ModelType.encoder_and_decoder
            xattn_needed = True

            def set_input_tensor(self, tensors):
                self.tensors = tensors

            def forward(self, data):
                if is_first_stage():
                    return one * data
                *hidden, encoded = self.tensors
                return (hidden[0] if hidden else data[:5]) + encoded.mean() * 0

        sums = get_forward_backward_func()(
            forward_step_func=lambda data, stage: (
                stage(torch.ones(SEQ, BATCH, HIDDEN).cuda()),
                lambda y: (y.sum(), y.sum().item()),
            ),
            data_iterator=None,
            model=[EncoderDecoder(config, None)],
            num_microbatches=4,
            seq_length=SEQ,
            decoder_seq_length=5,
            micro_batch_size=BATCH,
            forward_only=forward_only,
        )
        is_last = parallel_state.get_pipeline_model_parallel_rank() == 3
        assert sums == [5 * BATCH * HIDDEN] * (4 * is_last)

    def test_messages_that_are_not_the_schedules(self):
        """The model's own code and other schedules may send one shape and receive another."""
        [stage] = make_stages()
        mine, theirs = [(2, 2, 2), (3, 3, 3)][:: 1 if is_first_stage() else -1]

        def exchange(x):
            arguments = torch.ones(mine).cuda(), True, theirs
            if hasattr(p2p_communication, 'P2PCommunicator'):
                group = parallel_state.get_pipeline_model_parallel_group()
                communicator = p2p_communication.P2PCommunicator(group, stage.config)
                received = communicator.send_forward_recv_forward(*arguments)
            else:
                received = p2p_communication.send_forward_recv_forward(*arguments, stage.config)
            assert torch.equal(received, torch.ones(theirs).cuda())
            return x

        exchange(None)
        # The first stage's second microbatch runs next to the second stage's first.
        steps = iter([False, True] if is_first_stage() else [True, False])
        stage.function = lambda x: exchange(x) if next(steps) else x
        run([stage], [(SEQ, BATCH, HIDDEN)] * 2, forward_only=True)
        exchange(None)
