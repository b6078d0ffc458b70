"""Printing a command's result, and its complaints."""

from __future__ import annotations

import os
import re
import sys
import textwrap
from contextlib import suppress
from typing import TextIO

WIDTH = 100
# A path made of a URL has only one slash there.
CREDENTIALS = re.compile(r"""(\w:/+)[^\s"/@]*(?::[^\s"]*)?@""")
QUERY = re.compile(r"""(\w:/+[^\s"?]{0,2000})\?[^\s"'\\]+""")


def make_safe(text: object, stream: TextIO) -> str:
    """Without a URL's secrets, and with escapes for what a terminal would obey or cannot show."""
    public = QUERY.sub(r"\1?...", CREDENTIALS.sub(r"\1...@", str(text)))
    lines = (
        line
        if line.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
        for line in public.split("\n")
    )
    encoding = stream.encoding or "utf-8"
    return "\n".join(lines).encode(encoding, "backslashreplace").decode(encoding)


def say(text: object = "") -> None:
    """A reader that has gone, as `head` does, changes neither the work nor the exit status."""
    try:
        print(make_safe(text, sys.stdout), flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise OSError(f"the result cannot be written: {error.strerror}") from error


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
    with suppress(OSError):  # the exit status still tells
        print(make_safe(f"mcore-fixes: {text}", sys.stderr), file=sys.stderr, flush=True)
