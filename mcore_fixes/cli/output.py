"""Printing a command's result."""

from __future__ import annotations

import os
import sys


def say(text: object = "") -> None:
    """A reader that has gone, as `head` does, changes neither the work nor the exit status."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
