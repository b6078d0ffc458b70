"""The block of arguments that Megatron-LM prints as it starts."""

from __future__ import annotations

import re

from .settings import Settings, of_arguments

MOST_SEARCHED = 64 * 2**20  # bytes at the start of a file
START, END = b"------ arguments ------", b"------ end of arguments ------"
LONGEST_BLOCK = 16 * 2**20  # with other ranks' lines in between
COLOUR = re.compile(r"\x1b\[[0-9;]*m")
DOTS = re.compile(r" \.\.+ ?")


def read(head: bytes) -> Settings:
    """The first block. Anything may come before a name, such as a rank or a time."""
    block = head.partition(START)[2][:LONGEST_BLOCK].partition(END)
    lines = block[0].decode(errors="replace").splitlines()
    texts: dict[str, str] = {}
    for line in lines if block[1] else lines[:-1]:  # a last line may be cut short
        if " .." in line:
            before, *value = DOTS.split(COLOUR.sub("", line), maxsplit=1)
            if before.strip():
                texts.setdefault(re.split(r"\W", before[-80:].rstrip())[-1], value[0])
    # An empty value is rather a line that another rank's has broken in two.
    return of_arguments({name: text for name, text in texts.items() if text.strip()})
