"""Which releases a job ran on: those that its input names, else those given, else the installed."""

from __future__ import annotations

from .. import projects
from ..recipe.settings import Unreadable
from ..triggers import CORE, TE, Versions

# The megatron-core in NGC's NeMo containers, by their release notes.
CONTAINERS = {
    (24, 7): "0.8",
    (25, 9): "0.14",
    (25, 11): "0.15",
    (26, 2): "0.16",
    (26, 4): "0.17",
    (26, 6): "0.18",
}
OPTIONS = {CORE: "--release", TE: "--transformer-engine"}


def check_release(version: str) -> None:
    major, minor = projects.minor(version)
    if major == 0:
        return
    hint = "In the job's image, `pip show megatron-core` prints it."
    if (major, minor) in CONTAINERS:
        release = CONTAINERS[major, minor]
        hint = f"NGC's NeMo container {major}.{minor:02} has {release}, so try --release {release}."
    raise Unreadable(f"--release takes a release of megatron-core, such as 0.16. {hint}")


def choose(stated: dict[str, str], given: Versions) -> tuple[Versions, list[str]]:
    """The versions, and what a person should know of the choice."""
    versions, remarks = {}, []
    for project, option in OPTIONS.items():
        named, typed = stated.get(project), given[project]
        versions[project] = named or typed or projects.version(project)
        if named and typed and projects.minor(named) != projects.minor(typed):
            remarks.append(
                f"The input names {project} {named}, and {option} says {typed}. The verdicts are "
                f"for {named}."
            )
        elif versions[project] and not (named or typed):
            remarks.append(
                f"The input does not name its {project}, so the installed one is assumed. If the "
                f"job had another, give it with {option}."
            )
    if versions[CORE] is None:
        raise Unreadable("megatron-core is not installed, so give the run's with --release X.Y")
    if projects.is_untested(CORE, versions[CORE]):
        remarks.append(f"{CORE} {versions[CORE]} was not measured, and may have other bugs.")
    return versions, remarks
