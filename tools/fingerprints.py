"""A fingerprint of the code that a stored result proves, so that the result ends with that code.

It covers the fix's modules and what they import from `fixes`, its reproducer, its test and its
patches. Comments, docstrings, and the prose of the fix's declaration do not count. Neither does the
engine, which every test run checks anew.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import re
from pathlib import Path
from typing import Any

from mcore_fixes import bundle
from mcore_fixes.bundle import export
from mcore_fixes.fix import Fix

PACKAGE = Path(__file__).parents[1] / "mcore_fixes"
FOLDERS = (PACKAGE / "fixes", PACKAGE / "verify" / "reproducers")
COMMENT = re.compile(r"(^ *|  )# .*")
FIELDS_THAT_ACT = ("affected", "targets", "only_with")


@functools.lru_cache(maxsize=None)
def of_fix(fix: Fix) -> str:
    files = {export.test_of(fix)}
    waiting = [_file_of(folder / fix.area / fix.module_name) for folder in FOLDERS]
    while waiting:
        file = waiting.pop()
        if file and file not in files and any(folder in file.parents for folder in FOLDERS):
            files.add(file)
            waiting += _list_imports(file)
    patches = [p for project in fix.affected for p in bundle.series(project) if p.fix_id == fix.id]
    parts = [*sorted(map(read_code, files)), *(c.diff for p in patches for c in p.commits)]
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:12]


def _file_of(module: Path) -> Path | None:
    return next(
        (p for p in (module.with_suffix(".py"), module / "__init__.py") if p.is_file()), None
    )


def _list_imports(file: Path) -> list[Path | None]:
    found = []
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            found += [_file_of(module / each.name) or _file_of(module) for each in node.names]
    # A package of fixes lists them all, and any fix that is added would change it.
    return [each for each in found if each not in [folder / "__init__.py" for folder in FOLDERS]]


@functools.lru_cache(maxsize=None)
def read_code(file: Path) -> str:
    """The lines that hold code. Unlike a dump of the tree, they are the same on every Python."""
    source = file.read_text()
    prose: list[Any] = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            prose.append(node)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Fix":
            prose += [each for each in node.keywords if each.arg not in FIELDS_THAT_ACT]
    skipped = {n for each in prose for n in range(each.lineno, each.end_lineno + 1)}
    lines = (line for n, line in enumerate(source.splitlines(), start=1) if n not in skipped)
    return "\n".join(filter(None, (COMMENT.sub("", line) for line in lines)))
