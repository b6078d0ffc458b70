"""One short reproducer for each fix, in the same folder and file as the fix's module.

A reproducer has:

- `RANKS`, the number of ranks that it needs;
- `run()`, which is called on every rank. It returns what that rank saw, as a value that JSON can
  hold, or None if the rank has nothing to say;
- `RIGHT`, what `run` returns on code without the bug.

It may have:

- `load(project)`, which returns the one argument of `run`;
- `BACKEND = "fake"`, to get no real process group;
- `NOTE`, to say what it could not check;
- `DEADLINE`, in seconds on gloo, if the bug is a hang.
"""


class Absent(Exception):
    """Raised on import or by `load`: the release lacks the feature that has the bug."""


class Unchecked(Exception):
    """Raised on import or by `load`: this bug cannot be shown here without a GPU."""
