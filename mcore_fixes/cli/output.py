"""Printing a command's result, and its complaints."""

from __future__ import annotations

import os
import sys
import textwrap

WIDTH = 100


def say(text: object = "") -> None:
    """A reader that has gone, as `head` does, changes neither the work nor the exit status."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(str(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def say_beside(label: str, text: str, indent: int) -> None:
    """Print the text to the right of the label, on as many lines as it needs."""
    say(
        textwrap.fill(
            label.ljust(indent - 1) + " " + text,
            WIDTH,
            subsequent_indent=" " * indent,
            break_on_hyphens=False,
            break_long_words=False,
        )
    )


def complain(text: object) -> None:
    print(f"mcore-fixes: {text}", file=sys.stderr)
