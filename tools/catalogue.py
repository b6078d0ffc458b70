"""Write each fix's facts into docs/fixes.md from its declaration: `python -m tools.catalogue`."""

from __future__ import annotations

import re

from mcore_fixes import bundle
from mcore_fixes.fix import Fix
from mcore_fixes.fixes import FIXES

from .environments import ROOT

PAGE = ROOT / "docs" / "fixes.md"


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
        "Affected": ", ".join(f"{project} {span}" for project, span in fix.affected.items()),
        "Report": f"<{fix.bug}>" if fix.bug else "none",
        "Upstream": fix.upstream,
        "Source patch": ", ".join(spans) or "none; plugin only",
        "Needed on every rank": "yes" if fix.every_rank else "no",
        "Limit": fix.limit,
    }
    return "".join(f"- **{name}:** {text}\n" for name, text in listed.items() if text)


def updated(page: str) -> str:
    for fix in FIXES:
        block = re.search(rf"^## {fix.id}\n\n((?:- \*\*.*\n)*)", page, re.MULTILINE)
        if block is None:
            raise SystemExit(f"Add a section '## {fix.id}' to {PAGE.name} first.")
        page = page[: block.start(1)] + facts(fix) + page[block.end(1) :]
    return page


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
