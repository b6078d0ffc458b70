"""All that the upstream-style tests know of this project: the plugin, and a GPU if there is none.

Set MCORE_FIXES_DISABLE=all to see them fail.
"""

import torch

import mcore_fixes  # noqa: F401
from mcore_fixes.standins import cuda as cuda_on_cpu
from mcore_fixes.standins import transformer_engine as te_on_cpu

if not torch.cuda.is_available():
    cuda_on_cpu.install()
te_on_cpu.name_missing_classes()
