import json
import os
import shutil

import pytest

from tools import check_patches
from tools.environments import setup_of

# Setting up the compiler doubles the time of `import megatron.core`. Tests that need it set "0".
os.environ["TORCHDYNAMO_DISABLE"] = "1"

LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def last_json(done):
    """What a job printed on its last line."""
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="session")
def affected():
    """A release that has many of the bugs."""
    return setup_of("megatron-core", "0.16.1")


@pytest.fixture
def tree(affected, tmp_path):
    """A copy of that release, to change."""
    return shutil.copytree(affected.folders()[0], tmp_path / "site-packages")


@pytest.fixture(scope="session")
def patchable(affected):
    """The ids of the fixes that a plain `patch apply` takes there."""
    entries = check_patches.survey(affected.folders()[0])
    return [entry.fix.id for entry in entries if entry.patch and not entry.fix.opt_in]
