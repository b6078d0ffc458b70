"""The words that the shell makes of a part of a command, as far as the script fixes them."""

from __future__ import annotations

import operator
import re
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Iterable, Iterator, NamedTuple

from ..candidates import ANY_MARK, MARK, MAYBE, MORE_FLAGS, UNKNOWN
from ..settings import FORMS, Unreadable
from .variables import ARGUMENTS, LARGEST, NAMED_LIKE_FLAGS, Value, Variables

if TYPE_CHECKING:
    from tree_sitter import Node

ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
NUMBER = re.compile(r"[1-9]\d{0,8}|0")
ASSIGNS = r"(?::?=(?![=~])|[-+*/%&|^]=|<<=|>>=|\+\+|--)"
ASSIGNED = re.compile(
    rf"(?<![$\w])([A-Za-z_]\w*)(?:\[[^]\n]*\])?\s*{ASSIGNS}|(?:\+\+|--)\s*([A-Za-z_]\w*)"
)
ASSIGNS_INDIRECTLY = re.compile(rf"\$\{{?\w+\}}?\s*{ASSIGNS}|(\+\+|--)\s*\$")
VARIABLE = re.compile(r"(\w+|[@*])(?:\[([@*]|\d{1,4})\])?")
BRACES = re.compile(r"(?<![$\\])\{[^{}]*(,|\.\.)[^{}]*\}")
OWN_FOLDER = re.compile(r"dirname.*(BASH_SOURCE|\$\{?0)(?!.*\.\.)")
HERE_DOCUMENT = re.compile(r"\$\(\s*cat\s*<<-?\s*\S+\n")


class Piece(NamedTuple):
    text: str
    is_quoted: bool = True  # or else the shell splits it at spaces
    starts_a_word: bool = False  # as each element of an array does, but the first


def get_text(node: Node) -> str:
    return (node.text or b"").decode()


