"""Every fix. Each module has a declaration, `FIX`, and its wrappers, and imports no framework."""

from . import (
    expert_grad_group,
    fake_backend_options,
    fake_backend_validation,
    frozen_weight_bias,
    fsdp_key_order,
    gather_noncontiguous,
    gathered_logits_loss,
    label_smoothing,
    nemo_stage_dtype,
    pipeline_dtype,
    pipeline_order,
    pipeline_shape,
    reduce_noncontiguous,
    scatter_noncontiguous,
)

FIXES = (
    reduce_noncontiguous.FIX,
    fake_backend_validation.FIX,
    pipeline_dtype.FIX,
    nemo_stage_dtype.FIX,
    pipeline_order.FIX,
    pipeline_shape.FIX,
    gather_noncontiguous.FIX,
    scatter_noncontiguous.FIX,
    label_smoothing.FIX,
    gathered_logits_loss.FIX,
    frozen_weight_bias.FIX,
    expert_grad_group.FIX,
    fsdp_key_order.FIX,
    fake_backend_options.FIX,
)
