"""Install megatron-core 0.16.1 with a torch that can import it, and run `verify` there."""

import os
import sys

from .environments import setup_of

if __name__ == "__main__":
    print("Installing torch and megatron-core under .envs, unless they are there.", flush=True)
    setup = setup_of("megatron-core", "0.16.1")
    python = str(setup.base.interpreter())
    os.execve(python, [python, "-m", "mcore_fixes", "verify", *sys.argv[1:]], setup.environment())
