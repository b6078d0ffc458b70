"""MCORE_FIXES_REPORT in toy jobs, and `mcore-fixes report`."""

import json
import time

import pytest

from mcore_fixes.cli import main

from .test_engine import toy  # noqa: F401

pytestmark = pytest.mark.usefixtures("toy")
# As 0.2.0 writes it. Users keep such files, so it must stay readable.
FORMAT_1 = """{"format": 1, "rank": %d, "host": "node7",
"versions": {"mcore-fixes": "0.2.0", "megatron-core": "0.16.1"},
"fixes": {"resume-lr": {"state": "applied", "hits": %d},
          "global-aux-loss": {"state": "disabled", "hits": 2},
          "pipeline-order": {"state": "%s", "hits": 0, "reason": "replaced"}}}"""
WORKERS = """
    import multiprocessing, plugin, toy.maths

    def work(count):
        for _ in range(count):
            toy.maths.double(1)

    if __name__ == "__main__":
        work(3)
        for method, count in (("fork", 5), ("spawn", 7), ("fork", 0), ("spawn", 0)):
            worker = multiprocessing.get_context(method).Process(target=work, args=(count,))
            worker.start()
            worker.join()
"""


def merged(folder, capsys):
    code = main(["report", str(folder), "--json"])
    return code, json.loads(capsys.readouterr().out)


def test_ranks_and_their_loader_workers(sandbox, capsys):
    script = sandbox.write("train.py", WORKERS)
    for rank in "03":
        assert not sandbox.python(script, MCORE_FIXES_REPORT="a/b", RANK=rank).returncode
    assert len(list((sandbox.folder / "a/b").iterdir())) == 6
    code, report = merged(sandbox.folder / "a/b", capsys)
    assert (code, report["ranks"], report["versions"]["toy"]) == (0, [0, 3], ["1.2.0"])
    assert report["fired"] == [
        {"id": "add-one", "only_observed": False, "hits": 30, "ranks": [0, 3]}
    ]


def test_killed_job_that_logs_nothing_and_changes_its_folder(sandbox, capsys):
    code = """if True:
        import logging, os, plugin, toy.maths
        logging.disable(); os.chdir("toy")
        toy.maths.double(1); os.kill(os.getpid(), 9)
    """
    sandbox.python("-c", code, MCORE_FIXES_REPORT="out", MCORE_FIXES_OBSERVE="all")
    [fired] = merged(sandbox.folder / "out", capsys)[1]["fired"]
    assert fired == {"id": "add-one", "only_observed": True, "hits": 1, "ranks": []}


def test_rank_without_hits_reports_its_failed_fix(sandbox, capsys):
    code = "import plugin, toy.maths; toy.maths.double = abs"
    sandbox.run(code, MCORE_FIXES_REPORT="out", RANK="5")
    code, report = merged(sandbox.folder / "out", capsys)
    assert (code, report["fired"]) == (1, [])
    assert [(each["id"], each["ranks"]) for each in report["failed"]] == [("add-one", [5])]


@pytest.mark.parametrize("code, rank", [("import plugin", "0"), ("import plugin, toy", "")])
def test_other_interpreters_write_nothing(sandbox, code, rank):
    sandbox.run(code, MCORE_FIXES_REPORT="out", RANK=rank, SLURM_PROCID="")
    assert not (sandbox.folder / "out").exists()


@pytest.mark.parametrize("folder", ["plugin.py/out", "full"])
def test_folder_that_cannot_be_written_stops_no_job(sandbox, folder):
    code = """
        import resource, plugin, toy.maths
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
        assert toy.maths.double(2) == toy.maths.double(2) == 4
    """
    log = sandbox.run(code, MCORE_FIXES_REPORT=folder, MCORE_FIXES_STRICT="1")
    assert log.count("could not write the report") == 1
    assert not list(sandbox.folder.glob("full/*"))


def test_ten_thousand_files_of_format_1(tmp_path, capsys):
    for rank in range(10_000):
        text = FORMAT_1 % (rank, rank < 8, "failed" if rank == 77 else "applied")
        (tmp_path / f"mcore-fixes-{rank}.json").write_text(text)
    start = time.process_time()
    assert main(["report", str(tmp_path)]) == 1
    assert time.process_time() - start < 5
    lines = capsys.readouterr().out.splitlines()
    assert [" ".join(line.split()) for line in lines if not line.startswith(" ")] == [
        "ranks 0-9999: mcore-fixes 0.2.0, megatron-core 0.16.1",
        "global-aux-loss observed 20,000 times on ranks 0-9999",
        "resume-lr acted 8 times on ranks 0-7",
        "pipeline-order failed on rank 77: replaced",
        "The files do not give the job's size, so higher ranks may be missing.",
    ]


@pytest.mark.parametrize("text", ["", "[]", '{"format": 2}', '{"format": 1, "fixes": 3}'])
def test_unreadable_file_is_named_and_the_rest_is_merged(tmp_path, capsys, text):
    (tmp_path / "mcore-fixes-bad.json").write_text(text)
    assert main(["report", str(tmp_path)]) == 1
    assert "holds no report" in capsys.readouterr().err
    (tmp_path / "mcore-fixes-1.json").write_text(FORMAT_1 % (0, 1, "applied"))
    code, report = merged(tmp_path, capsys)
    assert (code, report["unreadable"], report["ranks"]) == (1, ["mcore-fixes-bad.json"], [0])


