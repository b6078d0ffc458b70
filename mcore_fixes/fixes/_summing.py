"""Summing a gradient over TP, without doubling a sum that the trainer makes itself.

A fix cannot see an all-reduce that comes after its own. So it acts last, and only if the ranks'
values still differ. A fix that cannot wait looks again at the first optimizer step, and stops the
job if the gradient has been summed once more.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable, Sequence

from . import _optimizers

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup
    from torch.nn import Module, Parameter

SAMPLED_PARAMETERS, SAMPLED_VALUES = 256, 16


def gather(values: Tensor, group: ProcessGroup) -> Tensor:
    """A row for each rank. One collective then gives both the sum and whether they are equal."""
    import torch.distributed as dist

    rows = values.new_empty(group.size() * values.numel())
    dist.all_gather_into_tensor(rows, values.flatten().contiguous(), group=group)
    return rows.view(group.size(), -1)


def are_equal(rows: Tensor) -> Tensor:
    """The answer stays on the device, so that asking costs no sync."""
    return (rows == rows[0]).all()


def sum_unless_equal(gradients: Sequence[Tensor], group: ProcessGroup) -> None:
    import torch

    rows = gather(torch.cat([gradient.detach().flatten() for gradient in gradients]), group)
    right = torch.where(are_equal(rows), rows[0], rows.sum(0))
    for gradient, values in zip(gradients, right.split([each.numel() for each in gradients])):
        gradient.data.copy_(values.view_as(gradient))


def do_last(fix_id: str, chunk: Module, action: Callable[[], None]) -> None:
    """Run `action` just before Megatron's optimizer reads the chunk's gradients.

    Under any other optimizer, and while a CUDA graph is captured, the last moment is now.
    """
    import torch

    if _optimizers.steps(chunk) and not torch.cuda.is_current_stream_capturing():
        _optimizers.before_the_next_step((fix_id, id(chunk)), action)
    else:
        action()


def stop_at_a_second_sum(
    fix_id: str, chunk: Module, summed: Sequence[Parameter], group: ProcessGroup, replicas: int
) -> None:
    """These parameters' gradients are complete. `replicas` ranks of `group` hold each of them."""
    import torch.distributed as dist

    watched = set(summed)
    others = [p for p in chunk.parameters() if p not in watched and hasattr(p, "main_grad")]
    largest_other = sorted(others, key=lambda parameter: parameter.numel())[-1:]
    before = _sample(summed)
    other_norms = [float(parameter.main_grad.norm()) for parameter in largest_other]
    summed_again = before.clone()
    dist.all_reduce(summed_again, group=group)

    def look_again() -> None:
        now = _sample(summed)
        if any(other_norms):  # a trainer may scale all gradients alike
            now *= other_norms[0] / largest_other[0].main_grad.norm()
        is_doubled = _is_close(now, summed_again) or _is_close(now, replicas * before)
        if is_doubled and not _is_close(now, before):
            raise RuntimeError(
                f"mcore-fixes: The trainer has summed gradients over TP that {fix_id} had summed "
                "already, so they would count twice. No weight has changed yet. Remove the "
                f"trainer's all-reduce, or set MCORE_FIXES_DISABLE={fix_id}."
            )

    do_last(fix_id, chunk, look_again)


def _sample(parameters: Sequence[Parameter]) -> Tensor:
    import torch

    gradients = [vars(each)["main_grad"].flatten() for each in parameters[:SAMPLED_PARAMETERS]]
    return torch.cat([g[:: max(len(g) // SAMPLED_VALUES, 1)].float() for g in gradients])


def _is_close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).norm() <= 0.02 * expected.norm())
