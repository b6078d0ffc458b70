"""Bugs that a fork could have, to see which of them `check` finds. `bug:NAME` plants one.

`table` lists them without torch. Each is the function of its name in `bugs`, with underscores.
"""
