"""The planted bugs. Each changes a rank's job once it is built."""

from __future__ import annotations

import copy
import re
import sys
from typing import Any, Callable, Iterator

import torch
from torch import Tensor

from megatron.core import parallel_state

from .. import weights

Change = Callable[[Tensor], Tensor]


class Job:
    def __init__(self, ddp: Any, optimizer: Any) -> None:
        self.ddp, self.optimizer = ddp, optimizer
        self.model: Any = weights.bare(ddp)
        self.layers: Any = self.model.decoder.layers
        self.layer: Any = self.layers[len(self.layers) * 17 // 30]
        self.attention: Any = self.layer.self_attention
        self.mlp: Any = self.layer.mlp

    def groups(self) -> Iterator[dict[str, Any]]:
        return (g for part in self.optimizer.chained_optimizers for g in part.param_groups)

    def scale_gradients(self, pattern: str, factor: float) -> None:
        """Between the reduction and the optimizer's step."""
        step = self.optimizer.step

        def scaled_step() -> Any:
            for name, parameter in self.model.named_parameters():
                if re.search(pattern, name):
                    parameter.main_grad.mul_(factor)
            return step()

        self.optimizer.step = scaled_step

    def change_losses(
        self, change: Callable[[Callable[..., Tensor], Tensor, Tensor], Tensor]
    ) -> None:
        compute = self.model.compute_language_model_loss
        self.model.compute_language_model_loss = lambda *inputs: change(compute, *inputs)


def plant(name: str, ddp: Any, optimizer: Any) -> None:
    globals()[re.sub(r"\W", "_", name)](Job(ddp, optimizer))


def change_output(module: Any, change: Change) -> None:
    def hook(module: Any, inputs: Any, output: Any) -> Any:
        return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    module.register_forward_hook(hook)


def change_input(module: Any, change: Change, index: int = 0) -> None:
    module.register_forward_pre_hook(
        lambda _, args: (*args[:index], change(args[index]), *args[index + 1 :])
    )


def change_keyword(module: Any, name: str, change: Callable[[Any], Any]) -> None:
    module.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {**kwargs, name: change(kwargs[name])}), with_kwargs=True
    )


def scaled_backward(factor: float) -> Change:
    def change(tensor: Tensor) -> Tensor:
        same = tensor.clone()
        if same.requires_grad:
            same.register_hook(lambda gradient: gradient * factor)
        return same

    return change


def _configure(module: Any, **settings: object) -> None:
    module.config = copy.copy(module.config)
    vars(module.config).update(settings)


def _mask(job: Job, hides: Callable[[Tensor, Tensor], Tensor]) -> None:
    """By the query's position and the key's."""

    def change(mask: Tensor) -> Tensor:
        positions = torch.arange(mask.size(-1), device=mask.device)
        return hides(positions[:, None], positions[None]).expand_as(mask)

    change_keyword(job.attention, "attention_mask", change)


def _is_tp_rank(rank: int) -> bool:
    return bool(parallel_state.get_tensor_model_parallel_rank() == rank)


def third_of_heads_dropped(job: Job) -> None:
    change_input(job.attention.linear_proj, lambda x: x * (not _is_tp_rank(2)))


def softmax_scale_times_1_1(job: Job) -> None:
    job.attention.core_attention.softmax_scale *= 1.1


def mlp_times_1_05(job: Job) -> None:
    change_output(job.mlp, lambda x: x * 1.05)


def rope_base_10000(job: Job) -> None:
    job.model.rotary_pos_emb.inv_freq **= 4 / 5


