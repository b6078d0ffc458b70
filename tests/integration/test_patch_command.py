"""`mcore-fixes patch` on the real files of a release."""

import json
import os
import py_compile
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from datetime import date

import pytest

from mcore_fixes import bundle
from mcore_fixes.bundle import export, patching, stack
from mcore_fixes.cli import main
from mcore_fixes.engine import registry
from tools import check_patches, patch_style
from tools.environments import setup_of

MAPPINGS = "megatron/core/tensor_parallel/mappings.py"
MANIFEST = "megatron/core/.mcore-fixes/manifest.json"
PATCHES_IN = {"0.1.0": 11, "0.2.0": 35, "0.3.0": 47}  # the number of the last one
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


def in_state(patch, state):
    return [r["id"] for r in json.loads(patch("list", "--json"))["results"] if r["state"] == state]


def test_apply_twice_and_revert(tree, patch, patchable):
    clean, count = snapshot(tree), len(patchable)
    assert patch("apply", "--dry-run").count("would apply") == count
    assert snapshot(tree) == clean
    patch("apply", "pipeline-order")
    assert in_state(patch, "applied") == ["pipeline-order"]
    assert patch("apply").count("already applied") == 1
    patched = snapshot(tree)
    assert patched != clean and {p.parent.name for p in patched.keys() - clean.keys()} == {
        ".mcore-fixes"
    }
    assert patch("apply").count("already applied") == count
    assert snapshot(tree) == patched
    patch("revert", "pipeline-dtype")
    assert patch("revert").count("reverted") == count - 1
    patch("revert")
    assert snapshot(tree) == clean


def test_skip_also_gets_past_a_conflict(tree, patch, patchable):
    conflict(tree)
    skipped = ["fake-backend-options", "expert-grad-group"]
    patch("apply", "--skip", skipped[0], "--skip", skipped[1])
    assert in_state(patch, "applied") == [each for each in patchable if each not in skipped]
    assert in_state(patch, "conflict") == skipped[:1]


def test_opt_in_patch_is_taken_only_when_named(patch, monkeypatch):
    monkeypatch.setattr(registry.fixes()["label-smoothing"], "opt_in", True)
    assert "opt-in: name it" in patch("apply")
    assert "label-smoothing" in in_state(patch, "not applied")
    patch("apply", "label-smoothing")
    assert "label-smoothing" in in_state(patch, "applied")
    patch("revert")
    assert in_state(patch, "applied") == []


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


def crlf(tree):
    (tree / STATE).write_bytes((tree / STATE).read_bytes().replace(b"\n", b"\r\n"))
    return "parallel_state.py has CRLF line endings"


def unknown_release(tree):
    path = tree / "megatron/core/package_info.py"
    path.write_text(path.read_text().replace("MINOR = 16", "MINOR = 40"))
    return "package_info.py says 0.40.1"


@pytest.mark.parametrize(
    "spoil", [conflict, missing_file, read_only_file, read_only_folder, crlf, unknown_release]
)
def test_all_or_nothing(tree, patch, spoil):
    named = spoil(tree)
    before = snapshot(tree)
    said = patch("apply", code=1)
    assert named in said and "fake-backend-options" in said and "Nothing was changed" in said
    assert snapshot(tree) == before


def test_refusal_does_not_depend_on_the_hash_seed(tree):
    read_only_folder(tree)
    said = set()
    for seed in "12":
        arguments = "-m", "mcore_fixes", "patch", "apply", "--target", tree
        variables = {**os.environ, "PYTHONHASHSEED": seed}
        said.add(command(*arguments, stderr=subprocess.PIPE, env=variables).communicate()[1])
    [message] = said
    assert "fake-backend-options" in message and "resume-lr" in message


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
    assert "no space" in patch("apply", code=2)
    assert snapshot(tree) == before


INTERRUPTED = """
import os, sys
from mcore_fixes.cli import main

signal, name, count, *arguments = sys.argv[1:]
real, calls = getattr(os, name), []

def then_signal(path, *more, **options):
    real(path, *more, **options)
    calls.extend([path] if "mcore-fixes" in str(path) else [])
    if len(calls) == int(count):
        calls.append(path)
        os.kill(os.getpid(), int(signal))

setattr(os, name, then_signal)
sys.exit(main(arguments))
"""


