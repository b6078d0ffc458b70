"""Install megatron-core 0.16.1 with a torch that can import it, and show `verify` and `check`."""

import subprocess
import sys
import tempfile
from pathlib import Path

from . import sweep
from .environments import Setup, setup_of
from .oracle.options import PRETRAINED

CASE, BUG = "pretrained+tp3+bf16", "mlp-times-1.05"


def show(setup: Setup, *arguments: str, folder: Path | None = None) -> int:
    print("\n$ mcore-fixes", *arguments, flush=True)
    command = [str(setup.base.interpreter()), "-m", "mcore_fixes", *arguments]
    return subprocess.run(command, env=setup.environment(), cwd=folder).returncode


def main() -> int:
    print("Installing torch and megatron-core under .envs, unless they are there.", flush=True)
    setup = setup_of("megatron-core", "0.16.1")
    verified = show(setup, "verify", *sys.argv[1:])
    statuses = []
    with tempfile.TemporaryDirectory() as name, sweep.oracle(setup, keep_in=Path(name)) as train:
        for state, case in [("with one MLP 5% too large", f"{CASE}+bug:{BUG}"), ("as it is", CASE)]:
            print(f"\nRecording {PRETRAINED} in bf16, on one rank and at TP=3 {state}.", flush=True)
            train(case)
            arguments = "check", "run", "--against", "reference"
            statuses.append(show(setup, *arguments, folder=Path(name, case)))
    return verified or int(statuses != [1, 0])


if __name__ == "__main__":
    sys.exit(main())
