"""`./dev test --all -k strict` runs everything under the stand-in that keeps the devices apart."""

import pytest

from mcore_fixes.engine import registry
from mcore_fixes.releases import TESTED
from tools import check_patches, selection
from tools.environments import TE_FOR_TORCH, can_test, is_affected, release, setup_for

from .test_releases import BEYOND, pytest_in

STRICT = {"PYTEST_PLUGINS": "tests.strict.plugin"}
VERSIONS = ["0.14.0", "0.16.1", "0.18.2", "0.21.0"]


@pytest.mark.parametrize(
    "version", [each if each == "0.16.1" else pytest.param(each, marks=BEYOND) for each in VERSIONS]
)
def test_reproducers_and_steps(version, request):
    row = release(f"megatron-core=={version}")
    setup = setup_for(row).beside(f"transformer-engine=={TE_FOR_TORCH[row.torch]}")
    options = ["--all"] if request.config.getoption("--all") else []
    pytest_in(setup, "tests/in_release/test_strict.py", *options, TORCHDYNAMO_DISABLE="1")


def list_batches():
    """Each fix's test once, on a release that has the bug. NeMo 1's torch is too old."""
    waiting = list(registry.fixes().values())
    newest_first = [row for row in TESTED[::-1] if row.project != "nemo-toolkit"]
    for row in [*(release(f"megatron-core=={each}") for each in VERSIONS[::-1]), *newest_first]:
        for batch in selection.batches([row], waiting):
            fixes = [fix for fix in batch.fixes if is_affected(fix, row) and can_test(fix, row)]
            waiting = [fix for fix in waiting if fix not in fixes]
            yield from [selection.Batch(row, fixes)] if fixes else []


@BEYOND
@pytest.mark.parametrize("batch", list(list_batches()), ids=str)
@pytest.mark.parametrize("way", ["plugin", "patches"])
def test_upstream_style_tests(batch, way, tmp_path):
    fixes, options = batch.fixes, {}
    if way == "patches":
        fixes = [fix for fix in fixes if "megatron-core" in fix.affected and not fix.is_plugin_only]
        if not fixes or batch.release.project != "megatron-core":
            pytest.skip("there is no patch of megatron-core for these")
        patched = check_patches.patched_copy(batch.setup.folders()[0], tmp_path / "patched")
        options = {"ahead": [patched], **check_patches.OFF}
    outcomes = check_patches.run_tests(batch.setup, fixes, False, **options, **STRICT)
    failures = [f"{i}: {each['failures']}" for i, each in outcomes.items() if "failures" in each]
    assert not failures, "\n".join(failures)
