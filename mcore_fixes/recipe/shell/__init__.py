"""The launch commands of a shell or sbatch script, which is parsed and never run.

Only the constructs that docs/audit.md lists are followed. Anything else makes whatever it could
have changed unknown. No condition is evaluated: what differs between branches is unknown too.
"""

from __future__ import annotations

import re
from pathlib import Path

from ..candidates import Candidates
from ..settings import FORMS, Unreadable
from .parsing import parse
from .statements import Walk

PARTIAL = "The script passes on words that it does not fix, and those could add or override flags."
SLURM_OPTIONS = {
    "SLURM_NNODES": r"(?:--nodes[= ]|-N ?)",
    "SLURM_JOB_NUM_NODES": r"(?:--nodes[= ]|-N ?)",
    "SLURM_NTASKS": r"(?:--ntasks[= ]|-n ?)",
    "SLURM_NTASKS_PER_NODE": r"--ntasks-per-node[= ]",
}


def read(text: str, folder: Path) -> list[Candidates]:
    """Once for what is certain, and once for what is likely: with the script's own fallbacks."""
    certain, likely = Walk(folder, is_strict=True), Walk(folder, is_strict=False)
    for name, value in _read_allocation(text).items():
        likely.variables.assign(name, (value,))
    for walk in (certain, likely):
        try:
            walk.run(parse(text))
        except RecursionError as error:
            raise Unreadable(f"the script is nested too deeply. {FORMS}") from error
    jobs = []
    for place, launch in {**certain.launches, **likely.launches}.items():
        job = certain.launches.get(place) or Candidates(launch.form, {}, launch.clues, True)
        job.place, job.likely = launch.place, likely.launches.get(place)
        job.remarks += [*certain.remarks, *([PARTIAL] if job.is_partial else [])]
        jobs.append(job)
    if not jobs:
        raise Unreadable(f"no command in it has Megatron's settings. Try the job's log. {FORMS}")
    return jobs


def _read_allocation(text: str) -> dict[str, str]:
    """What Slurm sets, unless sbatch's own command line says otherwise."""
    options = " ".join(re.findall(r"^#SBATCH([^#\n]*)", text, re.MULTILINE)) + " "
    found = {
        name: numbers[-1]
        for name, option in SLURM_OPTIONS.items()
        if (numbers := re.findall(rf"\s{option}(\d{{1,9}})(?=\s)", options))
    }
    if "SLURM_NNODES" in found and "SLURM_NTASKS_PER_NODE" in found:
        tasks = int(found["SLURM_NNODES"]) * int(found["SLURM_NTASKS_PER_NODE"])
        found.setdefault("SLURM_NTASKS", str(tasks))
    return found