class Expander:
    def __init__(self, variables: Variables, folder: Path, run_apart: Callable[[Node], None]):
        self.variables = variables
        self.folder = folder  # of the file that is being read
        self.run_apart = run_apart

    def split(self, nodes: Iterable[Node]) -> list[Piece]:
        """The words of a command or an array. One is quoted if all that is unknown in it is."""
        words: list[Piece] = []
        is_open = False  # whether the next piece goes on with the last word
        for piece in self._expand_all(nodes):
            parts = [piece.text] if piece.is_quoted else re.split(r"[ \t\n]+", piece.text)
            for index, part in enumerate(parts):
                is_open = is_open and not index and not piece.starts_a_word
                if part or piece.is_quoted:
                    last = words.pop() if is_open else Piece("")
                    is_quoted = last.is_quoted and (piece.is_quoted or MARK not in part)
                    words.append(Piece(last.text + part, is_quoted))
                    is_open = True
        return words

    def _expand_all(self, nodes: Iterable[Node]) -> Iterator[Piece]:
        previous, size = None, 0
        for node in (each for each in nodes if each.type != "comment"):
            if previous and not _are_joined(previous, node):
                yield Piece("", False, starts_a_word=True)
            pieces = self._expand(node)
            unquoted = (get_text(each) for each in node.children if each.type == "word")
            if node.type == "brace_expression" or BRACES.search("".join(unquoted)):
                pieces = [Piece(MORE_FLAGS, False)]
            size += sum(len(piece.text) + 1 for piece in pieces)
            if size > LARGEST:
                raise Unreadable(f"one of the script's commands grows beyond 1 MiB. {FORMS}")
            yield from pieces
            previous = node

    def join(self, node: Node | None) -> str:
        """The text of an assignment, which the shell does not split."""
        pieces = self._expand(node) if node else []
        return "".join(" " * piece.starts_a_word + piece.text for piece in pieces)

    def _expand(self, node: Node, is_quoted: bool = False) -> list[Piece]:
        text = get_text(node)
        if node.type in ("word", "number", "variable_name") and not node.named_children:
            return [Piece(re.sub(r"\\\n|\\(.)", r"\1", text))]
        if node.type == "raw_string" and not is_quoted:
            return [Piece(text[1:-1])]
        if node.type == "string":
            return self._expand_string(node, quotes=1)
        if node.type in ("concatenation", "command_name"):
            return [piece for part in node.children for piece in self._expand(part, is_quoted)]
        if node.type == "simple_expansion":
            return self._expand_dollar(text.replace("\\\n", ""), is_quoted)
        if node.type == "expansion":
            return self._expand_braces(node, is_quoted)
        if node.type == "arithmetic_expansion":
            result = self._calculate(node)
            if result is None:
                self.forget_what_arithmetic_sets(text)
            return [Piece(UNKNOWN if result is None else str(result))]
        if node.type in ("command_substitution", "process_substitution"):
            return [Piece(self._substitute(node), is_quoted)]
        self.forget_what_is_set(text)
        return [Piece(MORE_FLAGS if "--" in text else UNKNOWN, False)]

    def expand_here_document(self, redirect: Node) -> str:
        parts = {each.type: each for each in redirect.named_children}
        if "heredoc_body" not in parts:
            return ""
        if re.search(r"""['"\\]""", get_text(parts["heredoc_start"])):
            return get_text(parts["heredoc_body"])
        pieces = self._expand_string(parts["heredoc_body"], quotes=0)
        text = "".join(" " * piece.starts_a_word + piece.text for piece in pieces)
        is_misread = "`" in get_text(parts["heredoc_body"])  # the parser passes over these
        return re.sub(r"`[^`]*`", MORE_FLAGS, text) if is_misread else text

    def _expand_string(self, node: Node, quotes: int) -> list[Piece]:
        """The parser leaves some of the text between a string's parts out of them."""
        source, pieces, done = node.text or b"", [], quotes
        escaped = r'\\\n|\\([$`\\"])' if quotes else r"\\\n|\\([$`\\])"

        def add_text(end: int) -> None:
            text = re.sub(escaped, r"\1", source[done:end].decode())
            pieces.extend([Piece(text)] if text else [])

        parts = [part for part in node.named_children if not part.type.endswith("_content")]
        for part in parts:
            spaces = len(re.split(rb"[$`]", part.text or b"")[0])
            add_text(part.start_byte - node.start_byte + spaces)
            pieces += self._expand(part, is_quoted=True)
            done = part.end_byte - node.start_byte
        add_text(len(source) - quotes)
        return pieces or ([] if parts else [Piece("")])

    def _expand_dollar(self, text: str, is_quoted: bool) -> list[Piece]:
        match = re.fullmatch(r"\s*\$([\d@*]|\w+)(\w*)", text)
        if not match:
            return [Piece(UNKNOWN)]  # such as $? and $$
        return [*self._look_up(match[1], is_quoted), *([Piece(match[2])] if match[2] else [])]

    def _look_up(self, written: str, is_quoted: bool) -> list[Piece]:
        match = VARIABLE.fullmatch(written)
        if not match or written == "0":
            self.forget_what_is_set(written)
            return [Piece(_unknown(written.partition("[")[0]), is_quoted)]
        name, index = match[1], match[2] or "0"
        if name in ("@", "*"):
            name, index = ARGUMENTS, name
        elif name.isdecimal():
            name, index = ARGUMENTS, str(int(name[:9]) - 1)
        value = self.variables.get(name)
        if index == "@":
            return [
                Piece(each, is_quoted and not _stands_for_elements(each), position > 0)
                for position, each in enumerate(value)
            ]
        if index == "*":
            return [Piece(" ".join(value), is_quoted)]
        return [Piece(self._pick(name, value, int(index)), is_quoted)]

    def _pick(self, name: str, value: Value, index: int) -> str:
        if name == ARGUMENTS and (index >= len(value) or value[index] == MORE_FLAGS):
            return UNKNOWN
        if not self.is_countable(value[:index]):
            return UNKNOWN
        return value[index] if index < len(value) else ""

    def is_countable(self, elements: Value) -> bool:
        """Whether each stands for just one word. What is unknown may stand for none, or several."""
        text = " ".join(elements)
        if self.variables.is_strict:
            return MARK not in text
        return MORE_FLAGS not in text and not MAYBE.search(text)

    def _expand_braces(self, node: Node, is_quoted: bool) -> list[Piece]:
        inner = node.children[1:-1]
        name = get_text(inner[0]) if inner else ""
        sign = get_text(inner[1]) if len(inner) > 1 else ""
        if len(inner) == 1 or (sign in ("?", ":?") and VARIABLE.fullmatch(name)):
            return self._look_up(name, is_quoted)
        is_a_fallback = sign in ("-", ":-", "=", ":=") and re.fullmatch(r"\w+", name)
        if not is_a_fallback:
            self.forget_what_is_set(get_text(node))
            names = re.findall(r"\w+", get_text(node))
            held = " ".join(word for each in names for word in self.variables.get(each))
            has_flags = re.search(r"--|\w=|[@*]", f"{get_text(node)} {held}")
            return [Piece(MORE_FLAGS if has_flags else UNKNOWN, is_quoted and "@" not in name)]

        own = "".join(piece.text for piece in self._look_up(name, True))
        if own and MARK not in own:
            return [Piece(own, is_quoted)]
        arguments = self.variables.values[ARGUMENTS]
        is_set = name in self.variables.values or (name.isdecimal() and int(name) <= len(arguments))
        fallback = self._expand_fallback(inner[2:], is_quoted)
        text = "".join(piece.text for piece in fallback)
        is_empty = is_set and not own and sign.startswith(":")
        if not is_empty and (is_set or self.variables.is_strict):
            text = MORE_FLAGS if re.search(r"--|\w=|@", text + own) else _unknown(name)
            # What is set and only partly unknown is not empty.
            text = own if is_set and ANY_MARK.sub("", own).strip() else text
            fallback = [Piece(text, is_quoted)]
        if "=" in sign:
            self.variables.assign(name, (text,))
            return [Piece(text, is_quoted)]
        return fallback

    def _expand_fallback(self, nodes: list[Node], is_quoted: bool) -> list[Piece]:
        """Here the shell splits plain text too."""
        pieces = []
        for node in nodes:
            if node.type == "concatenation":
                pieces += self._expand_fallback(node.children, is_quoted)
            elif node.type == "word" and "$" in get_text(node):  # the parser has passed over it
                self.forget_what_arithmetic_sets(get_text(node.parent or node))
                pieces.append(Piece(MORE_FLAGS, is_quoted))
            elif node.type == "word":
                pieces.append(Piece(get_text(node), is_quoted))
            else:
                pieces += self._expand(node, is_quoted)
        return pieces

    def _substitute(self, node: Node) -> str:
        text = get_text(node).lstrip()
        if all(each.type == "comment" for each in node.named_children):
            return ""
        if OWN_FOLDER.search(text):
            return str(self.folder)
        if HERE_DOCUMENT.match(text) and len(node.named_children) == 1:
            return self.expand_here_document(node.named_children[0].named_children[-1]).rstrip("\n")
        if text.startswith("$(("):  # inside ${ } the parser takes arithmetic for a subshell
            self.forget_what_arithmetic_sets(text)
        self.run_apart(node)
        return MORE_FLAGS if re.search(r"(echo|printf)\s[^|)]*--", text) else UNKNOWN

    def _calculate(self, node: Node) -> int | None:
        if node.type in ("arithmetic_expansion", "parenthesized_expression"):
            parts = node.named_children
            return self._calculate(parts[0]) if len(parts) == 1 else None
        if node.type == "binary_expression" and len(node.children) == 3:
            left, sign, right = node.children
            operation = ARITHMETIC.get(get_text(sign))
            first, second = self._calculate(left), self._calculate(right)
            if operation is None or first is None or not second:
                return None
            text = str(operation(first, second))
        elif node.type in ("variable_name", "word"):
            text = "".join(piece.text for piece in self._look_up(get_text(node), True))
        else:
            text = self.join(node)
        return int(text) if NUMBER.fullmatch(text) else None

    def forget_what_is_set(self, text: str) -> None:
        """By any assignment in a piece of the script that we do not follow."""
        self.variables.forget("".join(names) for names in ASSIGNED.findall(text))

    def forget_what_arithmetic_sets(self, text: str) -> None:
        """Arithmetic also evaluates the text of each variable that it names."""
        held = [" ".join(self.variables.values.get(name, ())) for name in re.findall(r"\w+", text)]
        self.forget_what_is_set(" ; ".join([text, *held]))
        if ASSIGNS_INDIRECTLY.search(text):
            self.variables.forget_all()


def _stands_for_elements(element: str) -> bool:
    return element not in ("", UNKNOWN) and not ANY_MARK.sub("", element).strip()


def _unknown(name: str) -> str:
    return MORE_FLAGS if NAMED_LIKE_FLAGS.search(name) else UNKNOWN


def _are_joined(first: Node, second: Node) -> bool:
    """Whether only a continued line stands between them, where the parser sees two words."""
    parent = first.parent
    if parent is None or parent != second.parent:
        return False
    start, end = first.end_byte - parent.start_byte, second.start_byte - parent.start_byte
    is_spaced = get_text(second)[:1].isspace()
    return not is_spaced and not (parent.text or b"")[start:end].replace(b"\\\n", b"")
