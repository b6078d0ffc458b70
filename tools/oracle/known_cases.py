"""The cases that the tests and `tools.gpu` run, each with the fixes that it needs on 0.16."""

from __future__ import annotations

LOCAL_SPEC: dict[str, list[str]] = {
    "tp+pp+swiglu+gqa+qk-norm+selective": [],
    "vpp+dp+uneven": ["pipeline-order"],
    "dp+overlap-p2p+overlap-grad+untied": [],
    "sp+pp+mtp+untied+reshard": [],
    "sp+etp1": ["expert-grad-group"],
    "sp+ep+etp1+alltoall+expert-bias+biases": ["expert-row-bias", "expert-grad-norm"],
    "dp+ep+global-aux+dist-opt": ["global-aux-loss"],
    "tp+no-init+sinks": ["uninitialized-grad-norm", "attention-sink-norm"],
    "pp+moe+recompute+frozen": ["frozen-input-recompute"],
    "dp+overlap-grad+defer": ["deferred-wgrad"],
    "mtp+empty": ["empty-microbatch"],
    # The step count's bugs are in torch's Adam, which Megatron takes without Transformer Engine.
    "dp+dist-opt+resume": ["resume-adam-step", "offload-adam-step"],
    "pp+dp+overlap-grad+dist-opt+reshard": ["optimizer-checkpoint-padding", "resume-adam-step"],
}
# With Transformer Engine 2.16. A case without `te` or `grouped` has only TE's attention and Adam.
WITH_TE: dict[str, list[str]] = {
    "vs-local+gqa+qk-norm+mtp+untied": [],
    "vs-local+grouped+biases+swiglu+rmsnorm": [],
    "vs-local+mla+qk-norm": [],
    "te+sp+pp+swiglu+rmsnorm+fused-wgrad": [],
    "te+tp+zero-centered+recompute+sinks": ["attention-sink-norm"],
    "te+vpp+dp+dist-opt+resume": ["pipeline-order"],
    "te+sp+pp+mtp+untied+reshard": [],
    "te+dp+overlap-grad+defer": ["deferred-wgrad"],
    "te+dp+cp+overlap-param+recompute+per-token+uneven": [],
    "te+cp-a2a+gqa+uneven": ["cp-masked-loss"],
    "te+cp-gather+mtp+untied": ["mtp-cp-loss"],
    "te+sp+cp+z-loss+seq-aux+shared-expert+per-token": ["aux-loss-scale"],
    "te+sp+ep+etp1+biases": ["expert-grad-group"],
    "grouped+sp+ep+etp1+alltoall+biases": ["expert-grad-norm"],
    "grouped+sp+etp1": ["expert-grad-group", "expert-grad-norm"],
    "te+sp+mla+qk-norm": ["duplicated-linear-norm"],
    "te+tp+mla": ["duplicated-linear-norm", "mla-tp-gradients"],
    "sp+ep+etp1+qk-norm+mla": ["mla-tp-gradients"],
    "cp+moe+mtp+untied+uneven+empty+defer": ["deferred-wgrad", "mtp-cp-loss"],
    "tp+hybrid": ["gdn-norm-gradient"],
    "te+bf16+sp+pp": [],
    "te+bf16+cp+dp+dist-opt": [],
    "bf16+grouped+sp+ep+etp1+alltoall+mla+all-experts": [
        "expert-grad-norm",
        "duplicated-linear-norm",
    ],
    "tf32+grouped+sp+etp1": ["expert-grad-group", "expert-grad-norm"],
}
