"""Runs the tests of `inside/` in an environment that has ms-swift or verl."""

import pytest

from tests.integration.test_releases import pytest_in
from tools.environments import FOR_TRAINERS, Setup

PACKAGES = ("ms-swift==4.6.0", "mcore-bridge==1.6.5", "verl==0.9.1")
SETUP = Setup(FOR_TRAINERS, (*PACKAGES, "megatron-core==0.16.1", "transformer-engine==2.16.1"))


@pytest.mark.beyond_ci
def test_ms_swift_and_verl():
    files = [f"tests/trainers/inside/test_{name}.py" for name in ("ms_swift", "verl")]
    # TorchScript cannot compile the stand-ins for the GPU.
    pytest_in(SETUP, *files, PYTORCH_JIT="0")
