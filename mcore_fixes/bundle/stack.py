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
from typing import Dict, Iterator, Mapping, Sequence

from . import Patch, PatchError

Files = Dict[str, bytes]  # by path, as patches name them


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


def applied(files: Files, patch: Patch, *options: str) -> Files:
    """`files` after `git apply`."""
    for name in patch.files:
        if name not in files:
            raise PatchError(f"{name} does not exist")
        if b"\r\n" in files[name]:
            raise PatchError(
                f"{name} has CRLF line endings, and the patches have LF. Check it out again "
                "with core.autocrlf=false"
            )
    why, changed = _apply(patch, options, tuple(files[name] for name in patch.files))
    if why:
        raise PatchError(f"{patch.path.name} does not fit ({why})")
    return {**files, **changed}


@functools.lru_cache(maxsize=None)
def _apply(patch: Patch, options: tuple[str], contents: tuple[bytes]) -> tuple[str, Files]:
    done, changed = git(["apply", *options, "-"], dict(zip(patch.files, contents)), patch.text)
    why = done.stderr.decode(errors="replace").strip().replace("error: ", "").replace("\n", "; ")
    return why or "git failed" if done.returncode else "", changed


def fits(files: Files, patch: Patch, *options: str) -> bool:
    with suppress(PatchError):
        return bool(applied(files, patch, *options))
    return False


def build(clean: Files, chosen: Sequence[Patch], series: Sequence[Patch]) -> Files:
    """The release's files with `chosen` in them, which are of `series` and in its order."""
    files = clean
    for patch in chosen:
        if fits(files, patch):
            files = applied(files, patch)
            continue
        base = base_of(patch, clean, series)
        for name, theirs in applied(base, patch).items():
            merged = merge(base[name], files[name], theirs)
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
        for earlier in itertools.takewhile(patch.__ne__, series):
            if earlier.fix_id != patch.fix_id and fits(stacked, earlier):
                stacked = applied(stacked, earlier)
        if fits(stacked, patch):
            return stacked
    return clean


def peel(files: Files, series: Sequence[Patch]) -> tuple[Files, list[Patch]]:
    """The release's own files, and those of `series` that were in them."""
    clean, found = dict(files), []
    for group in _sharing_files(series):
        names = {name for patch in group for name in patch.files}
        own = {name: content for name, content in files.items() if name in names}
        for candidate, peeled in _peelings(own, group):
            with suppress(PatchError):
                if build(candidate, peeled, series) == own:  # which proves any guess right
                    clean.update(candidate)
                    found += peeled
                    break
    return clean, [patch for patch in series if patch in found]


def _sharing_files(series: Sequence[Patch]) -> list[list[Patch]]:
    groups: list[list[Patch]] = []
    for patch in series:
        linked = [g for g in groups if any(set(p.files) & set(patch.files) for p in g)]
        joined = [p for p in series if p == patch or any(p in group for group in linked)]
        groups = [*(group for group in groups if group not in linked), joined]
    return groups


def _peelings(files: Files, patches: Sequence[Patch]) -> Iterator[tuple[Files, list[Patch]]]:
    """Ways to take patches out, last first. Where one's context has changed, it is a guess."""
    if not patches:
        yield files, []
        return
    *earlier, last = patches
    is_sure = fits(files, last, "--reverse")
    if is_sure or (not fits(files, last) and fits(files, last, "--reverse", "-C0")):
        without = applied(files, last, "--reverse", *([] if is_sure else ["-C0"]))
        others = [patch for patch in earlier if patch.fix_id != last.fix_id]
        for clean, peeled in _peelings(without, others):
            yield clean, [*peeled, last]
    if not is_sure:
        yield from _peelings(files, earlier)


def merge(base: bytes, ours: bytes, theirs: bytes) -> bytes | None:
    """A three-way merge that, unlike git's, takes changes to adjacent lines. None on overlap."""
    if base in (ours, theirs):
        return theirs if ours == base else ours
    lines, changes = base.splitlines(keepends=True), []
    for side, content in enumerate((ours, theirs)):
        new = content.splitlines(keepends=True)
        operations = SequenceMatcher(None, lines, new, autojunk=False).get_opcodes()
        changes += [(i, j, side, new[a:b]) for kind, i, j, a, b in operations if kind != "equal"]
    result, done = [], 0
    for start, end, _, replacement in sorted(changes):
        if start < done:
            return None
        result += [*lines[done:start], *replacement]
        done = end
    return b"".join([*result, *lines[done:]])


def diff(before: Files, after: Files) -> str:
    changed = [name for name in sorted(after) if after[name] != before[name]]
    both = {
        f"{side}/{n}": files[n] for side, files in (("a", before), ("b", after)) for n in changed
    }
    done, _ = git(["diff", "--no-index", "--no-prefix", "--abbrev=9", "a", "b"], both)
    return done.stdout.decode()
