"""One short reproducer for each fix, in the same folder and file as the fix's module.

A reproducer has `RANKS`, `RIGHT` and `run()`, which is called on every rank and returns what
that rank saw, or None if it has nothing to say. `BACKEND = "fake"` asks for no real process
group. An optional `load(project)` returns `run`'s one argument, and an optional `NOTE` says what
it could not check. One whose fault is a hang sets `DEADLINE`, in seconds on gloo.
"""


class Absent(Exception):
    """Raised on import or by `load`: the release lacks the feature that has the fault."""


class Unchecked(Exception):
    """Raised by `load`: this fault cannot be shown here without a GPU."""
