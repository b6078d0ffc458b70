"""Real releases from PyPI, each with a Python and a torch that suit it, installed under `.envs`.

Releases are installed without their dependencies, into folders of their own, so that many can
share one torch.
"""

from __future__ import annotations

import argparse
import fcntl
import hashlib
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple, Sequence

from mcore_fixes import projects, states
from mcore_fixes.fix import Fix

ROOT = Path(__file__).parents[1]
ENVS = ROOT / ".envs"


class Base(NamedTuple):
    """A virtual environment."""

    python: str
    requirements: str

    def interpreter(self) -> Path:
        folder = _folder(f"python-{self.python}", self.requirements)
        python = folder / "bin" / "python"
        packages = ["pytest", "packaging", *self.requirements.split()]
        _build_once(
            folder,
            ["venv", "--clear", "--python", self.python, folder],
            ["pip", "install", "--python", python, *packages],
        )
        return python


class Setup(NamedTuple):
    """A base, and the releases to put on its path. The first release is the one of interest."""

    base: Base
    releases: Sequence[str] = ()

    def folders(self) -> list[Path]:
        return [release_folder(name, self.base.python) for name in self.releases]

    def environment(self, ahead: Sequence[Path] = ()) -> dict[str, str]:
        path = [ROOT, *ahead, *self.folders()]
        if any(name.startswith("nemo-toolkit") for name in self.releases):
            path.append(ROOT / "tests" / "nemo_site")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("MCORE_FIXES_")}
        inherited.pop("PYTHONDONTWRITEBYTECODE", None)  # without bytecode an import takes 30 s
        return {**inherited, "PYTHONPATH": os.pathsep.join(map(str, path))}

    def run(
        self, *arguments: Any, ahead: Sequence[Path] = (), cwd: Path = ROOT, **variables: str
    ) -> subprocess.CompletedProcess[str]:
        """Run Python. `ahead` are folders that take the place of the releases' own."""
        return subprocess.run(
            [self.base.interpreter(), *map(str, arguments)],
            env={**self.environment(ahead), "GLOO_SOCKET_IFNAME": "lo", **variables},
            cwd=cwd,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=1800,
        )


_FOR_MEGATRON = "numpy==1.26.4 setuptools==79.0.1 einops==0.8.1 pyyaml"
_FOR_NEMO = (
    "hydra-core==1.3.2 omegaconf==2.3.0 huggingface-hub==0.20.3 sentencepiece ruamel.yaml wget "
    "scikit-learn python-dateutil psutil"
)
# Each also has another wrapt, down to the oldest that we allow.
TORCH_1_13 = Base(
    "3.8",
    f"torch==1.13.1 wrapt==1.16.0 numpy==1.23.5 einops {_FOR_NEMO} pytorch-lightning==1.8.6 "
    "torchmetrics==0.11.4 transformers==4.21.2",
)
TORCH_2_8 = Base("3.12", f"torch==2.8.0 wrapt {_FOR_MEGATRON}")
TORCH_2_9 = Base("3.12", f"torch==2.9.1 wrapt {_FOR_MEGATRON}")
TORCH_2_13_OLD_PYTHON = Base(
    "3.11",
    f"torch==2.13.0 wrapt==1.17.3 {_FOR_MEGATRON} {_FOR_NEMO} pytorch-lightning==2.0.7 "
    "torchmetrics==1.9.0 transformers==4.36.2",
)
TORCH_2_13 = Base("3.12", f"torch==2.13.0 wrapt {_FOR_MEGATRON}")
TORCH_2_16 = Base("3.12", f"torch==2.16.0 wrapt {_FOR_MEGATRON}")


def _megatron_core(version: str) -> Setup:
    minor = projects.minor(version)
    if minor < (0, 13):  # no wheel for Python 3.12
        base = TORCH_2_13_OLD_PYTHON
    elif minor == (0, 14):  # its fully_shard needs an older DeviceMesh
        base = TORCH_2_9
    else:  # all but the newest need torch.jit.script
        base = TORCH_2_13 if minor < (0, 21) else TORCH_2_16
    return Setup(base, [f"megatron-core=={version}"])


