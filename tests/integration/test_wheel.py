"""The built wheel, installed in an environment of its own and used outside the checkout."""

import os
import subprocess

import pytest

from tools.environments import ROOT, uv

from .conftest import LOOPBACK

LOADED = "import sys; print(sorted({'mcore_fixes', 'wrapt'} & set(sys.modules)))"
WORKERS = """
import multiprocessing, torch

def report(where):
    print(where, hasattr(torch.distributed.gather, "_mcore_fixes"), end=";", flush=True)

if __name__ == "__main__":
    report("rank")
    child = multiprocessing.get_context("spawn").Process(target=report, args=("spawned",))
    child.start()
    child.join()
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--out-dir", folder, ROOT)  # through the sdist
    return next(folder.glob("*.whl"))


class Image:
    def __init__(self, folder, python, *packages):
        self.folder = folder
        uv("venv", "--python", python, folder)
        self.pip("install", *packages)

    def pip(self, action, *arguments):
        uv("pip", action, "--python", self.folder, *arguments)

    def run(self, program, *arguments, **variables):
        hidden = ("MCORE_FIXES_", "PYTHONPATH")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(hidden)}
        done = subprocess.run(
            [self.folder / "bin" / program, *arguments],
            env={**inherited, **variables},
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert (done.returncode, "Error" in done.stderr) == (0, False), done.stdout + done.stderr
        return done.stdout.strip()


@pytest.mark.parametrize("python", ["3.8", "3.13"])
def test_autoload_and_uninstall(wheel, tmp_path, python):
    image = Image(tmp_path, python, "wrapt", "packaging", "pyyaml", "numpy")
    before = set(tmp_path.rglob("*"))
    image.pip("install", wheel)
    assert len(list(tmp_path.rglob("*.dist-info"))) == 5, "it should need nothing else"
    assert image.run("python", "-c", LOADED) == "[]"
    assert image.run("python", "-c", LOADED, MCORE_FIXES_AUTOLOAD="0") == "[]"
    assert image.run("python", "-c", LOADED, MCORE_FIXES_AUTOLOAD="1") == "['mcore_fixes', 'wrapt']"
    [start] = tmp_path.rglob("mcore_fixes.start")  # which Python 3.15 reads in the .pth's place
    module, _, function = start.read_text().strip().partition(":")
    by_start = (
        f"import os; os.environ['MCORE_FIXES_AUTOLOAD'] = '1'; __import__({module!r}).{function}()"
    )
    assert image.run("python", "-c", f"{by_start}; {LOADED}") == "['mcore_fixes', 'wrapt']"
    (tmp_path / "run.yaml").write_text("model: {tensor_model_parallel_size: 1}")
    assert "not exposed" in image.run("mcore-fixes", "audit", "--release", "0.16", "run.yaml")
    assert "megatron-core 0.14, 0.15" in image.run("mcore-fixes", "patch", "list")
    exported = image.run("mcore-fixes", "patch", "export", "pipeline-dtype", "--output", "pr")
    assert exported.split() == ["pr/pipeline-dtype.patch", "pr/pipeline-dtype.md"]

    image.pip("uninstall", "mcore-fixes")
    assert [path for path in set(tmp_path.rglob("*")) - before if "mcore" in path.name] == []
    assert image.run("python", "-c", LOADED, MCORE_FIXES_AUTOLOAD="1") == "[]"


@pytest.mark.beyond_ci
def test_every_worker_is_fixed_and_verify_runs(wheel, affected, tmp_path):
    image = Image(tmp_path, affected.base.python, wheel)
    frameworks = [
        *affected.base.interpreter().parents[1].glob("lib/*/site-packages"),
        *affected.folders(),
    ]
    path = {"PYTHONPATH": os.pathsep.join(map(str, frameworks))}
    (tmp_path / "train.py").write_text(WORKERS)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", *LOOPBACK]
    output = image.run("python", *torchrun, "train.py", MCORE_FIXES_AUTOLOAD="1", **path)
    assert output.count("True") == 4 and "False" not in output
    assert image.run("python", "train.py", **path) == "rank False;spawned False;"
    assert image.run("mcore-fixes", "verify", "reduce-noncontiguous", **path).endswith("1 cured")
