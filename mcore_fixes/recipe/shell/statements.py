"""One pass over a script: its branches, loops, functions and assignments."""

from __future__ import annotations

import itertools
import re
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Iterable, Iterator, Sequence

from ..candidates import MORE_FLAGS, Candidates
from ..settings import FORMS, Unreadable
from . import commands
from .parsing import NotParsed, parse
from .variables import ARGUMENTS, Value, Values, Variables
from .words import Expander, get_text

if TYPE_CHECKING:
    from tree_sitter import Node

MOST_STEPS = 50_000
IN_ORDER = ("program", "compound_statement", "do_group", "negated_command", "variable_assignments")
LOOPS = ("for_statement", "c_style_for_statement", "while_statement")
SETS_ONLY_WHAT_IT_NAMES = ("test_command", "file_redirect", "herestring_redirect")


class Walk:
    def __init__(self, folder: Path, is_strict: bool) -> None:
        self.is_strict = is_strict
        self.variables = Variables(is_strict)
        self.words = Expander(self.variables, folder.absolute(), self._run_substitution)
        self.launches: dict[tuple[int, ...], Candidates] = {}  # by the commands that lead to each
        self.remarks: dict[str, None] = {}
        self.callers: list[Node] = []
        self.functions: dict[str, list[Node]] = {}  # each body that a name may have
        self.depth = 0  # of the calls of functions
        self.early_ends: list[Values] = []  # the variables at each return, and at `break 2`
        self.turn_ends: list[Values] = []  # and wherever the innermost loop's turn can end
        self.has_unread_code = False  # which can have defined any function
        self.has_left_its_folder = False
        self._steps = 0

    def run(self, node: Node) -> None:
        self._count_steps(1)
        children = node.named_children
        if node.children and node.children[0].type == "((":
            self.words.forget_what_arithmetic_sets(get_text(node))
        elif node.type in IN_ORDER:
            self._run_all(children)
        elif node.type == "variable_assignment":
            self.variables.assign(get_text(children[0]).partition("[")[0], self.evaluate(node))
        elif node.type in ("command", "redirected_statement"):
            self._run_redirected(node)
        elif node.type in ("declaration_command", "unset_command"):
            commands.declare(self, node)
        elif node.type == "function_definition":
            bodies = self.functions.setdefault(get_text(children[0]), [])
            bodies += [each for each in node.children_by_field_name("body") if each not in bodies]
        elif node.type == "if_statement":
            self._run_if([node, *(each for each in children if each.type.endswith("_clause"))])
        elif node.type == "case_statement":
            self._run_case(children[0], children[1:])
        elif node.type == "list":  # with && or ||
            self.run(children[0])
            self.run_one_of([children[1:], []])
        elif node.type in LOOPS:
            self._run_loop(node)
        elif node.type == "subshell":
            self._run_substitution(node)
        elif node.type == "pipeline":
            for child in children:
                with self.apart():
                    self.run(child)
        elif node.type in SETS_ONLY_WHAT_IT_NAMES:
            self.words.forget_what_is_set(get_text(node))
        elif node.type != "comment":
            self.variables.forget_all()

    def _count_steps(self, count: int) -> None:
        self._steps += count
        if self._steps > MOST_STEPS:
            raise Unreadable(f"the script is too intricate to follow. Try the job's log. {FORMS}")

    def _run_all(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            following = node.next_sibling
            if following and following.type == "&":
                with self.apart():
                    self.run(node)
            else:
                self.run(node)

    @contextmanager
    def apart(self) -> Iterator[None]:
        """In a process of its own, whose changes do not reach the script."""
        values, count = dict(self.variables.values), len(self.early_ends)
        functions = {name: list(bodies) for name, bodies in self.functions.items()}
        self._count_steps(len(values) // 100)
        special, is_lost = set(self.variables.special), self.variables.is_lost
        yield
        self.variables.values, self.functions = values, functions
        self.variables.special, self.variables.is_lost = special, is_lost
        del self.early_ends[count:]

    def _run_substitution(self, node: Node) -> None:
        with self.apart():
            self._run_all(node.named_children)

    def run_text(self, text: str) -> bool:
        """Whether it could be parsed."""
        self._count_steps(len(text) // 200)
        try:
            root = parse(text)
        except NotParsed:
            return False
        self.run(root)
        return True

    def run_one_of(self, branches: Sequence[Sequence[Node]]) -> None:
        before, outcomes = self.variables.values, []
        for branch in branches:
            self.variables.values = dict(before)
            self._run_all(branch)
            outcomes.append(self.variables.values)
        self._count_steps(len(before) // 50)
        self.variables.merge(outcomes)

    def _run_if(self, clauses: list[Node]) -> None:
        outcomes = []
        for clause in clauses:
            parts = [each for each in clause.children if not each.type.endswith("_clause")]
            then = next((index for index, each in enumerate(parts) if each.type == "then"), 0)
            self._run_all(each for each in parts[:then] if each.is_named)
            before = dict(self.variables.values)
            self._run_all(each for each in parts[then:] if each.is_named)
            outcomes.append(self.variables.values)
            self.variables.values = before
        has_else = clauses[-1].type == "else_clause"
        self.variables.merge(outcomes if has_else else [*outcomes, self.variables.values])

    def _run_case(self, subject: Node, items: list[Node]) -> None:
        self.words.join(subject)
        items = [item for item in items if item.type == "case_item"]
        patterns = [item.children_by_field_name("value") for item in items]
        for pattern in itertools.chain(*patterns):
            self.words.forget_what_is_set(" ".join(re.findall(r"\$.*", get_text(pattern))))
        bodies = [
            [each for each in item.named_children if each not in own]
            for item, own in zip(items, patterns)
        ]
        if any(item.children[-1].type in (";&", ";;&") for item in items):  # several may run
            for body in bodies:
                self.run_one_of([body, []])
        else:
            takes_all = any(get_text(each) == "*" for own in patterns for each in own)
            self.run_one_of(bodies if takes_all else [*bodies, []])

    def _run_loop(self, node: Node) -> None:
        """Again and again, until one more turn changes nothing that is known."""
        body = node.named_children if node.type == "while_statement" else node.named_children[-1:]
        variable = node.child_by_field_name("variable")
        choices = [word.text for word in self.words.split(node.children_by_field_name("value"))]
        given_up: set[str] = set()
        outer_ends = self.turn_ends
        for turn in itertools.count():
            before, count = dict(self.variables.values), len(self.early_ends)
            self.turn_ends = [before]
            if variable:
                self.variables.assign(get_text(variable), (" ".join(choices) or MORE_FLAGS,))
                self.variables.forget([get_text(variable)])
            elif node.type == "c_style_for_statement":
                header = get_text(node)[: body[0].start_byte - node.start_byte]
                self.words.forget_what_arithmetic_sets(header)
            for part in body:  # a while loop can end after its condition
                self.turn_ends.append(dict(self.variables.values))
                self._run_all([part])
            self.variables.merge([*self.turn_ends, self.variables.values, *self.early_ends[count:]])
            self.turn_ends = outer_ends
            self._count_steps(len(before) // 50)
            values = self.variables.values
            changed = {name for name in values if values[name] != before.get(name)} - given_up
            given_up |= changed if turn > 1 else set()
            self.variables.forget(given_up)
            if not changed:
                return

    def evaluate(self, assignment: Node) -> Value:
        target, written = assignment.named_children[0], assignment.child_by_field_name("value")
        name, bracket, _ = get_text(target).partition("[")
        adds = assignment.children[1].type == "+="
        if written is not None and written.type == "array":
            new = tuple(word.text for word in self.words.split(written.named_children))
            if any(re.match(r"\[[^]]*\]\+?=", get_text(each)) for each in written.named_children):
                new = (MORE_FLAGS,)  # these give their own indices
                self.words.forget_what_is_set(get_text(written))
            return (*self.variables.get_or_empty(name), *new) if adds else new
        text = self.words.join(written)
        if bracket:
            self.words.forget_what_is_set(get_text(target))
            return (MORE_FLAGS,)
        first, *others = (self.variables.get_or_empty(name) if adds else ()) or ("",)
        return (first + text, *(others if adds else self.variables.values.get(name, ())[1:]))

    def _run_redirected(self, node: Node) -> None:
        redirects = [each for each in node.named_children if each.type.endswith("redirect")]
        body = node if node.type == "command" else node.child_by_field_name("body")
        for redirect in redirects:
            self.words.forget_what_is_set(" ".join(re.findall(r"\$[({].*", get_text(redirect))))
        if body is not None and body.type == "command":
            self.callers.append(body)
            commands.run(self, body, redirects)
            self.callers.pop()
        elif body is not None:
            self.run(body)
            if any(len(each.children_by_field_name("destination")) > 1 for each in redirects):
                self._doubt_launches_in(body)
        # As in `exec {LOG}>file`, which puts the number of the new descriptor into LOG.
        self.variables.forget(re.findall(r"(?<!\$)\{(\w+)\}[<>]", get_text(node)))
        for redirect in redirects:  # the rest of a here-document's first line
            for rest in redirect.named_children if redirect.type == "heredoc_redirect" else ():
                if rest.type in ("pipeline", "command", "list"):
                    self.run_one_of([[rest], []])

    def _doubt_launches_in(self, body: Node) -> None:
        """The parser has taken the last command's words for those of a redirection."""
        for place in list(self.launches) if self.is_strict else ():
            if len(place) > len(self.callers) and place[len(self.callers)] >= body.start_byte:
                del self.launches[place]

    def call(self, function: str, arguments: Value) -> None:
        bodies = [[body] for body in self.functions[function]]
        if all(_is_conditional(body) for [body] in bodies):
            bodies.append([])  # it may not have been defined
        self.depth += 1
        self.make_local(ARGUMENTS)
        self.variables.assign(ARGUMENTS, arguments)
        with self.returning():
            self.run_one_of(bodies)
        prefix = f"{self.depth} "
        for name in [name for name in self.variables.values if name.startswith(prefix)]:
            self.variables.values[name[len(prefix) :]] = self.variables.values.pop(name)
        self.depth -= 1

    @contextmanager
    def returning(self) -> Iterator[None]:
        """Around a function or a sourced file, which may end before its last line."""
        count = len(self.early_ends)
        yield
        self.variables.merge([self.variables.values, *self.early_ends[count:]])
        del self.early_ends[count:]

    def make_local(self, name: str) -> bool:
        """Whether it was not local before."""
        hidden = f"{self.depth} {name}"
        is_new = hidden not in self.variables.values
        self.variables.values.setdefault(hidden, self.variables.get(name))
        return is_new


def _is_conditional(body: Node) -> bool:
    """Whether the definition of that function stands in a branch or a loop."""
    node = body.parent
    while node and node.type in (*IN_ORDER, "function_definition"):
        node = node.parent
    return node is not None
