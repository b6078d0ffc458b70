"""Imports run one way."""

import ast
import importlib.util
from collections import defaultdict

import pytest

from mcore_fixes import fixes
from mcore_fixes.engine import registry
from tools.environments import ROOT

# A part may import those of later lines, and none of its own line.
ORDER = [
    ["__main__"],
    ["cli", "__init__"],
    ["audit", "check", "verify", "bundle", "report"],
    ["recipe", "record", "ranks", "standins"],
    ["fixes"],
    ["engine"],
    ["triggers"],
    ["fix"],
    ["projects"],
    ["releases", "version"],
]
LEVELS = {part: level for level, parts in enumerate(ORDER) for part in parts}
PACKAGE = ROOT / "mcore_fixes"


def wrong_imports(source, path):
    """`path` is relative to the package. Imports inside functions count too."""
    own = path.split("/")[0].replace(".py", "")
    package = ".".join(["mcore_fixes", *path.split("/")[:-1]])
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    wrong = [name for name in names if name.startswith(("tools.", "tests."))]
    parts = [name.split(".")[1] for name in names if name.startswith("mcore_fixes.")]
    wrong += [part for part in parts if part != own and LEVELS[part] <= LEVELS[own]]
    if own == "ranks":  # which knows no fix
        wrong += [part for part in parts if part == "fixes"]
    return wrong


def test_the_package():
    found = {
        str(path): wrong_imports(path.read_text(), path.relative_to(PACKAGE).as_posix())
        for path in PACKAGE.rglob("*.py")
    }
    assert len(found) > 100
    assert {path: wrong for path, wrong in found.items() if wrong} == {}


@pytest.mark.parametrize(
    "source, path, wrong",
    [
        ("from .. import verify", "audit/__init__.py", ["verify"]),
        ("def f():\n    from ..fixes.moe import x", "engine/hooks.py", ["fixes"]),
        ("import tools.oracle", "verify/host.py", ["tools.oracle"]),
        ("from ..engine import log", "ranks/launch.py", []),
    ],
)
def test_a_wrong_import_is_found(source, path, wrong):
    assert wrong_imports(source, path) == wrong


def test_fixes_that_wrap_one_function_have_a_written_order():
    by_function = defaultdict(list)
    for fix in registry.fixes().values():
        for target in fix.targets:
            for location in target.locations:
                by_function[str(location)].append((fix.id, target.wrap))
    stacked = [each for each in by_function.values() if len({wrap for _, wrap in each}) > 1]
    assert {fix_id for each in stacked for fix_id, _ in each} == set(fixes.ORDER)