def command(*arguments, **options):
    return subprocess.Popen([sys.executable, *map(str, arguments)], text=True, **options)


def interrupted(tree, number, *after):
    default = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    arguments = "-c", INTERRUPTED, int(number), *after, "patch", "apply", "--target", tree
    return command(*arguments, preexec_fn=default).wait()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_just_after_a_rename_changes_nothing(tree, number):
    before = snapshot(tree)
    assert interrupted(tree, number, "replace", 2) == 128 + number
    assert snapshot(tree) == before


@pytest.mark.parametrize("after", [("chown", 3), ("replace", 1), ("replace", 5), ("unlink", 2)])
def test_running_again_after_a_kill_finishes_the_job(tree, patch, after):
    patch("apply")
    patched = snapshot(tree)
    patch("revert")
    assert interrupted(tree, signal.SIGKILL, *after) == -signal.SIGKILL
    if after[0] == "replace":
        assert "was killed" in patch("list", code=1)
    patch("apply")
    assert snapshot(tree) == patched


def test_kill_and_then_a_reinstall_brings_no_old_file_back(tree, patch):
    interrupted(tree, signal.SIGKILL, "replace", 1)
    [old] = [
        p for p in tree.rglob(".*.mcore-fixes-*") if not list(p.parent.glob(f"{p.stem}.*-new"))
    ]
    replaced = old.with_name(old.stem[1:])
    replaced.write_bytes(old.read_bytes() + b"# of a newer release\n")
    patch("apply")
    assert replaced.read_bytes().endswith(b"# of a newer release\n")


def test_commands_at_once_lose_no_patch(tree, patch):
    ids = ["pipeline-dtype", "pipeline-order", "frozen-weight-bias", "expert-grad-group"]
    running = [command("-m", "mcore_fixes", "patch", "apply", i, "--target", tree) for i in ids]
    assert [process.wait() for process in running] == [0] * 4
    lines = patch("apply", *ids).splitlines()  # also of the patches that these rely on
    assert {line.split()[0] for line in lines} >= set(ids)
    assert all("already applied" in line for line in lines)


def test_unchecked_bytecode_does_not_outlive_its_source(tree, patch):
    mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
    for action in ("apply", "revert"):
        compiled = py_compile.compile(tree / MAPPINGS, invalidation_mode=mode)
        patch(action, "reduce-noncontiguous")
        assert not os.path.exists(compiled)


def test_symbolic_link_and_owner_stay(tree, patch, tmp_path):
    real = (tree / MAPPINGS).rename(tmp_path / "real.py")
    (tree / MAPPINGS).symlink_to(real)
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getgroups()[-1])
    os.chown(real, *owner)
    before = real.read_text()
    patch("apply")
    assert (tree / MAPPINGS).is_symlink() and real.read_text() != before
    assert (real.stat().st_uid, real.stat().st_gid) == owner


