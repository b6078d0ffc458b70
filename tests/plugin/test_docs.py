"""The docs, the patches' headers and the files of each fix, against its declaration."""

import email
import re

import pytest

from mcore_fixes import bundle
from mcore_fixes.bundle import export
from mcore_fixes.engine import registry
from mcore_fixes.recipe import settings
from mcore_fixes.releases import TESTED
from tools import docs, environments, fingerprints, results, selection

ROOT = environments.ROOT
each_fix = pytest.mark.parametrize("fix", registry.fixes().values(), ids=lambda fix: fix.id)


def test_generated_parts_are_up_to_date():
    for path, text in docs.pages().items():
        assert path.read_text() == text, "run ./dev docs"


@each_fix
def test_fix_has_all_its_parts(fix):
    for folder in ("fixes", "verify/reproducers"):
        path = ROOT / "mcore_fixes" / folder / fix.area / fix.module_name
        assert path.with_suffix(".py").is_file() or (path / "__init__.py").is_file()
    assert "mcore_fixes" not in export.test_of(fix).read_text()
    entry = (ROOT / "docs" / docs.page_of(fix.area)).read_text().partition(docs.facts(fix))[2]
    assert entry.partition("\n## ")[0].replace(docs.END, "").strip(), (
        "write its paragraph in the catalogue"
    )


@each_fix
def test_declaration_is_in_whole_sentences(fix):
    assert fix.triggers and set(fix.needs) <= registry.fixes().keys()
    for text in filter(None, [fix.example, fix.checkpoints, fix.limit]):
        assert text[0].isupper() and text.endswith(".")


@each_fix
def test_triggers_name_only_known_settings(fix):
    assert fix.setting_names() <= settings.KNOWN.keys()


@each_fix
def test_patches_cover_the_affected_releases(fix):
    for project in fix.affected:
        expected = [bundle.release_of(r.version) for r in environments.with_patch(fix, project)]
        assert bundle.releases_with_patch(fix, project) == expected


def test_ci_runs_every_fix_on_three_torches():
    batches = selection.for_ci()
    assert sorted(fix.id for batch in batches for fix in batch.fixes) == sorted(registry.fixes())
    assert len({batch.torch for batch in batches}) <= 3


@each_fix
def test_patch_headers(fix):
    for patch in (p for name in fix.affected for p in bundle.series(name) if p.fix_id == fix.id):
        assert patch.header("Bug") == (fix.report or "none reported")
        assert patch.header("Upstream-Status") == fix.upstream
        assert patch.header("Backport-Of") == fix.upstream_commit
        assert email.message_from_string(patch.text)["From"].startswith("mcore-fixes <")
        assert "Signed-off-by" not in patch.text
        # check_ranks compares the modules that hold targets, so it has to find each patch there.
        modules = {re.sub(r"(/__init__)?\.py$", "", name).replace("/", ".") for name in patch.files}
        assert fix.patch_changes in modules or modules & {
            p.module for f in registry.fixes().values() for t in f.targets for p in t.locations
        }


@each_fix
def test_results_have_every_release_and_agree_with_the_declaration(fix):
    cells = results.read()[fix.id]
    for release in (each for each in TESTED if each.project in fix.affected):
        is_affected = environments.is_affected(fix, release)
        assert str(release) in cells, f"its code has changed: run ./dev matrix --patches {fix.id}"
        assert (cells[str(release)]["verdict"] == "cured") == is_affected, str(release)
        assert cells[str(release)].get("patch_proved") is not False, str(release)


@pytest.mark.parametrize(
    "old, new, is_same",
    [
        ("grad_output.dim() > 1", "grad_output.dim() > 2", False),
        ("among the inputs", "among all the inputs", True),
        ("We fill that gradient in", "We supply it", True),
    ],
)
def test_a_result_ends_with_the_code_that_it_proved(tmp_path, old, new, is_same):
    module = ROOT / "mcore_fixes/fixes/tensor_parallel/frozen_weight_bias.py"
    changed = tmp_path / module.name
    assert old in module.read_text()
    changed.write_text(module.read_text().replace(old, new))
    assert (fingerprints.read_code(changed) == fingerprints.read_code(module)) == is_same


def test_links_between_pages():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, f"{page.name} links to {name}#{anchor}"
