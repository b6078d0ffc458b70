"""Install megatron-core 0.16.1 with a torch that can import it, and show `verify` and `check`."""

import subprocess
import sys
import tempfile
from pathlib import Path

from . import sweep
from .environments import Setup, setup_of

FIX, CASE = "aux-loss-scale", "sp+moe+per-token"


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
        for state, case in [("off", f"{CASE}+off:{FIX}"), ("on", CASE)]:
            print(f"\nRecording a small MoE model at TP=2 and on one rank, with {FIX} {state}.")
            train(case)
            arguments = "check", "run", "--against", "reference"
            statuses.append(show(setup, *arguments, folder=Path(name, case)))
    return verified or int(statuses != [1, 0])


if __name__ == "__main__":
    sys.exit(main())
