"""Real releases. CI sees each fix on one of them; `--all` adds the rest of the tables."""

import pytest

from mcore_fixes.engine import registry
from mcore_fixes.releases import TESTED
from tools import check_patches, matrix, selection
from tools.environments import (
    BASES,
    TE_FOR_TORCH,
    Setup,
    can_test,
    is_affected,
    release,
    setup_for,
    setup_of,
)

BEYOND = pytest.mark.beyond_ci
FOR_CI = selection.for_ci()
EVERY = list(selection.batches(TESTED, registry.fixes().values()))


def cases(in_ci, others):
    beyond = [pytest.param(each, marks=BEYOND) for each in others]
    return pytest.mark.parametrize("batch", [*in_ci, *beyond], ids=str)


def is_verified_in_ci(batch):
    """test_transformer_engine.py verifies the first of these. The second would take too long."""
    if str(batch) in ("transformer-engine==2.8.0", "megatron-core==0.21.0"):
        return False
    is_usual = batch.setup == setup_for(batch.release) and batch.subject == batch.release
    return "ci" in batch.release.marks and is_usual


@cases(filter(is_verified_in_ci, EVERY), [each for each in EVERY if not is_verified_in_ci(each)])
def test_verify_agrees_with_the_declared_ranges(batch):
    assert matrix.verdicts(batch)[1] == []


def the_rest():
    in_ci = {(str(batch), fix) for batch in FOR_CI for fix in batch.fixes}
    for batch in EVERY:
        fixes = [f for f in batch.fixes if is_affected(f, batch.release)]
        fixes = [f for f in fixes if (str(batch), f) not in in_ci]
        if fixes := [f for f in fixes if can_test(f, batch.release)]:
            yield selection.Batch(batch.release, fixes)


@cases(FOR_CI, the_rest())
def test_each_test_fails_without_its_fix_and_passes_with_it(batch, request):
    is_thorough = request.config.getoption("--all")
    assert list(check_patches.testing_problems(batch, is_thorough=is_thorough)) == []


@BEYOND
def test_no_bit_changes_where_upstream_has_fixed_it():
    newest = [each for each in TESTED if each.project == "megatron-core"][-1]
    fixes = [f for f in registry.fixes().values() if newest.project in f.affected]
    fixed = [fix for fix in fixes if not is_affected(fix, newest)]
    assert list(check_patches.harm_problems(setup_for(newest), fixed)) == []


@pytest.mark.parametrize("release", [each for each in TESTED if "patch" in each.marks], ids=str)
def test_patches_apply_and_revert(release, request):
    with_subsets = request.config.getoption("--all")
    source = setup_for(release).folders()[0]
    assert list(check_patches.applying_problems(source, with_subsets)) == []


def mixes():
    for version in ("0.14.0", "0.16.1", "0.18.2"):
        row = release(f"megatron-core=={version}")
        for fix in registry.fixes().values():
            if row.project in fix.affected and is_affected(fix, row) and not fix.is_plugin_only:
                yield pytest.param(row, fix, id=f"{version}-{fix.id}")


@BEYOND
@pytest.mark.parametrize("row, fix", list(mixes()))
def test_one_patch_beside_the_wrappers_of_the_other_fixes(row, fix):
    assert list(check_patches.mixing_problems(row, fix)) == []


def pytest_in(setup, *arguments, **variables):
    done = setup.run(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", *arguments, **variables
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    "version, files, keywords",
    [
        ("0.16.1", "observing odd_input whole_kinds", ""),
        ("0.16.1", "other_wrappers trainers_changes", "not (every_target and above)"),
        pytest.param("0.16.1", "other_wrappers", "every_target and above", marks=BEYOND),
        ("0.16.1", "ranks bypasses", ""),
        ("0.16.1", "record repeated_tokens beyond_the_patches", ""),
        ("0.16.1", "memory summing_twice frozen_router", ""),
        ("0.18.2", "trainers_cures flag_table mixed_dtypes", ""),
        # An older release, for what only it has.
        ("0.15.3", "stored", ""),
        *(
            pytest.param(version, files, "", marks=BEYOND)
            for versions, files in [
                ("0.9.0 0.12.3 0.21.0", "observing odd_input other_wrappers ranks"),
                ("0.11.0 0.15.3 0.17.1", "trainers_changes"),
                (
                    "0.21.0",
                    "stored whole_kinds trainers_changes bypasses record beyond_the_patches",
                ),
                ("0.17.1 0.19.2 0.20.1 0.21.0", "flag_table"),
                ("0.11.0", "odd_input"),
                ("0.16.1", "compiled"),
                ("0.14.0 0.19.2", "compiled trainers_changes record"),
            ]
            for version in versions.split()
        ),
    ],
)
def test_plugin_beside_other_code(version, files, keywords, request):
    paths = (f"tests/in_release/test_{name}.py" for name in files.split())
    options = ["-k", keywords, "--all"] if request.config.getoption("--all") else ["-k", keywords]
    is_compiled = "ranks" in files or "compiled" in files
    setup = setup_of("megatron-core", version)
    if "flag_table" in files or "memory" in files:  # megatron.training, CP and MLA need it
        torch = release(f"megatron-core=={version}").torch
        setup = setup.beside(f"transformer-engine=={TE_FOR_TORCH[torch]}")
    pytest_in(setup, *paths, *options, TORCHDYNAMO_DISABLE="0" if is_compiled else "1")


def test_stand_ins_for_transformer_engines_kernels():
    pytest_in(setup_of("transformer-engine", "2.8.0"), "tests/in_release/test_te_kernels.py")


@pytest.mark.parametrize(
    "keywords",
    [
        "test_engine or test_check_ranks or test_package",
        pytest.param("not (test_engine or test_check_ranks or test_package)", marks=BEYOND),
    ],
)
def test_engine_on_the_oldest_python_and_wrapt(keywords):
    chosen = f"({keywords}) and not (test_docs or test_stub or thousand)"
    pytest_in(Setup(BASES["1.13.1"]), "tests/plugin", "-k", chosen)
