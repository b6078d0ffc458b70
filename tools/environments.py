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
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Sequence

from mcore_fixes import projects
from mcore_fixes.bundle import export
from mcore_fixes.engine import registry, settings
from mcore_fixes.fix import Fix, Releases
from mcore_fixes.releases import TESTED, Release

ROOT = Path(__file__).parents[1]
ENVS = ROOT / ".envs"
BRIDGE = "megatron-bridge"
# Collecting garbage is a third of the time that it takes to import torch and to exit.
RARE_COLLECTIONS = "import atexit, gc; gc.set_threshold(1_000_000); atexit.register(gc.freeze)\n"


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
        [site_packages] = folder.glob("lib/*/site-packages")
        if not (site_packages / "rare_collections.pth").exists():
            (site_packages / "rare_collections.pth").write_text(RARE_COLLECTIONS)
        return python


class Setup(NamedTuple):
    """A base, and the releases to put on its path. The first release is the one of interest."""

    base: Base
    releases: tuple[str, ...] = ()

    def beside(self, *releases: str) -> Setup:
        """With these too, unless it has another release of the same project."""
        present = {name.partition("==")[0] for name in self.releases}
        added = [name for name in releases if name.partition("==")[0] not in present]
        return Setup(self.base, (*self.releases, *added))

    def folders(self) -> list[Path]:
        return [release_folder(name, self.base.python) for name in self.releases]

    def environment(self, ahead: Sequence[Path] = ()) -> dict[str, str]:
        path = [ROOT, *ahead, *self.folders()]
        if any(name.startswith("nemo-toolkit==1.") for name in self.releases):
            path.append(ROOT / "tests" / "nemo_site")
        if any(name.startswith(BRIDGE) for name in self.releases):
            path.append(ROOT / "tests" / "bridge_site")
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


_FOR_MEGATRON = "numpy==1.26.4 setuptools==79.0.1 einops==0.8.1 pyyaml psutil"
_FOR_NEMO = (
    "hydra-core==1.3.2 omegaconf==2.3.0 huggingface-hub==0.20.3 sentencepiece ruamel.yaml wget "
    "scikit-learn python-dateutil"
)
_FOR_TE = "pydantic onnx onnxscript importlib-metadata"
_SMALL = f"wrapt {_FOR_MEGATRON}"
# By torch. Each of the first three, which are all that CI uses, has another wrapt too.
BASES = {
    "1.13.1": Base(
        "3.8",
        f"torch==1.13.1 wrapt==1.16.0 numpy==1.23.5 einops psutil {_FOR_NEMO} "
        "pytorch-lightning==1.8.6 torchmetrics==0.11.4 transformers==4.21.2",
    ),
    "2.8.0": Base(
        "3.12",
        f"torch==2.8.0 wrapt==1.17.3 {_FOR_MEGATRON} {_FOR_NEMO} pytorch-lightning==2.0.7 "
        f"torchmetrics==1.9.0 transformers==4.36.2 {_FOR_TE}",
    ),
    "2.16.0": Base("3.12", f"torch==2.16.0 {_SMALL} {_FOR_TE}"),
    "2.9.1": Base("3.12", f"torch==2.9.1 {_SMALL}"),
    "2.13.0": Base("3.12", f"torch==2.13.0 {_SMALL}"),
}
# For Megatron-Bridge, NeMo 2, ms-swift and verl, which need a later transformers than NeMo 1 takes.
_FOR_TRAINERS = (
    f"torch==2.8.0 wrapt setuptools==79.0.1 einops pyyaml psutil {_FOR_TE} six tensorboard rich "
    "transformers==4.57.6 hydra-core==1.3.2 nvidia-modelopt==0.41.0"
)
FOR_TRAINERS = Base(
    "3.12",
    f"{_FOR_TRAINERS} numpy==2.2.6 datasets==4.4.1 accelerate==1.12.0 peft==0.18.0 pillow "
    "nvidia-resiliency-ext==0.4.1 modelscope json-repair dacite codetiming tensordict==0.10.0 ray",
)
# Its megatron-core cannot save a checkpoint under numpy 2.
FOR_NEMO_2 = Base(
    "3.12",
    f"{_FOR_TRAINERS} numpy==1.26.4 lightning==2.4.0 fiddle cloudpickle ruamel.yaml wget "
    "pandas nvidia-resiliency-ext==0.4.1",
)
# For Megatron-Bridge from 0.4, and for `check --against-hf`.
FOR_BRIDGE = Base(
    "3.12",
    f"torch==2.16.0 wrapt einops pyyaml psutil {_FOR_TE} six tensorboard rich "
    "transformers==5.23.0 peft==0.21.0 accelerate datasets hydra-core pillow ray "
    "nvidia-modelopt==0.49.0 nvidia-resiliency-ext==0.4.1",
)
TE_FOR_TORCH = {"2.8.0": "2.16.1", "2.16.0": "2.21.0"}
CI_TORCHES = list(BASES)[:3]
# Bugs that do not show on torch 2.8, with a torch on which they do.
NEWER_TORCH = {"fake-backend-options": "2.13.0"}
FOR_MUON = ("emerging-optimizers==0.3.0", "absl-py==2.3.1")
# Bugs that need a package that the bases lack, or another release of it, by megatron-core's.
AHEAD: dict[str, dict[Releases, tuple[str, ...]]] = {
    "dataset-index-overflow": {Releases(): ("numpy==2.2.6",)},
    "async-save-host-tensors": {
        Releases("0.17", fixed_in="0.21"): ("nvidia-resiliency-ext==0.6.0",),
        Releases("0.21"): ("nvidia-resiliency-ext==0.7.1",),
    },
    "mamba-uneven-stages": {Releases("0.8", fixed_in="0.13"): ("transformer-engine==2.8.0",)},
    "muon-gated-qkv": {Releases("0.16", fixed_in="0.19"): FOR_MUON},
    "muon-duplicated-linear": {Releases("0.16"): FOR_MUON},
}


