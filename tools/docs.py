"""Write the generated parts of the docs, from the declarations and docs/results.json.

    ./dev docs

A generated part lies between `<!-- NAME -->` and `<!-- end -->`.
"""

from __future__ import annotations

import importlib
import re
from pathlib import Path
from typing import Any, Iterable, Iterator

from mcore_fixes import bundle
from mcore_fixes.engine import registry
from mcore_fixes.fix import TRAINED_WITH_THE_BUG, Fix
from mcore_fixes.releases import TESTED, Release

from . import results
from .trigger_words import describe_settings, describe_trigger

ROOT = Path(__file__).parents[1]
END = "<!-- end -->"
CELLS = {"cured": "C", "not affected": "-", "not run": "."}


def areas() -> dict[str, list[Fix]]:
    found: dict[str, list[Fix]] = {}
    for fix in registry.fixes().values():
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
    """What sets the fix apart. The catalogue's first page says what holds for all others."""
    upstream = "" if fix.upstream == "pending" else f" Upstream: {fix.upstream}."
    report = f" [Bug report]({fix.report})." if fix.report else ""
    listed = {
        "Example": fix.example,
        "Affected": f"{affected(fix)}.{upstream}{report}",
        "Who meets it": who_meets_it(fix),
    }
    if fix.checkpoints != TRAINED_WITH_THE_BUG:
        listed["Checkpoints"] = fix.checkpoints
    if fix.opt_in:
        listed["Opt-in"] = fix.opt_in
    if fix.is_plugin_only:
        listed["Patch"] = "There is none, so keep the plugin on for it."
    if not fix.observable:
        listed["Hits"] = "It counts none, since that would take a collective or a device sync."
    if not fix.every_rank:
        listed["Ranks"] = "A rank without the fix does not spoil the other ranks' results."
    if fix.needs:
        listed["Needs"] = ", ".join(link(registry.fixes()[each], "../") for each in fix.needs)
    if fix.limit:
        listed["Limit"] = fix.limit
    lines = "".join(f"- **{name}:** {text}\n" for name, text in listed.items())
    return f"**{fix.damage.value.capitalize()}.** {fix.symptom}.\n\n{lines}"


def who_meets_it(fix: Fix) -> str:
    shared = f"Runs {describe_settings(fix.requires)}" if fix.requires else "Runs"
    triggers = [describe_trigger(trigger) for trigger in fix.triggers]
    if len(triggers) > 1:
        return f"{shared}, in any of these cases:" + "".join(f"\n  - {each}" for each in triggers)
    if fix.requires:
        return f"{shared}, and {triggers[0]}."
    return f"Runs {triggers[0]}." if fix.triggers[0].settings else f"Any run, {triggers[0]}."


def index() -> str:
    sections = []
    for area, fixes in areas().items():
        rows = []
        for fix in fixes:
            rows.append([link(fix), fix.damage.value, fix.symptom, affected(fix)])
        sections.append(
            f"## {title(area)}\n\n{table(['Fix', 'Damage', 'Symptom', 'Affected'], rows)}"
        )
    return "\n".join(sections)


def compatibility() -> str:
    measured, sections = results.read(), []
    for project in dict.fromkeys(release.project for release in TESTED):
        releases = [release for release in TESTED if release.project == project]
        rows = [["*torch*", *(bundle.release_of(release.torch) for release in releases), ""]]
        cores = [re.findall(r"megatron-core==(\d+\.\d+)", " ".join(r.beside)) for r in releases]
        rows += [["*megatron-core*", *(core for [core] in cores), ""]] if all(cores) else []
        for fix in registry.fixes().values():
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
            rows.append([link(registry.fixes()[fix_id]), release, cell["verdict"], tests, on])
    if not rows:
        return "**Nothing has run on a GPU or on NCCL.**\n"
    return "\n".join(
        [table(["Fix", "Release", "Verdict", "Tests", "On"], rows), *_models_on_gpus()]
    )


def _models_on_gpus() -> Iterator[str]:
    columns = {
        "model": ("verdict", "median", "largest", "gpu"),
        "cost": ("milliseconds", "ratio", "error", "megabytes", "gpu"),
    }
    for kind, by_release in results.read_models_on_gpus().items():
        rows = [
            [name, release, *(str(cell.get(column, "")) for column in columns[kind])]
            for release, cells in by_release.items()
            for name, cell in cells.items()
        ]
        yield table([kind.capitalize(), "Release", *map(str.capitalize, columns[kind])], rows)


def _cell(cell: dict[str, Any], release: Release) -> str:
    if "verdict" not in cell:
        return "?"
    other_torch = "" if cell["torch"] == release.torch else f" ({bundle.release_of(cell['torch'])})"
    return CELLS[cell["verdict"]] + "P" * bool(cell.get("patch_proved")) + other_torch


PARTS = {
    "docs/fixes.md": [index],
    "docs/compatibility.md": [compatibility, nccl],
}


def with_part(page: str, opening: str, content: str) -> str:
    """The page with new content between `opening` and the next end marker."""
    before, _, rest = page.partition(opening)
    return f"{before}{opening}{content}{rest[rest.index(END) :]}"


def pages() -> dict[Path, str]:
    """What each page with a generated part should hold."""
    found = {}
    for name, parts in PARTS.items():
        page = (ROOT / name).read_text()
        for make in parts:
            page = with_part(page, f"<!-- {make.__name__} -->\n", make())
        found[ROOT / name] = page
    for area, fixes in areas().items():
        path = ROOT / "docs" / page_of(area)
        page = path.read_text() if path.exists() else f"# {title(area)}\n"
        for fix in fixes:
            opening = f"\n## {fix.id}\n\n<!-- facts -->\n"
            if opening not in page:
                page += f"{opening}{END}\n"
            page = with_part(page, opening, facts(fix))
        found[path] = page
    return found


def write() -> None:
    for path, text in pages().items():
        path.write_text(text)


if __name__ == "__main__":
    write()
