"""Write the generated parts of the docs, from the declarations and docs/results.json.

    ./dev docs

A generated part lies between `<!-- NAME -->` and `<!-- end -->`. In the catalogue, each fix's
facts are the list under its heading.
"""

from __future__ import annotations

import importlib
import re
from pathlib import Path
from typing import Any, Iterable

from mcore_fixes import bundle
from mcore_fixes.engine import states
from mcore_fixes.fix import Fix
from mcore_fixes.releases import TESTED, Release

from . import results

ROOT = Path(__file__).parents[1]
CELLS = {"cured": "C", "not affected": "-", "not run": "."}


def areas() -> dict[str, list[Fix]]:
    found: dict[str, list[Fix]] = {}
    for fix in states.fixes.values():
        found.setdefault(fix.area, []).append(fix)
    return found


def title(area: str) -> str:
    return str(importlib.import_module(f"mcore_fixes.fixes.{area}").__doc__)


def page_of(area: str) -> str:
    return f"fixes/{area.replace('_', '-')}.md"


def link(fix: Fix, prefix: str = "") -> str:
    return f"[`{fix.id}`]({prefix}{page_of(fix.area)}#{fix.id})"


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    header = list(header)
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def affected(fix: Fix) -> str:
    return ", ".join(f"{project} {span}" for project, span in fix.affected.items())


def facts(fix: Fix) -> str:
    patched = {project: bundle.releases_with_patch(fix, project) for project in fix.affected}
    spans = [
        f"{project} {' to '.join(dict.fromkeys([releases[0], releases[-1]]))}"
        for project, releases in patched.items()
        if releases
    ]
    listed = {
        "Symptom": fix.symptom,
        "Example": fix.example,
        "Affected": affected(fix),
        "Met when": f"`{fix.trigger}`",
        "Opt-in": fix.opt_in and f"it only observes without `MCORE_FIXES_ENABLE={fix.id}`",
        "Report": f"<{fix.bug}>" if fix.bug else "none",
        "Upstream": fix.upstream,
        "Source patch": ", ".join(spans) or "none; plugin only",
        "Needed on every rank": "yes" if fix.every_rank else "no",
        "Can be observed": not fix.observable
        and "no; only a collective or a device synchronisation could detect the fault",
        "Checkpoints": fix.checkpoints,
        "Limit": fix.limit,
    }
    return "".join(f"- **{name}:** {text}\n" for name, text in listed.items() if text)


def index() -> str:
    sections = []
    for area, fixes in areas().items():
        rows = ([link(f) + " (opt-in)" * f.opt_in, f.symptom, affected(f)] for f in fixes)
        sections.append(f"## {title(area)}\n\n{table(['Fix', 'Symptom', 'Affected'], rows)}")
    return "\n".join(sections)


def overview() -> str:
    rows = ([title(a), ", ".join(link(f, "docs/") for f in fixes)] for a, fixes in areas().items())
    return table(["Area", "Fixes"], rows)


def compatibility() -> str:
    measured, sections = results.read(), []
    for project in dict.fromkeys(release.project for release in TESTED):
        releases = [release for release in TESTED if release.project == project]
        rows = [["*torch*", *(bundle.release_of(release.torch) for release in releases), ""]]
        cores = [re.findall(r"megatron-core==(\d+\.\d+)", " ".join(r.beside)) for r in releases]
        rows += [["*megatron-core*", *(core for [core] in cores), ""]] if all(cores) else []
        for fix in states.fixes.values():
            cells = [measured.get(fix.id, {}).get(str(release), {}) for release in releases]
            if any("verdict" in cell for cell in cells):
                passed, skipped = (sum(c.get("tests", [0, 0])[i] for c in cells) for i in (0, 1))
                rows.append([link(fix), *map(_cell, cells, releases), f"{passed} / {skipped}"])
        header = ["Fix", *(release.version for release in releases), "Tests"]
        sections.append(f"## {project}\n\n{table(header, rows)}")
    return "\n".join(sections)


def nccl() -> str:
    rows = []
    for fix_id, cells in results.read().items():
        for release, cell in ((r, c["nccl"]) for r, c in cells.items() if "nccl" in c):
            tests = "failed" if cell.get("failures") else "{} / {}".format(*cell.get("tests", "--"))
            on = "{gpus} x {gpu}, torch {torch}, NCCL {nccl}".format(**cell)
            rows.append([link(states.fixes[fix_id]), release, cell["verdict"], tests, on])
    if not rows:
        return "**Nothing has run on a GPU or on NCCL.**\n"
    return table(["Fix", "Release", "Verdict", "Tests", "On"], rows)


def _cell(cell: dict[str, Any], release: Release) -> str:
    if "verdict" not in cell:
        return "?"
    other_torch = "" if cell["torch"] == release.torch else f" ({bundle.release_of(cell['torch'])})"
    return CELLS[cell["verdict"]] + "P" * bool(cell.get("patch_proved")) + other_torch


PARTS = {
    "README.md": [overview],
    "docs/fixes.md": [index],
    "docs/compatibility.md": [compatibility, nccl],
}


def pages() -> dict[Path, str]:
    """What each page with a generated part should hold."""
    found = {}
    for name, parts in PARTS.items():
        page = (ROOT / name).read_text()
        for make in parts:
            before, marker, rest = page.partition(f"<!-- {make.__name__} -->\n")
            page = f"{before}{marker}{make()}{rest[rest.index('<!-- end -->') :]}"
        found[ROOT / name] = page
    for area, fixes in areas().items():
        path = ROOT / "docs" / page_of(area)
        page = path.read_text() if path.exists() else f"# {title(area)}\n"
        for fix in fixes:
            page += "" if f"\n## {fix.id}\n" in page else f"\n## {fix.id}\n\n"
            head, heading, rest = page.partition(f"\n## {fix.id}\n\n")
            page = head + heading + facts(fix) + re.sub(r"\A(- \*\*.*\n)*", "", rest)
        found[path] = page
    return found


def write() -> None:
    for path, text in pages().items():
        path.write_text(text)


if __name__ == "__main__":
    write()
