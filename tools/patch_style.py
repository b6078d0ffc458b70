"""Hold the lines that the patches add to Megatron-LM's own black, isort and pylint settings.

    ./dev patch_style [ID ...]

Each patch file is checked on the newest of its releases.
"""

from __future__ import annotations

import difflib
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Callable, Iterator, NamedTuple, Sequence

import black
import isort

from mcore_fixes import bundle
from mcore_fixes.bundle import Patch, patching, stack
from mcore_fixes.releases import TESTED

from . import environments

BLACK = black.Mode(line_length=100, string_normalization=False, magic_trailing_comma=False)
ISORT = isort.Config(
    profile="black",
    line_length=100,
    known_first_party=["megatron"],
    known_third_party=["transformer_engine"],
)
PYLINT = [
    *("--rcfile=/dev/null", "--persistent=n", "--output-format=json", "--max-line-length=100"),
    *("--load-plugins=pylint.extensions.bad_builtin", "--bad-functions=print"),
    *("--disable=all", "--enable=C0115,C0116,W0611,C0301,E0606,W0141"),
]


class Patched(NamedTuple):
    label: str
    before: str
    after: str

    def added_lines(self) -> list[int]:
        """Counted from 1."""
        return [line + 1 for line in find_changed_lines(self.after, self.before)]


def find_changed_lines(text: str, other: str) -> list[int]:
    """Those of `text` that `other` lacks."""
    lines = text.splitlines()
    blocks = difflib.SequenceMatcher(None, lines, other.splitlines()).get_matching_blocks()
    kept = {line for start, _, size in blocks for line in range(start, start + size)}
    return [line for line in range(len(lines)) if line not in kept]


def list_patched_files(patches: Sequence[Patch]) -> Iterator[Patched]:
    rows = {bundle.release_of(r.version): r for r in TESTED if r.project == "megatron-core"}
    for patch in patches:
        root = environments.setup_for(rows[patch.releases[-1]]).folders()[0]
        clean = patching.read(root, [patch])
        for name, content in stack.apply(clean, patch).items():
            yield Patched(f"{patch.path.name}: {name}", clean[name].decode(), content.decode())


def formatting_problems(file: Patched) -> Iterator[str]:
    """Some of upstream's files are not as today's formatters would have them, so we compare."""
    lines = [(line, line) for line in file.added_lines()]
    may_be_ours = lines and black.format_str(file.after, mode=BLACK, lines=lines) != file.after
    if may_be_ours and _is_worse(file, lambda text: black.format_str(text, mode=BLACK)):
        yield f"{file.label}: black would change it"
    if _is_worse(file, lambda text: isort.code(text, config=ISORT)):
        yield f"{file.label}: isort would move an import"


def _is_worse(file: Patched, reformat: Callable[[str], str]) -> bool:
    before, after = (find_changed_lines(text, reformat(text)) for text in (file.before, file.after))
    return len(after) > len(before)


def pylint_problems(files: Sequence[Patched]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        by_name = {f"file{number}.py": file for number, file in enumerate(files)}
        for name, file in by_name.items():
            Path(folder, name).write_text(file.after)
        command = [sys.executable, "-m", "pylint", *PYLINT, *by_name]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    for message in json.loads(done.stdout):
        file = by_name[message["path"]]
        if message["line"] in file.added_lines():
            yield f"{file.label}:{message['line']}: pylint: {message['message']}"


def problems(files: Sequence[Patched]) -> list[str]:
    return [*(p for file in files for p in formatting_problems(file)), *pylint_problems(files)]


def main() -> int:
    named = [environments.fix(typed).id for typed in sys.argv[1:]]
    patches = [p for p in bundle.series("megatron-core") if not named or p.fix_id in named]
    found = problems(list(list_patched_files(patches)))
    print(*found, f"{len(patches)} patches, {len(found)} problems", sep="\n")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
