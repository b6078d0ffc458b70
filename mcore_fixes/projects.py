"""The upstream projects, and which release of each is here, found without importing it."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from . import releases

if TYPE_CHECKING:
    from packaging.version import Version


class Project(NamedTuple):
    package: str
    version_file: str | None = "package_info.py"  # None if it asks its own package metadata


PROJECTS = {
    "megatron-core": Project("megatron.core"),
    "megatron-fsdp": Project("megatron_fsdp"),
    "megatron-bridge": Project("megatron.bridge"),
    "nemo-toolkit": Project("nemo"),
    "transformer-engine": Project("transformer_engine", None),
    "torch": Project("torch", "version.py"),
}


@functools.lru_cache(maxsize=None)
def owner_if_any(module: str) -> str | None:
    """The project that `module` belongs to."""
    inside = (name for name, p in PROJECTS.items() if f"{module}.".startswith(f"{p.package}."))
    return next(inside, None)


def owner(module: str) -> str:
    project = owner_if_any(module)
    if project is None:
        raise LookupError(f"{module} belongs to none of {', '.join(PROJECTS)}")
    return project


@functools.lru_cache(maxsize=None)
def parse(version: str) -> Version:
    # Not at start-up, where a script's own packaging.py would be run in its place.
    from packaging.version import Version

    return Version(version)


@functools.lru_cache(maxsize=None)
def minor(version: str) -> tuple[int, int]:
    return parse(version).major, parse(version).minor


@functools.lru_cache(maxsize=None)
def is_untested(project: str, version: str) -> bool:
    tested = [minor(each.version) for each in releases.TESTED if each.project == project]
    return not min(tested) <= minor(version) <= max(tested)


@functools.lru_cache(maxsize=None)
def predates_measurements(project: str, version: str) -> bool:
    """Whether it is older than the oldest release on which every fix was tried."""
    rows = [row for row in releases.TESTED if row.project == project and "old" not in row.marks]
    return minor(version) < min(minor(row.version) for row in rows)


@functools.lru_cache(maxsize=None)
def is_published(project: str, package_folder: str) -> bool:
    """Whether that folder was installed from a package index, as a plain release.

    A checkout has no metadata beside it. An install from git, a folder or a file says so in
    `direct_url.json`, and a container's build has a version such as 2.11.0+c188b53.
    """
    from importlib.metadata import distributions

    stated = version_in(project, package_folder) or ""
    depth = PROJECTS[project].package.count(".")
    site_packages = str(Path(package_folder).parents[depth])
    for installed in distributions(name=project.replace("-", "_"), path=[site_packages]):
        is_plain_release = installed.version == stated == parse(stated).base_version
        return is_plain_release and installed.read_text("direct_url.json") is None
    return False


def folder(project: str) -> str | None:
    """The folder that the project's package is, or would be, imported from."""
    package = PROJECTS[project].package
    top, _, rest = package.partition(".")
    if package in sys.modules:
        spec = getattr(sys.modules[package], "__spec__", None)
    elif top in sys.modules:
        spec = _spec_in(list(getattr(sys.modules[top], "__path__", [])), rest)
    else:
        spec = importlib.util.find_spec(top)
        if spec and rest:
            is_namespace = not spec.has_location
            spec = _spec_in(list(spec.submodule_search_locations or []), rest)
            if spec is None and is_namespace:
                # An editable install has its own finder. Asking it imports the parent package.
                spec = importlib.util.find_spec(package)
    is_package = isinstance(spec, ModuleSpec) and spec.submodule_search_locations
    return os.path.dirname(spec.origin) if spec and is_package and spec.origin else None


def _spec_in(folders: list[str], name: str) -> ModuleSpec | None:
    return PathFinder.find_spec(name, folders)


def version_in(project: str, package_folder: str) -> str | None:
    """The version that the source states. Package metadata may describe another install."""
    file = PROJECTS[project].version_file
    text = _stated_in(os.path.join(package_folder, file)) if file else _of_distribution(project)
    try:
        parse(text)
    except ValueError:
        return None
    return str(text)


def _stated_in(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        stated = dict(re.findall(r"""^(\w+) = ['"]?([\w.+]*)['"]?$""", file.read(), re.MULTILINE))
    if {"MAJOR", "MINOR", "PATCH"} <= stated.keys():
        return "{MAJOR}.{MINOR}.{PATCH}".format(**stated) + str(stated.get("PRE_RELEASE", ""))
    return str(stated.get("__version__", ""))


def _of_distribution(project: str) -> str:
    from importlib.metadata import distributions

    return next((found.version for found in distributions(name=PROJECTS[project].package)), "")


_version_read_once = functools.lru_cache(maxsize=None)(version_in)


def version(project: str) -> str | None:
    """None if the project is not installed or does not state its version."""
    found = folder(project)
    return _version_read_once(project, found) if found else None


def installed() -> dict[str, str | None]:
    """The version of each project that is installed."""
    return {project: version(project) for project in PROJECTS if folder(project)}


def describe_versions(versions: dict[str, str | None]) -> str:
    return ", ".join(f"{name} {each or 'of unknown version'}" for name, each in versions.items())


def file_of(module: str) -> str | None:
    """The file that the installed release has for `module`: its source, or else its bytecode."""
    project = owner(module)
    found = folder(project)
    if found is None:
        return None
    *packages, name = module[len(PROJECTS[project].package) + 1 :].split(".")
    spec = _spec_in([os.path.join(found, *packages)], name or "__init__")
    return spec.origin if spec else None


def has_module(module: str) -> bool:
    return file_of(module) is not None
