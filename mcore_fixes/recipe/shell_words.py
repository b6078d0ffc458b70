"""The text of a shell word, as far as the script's own variables fix it. Arrays become one text."""

from __future__ import annotations

import operator
import re
from pathlib import Path
from typing import TYPE_CHECKING

from .candidates import MORE_FLAGS, UNKNOWN

if TYPE_CHECKING:
    from tree_sitter import Node

ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
FALLBACKS = (":-", "-", ":=", "=")
HOLDS_FLAGS = re.compile(
    r"[@*]|EXTRA|(ARGS?|OPTS?|OPTIONS|FLAGS?|PARAMS|OVERRIDES)\b", re.IGNORECASE
)
HERE_DOCUMENT = re.compile(r"\$\(\s*cat\s*<<")
OWN_FOLDER = re.compile(r"dirname.*(BASH_SOURCE|\$\{?0)(?!.*\.\.)")


def get_text(node: Node) -> str:
    return (node.text or b"").decode()


class Expander:
    def __init__(self, folder: Path, is_unattended: bool) -> None:
        """`is_unattended` takes the script to run with no argument and no variable set for it."""
        self.folder = folder
        self.is_unattended = is_unattended
        self.variables: dict[str, str] = {}
        self.arrays: set[str] = set()
        self.arguments: list[str] | None = None  # of the function that is running

    def expand(self, node: Node) -> str:
        text = get_text(node)
        if node.type in ("word", "number", "string_content", "heredoc_content"):
            return re.sub(r"\\\n|\\(.)", r"\1", text)
        if node.type == "raw_string":
            return re.sub(r"\$\{?\w+(\[.\])?\}?", lambda name: _unknown(name[0]), text[1:-1])
        if node.type == "string":
            return self._expand_string(node)
        if node.type in ("concatenation", "command_name"):
            return "".join(map(self.expand, node.named_children))
        if node.type == "array":
            return " ".join(map(self.expand, node.named_children))
        if node.type == "simple_expansion":
            return self._look_up(text[1:])
        if node.type == "expansion":
            return self._expand_braces(node)
        if node.type == "arithmetic_expansion":
            return self._calculate(node)
        if node.type == "command_substitution" and OWN_FOLDER.search(text):
            return "."  # `source` starts from the script's folder
        if node.type == "command_substitution" and HERE_DOCUMENT.match(text):
            return self.expand_here_document(node.named_children[0])
        return "" if node.type == "comment" else UNKNOWN

    def expand_here_document(self, statement: Node) -> str:
        redirect = statement.named_children[-1]
        bodies = [each for each in redirect.named_children if each.type == "heredoc_body"]
        return "".join(self._expand_string(body, quotes=0) for body in bodies)

    def _expand_string(self, node: Node, quotes: int = 1) -> str:
        """The parser leaves some of the text between a string's parts out of them."""
        source, pieces, done = node.text or b"", [], quotes
        for part in node.named_children:
            pieces.append(source[done : part.start_byte - node.start_byte].decode())
            if not part.type.endswith("_content") and get_text(part)[0].isspace():
                pieces.append(" ")
            pieces.append(self.expand(part))
            done = part.end_byte - node.start_byte
        return "".join([*pieces, source[done : len(source) - quotes].decode()]).replace("\\\n", "")

    def _look_up(self, written: str) -> str:
        name, _, index = written.lstrip("$ \n").partition("[")
        if name in ("@", "*"):
            if self.arguments is not None:
                return " ".join(self.arguments)
            return "" if self.is_unattended else MORE_FLAGS
        if name.isdecimal() and 0 < int(name) <= len(self.arguments or ()):
            return (self.arguments or [])[int(name) - 1]
        if name not in self.variables or index not in ("", "@]", "*]"):
            return _unknown(written)
        value = self.variables[name]
        return "".join(value.split()[:1]) if name in self.arrays and not index else value

    def _expand_braces(self, node: Node) -> str:
        _, target, *rest, _ = node.children
        name = get_text(target)
        if not rest:
            return self._look_up(name)
        if get_text(rest[0]) not in FALLBACKS:
            return _unknown(get_text(node))
        is_given = name.isdecimal() and int(name) <= len(self.arguments or ())
        if is_given or self.variables.get(name.partition("[")[0]):
            return self._look_up(name)
        value = "".join(map(self.expand, rest[1:]))
        if not self.is_unattended:
            value = MORE_FLAGS if "--" in value else _unknown(name)
        if "=" in get_text(rest[0]):
            self.variables[name] = value
        return value

    def _calculate(self, node: Node) -> str:
        if node.type in ("arithmetic_expansion", "parenthesized_expression"):
            parts = node.named_children
            return self._calculate(parts[0]) if len(parts) == 1 else UNKNOWN
        if node.type == "binary_expression":
            left, sign, right = node.children
            operation = ARITHMETIC.get(get_text(sign))
            first, second = self._calculate(left), self._calculate(right)
            if operation and all(re.fullmatch(r"[1-9]\d{0,11}", each) for each in (first, second)):
                return str(operation(int(first), int(second)))
            return UNKNOWN
        is_name = node.type in ("variable_name", "word")
        return self._look_up(get_text(node)) if is_name else self.expand(node)


def _unknown(written: str) -> str:
    return MORE_FLAGS if HOLDS_FLAGS.search(written) else UNKNOWN
