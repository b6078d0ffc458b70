"""Megatron-Bridge 0.8 with megatron-core 0.21 and Transformer Engine 2.21, and Ray."""

import json
import shutil

import pytest

from mcore_fixes.check import judge
from tests.integration.conftest import last_json
from tools.environments import BRIDGE, FOR_BRIDGE, ROOT, Setup, setup_of, uv

from .jobs import Run

RECORDING = {
    "MCORE_FIXES_RECORD": "records",
    "MCORE_FIXES_RECORD_STEPS": "1-4",
    "MCORE_FIXES_RECORD_ACTIVATIONS": "1",
}


@pytest.mark.parametrize("lora", [True, pytest.param(False, marks=pytest.mark.beyond_ci)])
@pytest.mark.beyond_ci
def test_convert_fine_tune_save_resume_and_check(lora, tmp_path):
    setup, original = setup_of(BRIDGE, "0.8.0"), str(tmp_path / "original")
    converting = Run(str(tmp_path / "converted"), original=original)
    whole = converting._replace(folder=str(tmp_path / "whole"), converted=converting.folder)
    whole = whole._replace(lr=1e-4, lora=lora, pp=2)
    resumed = whole._replace(folder=str(tmp_path / "resumed"), load=whole.folder)
    runs = json.dumps([converting, whole, resumed])
    _, of_whole, of_resumed = last_json(
        setup.run("-m", "tests.trainers.jobs.bridge_from_hf", runs, **RECORDING)
    )
    assert [rank["steps"][2:] for rank in of_whole] == [rank["steps"] for rank in of_resumed]
    assert len({step["weights"] for step in of_whole[0]["steps"]}) == 4
    states = {each["state"] for rank in of_resumed for each in rank["status"].values()}
    assert "failed" not in states

    result = judge(tmp_path / "resumed-records", tmp_path / "whole-records")
    assert (result.exit_status, len(result.blocks) > 16) == (0, True), result
    done = setup.run(
        "-m", "mcore_fixes", "check", f"{whole.folder}-records", "--against-hf", original
    )
    assert done.returncode == 0, done.stdout
    assert "in what a layer adds in the backward pass" in done.stdout


@pytest.mark.beyond_ci
def test_the_variables_reach_rays_workers(tmp_path):
    """The autoload file only acts in a site-packages, so this environment is one of its own."""
    base = FOR_BRIDGE.interpreter()
    uv("venv", "--python", base, tmp_path)
    [site_packages] = tmp_path.glob("lib/*/site-packages")
    [of_base] = base.parents[1].glob("lib/*/site-packages")
    (site_packages / "a.pth").write_text(f"{of_base}\n{ROOT}\n")
    for name in ("mcore_fixes.pth", "_mcore_fixes_autoload.py"):
        shutil.copy(ROOT / "autoload" / name, site_packages)

    class Own(type(FOR_BRIDGE)):
        def interpreter(self):
            return tmp_path / "bin" / "python"

    variables = {"MCORE_FIXES_AUTOLOAD": "1", "MCORE_FIXES_DISABLE": "resume-lr", **RECORDING}
    setup = Setup(Own(*FOR_BRIDGE), ("megatron-core==0.21.0",))
    without, with_them = last_json(
        setup.run("-m", "tests.trainers.jobs.on_ray", json.dumps(variables))
    )
    assert (without, with_them) == (None, {"disabled": ["resume-lr"], "is_recording": True})