def gate_and_up_swapped(job: Job) -> None:
    change_output(job.mlp.linear_fc1, lambda x: x.roll(x.size(-1) // 2, -1))


def norm_epsilon_0_001(job: Job) -> None:
    for module in job.model.modules():
        if isinstance(module, torch.nn.RMSNorm):
            module.eps = 1e-3


def gelu_for_silu(job: Job) -> None:
    _configure(job.mlp, activation_func=torch.nn.functional.gelu)


def one_rank_left_out_of_the_sum(job: Job) -> None:
    change_input(job.mlp.linear_fc2, lambda x: x * (not _is_tp_rank(1)))


def embedding_times_1_05(job: Job) -> None:
    change_output(job.model.embedding, lambda x: x * 1.05)


def residual_times_0_9(job: Job) -> None:
    change_keyword(job.layer, "hidden_states", lambda x: x * 0.9)


def two_experts_swapped(job: Job) -> None:
    experts = job.mlp.experts.local_experts
    experts[0], experts[1] = experts[1], experts[0]
    job.mlp.experts.sharded_state_dict = _described_as_before(job.mlp.experts)


def _described_as_before(mlp: Any) -> Callable[..., Any]:
    describe, experts = mlp.sharded_state_dict, mlp.local_experts

    def swapped_back(*args: Any, **kwargs: Any) -> Any:
        experts[0], experts[1] = experts[1], experts[0]
        description = describe(*args, **kwargs)
        experts[0], experts[1] = experts[1], experts[0]
        return description

    return swapped_back


def shared_expert_dropped(job: Job) -> None:
    change_output(job.mlp.shared_experts, lambda x: x * 0)


def softmax_scale_without_rotary_channels(job: Job) -> None:
    change_input(job.attention.core_attention, lambda query: query * 2**0.5)


def latent_norm_weight_ignored(job: Job) -> None:
    layer = job.attention.linear_kv_up_proj
    change_output(layer, lambda x: x / layer.layer_norm_weight.detach().mean())


def mlp_gradient_times_1_1(job: Job) -> None:
    change_input(job.mlp, scaled_backward(1.1))


def key_gradient_dropped(job: Job) -> None:
    change_input(job.attention.core_attention, scaled_backward(0), index=1)


def input_gradient_not_reduced(job: Job) -> None:
    job.mlp.linear_fc1.allreduce_dgrad = False
    job.mlp.linear_fc1.disable_grad_reduce = True


def lookup_gradient_dropped(job: Job) -> None:
    change_output(job.model.embedding, scaled_backward(0))


def gradient_halved_between_stages(job: Job) -> None:
    if not job.model.post_process:
        change_output(job.model.decoder, scaled_backward(0.5))


def recomputed_with_another_scale(job: Job) -> None:
    change_input(
        job.attention.core_attention, lambda q: q * (1.2 if torch.is_grad_enabled() else 1)
    )


def router_gradient_dropped(job: Job) -> None:
    change_output(job.mlp.router, scaled_backward(0))


def key_gradient_halved(job: Job) -> None:
    change_input(job.attention.core_attention, scaled_backward(0.5), index=1)


def logits_times_1_1(job: Job) -> None:
    job.change_losses(lambda compute, labels, logits: compute(labels, logits * 1.1))


def labels_shifted(job: Job) -> None:
    job.change_losses(lambda compute, labels, logits: compute(labels.roll(1, 1), logits))


def loss_times_1_02(job: Job) -> None:
    job.change_losses(lambda compute, labels, logits: compute(labels, logits) * 1.02)


def z_loss_added(job: Job) -> None:
    def change(compute: Callable[..., Tensor], labels: Tensor, logits: Tensor) -> Tensor:
        penalty = 1e-3 * logits.float().logsumexp(-1).square().T
        return compute(labels, logits.clone()) + penalty

    job.change_losses(change)


def balancing_loss_times_10(job: Job) -> None:
    for layer in job.layers:
        router = layer.mlp.router
        _configure(router, moe_aux_loss_coeff=10 * router.config.moe_aux_loss_coeff)


def window_of_48(job: Job) -> None:
    _mask(job, lambda query, key: (key > query) | (key <= query - 48))


def sees_the_next_token(job: Job) -> None:
    _mask(job, lambda query, key: key > query + 1)


def first_token_hidden(job: Job) -> None:
    _mask(job, lambda query, key: (key > query) | ((key == 0) & (query > 0)))


def last_tokens_left_out_of_the_loss(job: Job) -> None:
    def change(compute: Callable[..., Tensor], labels: Tensor, logits: Tensor) -> Tensor:
        return compute(labels, logits) * (torch.arange(len(logits)) < len(logits) - 2).to(labels)

    job.change_losses(change)


def documents_leak(job: Job) -> None:
    def as_one_document(packing: Any) -> Any:
        ends = packing.cu_seqlens_q[[0, -1]]
        return type(packing)(**{**vars(packing), "cu_seqlens_q": ends, "cu_seqlens_kv": ends})

    change_keyword(job.attention.core_attention, "packed_seq_params", as_one_document)


def one_layer_without_rope(job: Job) -> None:
    change_keyword(job.attention, "rotary_pos_emb", torch.zeros_like)


def positions_restart_halfway(job: Job) -> None:
    change_output(
        job.model.rotary_pos_emb, lambda table: table[: len(table) // 2].repeat(2, 1, 1, 1)
    )


def keys_one_position_late(job: Job) -> None:
    change_keyword(job.attention, "rotary_pos_emb", lambda table: (table, table + table[1]))


def cp_ranks_count_from_zero(job: Job) -> None:
    module: Any = sys.modules[type(job.model.rotary_pos_emb).__module__]
    module.get_pos_emb_on_this_cp_rank = lambda table, *unused: table[: len(table) // 2]


def only_the_last_microbatch(job: Job) -> None:
    gradient = job.mlp.linear_fc2.weight.main_grad

    def overwrite(tensor: Tensor) -> Tensor:
        gradient.zero_()
        return tensor

    change_input(job.mlp, overwrite)


def gradients_not_zeroed(job: Job) -> None:
    for buffer in job.ddp.buffers:
        buffer.reset = lambda: None


def sum_for_mean_over_dp(job: Job) -> None:
    job.scale_gradients("", parallel_state.get_data_parallel_world_size())


def norms_not_summed_over_tp(job: Job) -> None:
    for name, parameter in job.model.named_parameters():
        if re.search(r"(input|pre_mlp|final)_layernorm|linear_fc1\.layer_norm", name):
            parameter.sequence_parallel = False


def tied_embeddings_not_summed(job: Job) -> None:
    module: Any = sys.modules["megatron.core.distributed.finalize_model_grads"]
    module._allreduce_word_embedding_grads = lambda *args, **kwargs: None


def experts_gradients_doubled(job: Job) -> None:
    job.scale_gradients("local_experts", 2)


def expert_bias_ignored(job: Job) -> None:
    router = job.mlp.router
    routing = router.routing

    def without_bias(*args: Any, **kwargs: Any) -> Any:
        bias, router.expert_bias = router.expert_bias, torch.zeros_like(router.expert_bias)
        result = routing(*args, **kwargs)
        router.expert_bias = bias
        return result

    router.routing = without_bias


def routing_weights_times_1_1(job: Job) -> None:
    change_output(job.mlp.router, lambda probs: probs * 1.1)


def one_experts_tokens_dropped(job: Job) -> None:
    if parallel_state.get_expert_model_parallel_rank() == 0:
        change_output(job.mlp.experts.local_experts[0], lambda x: x * 0)


def expert_bias_moves_backwards(job: Job) -> None:
    job.model.config.moe_router_bias_update_rate *= -1


def learning_rate_times_1_25(job: Job) -> None:
    for group in job.groups():
        group["lr"] *= 1.25


def adam_epsilon_0_0001(job: Job) -> None:
    for group in job.groups():
        group["eps"] = 1e-4


def weights_not_copied_back(job: Job) -> None:
    for part in job.optimizer.chained_optimizers:
        part._copy_main_params_to_model_params = lambda: None


def one_layer_not_updated(job: Job) -> None:
    main = job.mlp.linear_fc2.weight.main_param
    [part] = job.optimizer.chained_optimizers
    step = part.optimizer.step

    def without_it() -> None:
        main.grad = None
        step()

    part.optimizer.step = without_it


def clipping_skipped(job: Job) -> None:
    job.optimizer.config.clip_grad = 1e9
