"""The launch commands of a shell or sbatch script, which is parsed and never run.

No condition is evaluated. Each branch is followed, and what differs between them is unknown.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Iterable, Sequence

from . import flags
from .candidates import MAYBE, MORE_FLAGS, UNKNOWN, Candidates
from .extras import load_extra
from .settings import FORMS, Unreadable
from .shell_words import Expander, get_text

if TYPE_CHECKING:
    from tree_sitter import Node

LARGEST = 2**20  # bytes, of a script and of a variable
MOST_STEPS = 50_000
SBATCH_NODES = re.compile(r"^#SBATCH +(?:--nodes[= ]|-N ?)(\d+)\s", re.MULTILINE)
NO_LAUNCH = ("echo", "printf", "cat", "tee", "grep", "sed", "export")
RUNS_ITS_INPUT = re.compile(r"(sbatch|bash|sh)\b[^\n]*<<[^<]")
LOOPS = ("for_statement", "c_style_for_statement", "while_statement")
PARTIAL = "The script passes on words that it does not fix, and those could add or override flags."


def read(text: str, folder: Path) -> list[Candidates]:
    """Once with nothing known of the environment, and once with the script's own fallbacks."""
    strict, unattended = Walk(folder, is_unattended=False), Walk(folder, is_unattended=True)
    if nodes := SBATCH_NODES.search(text):
        unattended.words.variables.update(SLURM_NNODES=nodes[1], SLURM_JOB_NUM_NODES=nodes[1])
    for walk in (strict, unattended):
        try:
            walk.run(_parse(text))
        except RecursionError as error:
            raise Unreadable(f"the script is nested too deeply. {FORMS}") from error
    jobs = []
    for place, likely in unattended.launches.items():
        job = strict.launches.get(place) or Candidates(likely.form, {}, likely.clues, True)
        job.place, job.unattended = f"line {place[-1]}", likely
        job.remarks += unattended.remarks + ([PARTIAL] if job.is_partial else [])
        jobs.append(job)
    if not jobs:
        raise Unreadable(f"no command in it has Megatron's settings. Try the job's log. {FORMS}")
    return jobs


def _parse(text: str) -> Node:
    purpose = "Reading a shell script"
    tree_sitter, bash = load_extra("tree_sitter", purpose), load_extra("tree_sitter_bash", purpose)
    parser = tree_sitter.Parser(tree_sitter.Language(bash.language()))
    root: Node = parser.parse(text.replace("\r\n", "\n").encode() + b"\n").root_node
    if root.has_error:
        node = root
        while node.type != "ERROR" and any(child.has_error for child in node.children):
            node = next(child for child in node.children if child.has_error)
        row, _ = node.start_point
        raise Unreadable(
            f"the shell parser does not understand it from line {row + 1} on. Try the job's log, "
            "or the command as `set -x` prints it."
        )
    return root


