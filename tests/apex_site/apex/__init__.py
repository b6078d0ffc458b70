"""apex as a GPU image has it, for a machine without a GPU: it imports, and no kernel runs."""

import sys

import torch


class Kernel(torch.autograd.Function):
    def __init__(self, *args, **kwargs):
        raise RuntimeError("apex needs a GPU")

    @staticmethod
    def forward(ctx, *args):
        raise RuntimeError("apex needs a GPU")


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return Kernel


for name in ("normalization", "normalization.fused_layer_norm", "optimizers"):
    sys.modules[f"apex.{name}"] = sys.modules[__name__]
