"""`verify` and `status` in an image that has Transformer Engine and apex, and no GPU."""

import json
import shutil

import pytest

from mcore_fixes.engine import registry
from tools.environments import ROOT, release, setup_of, subject

from .test_verify import verify

NGC = {"ahead": [ROOT / "tests" / "apex_site"], "NVTE_FUSED_ATTN": "0", "NVTE_FLASH_ATTN": "0"}


@pytest.fixture(scope="module")
def image():
    return setup_of("transformer-engine", "2.8.0")


def test_everything_passes(image, request):
    with_its_layers = [
        fix.id
        for fix in registry.fixes().values()
        if subject(fix, release("transformer-engine==2.8.0"))
    ]
    named = [] if request.config.getoption("--all") else with_its_layers
    required = "transformer-engine,megatron-core,resume-lr"
    code, rows = verify(image, *named, "--require", required, **NGC)
    assert (code, {row["verdict"] for row in rows}) == (
        0,
        {"cured"} if named else {"cured", "not affected"},
    ), rows
    assert "transformer-engine" in {row["project"] for row in rows}


@pytest.mark.beyond_ci
def test_one_that_does_not_load_is_left_alone_and_named(image, tmp_path):
    copy = shutil.copytree(image.folders()[0], tmp_path / "te")
    (copy / "transformer_engine/pytorch/__init__.py").write_text("raise OSError('libcuda.so.1')")
    code, [loss, experts] = verify(image, "te-loss-gradient", "expert-grad-group", ahead=[copy])
    assert (
        verify(image, "scatter-noncontiguous", "--require=te-loss-gradient", ahead=[copy])[0] == 1
    )
    assert (code, loss["verdict"], experts["verdict"]) == (0, "not checked", "cured")
    assert "libcuda.so.1" in loss["note"] and "its experts were not checked" in experts["note"]


def test_status_has_its_version(image):
    done = image.run("-m", "mcore_fixes", "status", "--json", MCORE_FIXES_DISABLE="all")
    assert json.loads(done.stdout)["versions"]["transformer-engine"] == "2.8.0"