class Walk:
    """One pass over a script."""

    def __init__(self, folder: Path, is_unattended: bool) -> None:
        self.words = Expander(folder, is_unattended)
        self.launches: dict[tuple[int, ...], Candidates] = {}  # by the lines that lead to each
        self.remarks: list[str] = []
        self._functions: dict[str, Node] = {}
        self._calling_lines: list[int] = []
        self._steps = 0

    def run(self, node: Node) -> None:
        self._steps += 1
        if self._steps > MOST_STEPS:
            raise Unreadable(f"the script is too intricate to follow. Try the job's log. {FORMS}")
        children = node.named_children
        if node.type == "variable_assignment":
            self._assign(node)
        elif node.type == "command":
            self._run_command(node)
        elif node.type == "function_definition":
            self._functions[get_text(children[0])] = children[-1]
        elif node.type == "unset_command":
            self.words.variables.update(dict.fromkeys(map(get_text, children), ""))
        elif node.type == "if_statement":
            others = [each for each in children if each.type in ("elif_clause", "else_clause")]
            first = [each for each in children if each not in others]
            has_else = children[-1].type == "else_clause"
            self._run_one_of([first, *([each] for each in others), *([] if has_else else [[]])])
        elif node.type == "case_statement":
            self._run_one_of([*([each] for each in children), []])
        elif node.type == "list":  # with && or ||
            self.run(children[0])
            self._run_one_of([children[1:], []])
        elif node.type in LOOPS:
            if children[0].type == "variable_name":
                self.words.variables[get_text(children[0])] = UNKNOWN
            for _ in range(2):  # the second time with what any earlier turn may have changed
                self._run_one_of([children, []])
        elif node.type == "redirected_statement" and RUNS_ITS_INPUT.match(get_text(node)):
            self._run_here_document(node)
        elif node.type == "subshell":
            outside = dict(self.words.variables)
            self._run_all(children)
            self.words.variables = outside
        else:
            self._run_all(children)

    def _run_all(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.run(node)

    def _run_one_of(self, branches: Sequence[Sequence[Node]]) -> None:
        before, outcomes = self.words.variables, []
        for branch in branches:
            self.words.variables = dict(before)
            self._run_all(branch)
            outcomes.append(self.words.variables)
        self._steps += len(before) // 10
        names = {name for outcome in outcomes for name in outcome}
        self.words.variables = {
            name: _merge([outcome.get(name, "") for outcome in outcomes]) for name in names
        }

    def _assign(self, node: Node) -> None:
        target, value = node.named_children[0], node.child_by_field_name("value")
        name, _, index = get_text(target).partition("[")
        text = self.words.expand(value) if value else ""
        is_array = value is not None and value.type == "array"
        if is_array:
            self.words.arrays.add(name)
        if index:
            text = _merge([self.words.variables.get(name, ""), text])
        elif node.children[1].type == "+=":
            text = self.words.variables.get(name, "") + (" " if is_array else "") + text
        if len(text) > LARGEST:
            raise Unreadable(f"the script's variable {name} grows beyond 1 MiB. {FORMS}")
        self.words.variables[name] = text

    def _run_command(self, node: Node) -> None:
        environment, parts = [], []
        for child in node.named_children:
            if child.type == "variable_assignment":  # for this command alone
                name, *value = child.named_children
                environment.append(f"{get_text(name)}={''.join(map(self.words.expand, value))}")
            elif not child.type.endswith("redirect"):
                parts.append(self.words.expand(child))
        # Quotes are gone by now, so a command for `eval` or `bash -c` is read like any other.
        words = [word.strip("'\";") for word in flags.COMMENT.sub("", " ".join(parts)).split()]
        words = [word for word in words if word != "\\"]
        if not words or words[0] in NO_LAUNCH or words[0].startswith("--"):
            return
        program, *arguments = words
        row, _ = node.start_point
        self._calling_lines.append(row + 1)
        if program in ("source", ".") and arguments:
            self._source(arguments[0])
        elif program in ("read", "mapfile", "readarray", "let"):
            self.words.variables.update(dict.fromkeys(re.findall(r"\w+", " ".join(words)), UNKNOWN))
        elif program in self._functions:
            self._call(self._functions[program], arguments)
        elif flags.has_settings(job := flags.read([*environment, *words])):
            self.launches[tuple(self._calling_lines)] = job
        self._calling_lines.pop()

    def _run_here_document(self, statement: Node) -> None:
        text = self.words.expand_here_document(statement)
        text = text.replace(MORE_FLAGS, "${unknown_args}").replace(UNKNOWN, "${unknown}")
        self.run(_parse(text.replace("\\$", "$")))

    def _call(self, body: Node, arguments: list[str]) -> None:
        outside = self.words.arguments
        self.words.arguments = arguments
        self.run(body)
        self.words.arguments = outside

    def _source(self, name: str) -> None:
        file = self.words.folder / name
        if name.endswith(".sh") and file.is_file() and file.stat().st_size <= LARGEST:
            outside, self.words.folder = self.words.folder, file.parent
            self.run(_parse(file.read_text("utf-8-sig", "replace")))
            self.words.folder = outside
            self.remarks.append(f"The script sources {file.name}, which was read too.")
        else:
            shown = name.replace(UNKNOWN, "...")
            self.remarks.append(f"The script sources {shown}, which was not read.")


def _merge(values: list[str]) -> str:
    """What is known of a variable that has one of these values."""
    if len(set(values)) == 1:
        return values[0]
    alternatives = [value.split() for value in values]
    merged = []
    for words in zip(*alternatives):
        if len(set(words)) > 1:
            break
        merged.append(words[0])
    rests = [words[len(merged) :] for words in alternatives if words[len(merged) :]]
    if any(not _is_option(rest[0]) for rest in rests):
        merged.append(UNKNOWN)
    for rest in rests:
        if MORE_FLAGS in rest:
            merged.append(MORE_FLAGS)
        merged += [f"{word.partition('=')[0]}={MAYBE}" for word in rest if _is_option(word)]
    return " ".join(merged)


def _is_option(word: str) -> bool:
    return bool(flags.FLAG.fullmatch(word) or flags.OVERRIDE.fullmatch(word))