def _nemo(version: str) -> Setup:
    minor = projects.minor(version)
    if minor >= (1, 21):
        return Setup(TORCH_2_13_OLD_PYTHON, [f"nemo-toolkit=={version}", "megatron-core==0.5.0"])
    # Up to 1.17 NeMo uses apex, whose stand-in is built on megatron-core's first release.
    core = "0.1.0" if minor <= (1, 18) else "0.2.0"
    lightning = ["pytorch-lightning==1.9.4"] if minor >= (1, 17) else []
    return Setup(TORCH_1_13, [f"nemo-toolkit=={version}", f"megatron-core=={core}", *lightning])


def setup_of(project: str, version: str) -> Setup:
    if project == "megatron-core":
        return _megatron_core(version)
    if project == "megatron-fsdp":
        # The tests' harness needs a megatron-core. Each release was cut from the one 13 later.
        twin = (0, 13 + projects.minor(version)[1])
        core = _megatron_core(
            next(v for v in RELEASES["megatron-core"].split() if projects.minor(v) >= twin)
        )
        return Setup(core.base, [f"megatron-fsdp=={version}", *core.releases])
    if project == "nemo-toolkit":
        return _nemo(version)
    bases = (TORCH_1_13, TORCH_2_8, TORCH_2_9, TORCH_2_13, TORCH_2_16)
    return Setup(next(base for base in bases if f"torch=={version} " in base.requirements))


# The newest patch release of each minor one. megatron-core 0.4's only file does not install.
RELEASES = {
    "megatron-core": "0.3.0 0.5.0 0.6.0 0.7.0 0.8.0 0.9.0 0.10.0 0.11.0 0.12.3 0.13.1 "
    "0.14.0 0.15.3 0.16.1 0.17.1 0.18.2 0.19.2 0.20.1 0.21.0",
    "megatron-fsdp": "0.1.0 0.2.3 0.3.1 0.4.0 0.5.1 0.6.1",
    "nemo-toolkit": "1.15.0 1.16.0 1.17.0 1.18.1 1.19.1 1.20.0 1.23.0",
    "torch": "1.13.1 2.8.0 2.9.1 2.13.0 2.16.0",
}
ALL = [(project, version) for project, versions in RELEASES.items() for version in versions.split()]


def release(typed: str) -> tuple[str, str]:
    """Parse a command line's `PROJECT==VERSION`."""
    project, _, version = typed.partition("==")
    if project not in RELEASES or not version:
        raise argparse.ArgumentTypeError(
            f"write PROJECT==VERSION, with one of {', '.join(RELEASES)}"
        )
    return project, version


def fix(typed: str) -> Fix:
    return states.fixes[typed]


def with_patch(fix: Fix, project: str) -> list[str]:
    span = {
        "megatron-core": ((0, 14), (9, 0)),
        "megatron-fsdp": ((0, 0), (9, 0)),
        "nemo-toolkit": ((1, 15), (1, 15)),
    }.get(project)
    return [
        v
        for v in RELEASES[project].split()
        if span and span[0] <= projects.minor(v) <= span[1] and fix.affected[project].include(v)
    ]


def release_folder(name: str, python: str) -> Path:
    """The files of `name==version`, as a wheel installs them."""
    folder = ENVS / name.replace("==", "-")
    _build_once(
        folder, ["pip", "install", "--python", python, "--no-deps", "--target", folder, name]
    )
    return folder


def _build_once(folder: Path, *commands: list[Any]) -> None:
    ENVS.mkdir(exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the tests run in parallel
        if not (folder / "complete").exists():
            for command in commands:
                uv(*command)
            (folder / "complete").touch()


def uv(*arguments: Any) -> None:
    # uv finds the Pythons that pyenv has installed only if they are on the path.
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    path = os.pathsep.join([*map(str, sorted(pyenv.glob("versions/3*/bin"))), os.environ["PATH"]])
    command = [sys.executable, "-m", "uv", "--quiet", *map(str, arguments)]
    subprocess.run(command, check=True, env={**os.environ, "PATH": path})


def _folder(name: str, contents: str) -> Path:
    return ENVS / f"{name}-{hashlib.sha256(contents.encode()).hexdigest()[:8]}"
