"""The docs, the patches' headers and the files of each fix, against its declaration."""

import email
import re

import pytest

from mcore_fixes import bundle, export, projects
from mcore_fixes.fixes import FIXES
from tools import catalogue, environments, matrix

ROOT = environments.ROOT
each_fix = pytest.mark.parametrize("fix", FIXES, ids=lambda fix: fix.id)


def test_catalogue_is_up_to_date():
    page = catalogue.PAGE.read_text()
    assert re.findall(r"^## (.*)", page, re.MULTILINE) == [fix.id for fix in FIXES]
    assert page == catalogue.updated(page), "run python -m tools.catalogue"


@each_fix
def test_fix_has_all_its_parts(fix):
    assert (ROOT / "mcore_fixes/verify/reproducers" / f"{fix.module_name}.py").is_file()
    assert "mcore_fixes" not in export.test_of(fix).read_text()
    assert f"`{fix.id}`" in (ROOT / "README.md").read_text()


@each_fix
def test_patches_cover_the_affected_releases(fix):
    covered = {"megatron-core": (0, 14), "megatron-fsdp": (0, 1)}
    for project, releases in fix.affected.items():
        minors = [
            "{}.{}".format(*projects.minor(version))
            for name, version in environments.ALL
            if name == project and releases.include(version)
        ]
        expected = [m for m in minors if projects.minor(m) >= covered.get(project, (99, 0))]
        expected = ["1.15"] if project == "nemo-toolkit" else expected
        assert bundle.releases_with_patch(fix, project) == expected


@each_fix
def test_patch_headers(fix):
    for patch in (p for name in fix.affected for p in bundle.series(name) if p.fix_id == fix.id):
        assert patch.header("Bug") == (fix.bug or "none reported")
        assert patch.header("Upstream-Status") == fix.upstream
        assert email.message_from_string(patch.text)["From"].startswith("mcore-fixes <")
        assert "Signed-off-by" not in patch.text


@pytest.mark.parametrize("project", projects.PROJECTS)
def test_table_has_every_release_and_agrees_with_the_declarations(project):
    rows = [[cell.strip() for cell in row.split("|")[1:-1]] for row in matrix.table(project)]
    assert [row[0] for row in rows] == environments.RELEASES[project].split()
    tested = projects.PROJECTS[project]
    spanned = projects.minor(rows[0][0]), projects.minor(rows[-1][0])
    assert spanned == (projects.minor(tested.oldest), projects.minor(tested.newest))
    for version, _, *verdicts, _ in rows:
        declared = [fix.affected[project].include(version) for fix in matrix.fixes_of(project)]
        assert [verdict == "cured" for verdict in verdicts] == declared


def test_links_between_pages():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
