"""Any subset of a series in a set of files, even where its patches touch neighbouring lines.

A patch's context lines may be another patch's changed ones, and then git cannot apply or revert
the one with the other in place. So we peel all of them off to find the release's own text, and
build each subset from that.
"""

from __future__ import annotations

import functools
import itertools
import os
import subprocess
import tempfile
from contextlib import suppress
from difflib import SequenceMatcher
from pathlib import Path
from typing import Dict, Iterator, Mapping, NamedTuple, Sequence

from . import Patch, PatchError

Files = Dict[str, bytes]  # by path, as patches name them


class Peeled(NamedTuple):
    clean: Files  # as the release has them
    patches: list[Patch]  # that were in them


class Edit(NamedTuple):
    """Lines `start` to `end` of a file become `lines`."""

    start: int
    end: int
    lines: list[bytes]


def git(
    arguments: Sequence[str], files: Mapping[str, bytes], given: str = ""
) -> tuple[subprocess.CompletedProcess[bytes], Files]:
    """Run git on copies of `files`, and return what it said and what they then hold."""
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in files.items():
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, name).write_bytes(content)
        # Inside some other repository git would skip our paths, so give it none, and no settings.
        isolated = {"PATH": os.environ.get("PATH", os.defpath), "GIT_CONFIG_NOSYSTEM": "1"}
        isolated["GIT_DIR"] = os.path.join(scratch, "no-repository")
        done = subprocess.run(
            ["git", *arguments],
            cwd=scratch,
            env=isolated,
            input=given.encode(),
            capture_output=True,
        )
        return done, {name: Path(scratch, name).read_bytes() for name in files}


def apply(files: Files, patch: Patch, *options: str) -> Files:
    """`files` after `git apply`."""
    for name in patch.files:
        if name not in files:
            raise PatchError(f"{name} does not exist")
        if b"\r\n" in files[name]:
            raise PatchError(
                f"{name} has CRLF line endings, and the patches have LF. Check it out again "
                "with core.autocrlf=false"
            )
    for commit in reversed(patch.commits) if "--reverse" in options else patch.commits:
        own = tuple((name, files[name]) for name in patch.files if f" a/{name} " in commit.diff)
        done, changed = _run_git_apply(commit.diff, options, own)
        if done.returncode:
            complaints = done.stderr.decode(errors="replace").replace("error: ", "").splitlines()
            raise PatchError(f"{patch.path.name} does not fit ({'; '.join(complaints)})")
        files = {**files, **changed}
    return files


@functools.lru_cache(maxsize=None)
def _run_git_apply(
    diff: str, options: tuple[str, ...], files: tuple[tuple[str, bytes], ...]
) -> tuple[subprocess.CompletedProcess[bytes], Files]:
    return git(["apply", *options, "-"], dict(files), diff)


def fits(files: Files, patch: Patch, *options: str) -> bool:
    try:
        apply(files, patch, *options)
    except PatchError:
        return False
    return True


def build(clean: Files, chosen: Sequence[Patch], series: Sequence[Patch]) -> Files:
    """The release's files with `chosen` in them, which are of `series` and in its order."""
    files = clean
    for patch in chosen:
        if fits(files, patch):
            files = apply(files, patch)
            continue
        base = base_of(patch, clean, series)
        for name, patched in apply(base, patch).items():
            merged = merge(base[name], files[name], patched)
            if merged is None:
                others = [p.fix_id for p in series if p != patch and name in p.files]
                raise PatchError(
                    f"{patch.fix_id} changes the same lines of {name} as one of "
                    f"{', '.join(dict.fromkeys(others))}: take both or neither"
                )
            files = {**files, name: merged}
    return files


def base_of(patch: Patch, clean: Files, series: Sequence[Patch]) -> Files:
    """What `patch` was made against: the release, or that with the patches before it."""
    if not fits(clean, patch):
        stacked = clean
        for earlier in itertools.takewhile(lambda each: each != patch, series):
            if earlier.fix_id != patch.fix_id and fits(stacked, earlier):
                stacked = apply(stacked, earlier)
        if fits(stacked, patch):
            return stacked
    return clean


def peel(files: Files, series: Sequence[Patch]) -> Peeled:
    """Take every patch of `series` out of the files."""
    clean, found = dict(files), []
    for group in _group_by_shared_files(series):
        names = {name for patch in group for name in patch.files}
        own = {name: content for name, content in files.items() if name in names}
        for candidate, peeled in _peelings(own, group):
            with suppress(PatchError):
                if build(candidate, peeled, series) == own:  # which proves any guess right
                    clean.update(candidate)
                    found += peeled
                    break
    return Peeled(clean, [patch for patch in series if patch in found])


def _group_by_shared_files(series: Sequence[Patch]) -> list[list[Patch]]:
    groups: list[list[Patch]] = []
    for patch in series:
        linked = [g for g in groups if any(set(p.files) & set(patch.files) for p in g)]
        joined = [p for p in series if p == patch or any(p in group for group in linked)]
        groups = [*(group for group in groups if group not in linked), joined]
    return groups


def _peelings(files: Files, patches: Sequence[Patch]) -> Iterator[Peeled]:
    """Ways to take patches out, last first. Where one's context has changed, it is a guess."""
    if not patches:
        yield Peeled(files, [])
        return
    *earlier, last = patches
    is_sure = fits(files, last, "--reverse")
    if is_sure or (not fits(files, last) and fits(files, last, "--reverse", "-C0")):
        options = ["--reverse"] if is_sure else ["--reverse", "-C0"]
        without = apply(files, last, *options)
        others = [patch for patch in earlier if patch.fix_id != last.fix_id]
        for clean, peeled in _peelings(without, others):
            yield Peeled(clean, [*peeled, last])
    if not is_sure:
        yield from _peelings(files, earlier)


def merge(base: bytes, first: bytes, second: bytes) -> bytes | None:
    """A three-way merge that, unlike git's, takes changes to adjacent lines. None on overlap."""
    if first == base:
        return second
    if second == base:
        return first
    lines = base.splitlines(keepends=True)
    edits = [*_find_edits(lines, first), *_find_edits(lines, second)]
    merged: list[bytes] = []
    done_up_to = 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
        if edit.start < done_up_to:
            return None
        merged += [*lines[done_up_to : edit.start], *edit.lines]
        done_up_to = edit.end
    return b"".join([*merged, *lines[done_up_to:]])


def _find_edits(old: list[bytes], content: bytes) -> Iterator[Edit]:
    new = content.splitlines(keepends=True)
    operations = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    for kind, start, end, new_start, new_end in operations:
        if kind != "equal":
            yield Edit(start, end, new[new_start:new_end])


def diff(before: Files, after: Files) -> str:
    both = {}
    for name in sorted(after):
        if after[name] != before[name]:
            both[f"a/{name}"] = before[name]
            both[f"b/{name}"] = after[name]
    done, _ = git(["diff", "--no-index", "--no-prefix", "--abbrev=9", "a", "b"], both)
    return done.stdout.decode()
