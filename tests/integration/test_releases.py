"""A representative part of what `tools.matrix` and `tools.check_patches` do in full."""

import pytest

from mcore_fixes.fixes import FIXES
from tools import check_patches, matrix
from tools.environments import TORCH_1_13, Setup, setup_of


@pytest.mark.parametrize(
    "project, version",
    [
        ("megatron-core", "0.16.1"),
        ("megatron-core", "0.21.0"),
        ("nemo-toolkit", "1.15.0"),
        ("torch", "2.8.0"),
        ("torch", "2.16.0"),
    ],
)
def test_release_is_as_the_table_says(project, version):
    row, problems = matrix.measure(project, version)
    assert problems == []
    assert row in matrix.table(project)


def test_oldest_release_is_cured():
    done = setup_of("megatron-core", "0.8.0").run("-m", "mcore_fixes", "verify")
    assert done.returncode == 0, done.stdout
    assert done.stdout.endswith("9 cured, 1 not affected\n")


@pytest.mark.parametrize("project, version", check_patches.PATCHED)
def test_patches_apply_and_revert(project, version):
    assert list(check_patches.applying_problems(setup_of(project, version).folders()[0])) == []


def oldest_and_newest():
    """Each fix on the first and the last release that it has a patch for."""
    fixes_by_release = {}
    for fix in FIXES:
        for project, releases in fix.affected.items():
            found = [r for r in check_patches.PATCHED if r[0] == project and releases.include(r[1])]
            # Megatron-FSDP's own distribution has the same file, so one release of it will do.
            ends = found[:1] if project == "megatron-fsdp" else found[:1] + found[1:][-1:]
            for release in ends:
                fixes_by_release.setdefault(release, []).append(fix)
    return fixes_by_release


@pytest.mark.parametrize("release", oldest_and_newest(), ids="==".join)
def test_patches_cure_what_their_tests_show(release):
    fixes = oldest_and_newest()[release]
    assert list(check_patches.testing_problems(setup_of(*release), fixes)) == []


def test_torch_tests_fail_without_the_plugin():
    fixes = matrix.fixes_of("torch")
    outcomes = check_patches.run_tests(setup_of("torch", "2.8.0"), fixes, MCORE_FIXES_DISABLE="all")
    for outcome in outcomes.values():
        assert any("test_any_layout_on_either_side" in text for text in outcome["failures"])


@pytest.mark.parametrize("version", ["0.9.0", "0.16.1", "0.21.0"])
def test_plugin_beside_other_code(version):
    arguments = "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", "tests/in_release"
    done = setup_of("megatron-core", version).run(*arguments)
    assert done.returncode == 0, done.stdout


def test_engine_on_the_oldest_python_and_wrapt():
    done = Setup(TORCH_1_13).run("-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/plugin")
    assert done.returncode == 0, done.stdout


def test_gpu_run_fails_without_gpus(affected):
    done = affected.run("-m", "tools.on_ranks", "--nccl", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert "--nccl needs 4 GPUs" in done.stderr
