"""tree-sitter's tree of a script, with the ways round what that parser reads unlike bash."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Iterator

from ..extras import load_extra
from ..settings import Unreadable

if TYPE_CHECKING:
    from tree_sitter import Node

# Fallbacks that are a list, or arithmetic with parentheses.
BEYOND_THE_PARSER = re.compile(r"(\$\{\w+:[-=])(\[[^}\n]*\]|\$\(\([^}\n(=]*\([^}\n=]*\)\))\}")
# The parser takes such a line to go on past the empty one, and past the end of the file.
CONTINUED_TO_NOTHING = re.compile(r"(?<!\\)\\\n(?=[ \t]*\n)")
MOST_REPAIRS = 20


class NotParsed(Unreadable):
    pass


def parse(text: str) -> Node:
    purpose = "Reading a shell script"
    tree_sitter, bash = load_extra("tree_sitter", purpose), load_extra("tree_sitter_bash", purpose)
    parser = tree_sitter.Parser(tree_sitter.Language(bash.language()))
    text = CONTINUED_TO_NOTHING.sub("\n", text.replace("\r\n", "\n") + "\n\n")
    source = bytearray(BEYOND_THE_PARSER.sub(r"\1$(unknown)}", text).encode(errors="replace"))
    for _ in range(MOST_REPAIRS):
        root: Node = parser.parse(bytes(source)).root_node
        missed = sorted(_find_missed_ends(root, source), reverse=True)
        if not missed and not root.has_error:
            return root
        if not missed:
            break
        for position in missed:
            source[position:position] = b";"
    node = root
    while node.type != "ERROR" and any(child.has_error for child in node.children):
        node = next(child for child in node.children if child.has_error)
    row, _ = node.start_point
    raise NotParsed(
        f"the shell parser does not understand it from line {row + 1} on. Try the job's log, "
        "or the command as `set -x` prints it."
    )


def _find_missed_ends(root: Node, source: bytearray) -> Iterator[int]:
    """It takes a line such as `A=1 B=2` for the environment of a command on the next line."""
    waiting = [root]
    while waiting:
        node = waiting.pop()
        waiting += node.named_children
        if node.type in ("command", "variable_assignments"):
            parts = [part for part in node.children if part.type != "comment"]
            for first, second in zip(parts, parts[1:]):
                if b"\n" in source[first.end_byte : second.start_byte].replace(b"\\\n", b""):
                    yield first.end_byte
                    break
