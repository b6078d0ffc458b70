"""The tested releases, each the newest patch release of its minor one. Adding one is one row.

`torch` names the environment in tools/environments.py, and `beside` what else goes on its path.
megatron-core 0.4's only file does not install. The marks:

    patch   it gets source patches
    ci      CI runs `verify` on it, and prefers it for a fix's tests
    old     it cannot run the upstream-style tests, whose GPTModel would need Transformer Engine
"""

from __future__ import annotations

from dataclasses import dataclass

_TABLE = """
project             release  torch   marks     beside
megatron-core       0.3.0    2.8.0   old
megatron-core       0.5.0    2.8.0   old
megatron-core       0.6.0    2.8.0   old
megatron-core       0.7.0    2.8.0   old
megatron-core       0.8.0    2.8.0   -
megatron-core       0.9.0    2.8.0   -
megatron-core       0.10.0   2.8.0   -
megatron-core       0.11.0   2.8.0   -
megatron-core       0.12.3   2.8.0   -
megatron-core       0.13.1   2.8.0   -
megatron-core       0.14.0   2.8.0   patch
megatron-core       0.15.3   2.8.0   patch
megatron-core       0.16.1   2.8.0   patch,ci
megatron-core       0.17.1   2.8.0   patch
megatron-core       0.18.2   2.8.0   patch
megatron-core       0.19.2   2.8.0   patch
megatron-core       0.20.1   2.8.0   patch
megatron-core       0.21.0   2.16.0  patch,ci
megatron-fsdp       0.1.0    2.8.0   patch     megatron-core==0.14.0
megatron-fsdp       0.2.3    2.8.0   patch     megatron-core==0.15.3
megatron-fsdp       0.3.1    2.8.0   patch     megatron-core==0.16.1
megatron-fsdp       0.4.0    2.8.0   patch     megatron-core==0.17.1
megatron-fsdp       0.5.1    2.8.0   patch     megatron-core==0.18.2
megatron-fsdp       0.6.1    2.8.0   patch     megatron-core==0.19.2
megatron-bridge     0.3.1    2.8.0   -         megatron-core==0.16.1 transformer-engine==2.16.1
megatron-bridge     0.4.2    2.16.0  -         megatron-core==0.17.1 transformer-engine==2.16.1 nvidia-resiliency-ext==0.6.0
megatron-bridge     0.5.1    2.16.0  -         megatron-core==0.18.2 transformer-engine==2.16.1 nvidia-resiliency-ext==0.6.0
megatron-bridge     0.6.1    2.16.0  -         megatron-core==0.19.2 transformer-engine==2.16.1 nvidia-resiliency-ext==0.6.0
megatron-bridge     0.8.0    2.16.0  patch     megatron-core==0.21.0 transformer-engine==2.21.0
nemo-toolkit        1.15.0   1.13.1  patch,ci  megatron-core==0.1.0
nemo-toolkit        1.16.0   1.13.1  -         megatron-core==0.1.0
nemo-toolkit        1.17.0   1.13.1  -         megatron-core==0.1.0 pytorch-lightning==1.9.4
nemo-toolkit        1.18.1   1.13.1  -         megatron-core==0.1.0 pytorch-lightning==1.9.4
nemo-toolkit        1.19.1   1.13.1  -         megatron-core==0.2.0 pytorch-lightning==1.9.4
nemo-toolkit        1.20.0   1.13.1  -         megatron-core==0.2.0 pytorch-lightning==1.9.4
nemo-toolkit        1.23.0   2.8.0   -         megatron-core==0.5.0
torch               1.13.1   1.13.1  -
torch               2.8.0    2.8.0   ci
torch               2.9.1    2.9.1   -
torch               2.13.0   2.13.0  -
torch               2.16.0   2.16.0  ci
transformer-engine  2.2.0    2.8.0   -         megatron-core==0.12.3
transformer-engine  2.3.0    2.8.0   -         megatron-core==0.12.3
transformer-engine  2.4.0    2.8.0   -         megatron-core==0.13.1
transformer-engine  2.7.0    2.8.0   -         megatron-core==0.13.1
transformer-engine  2.8.0    2.8.0   ci        megatron-core==0.16.1
transformer-engine  2.10.0   2.8.0   -         megatron-core==0.14.0
transformer-engine  2.11.0   2.8.0   -         megatron-core==0.15.3
transformer-engine  2.12.0   2.8.0   -         megatron-core==0.16.1
transformer-engine  2.13.0   2.8.0   -         megatron-core==0.17.1
transformer-engine  2.16.1   2.8.0   ci        megatron-core==0.18.2
transformer-engine  2.21.0   2.16.0  -         megatron-core==0.21.0
"""  # noqa: E501


@dataclass(frozen=True)
class Release:
    project: str
    version: str
    torch: str = ""
    marks: tuple[str, ...] = ()
    beside: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.project}=={self.version}"


TESTED = [
    Release(project, version, torch, tuple(marks.split(",")), tuple(beside))
    for project, version, torch, marks, *beside in map(str.split, _TABLE.splitlines()[2:])
]
