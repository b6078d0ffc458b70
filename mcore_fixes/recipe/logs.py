"""The block of arguments that Megatron-LM prints as it starts."""

from __future__ import annotations

import re

from .settings import Settings, from_arguments

MOST_SEARCHED = 64 * 2**20  # bytes at the start of a file
START, END = b"------ arguments ------", b"------ end of arguments ------"
LONGEST_BLOCK = 16 * 2**20  # with other ranks' lines in between
LONGEST_NAME = 80
COLOUR = re.compile(r"\x1b\[[0-9;]*m")
DOTS = re.compile(r" \.\.+ ?")


def read(head: bytes) -> Settings:
    """The first block. Anything may come before a name, such as a rank or a time."""
    _, _, after_start = head.partition(START)
    block, end, _ = after_start[:LONGEST_BLOCK].partition(END)
    lines = block.decode(errors="replace").splitlines()
    if not end:  # so the last line may be cut short
        lines = lines[:-1]
    texts: dict[str, str] = {}
    for line in lines:
        if " .." not in line:
            continue
        before_dots, value = DOTS.split(COLOUR.sub("", line), maxsplit=1)
        if before_dots.strip():
            name = re.split(r"\W", before_dots[-LONGEST_NAME:].rstrip())[-1]
            texts.setdefault(name, value)
    # An empty value is rather a line that another rank's has broken in two.
    return from_arguments({name: text for name, text in texts.items() if text.strip()})
