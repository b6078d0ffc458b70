"""Run ruff on all code, and mypy on the source, against a real torch and a real megatron-core."""

from __future__ import annotations

import os
import subprocess
import sys
import sysconfig

from .environments import ROOT, setup_of


def main() -> int:
    setup = setup_of("megatron-core", "0.16.1")
    # mypy finds packages on that interpreter's path. This one's has the stubs of our dependencies.
    path = os.pathsep.join([*map(str, setup.folders()), sysconfig.get_path("purelib")])
    for command in (
        ["ruff", "check", "."],
        ["ruff", "format", "--check", "."],
        ["mypy", "--python-executable", str(setup.base.interpreter())],
    ):
        environment = {**os.environ, "PYTHONPATH": path}
        if subprocess.run([sys.executable, "-m", *command], cwd=ROOT, env=environment).returncode:
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
