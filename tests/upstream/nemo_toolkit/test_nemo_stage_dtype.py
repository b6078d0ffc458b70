import pytest
import torch
from nemo.collections.nlp.modules.common.megatron import transformer

DTYPES = {'bf16': torch.bfloat16, 32: torch.float32}
UNFUSED = {'bias': False, 'bias_activation_fusion': False, 'bias_dropout_add_fusion': False}


@pytest.fixture
def run_stage(monkeypatch):
    """Runs a transformer in this process as stage `rank` of `stages`."""
    state = transformer.parallel_state
    if not torch.distributed.is_initialized():
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group('nccl', store=store, rank=0, world_size=1)
    state.initialize_model_parallel()
    if torch.cuda.is_available():
        transformer.tensor_parallel.model_parallel_cuda_manual_seed(1)

    def run(rank, stages, post_process, precision='bf16', **options):
        monkeypatch.setattr(state, 'get_pipeline_model_parallel_world_size', lambda: stages)
        monkeypatch.setattr(state, 'get_pipeline_model_parallel_rank', lambda: rank)
        torch.manual_seed(1)
        stage = transformer.ParallelTransformer(
            init_method=torch.nn.init.xavier_normal_,
            output_layer_init_method=torch.nn.init.xavier_normal_,
            num_layers=2 * stages,
            hidden_size=16,
            ffn_hidden_size=16,
            num_attention_heads=2,
            post_process=post_process,
            precision=precision,
            apply_query_key_layer_scaling=False,
            masked_softmax_fusion=False,
            use_cpu_initialization=True,
            **options,
        )
        hidden = torch.randn(4, 2, 16).cuda().requires_grad_()
        output = stage.cuda().eval()(hidden, torch.ones(1, 1, 4, 4).triu(1).bool().cuda())
        output.backward(torch.randn(4, 2, 16).bfloat16().to(output))
        return output, hidden.grad

    yield run
    state.destroy_model_parallel()


@pytest.mark.unit
@pytest.mark.run_only_on('GPU')
class TestStageDtype:
    @pytest.mark.parametrize('precision', DTYPES)
    @pytest.mark.parametrize('rank, stages', [(0, 2), (2, 4)])
    def test_stage_hands_on_what_the_next_one_posts(self, run_stage, rank, stages, precision):
        output, grad = run_stage(rank, stages, False, precision, **UNFUSED)
        assert output.dtype == DTYPES[precision]
        unsent, unsent_grad = run_stage(0, 1, False, precision, **UNFUSED)
        assert torch.equal(output, unsent.to(output.dtype))
        assert torch.equal(grad, unsent_grad)

    def test_last_stage_of_an_encoder_feeds_the_decoder(self, run_stage):
        assert run_stage(0, 2, True, **UNFUSED)[0].dtype == torch.bfloat16

    def test_last_rank_feeds_the_next_virtual_stage(self, run_stage):
        assert run_stage(1, 2, False, **UNFUSED)[0].dtype == torch.bfloat16

    def test_last_stage_is_not_cast(self, run_stage):
        assert run_stage(1, 2, True, **UNFUSED)[0].dtype == torch.float32

    @pytest.mark.parametrize('post_process', [False, True])
    def test_one_stage_is_not_cast(self, run_stage, post_process):
        assert run_stage(0, 1, post_process, **UNFUSED)[0].dtype == torch.float32

    def test_fused_run_is_the_same(self, run_stage):
        with torch.jit.optimized_execution(False):  # or later calls round differently
            in_pipeline, alone = run_stage(0, 2, False), run_stage(0, 1, False)
        assert in_pipeline[0].dtype == alone[0].dtype == torch.bfloat16
        assert all(map(torch.equal, in_pipeline, alone))
