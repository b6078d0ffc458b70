"""`check_ranks` between real processes, over a stand-in for torch's two object collectives."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from .test_engine import toy  # noqa: F401

DISTRIBUTED = """
    import itertools, os, pathlib, pickle, time

    calls, sizes = itertools.count(), []
    is_initialized = lambda: True
    get_rank = lambda: int(os.environ["RANK"])
    get_world_size = lambda group: 3

    def all_gather_object(gathered, mine, group):
        call = next(calls)
        sizes.append(len(pickle.dumps(mine)))
        pathlib.Path(f"new-{get_rank()}").write_bytes(pickle.dumps(mine))
        os.rename(f"new-{get_rank()}", f"{call}-{get_rank()}")
        for rank in range(3):
            while not os.path.exists(f"{call}-{rank}"):
                time.sleep(0.01)
            gathered[rank] = pickle.loads(pathlib.Path(f"{call}-{rank}").read_bytes())

    def broadcast_object_list(box, src, group):
        gathered = [None] * 3
        all_gather_object(gathered, box[0], group)
        box[0] = gathered[src]
"""
JOB = """
import os, sys, plugin, torch.distributed
exec(os.environ["FIRST"])
import mcore_fixes
mcore_fixes.check_ranks()
print(torch.distributed.sizes, toy.maths.double(2) if "toy" in dir() else "")
"""
OTHERS = "gather-noncontiguous,scatter-noncontiguous,pipeline-order"  # they would want a real torch
IMPORTS = "import toy.maths"
REPLACES = f"{IMPORTS}; toy.maths.double = abs"


@pytest.fixture
def job(toy):  # noqa: F811
    toy.write("torch/__init__.py")
    toy.write("torch/distributed.py", DISTRIBUTED)

    def run(*first, **variables):
        def rank(number) -> subprocess.CompletedProcess:
            own = {"RANK": str(number), "FIRST": first[number], "MCORE_FIXES_DISABLE": OTHERS}
            return toy.python("-c", JOB, **own, **variables)

        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(rank, range(3)))

    return run


def test_ranks_that_agree_exchange_only_a_digest(job):
    for done in job(IMPORTS, IMPORTS, IMPORTS):
        [size] = eval(done.stdout.partition("]")[0] + "]")
        assert size < 50


def test_waiting_has_no_say(job):
    assert [done.returncode for done in job(REPLACES, "", "")] == [0, 0, 0]


@pytest.mark.parametrize(
    "odd, named",
    [
        (REPLACES, "add-one: failed on rank 1, against fine on 2 others"),
        ("plugin.registry.records['static'].mode = plugin.registry.Mode.OBSERVE", "only observe: "),
        ("import toy; toy.__spec__.origin = 'fork/toy/__init__.py'", "source of toy.maths"),
    ],
)
def test_every_rank_names_the_odd_one(job, toy, odd, named):  # noqa: F811
    toy.package("fork/toy", "1.2.0")
    toy.write("fork/toy/maths.py", "patched = True")
    for done in job(IMPORTS, odd, IMPORTS):
        assert done.returncode == 1 and named in done.stderr


def test_strict_mode_raises_everywhere_for_a_failure_anywhere(job):
    for done in job("", "", REPLACES, MCORE_FIXES_STRICT="1"):
        assert "RuntimeError: mcore-fixes: add-one is not in force" in done.stderr


def test_makes_up_for_a_bypassed_hook(job):
    bypass = f"import importlib.machinery as m; sys.meta_path.insert(0, m.PathFinder); {IMPORTS}"
    for done in job(bypass, bypass, bypass, MCORE_FIXES_STRICT="1"):
        assert done.stdout.endswith(" 4\n"), done.stderr