def release(typed: str) -> Release:
    """`PROJECT==VERSION`. One that the table lacks is set up as the nearest that it has."""
    project, _, version = typed.partition("==")
    rows = [each for each in TESTED if each.project == project]
    if not rows or not version:
        known = ", ".join(projects.PROJECTS)
        raise argparse.ArgumentTypeError(f"write PROJECT==VERSION, with one of {known}")
    later = (row for row in rows if projects.minor(row.version) >= projects.minor(version))
    return replace(next(later, rows[-1]), version=version)


def fix(typed: str) -> Fix:
    if typed not in registry.fixes():
        raise argparse.ArgumentTypeError(settings.describe_unknown_id(typed, registry.fixes()))
    return registry.fixes()[typed]


def torch_for(row: Release, fix: Fix | None = None) -> str:
    return NEWER_TORCH.get(fix.id, row.torch) if fix and row.torch == "2.8.0" else row.torch


def setup_for(row: Release, fix: Fix | None = None) -> Setup:
    own = () if row.project == "torch" else (str(row),)
    bases = {"2.8.0": FOR_TRAINERS, "2.16.0": FOR_BRIDGE} if row.project == BRIDGE else BASES
    setup = Setup(bases[torch_for(row, fix)], (*own, *row.beside))
    for releases, packages in AHEAD.get(fix.id if fix else "", {}).items():
        if releases.include(row.version):
            setup = setup.beside(*packages)
    if fix and fix.only_with == "transformer-engine":
        te = "2.8.0" if row.torch == "2.8.0" else TE_FOR_TORCH[row.torch]  # as old ones need it
        return setup.beside(f"transformer-engine=={te}")
    return setup


def setup_of(project: str, version: str) -> Setup:
    return setup_for(release(f"{project}=={version}"))


def subject(fix: Fix, row: Release) -> Release | None:
    """The release in that row that the fix is for.

    Beside Transformer Engine that is megatron-core's, if the fix's test has cases with TE's layers.
    """
    if row.project in fix.affected:
        return row
    if row.project == "transformer-engine" and "HAVE_TE" in export.test_of(fix).read_text():
        return release(row.beside[0])
    return None


def is_affected(fix: Fix, row: Release) -> bool:
    """Whether the bug shows there on gloo."""
    found = subject(fix, row)
    if found is None:
        return False
    return (fix.shows_on_gloo or fix.affected[found.project]).include(found.version)


def with_patch(fix: Fix, project: str) -> list[Release]:
    """The releases for which the fix should have a patch."""
    rows = [row for row in TESTED if row.project == project and "patch" in row.marks]
    return [row for row in rows if is_affected(fix, row) and not fix.is_plugin_only]


def release_folder(name: str, python: str) -> Path:
    """The files of `name==version`, as a wheel installs them."""
    folder = ENVS / name.replace("==", "-")
    project, _, version = name.partition("==")
    # These have no wheel for Python 3.12, and nothing that we run needs their compiled helper.
    is_old = project == "megatron-core" and projects.minor(version) < (0, 13)
    wheel = ["--python", python, "--python-version", "3.11" if is_old else python]
    if project == "nvidia-resiliency-ext":  # its Python needs no newer glibc
        wheel += ["--python-platform", "x86_64-manylinux_2_39"]
    _build_once(folder, ["pip", "install", *wheel, "--no-deps", "--target", folder, name])
    if project == "transformer-engine":  # in place of its library, which would not load here
        (folder / "transformer_engine" / "transformer_engine_torch.empty.so").touch()
    # 0.21 imports SOAP by a name that no release has yet. Another test may be reading that file.
    alias = folder / "emerging_optimizers" / "legacy_soap.py"
    if project == "emerging-optimizers" and not alias.exists():
        alias.write_text("from .soap import SOAP\n")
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


def can_test(fix: Fix, row: Release) -> bool:
    """0.12 finds no fused RoPE kernel in a Transformer Engine that has a stand-in for it."""
    return "old" not in row.marks and (fix.id, str(row)) != ("fused-rope", "megatron-core==0.12.3")
