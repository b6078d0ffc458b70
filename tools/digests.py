"""A pytest plugin that keeps a digest of all the values that each test compares.

Two runs of a test have the same digest only if they compared the same bits. That is how a run that
was right is held to its bits under the plugin, also where the test itself has a tolerance.
"""

from __future__ import annotations

import hashlib
import sys
from pathlib import Path
from typing import Any, Callable, Generator

import pytest


class Digests:
    # With this, pytest also shows us both sides of a comparison in an `assert` that holds.
    OPTIONS = ("-o", "enable_assertion_pass_hook=true")

    def __init__(self) -> None:
        self.by_test: dict[str, str | None] = {}  # None if the test compared nothing
        self._seen: list[bytes] = []

    def pytest_pycollect_makemodule(self, module_path: Path) -> None:
        """pytest's cache of rewritten assertions does not know with which options it was made."""
        sys.dont_write_bytecode = True
        for cached in module_path.parent.glob(f"__pycache__/{module_path.stem}.*pytest*.pyc"):
            cached.unlink(missing_ok=True)

    def pytest_assertion_pass(self) -> None:
        """Without this hook, pytest would not explain an assertion that holds."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_assertrepr_compare(self, op: str, left: object, right: object) -> None:
        self._note([left, right])

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self, item: pytest.Function) -> Generator[None, Any, None]:
        import torch

        self._seen.clear()
        torch.manual_seed(0)
        readers = {
            torch: ["equal", "allclose"],
            torch.testing: ["assert_close"],
            torch.Tensor: ["item", "tolist"],
            pytest: ["raises"],
        }
        with pytest.MonkeyPatch.context() as patch:
            for holder, names in readers.items():
                for name in names:
                    patch.setattr(holder, name, self._noting(getattr(holder, name), item))
            outcome = yield
        if outcome.excinfo is None:  # so it was not skipped
            digest = hashlib.sha256(b"".join(self._seen)).hexdigest()[:8]
            self.by_test[item.nodeid.partition("::")[2]] = digest if self._seen else None

    def _noting(self, function: Callable[..., Any], item: pytest.Function) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(1).f_globals["__name__"]
            if caller == item.module.__name__ or caller.startswith("tests.upstream."):
                self._note(args)
            return function(*args, **kwargs)

        return noted

    def _note(self, value: object) -> None:
        import numpy
        import torch

        if isinstance(value, torch.Tensor):
            value = getattr(value, "_local_tensor", value)  # a DTensor's own part
            packed = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().flatten())
            as_bytes = packed.view(torch.uint8)
            self._seen += [repr((value.dtype, value.shape)).encode(), as_bytes.numpy().tobytes()]
        elif isinstance(value, (numpy.ndarray, numpy.generic)):
            self._seen += [repr((value.dtype, value.shape)).encode(), value.tobytes()]
        elif isinstance(value, (int, float, str, torch.dtype, type)) or value is None:
            self._seen.append(repr(value).encode())
        elif isinstance(value, (dict, list, tuple)):
            for part in value.values() if isinstance(value, dict) else value:
                self._note(part)