def printed(folder, capsys):
    main(["report", str(folder)])
    return " ".join(capsys.readouterr().out.split())


def test_ranks_without_a_file_are_listed(sandbox, capsys):
    for rank in "02":
        sandbox.run("import plugin, toy.maths", MCORE_FIXES_REPORT="out", RANK=rank, WORLD_SIZE="5")
    assert merged(sandbox.folder / "out", capsys)[1]["missing"] == [1, 3, 4]
    text = printed(sandbox.folder / "out", capsys)
    assert "no file from ranks 1, 3-4" in text and "no fix fired" not in text


def test_gaps_between_files_of_0_2_and_its_fixes_that_could_not_count(tmp_path, capsys):
    for rank in (0, 2):
        text = FORMAT_1.replace("resume-lr", "empty-microbatch") % (rank, 0, "applied")
        (tmp_path / f"mcore-fixes-{rank}.json").write_text(text)
    assert merged(tmp_path, capsys)[1]["missing"] == [1]
    assert "empty-microbatch active, cannot count on ranks 0, 2" in printed(tmp_path, capsys)


@pytest.mark.parametrize(
    "call, variables, said",
    [
        ("pass", {}, "no fix fired"),
        ("should_fix_uncounted('add-one')", {}, "add-one active, cannot count on rank 0"),
        ("should_fix_uncounted('add-one')", {"MCORE_FIXES_OBSERVE": "all"}, "off, cannot observe"),
        ("warn_skipped('add-one', 'It is odd.')", {}, "alone on rank 0: It is odd."),
        ("pass", {"MCORE_FIXES_DISABLE": "add-one"}, "Off, and so saw nothing: add-one"),
    ],
)
def test_no_fix_fired_is_said_only_if_that_is_known(sandbox, capsys, call, variables, said):
    code = f"import plugin, toy.maths; from mcore_fixes.engine.gate import *; {call}"
    sandbox.run(code, MCORE_FIXES_REPORT="out", RANK="0", WORLD_SIZE="1", **variables)
    text = printed(sandbox.folder / "out", capsys)
    assert said in text and ("no fix fired" in text) == (said == "no fix fired")


def test_what_a_person_needs_to_decide(sandbox, capsys):
    code = """if True:
        import os; from mcore_fixes.engine import gate
        for factor in (2, 2, 8):
            gate.should_fix("aux-loss-scale", f"The factor is {factor}.")
        os.kill(os.getpid(), 9)
    """
    sandbox.python("-c", code, MCORE_FIXES_REPORT="out", RANK="0", WORLD_SIZE="1")
    text = printed(sandbox.folder / "out", capsys)
    assert "it said The factor is 2. it said The factor is 8." in text
    assert "checkpoints Existing checkpoints still load, but their routers" in text
    assert "still running on rank 0, or was killed" in text


def run_rank(sandbox, rank, size, code="pass", job=None, folder="out"):
    """`job` stands for the name that torch's store gives a job's ranks."""
    named = f"from mcore_fixes.engine import reports; reports._current.job = {job!r}"
    variables = {"MCORE_FIXES_REPORT": folder, "RANK": str(rank), "WORLD_SIZE": str(size)}
    sandbox.python("-c", f"import os, plugin, toy.maths; {named}; {code}", **variables)


def test_a_killed_job_gets_no_all_clear(sandbox, capsys):
    run_rank(sandbox, 0, 1, "reports.write(); os.kill(os.getpid(), 9)")
    text = printed(sandbox.folder / "out", capsys)
    assert "no fix fired" not in text and "No hit was counted in these files so far" in text


@pytest.mark.parametrize("names", ["ab", [None, None]])
@pytest.mark.parametrize("size", [1, 2])
def test_an_earlier_jobs_file_does_not_stand_in_for_a_rank(sandbox, capsys, names, size):
    for rank in (0, 1):
        run_rank(sandbox, rank, 2, job=names[0])
    assert "no fix fired" in printed(sandbox.folder / "out", capsys)
    run_rank(sandbox, 0, size, job=names[1])
    text = printed(sandbox.folder / "out", capsys)
    assert "no fix fired" not in text and "the files of 2 jobs" in text
    assert ("no file from rank 1" in text) == (size == 2 and names == "ab")


@pytest.mark.parametrize("is_from_0_3", [False, True])
def test_a_file_that_is_there_twice_counts_once(sandbox, capsys, is_from_0_3):
    run_rank(sandbox, 0, 1, "toy.maths.double(1)")
    [file] = (sandbox.folder / "out").iterdir()
    content = json.loads(file.read_text())
    for key in ("job", "process", "worker") if is_from_0_3 else ():
        del content[key]
    for path in (file, file.with_name(f"{file.stem}-2.json")):
        path.write_text(json.dumps(content))
    report = merged(sandbox.folder / "out", capsys)[1]
    assert (report["fired"][0]["hits"], report["jobs"]) == (1, 1)


def test_0_is_off_and_no_folder(sandbox):
    sandbox.run("import plugin, toy.maths; toy.maths.double(1)", MCORE_FIXES_REPORT="0", RANK="0")
    assert not (sandbox.folder / "0").exists()