def test_missing_git_is_named(patch, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    assert "git applies the patches, and is not on the PATH" in patch("apply", code=1)


def test_closed_pipe_is_no_failure(tree, patch, patchable):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = "-m", "mcore_fixes", "patch", "apply", "--target", tree
    process = command(*arguments, stdout=writer, stderr=subprocess.PIPE)
    assert (process.communicate()[1], process.returncode) == ("", 0)
    assert in_state(patch, "applied") == patchable


def as_released(found, version):
    """That release's patches for the tree. Each is filed under the last release that had it."""
    by_fix = {}
    for each in sorted(bundle.read_old_patches(found.project), key=lambda p: p.applied_by):
        is_released = each.applied_by >= version and int(each.number) <= PATCHES_IN[version]
        if is_released and found.release in each.releases:
            by_fix.setdefault(each.fix_id, each.text)
    return [each for each in found.patches if each.text in by_fix.values()]


@pytest.mark.parametrize("action", ["apply", "revert"])
@pytest.mark.parametrize("version", PATCHES_IN)
def test_tree_that_a_release_without_a_manifest_patched(tree, patch, action, version):
    patch(action)
    expected = snapshot(tree)
    patch("revert")
    [found] = patching.trees(tree)
    series = [p for p in as_released(found, version) if not registry.fixes()[p.fix_id].opt_in]
    for name, content in stack.build(found.files, series, found.patches).items():
        (tree / name).write_bytes(content)
    # A patch of which only the message has changed counts as applied.
    assert len(in_state(patch, "outdated")) + len(in_state(patch, "applied")) == len(series)
    assert in_state(patch, "outdated")
    patch(action)
    assert snapshot(tree) == expected


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_later_release_needs_none_of_the_patches_that_were_applied(
    tree, patch, monkeypatch, is_edited
):
    clean = (tree / MAPPINGS).read_text()
    patch("apply", "reduce-noncontiguous")
    edit = "# a line of the user's own\n" if is_edited else ""
    (tree / MAPPINGS).write_text((tree / MAPPINGS).read_text() + edit)
    later = bundle.series("megatron-core")
    later = [
        replace(p, text=p.text.replace("input_", "other")) if p.number == "0001" else p
        for p in later
    ]
    monkeypatch.setattr(
        bundle, "series", lambda project: later if project == "megatron-core" else []
    )
    monkeypatch.setattr(bundle, "read_old_patches", lambda project: [])
    assert "reduce-noncontiguous" in in_state(patch, "outdated")
    patch("revert")
    assert (tree / MAPPINGS).read_text() == clean + edit and not (tree / MANIFEST).parent.exists()


def test_a_manifest_that_outlives_a_reinstall_or_is_damaged(tree, patch):
    clean = (tree / MAPPINGS).read_text()
    patch("apply", "reduce-noncontiguous")
    (tree / MAPPINGS).write_text(clean)
    assert in_state(patch, "applied") == []
    (tree / MANIFEST).write_text("{")
    assert "is damaged" in patch("list", code=1)


def test_target_inside_another_repository(tree, patch, monkeypatch):
    git(tree.parent, "init")
    monkeypatch.chdir(tree)
    monkeypatch.setattr(tempfile, "tempdir", str(tree.parent))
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
    assert "has no patch for torch" in patch("apply", "gather-noncontiguous", code=1)
    assert "nemo-toolkit, which is not there" in patch("apply", "nemo-stage-dtype", code=1)
    assert main(["patch", "apply", "--target", str(tmp_path / "nowhere")]) == 1
    assert "site-packages folder" in capsys.readouterr().err


def test_installed_packages_are_patched_without_importing_torch(affected, tree, patchable):
    (tree / "torch.py").write_text("raise SystemExit('imported torch')")
    for action, word in ("apply", "  applied"), ("list", "  applied"), ("revert", "reverted"):
        done = affected.run("-m", "mcore_fixes", "patch", action, ahead=[tree])
        assert (done.returncode, done.stdout.count(word)) == (0, len(patchable)), done.stderr


@pytest.mark.parametrize(
    "release",
    [
        pytest.param(("megatron-core", "0.16.1"), marks=pytest.mark.beyond_ci),
        ("nemo-toolkit", "1.15.0"),
    ],
)
def test_git_am_takes_each_export(release, tmp_path):
    checkout, output = tmp_path / "checkout", tmp_path / "output"
    source = setup_of(*release).folders()[0]
    entries = [entry for entry in check_patches.survey(source) if entry.patch]
    package = entries[0].tree.folder.relative_to(source)
    names = {name for entry in entries for name in entry.patch.files}
    for name in {*names, package / "__init__.py", package / "package_info.py"}:
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_bytes((source / name).read_bytes())
    git(checkout, "init")
    git(checkout, "add", ".")
    git(checkout, "commit", "-m", "release")
    for fix in (entry.fix for entry in entries):
        arguments = ["patch", "export", fix.id, "--output", str(output)]
        assert main([*arguments, "--target", str(checkout)]) == 0
        git(checkout, "am", "--whitespace=error", output / f"{fix.id}.patch")
        [test] = checkout.glob(f"tests/**/test_{fix.module_name}.py")
        assert test.read_text().endswith(export.test_of(fix).read_text())
        notice = f"# Copyright (c) {date.today().year} NVIDIA CORPORATION & AFFILIATES. All rights"
        assert test.read_text().startswith(notice) == (release[0] == "megatron-core")
        [applied] = (entry.patch for entry in entries if entry.fix is fix)
        subjects = git(checkout, "log", "--reverse", "--format=%s", f"-{len(applied.commits)}")
        assert subjects.splitlines() == [commit.subject for commit in applied.commits]
        assert fix.example in (output / f"{fix.id}.md").read_text()
    assert "Fix-Id" not in git(checkout, "log")


def test_export_picks_the_variant_that_fits_whatever_the_checkout_says(tree, tmp_path, patch):
    info = tree / "megatron/core/package_info.py"
    info.write_text(info.read_text().replace("MINOR = 16", "MINOR = 22"))
    output = "--output", str(tmp_path / "output")
    patch("export", "gathered-logits-loss", *output)
    git(tree, "apply", tmp_path / "output/gathered-logits-loss.patch")
    conflict(tree)
    assert "No patch of" in patch("export", "fake-backend-options", *output, code=1)


def test_export_for_a_release_applies_to_it_and_names_the_upstream_commit(tree, tmp_path):
    arguments = ["reduce-noncontiguous", "--release", "0.16", "--output", str(tmp_path)]
    assert main(["patch", "export", *arguments]) == 0
    git(tree, "apply", tmp_path / "reduce-noncontiguous.patch")
    assert "Backport-Of: 60f338a9cd" in (tmp_path / "reduce-noncontiguous.patch").read_text()


def test_export_overwrites_nothing(tmp_path, capsys):
    edited = tmp_path / "pipeline-dtype.md"
    edited.write_text("my own words")
    assert main(["patch", "export", "pipeline-dtype", "--output", str(tmp_path)]) == 1
    assert "exists and differs" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [edited] and edited.read_text() == "my own words"


def test_exported_tests_are_formatted_as_megatron_lm_formats():
    tests = [
        export.test_of(fix) for fix in registry.fixes().values() if "megatron-core" in fix.affected
    ]
    assert subprocess.run([sys.executable, "-m", "black", "--check", *tests]).returncode == 0


def test_a_series_is_one_patch_and_is_exported_as_its_commits(tree, patch, tmp_path):
    before = snapshot(tree)
    patch("apply", "resume-lr")
    assert in_state(patch, "applied") == ["resume-lr"]
    patch("revert")
    assert snapshot(tree) == before
    patch("export", "resume-lr", "--output", str(tmp_path / "pr"))
    mailbox = (tmp_path / "pr/resume-lr.patch").read_text()
    assert [f"[PATCH {n}/4]" in mailbox for n in range(1, 5)] == [True] * 4
    request = (tmp_path / "pr/resume-lr.md").read_text()
    for words in ("## Symptom", "## Cause", "Before: it stops", "After: ", "has run on a GPU"):
        assert words in request


def test_a_patch_brings_those_that_it_relies_on(patch):
    patch("apply", "expert-grad-group")
    assert in_state(patch, "applied") == [
        "expert-grad-group",
        "expert-grad-norm",
        "expert-row-bias",
    ]
    assert "incomplete without that of expert-row-bias" in patch("revert", "expert-row-bias")


def test_the_style_check_objects_only_to_added_lines():
    before = "import os\nimport sys\nx=[os,sys]\n"
    assert patch_style.problems([patch_style.Patched("a", before, f"{before}y = 1\n")]) == []
    after = "import os\nimport sys\nimport abc\nx=[os,sys]\nprint( 1 )\n"
    found = " ".join(patch_style.problems([patch_style.Patched("a", before, after)]))
    assert all(word in found for word in ("black", "isort", "Unused import abc", "'print'"))


@pytest.mark.beyond_ci
def test_added_lines_pass_upstreams_black_isort_and_pylint():
    files = list(patch_style.list_patched_files(bundle.series("megatron-core")))
    assert patch_style.problems(files) == []
