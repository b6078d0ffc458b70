"""Which of the strict stand-in's notes are faults."""

import difflib
import functools
from pathlib import Path

from mcore_fixes import projects
from mcore_fixes.bundle import manifest

from .devices import SYNC

# Where a wrapper waits for the GPU, and the fix whose entry in the catalogue says so.
MAY_SYNCHRONISE = {
    "fixes/_summing.py": "expert-grad-group",
    "fixes/checkpoint/optimizer_mixed_dtypes.py": "optimizer-mixed-dtypes",
    "fixes/loss/mtp_packed_targets.py": "mtp-packed-targets",
    "fixes/optimizer/offload_adam_step.py": "offload-adam-step",
    "fixes/optimizer/offload_stale_weights.py": "offload-stale-weights",
}
# The same of the patches, by the file that they change.
PATCHES_MAY_SYNCHRONISE = {"hybrid_optimizer.py": "offload-stale-weights"}


def list_faults(notes):
    """A test may not mix devices either, or it would fail on a GPU. Only ours may not wait."""
    return sorted(
        f"{note.file}:{note.line} {note.kind}: {note.operation}" + ", captured" * note.is_captured
        for note in notes
        if note.kind != SYNC or _may_not_wait(note)
    )


def assert_no_fault(notes):
    faults = list_faults(notes)
    assert not faults, "; ".join(faults)


def _may_not_wait(note):
    name = note.file.rpartition("/mcore_fixes/")[2]
    # The recorder copies its results to the host at a step's end. The check for bypasses waits
    # once, as docs/trainers.md says.
    if name.startswith(("record/", "engine/bypasses.py")):
        return note.is_captured
    if name.startswith(("fixes/", "engine/")):
        return note.is_captured or name not in MAY_SYNCHRONISE
    is_patched = note.line in _list_patched_lines(note.file)
    return is_patched and (note.is_captured or Path(note.file).name not in PATCHES_MAY_SYNCHRONISE)


@functools.lru_cache(maxsize=None)
def _list_patched_lines(file):
    folder = projects.folder("megatron-core")
    applied = folder and manifest.read(Path(folder))
    for name, original in applied.originals.items() if applied else ():
        if file.endswith(f"/{name}"):
            lines = original.splitlines(), Path(file).read_bytes().splitlines()
            changes = difflib.SequenceMatcher(None, *lines, autojunk=False).get_opcodes()
            return {n + 1 for kind, _, _, *new in changes if kind != "equal" for n in range(*new)}
    return set()
