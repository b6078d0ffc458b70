"""The upstream projects, and which release of each is here, found without importing it."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import sys


class Project:
    """The releases in docs/compatibility.md span `oldest` to `newest`."""

    def __init__(
        self, package: str, oldest: str, newest: str, version_file: str = "package_info.py"
    ) -> None:
        self.package, self.version_file = package, version_file
        self.oldest, self.newest = oldest, newest


PROJECTS = {
    "megatron-core": Project("megatron.core", "0.3", "0.21"),
    "megatron-fsdp": Project("megatron_fsdp", "0.1", "0.6"),
    "nemo-toolkit": Project("nemo", "1.15", "1.23"),
    "torch": Project("torch", "1.13", "2.16", "version.py"),
}


def owner(module: str) -> str:
    """The project that `module` belongs to."""
    return next(name for name, p in PROJECTS.items() if f"{module}.".startswith(f"{p.package}."))


@functools.lru_cache(maxsize=None)
def minor(version: str) -> tuple[int, int]:
    from packaging.version import Version  # costs more than all the rest of our import

    parsed = Version(version)
    return parsed.major, parsed.minor


def is_untested(project: str, version: str) -> bool:
    tested = PROJECTS[project]
    return not minor(tested.oldest) <= minor(version) <= minor(tested.newest)


def folder(project: str) -> str | None:
    """The folder that the project's package is, or would be, imported from."""
    package = PROJECTS[project].package
    top, _, rest = package.partition(".")
    if package in sys.modules:
        candidates = list(getattr(sys.modules[package], "__path__", []))
    else:
        spec = importlib.util.find_spec(top)
        # Looking a subpackage up imports its parent, which is harmless for a namespace only.
        if spec and rest and not spec.has_location:
            spec, rest = importlib.util.find_spec(package), ""
        paths = spec.submodule_search_locations if spec else None
        candidates = [os.path.join(path, rest).rstrip(os.sep) for path in paths or []]
    return next((c for c in candidates if os.path.isfile(os.path.join(c, "__init__.py"))), None)


def version_in(project: str, package_folder: str) -> str | None:
    """The version that the source states. Package metadata may describe another install."""
    path = os.path.join(package_folder, PROJECTS[project].version_file)
    if not os.path.isfile(path):
        return None
    with open(path, encoding="utf-8") as file:
        stated = dict(re.findall(r"""^(\w+) = ['"]?([\w.+]*)['"]?$""", file.read(), re.MULTILINE))
    if {"MAJOR", "MINOR", "PATCH"} <= stated.keys():
        text = "{MAJOR}.{MINOR}.{PATCH}".format(**stated) + stated.get("PRE_RELEASE", "")
    else:
        text = stated.get("__version__", "")
    try:
        minor(text)
    except ValueError:
        return None
    return str(text)


def version(project: str) -> str | None:
    """None if the project is not installed or does not state its version."""
    found = folder(project)
    return version_in(project, found) if found else None


def installed() -> dict[str, str | None]:
    """The version of each project that is installed."""
    return {project: version(project) for project in PROJECTS if folder(project)}


def has_module(module: str) -> bool:
    """Whether the installed release has the source file of `module`."""
    project = owner(module)
    found = folder(project)
    if found is None:
        return False
    path = os.path.join(found, *module[len(PROJECTS[project].package) + 1 :].split("."))
    return os.path.isfile(f"{path}.py") or os.path.isdir(path)
