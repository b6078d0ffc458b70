"""What no command prints, and how a failure of our own ends."""

import subprocess
import sys

import pytest

from mcore_fixes import audit
from mcore_fixes.cli import main

RUN = "python pretrain_gpt.py --num-layers 2 --override-opt-param-scheduler"
HIDE = "\x1b[8m"


def run(capsys, *arguments):
    try:
        main(list(map(str, arguments)))
    except SystemExit as ending:
        assert ending.code == 2
    return "".join(capsys.readouterr())


@pytest.mark.parametrize("form", [[], ["--json"]])
@pytest.mark.parametrize(
    "name, text",
    [
        ("a.sh", f"{RUN} --load s3://name:hunter2@bucket.invalid/x"),
        ("a.sh", f"source ../keys.sh\n{RUN} --load $KEY --spec $KEY --optimizer $KEY"),
        ("a.sh", f"source ../keys.sh\nsource $KEY\n{RUN} --recompute-modules mlp $KEY"),
        ("a.sh", f"source '{HIDE}'\n{RUN} --load '{HIDE}'"),
        ("a.yaml", "bf16: true\nsave: https://store.invalid/x?sig=hunter2"),
        ("a.yaml", "defaults: [../keys.yaml]\nload: ${key}\nposition_embedding_type: ${key}"),
        ("a.yaml", "defaults: [../broken.yaml]\nbf16: true"),
    ],
)
def test_audit_prints_no_secret_of_a_file(tmp_path, capsys, name, text, form):
    (tmp_path / "keys.sh").write_text("KEY=hunter2")
    (tmp_path / "keys.yaml").write_text("key: hunter2")
    (tmp_path / "broken.yaml").write_text("key: *hunter2")
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text(text)
    output = run(capsys, "audit", *form, "--release", "0.16", tmp_path / "run" / name)
    assert "not exposed" in output and "hunter2" not in output and "\x1b" not in output


@pytest.mark.parametrize(
    "word", ["s3://me:hunter2@a.invalid/x", "https://a.invalid/x?hunter2", HIDE]
)
@pytest.mark.parametrize(
    "command",
    ["audit", "report", "check", "verify", "audit -- --num-experts", "patch list --target"],
)
def test_no_command_prints_a_secret_or_a_control_character(capsys, command, word):
    output = run(capsys, *command.split(), word)
    assert "hunter2" not in output and "\x1b" not in output
    assert ("\\x1b" if word == HIDE else "a.invalid") in output


def test_output_that_is_not_utf_8(sandbox):
    done = sandbox.python("-m", "mcore_fixes", "audit", "läufe", PYTHONIOENCODING="ascii")
    assert done.returncode == 2 and "l\\xe4ufe" in done.stderr


@pytest.mark.parametrize("command", ["audit --release 0.21 -- --bf16", "status"])
def test_output_that_cannot_be_written(command):
    with open("/dev/full", "w") as full:
        words = sys.executable, "-m", "mcore_fixes", *command.split()
        done = subprocess.run(words, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2 and "cannot be written: No space left" in done.stderr


@pytest.mark.parametrize("error", [MemoryError, KeyError])
def test_a_failure_of_our_own_is_no_finding(monkeypatch, error):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(audit, "judge_all", fail)
    assert main(["audit", "--release", "0.16", "--", "--bf16"]) == 2
