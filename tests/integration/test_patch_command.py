"""`mcore-fixes patch` on the real files of a release."""

import os
import subprocess
import sys

import pytest

from mcore_fixes import export, patching
from mcore_fixes.cli import main
from mcore_fixes.fixes import FIXES
from tools import check_patches
from tools.environments import setup_of

MAPPINGS = "megatron/core/tensor_parallel/mappings.py"
STATE = "megatron/core/parallel_state.py"


def snapshot(root):
    files = (path for path in root.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(root): (path.read_bytes(), path.stat().st_mode) for path in files}


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    command = ["git", *identity, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


@pytest.fixture
def patch(tree, capsys):
    def run(*arguments, code=0):
        assert main(["patch", *arguments, "--target", str(tree)]) == code
        return "".join(capsys.readouterr())

    return run


def test_apply_twice_and_revert(tree, patch):
    clean = snapshot(tree)
    assert patch("apply", "--dry-run").count("would apply") == 11
    assert snapshot(tree) == clean
    patch("apply", "pipeline-order")
    assert patch("list").count("not applied") == 10
    assert patch("apply").count("already applied") == 1
    patched = snapshot(tree)
    assert patched != clean and patched.keys() == clean.keys()
    assert patch("apply").count("already applied") == 11
    assert snapshot(tree) == patched
    patch("revert", "pipeline-dtype")
    assert patch("revert").count("reverted") == 10
    patch("revert")
    assert snapshot(tree) == clean


def conflict(tree):
    path = tree / STATE
    path.write_text(path.read_text().replace("if pg_name in nccl_comm_cfgs:", "if False:"))
    return "parallel_state.py"


def missing_file(tree):
    (tree / STATE).unlink()
    return "parallel_state.py"


def read_only_file(tree):
    (tree / STATE).chmod(0o444)
    return "parallel_state.py"


def read_only_folder(tree):
    (tree / "megatron/core").chmod(0o555)
    return "megatron/core is read-only"


def unknown_release(tree):
    path = tree / "megatron/core/package_info.py"
    path.write_text(path.read_text().replace("MINOR = 16", "MINOR = 40"))
    return "package_info.py says 0.40.1"


@pytest.mark.parametrize(
    "spoil", [conflict, missing_file, read_only_file, read_only_folder, unknown_release]
)
def test_all_or_nothing(tree, patch, spoil):
    named = spoil(tree)
    before = snapshot(tree)
    said = patch("apply", code=1)
    assert named in said and "fake-backend-options" in said and "Nothing was changed" in said
    assert snapshot(tree) == before


def test_checkout_whose_number_is_ahead_of_its_fixes(tree, patch):
    info = tree / "megatron/core/package_info.py"
    info.write_text(info.read_text().replace("MINOR = 16", "MINOR = 19"))
    assert "not applied" in patch("list", "reduce-noncontiguous")


def test_failure_while_writing_is_rolled_back(tree, patch, monkeypatch):
    before, replace, calls = snapshot(tree), os.replace, []

    def fail_the_third(source, destination):
        calls.append(destination)
        if len(calls) == 3:
            raise OSError(f"no space for {destination}")
        replace(source, destination)

    monkeypatch.setattr(os, "replace", fail_the_third)
    assert "no space" in patch("apply", code=1)
    assert snapshot(tree) == before


def test_target_inside_another_repository(tree, patch, monkeypatch):
    git(tree.parent, "init")
    monkeypatch.chdir(tree)
    monkeypatch.setattr(patching.tempfile, "tempdir", str(tree.parent))
    before = (tree / MAPPINGS).read_text()
    patch("apply")
    assert (tree / MAPPINGS).read_text() != before


def test_hard_link_into_a_cache_is_left_alone(tree, patch, tmp_path):
    cached = tmp_path / "cached.py"
    os.link(tree / MAPPINGS, cached)
    before = cached.read_text()
    patch("apply")
    assert cached.read_text() == before != (tree / MAPPINGS).read_text()


def test_fixes_that_cannot_be_patched_here(patch, tmp_path, capsys):
    assert "plugin's alone" in patch("apply", "gather-noncontiguous", code=1)
    assert "nemo-toolkit, which is not there" in patch("apply", "nemo-stage-dtype", code=1)
    assert main(["patch", "apply", "--target", str(tmp_path / "nowhere")]) == 1
    assert "site-packages folder" in capsys.readouterr().err


def test_installed_packages_are_patched_without_importing_torch(affected, tree):
    (tree / "torch.py").write_text("raise SystemExit('imported torch')")
    for action, word in ("apply", " applied"), ("list", " applied"), ("revert", "reverted"):
        done = affected.run("-m", "mcore_fixes", "patch", action, ahead=[tree])
        assert (done.returncode, done.stdout.count(word)) == (0, 11), done.stderr


@pytest.mark.parametrize("release", [("megatron-core", "0.16.1"), ("nemo-toolkit", "1.15.0")])
def test_git_am_takes_each_export(release, tmp_path):
    checkout, output = tmp_path / "checkout", tmp_path / "output"
    source = setup_of(*release).folders()[0]
    entries = check_patches.survey(source)
    for name in {name for entry in entries for name in entry.patch.files}:
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_bytes((source / name).read_bytes())
    git(checkout, "init")
    git(checkout, "add", ".")
    git(checkout, "commit", "-m", "release")
    for fix in (entry.fix for entry in entries):
        assert (
            main(["patch", "export", fix.id, "--output", str(output), "--release", release[1]]) == 0
        )
        git(checkout, "am", "--whitespace=error", output / f"{fix.id}.patch")
        [test] = checkout.glob(f"tests/**/test_{fix.module_name}.py")
        assert test.read_text() == export.test_of(fix).read_text()
        assert fix.example in (output / f"{fix.id}.md").read_text()
    assert "Fix-Id" not in git(checkout, "log")


def test_export_overwrites_nothing(tmp_path, capsys):
    edited = tmp_path / "pipeline-dtype.md"
    edited.write_text("my own words")
    assert main(["patch", "export", "pipeline-dtype", "--output", str(tmp_path)]) == 1
    assert "exists and differs" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [edited] and edited.read_text() == "my own words"


def test_exported_tests_are_formatted_as_megatron_lm_formats():
    tests = [export.test_of(fix) for fix in FIXES if "megatron-core" in fix.affected]
    assert subprocess.run([sys.executable, "-m", "black", "--check", *tests]).returncode == 0
