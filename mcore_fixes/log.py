"""The plugin's log lines."""

from __future__ import annotations

_said: set[object] = set()


def warn_once(key: object, message: str) -> None:
    if key not in _said:
        import logging  # alone, it would use up the time that we allow our import

        _said.add(key)
        logging.getLogger("mcore_fixes").warning("mcore-fixes: %s", message)


def announce(fix_id: str, message: str) -> None:
    """Say, once a process, that a fix has changed a result."""
    warn_once(fix_id, f"{fix_id}: {message}")


# What torch.compiler.assume_constant_result does, without importing torch: the compiler calls
# the function while it traces and leaves it out of the graph, where logging would be a break.
announce._dynamo_marked_constant = True  # type: ignore[attr-defined]
