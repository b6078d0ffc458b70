"""Toy packages, and a fresh interpreter for each test. Nothing in this folder needs torch."""

import compileall
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# The interpreters write no bytecode, as the toys change within a second. They do read ours.
compileall.compile_dir(ROOT / "mcore_fixes", quiet=1)


class Sandbox:
    def __init__(self, folder):
        self.folder = folder

    def write(self, name, text=""):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def package(self, name, version):
        major, minor, patch = version.split(".")
        self.write(f"{name}/__init__.py")
        self.write(
            f"{name}/package_info.py", f"MAJOR = {major}\nMINOR = {minor}\nPATCH = {patch}\n"
        )

    def python(self, *arguments, **variables):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("MCORE_FIXES_")}
        path = os.pathsep.join([str(self.folder), str(ROOT)])
        return subprocess.run(
            [sys.executable, "-B", *map(str, arguments)],
            env={**inherited, "PYTHONPATH": path, **variables},
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=60,
        )

    def run(self, code, **variables):
        """Run `code`, which has to succeed, and return what it logged."""
        done = self.python("-c", textwrap.dedent(code), **variables)
        assert done.returncode == 0, done.stderr
        return done.stderr


@pytest.fixture
def sandbox(tmp_path):
    return Sandbox(tmp_path)
