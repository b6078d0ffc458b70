"""A fix's trigger, worked out in three values: true, false, and not known."""

from __future__ import annotations

import ast
import operator
from typing import Any, Callable, NamedTuple

from .. import projects
from ..fix import Fix, Releases
from .settings import KNOWN, Settings

EXPOSED, NOT_EXPOSED, DEPENDS = "exposed", "not exposed", "depends"
CORE, TE = "megatron-core", "transformer-engine"
OLDEST_MEASURED = (0, 8)
OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Gt: operator.gt,
    ast.Mult: operator.mul,
    ast.In: lambda part, whole: part in (whole or ""),
}


class Value(NamedTuple):
    value: Any
    facts: tuple[str, ...] = ()  # the settings that decide it
    open: tuple[str, ...] = ()  # if there are any, it is not known


class Judgement(NamedTuple):
    verdict: str
    because: str


def judge(fix: Fix, settings: Settings, versions: dict[str, str | None]) -> Judgement:
    """`versions` has megatron-core's and Transformer Engine's, which may be None."""
    trigger = _Trigger(settings, versions)
    parts = [trigger.visit(ast.parse(fix.trigger, mode="eval").body)]
    for project in sorted(fix.affected.keys() & {CORE, TE}):
        version, releases = versions[project], fix.affected[project]
        is_unmeasured = project == CORE and version and projects.minor(version) < OLDEST_MEASURED
        if is_unmeasured and releases.start_after(version):
            parts.append(Value(None, (), (f"{project} {version}, which was not measured",)))
        else:
            inside = trigger.within(project, releases)
            parts.insert(0, inside._replace(facts=() if inside.value else inside.facts))
    value, facts, open_ = _either(parts, decisive=False)
    if open_:
        given = f", given {', '.join(facts)}" if facts else ""
        return Judgement(DEPENDS, f"{'; '.join(open_)}{given}")
    return Judgement(EXPOSED if value else NOT_EXPOSED, ", ".join(facts))


def _either(parts: list[Value], decisive: bool) -> Value:
    """`or` if one true part is decisive, and `and` if one false part is."""
    for part in parts:
        if not part.open and bool(part.value) == decisive:
            return part._replace(value=decisive)
    still_open = [part for part in parts if part.open]
    return _joined(not decisive, still_open if decisive and still_open else parts)


def _joined(value: Any, parts: list[Value]) -> Value:
    facts, open_ = (tuple(dict.fromkeys(x for part in parts for x in part[i])) for i in (1, 2))
    return Value(value, facts, open_)


class _Trigger(ast.NodeVisitor):
    def __init__(self, settings: Settings, versions: dict[str, str | None]) -> None:
        self.settings, self.versions = settings, versions

    def within(self, project: str, releases: Releases) -> Value:
        version = self.versions[project]
        if version is None:
            return Value(None, (), (f"the release of {project}",))
        return Value(releases.include(version), (f"{project} {version}",))

    def visit_Constant(self, node: ast.Constant) -> Value:
        return Value(node.value)

    def visit_Name(self, node: ast.Name) -> Value:
        if node.id not in KNOWN:
            raise NameError(f"add {node.id} to audit/settings.py")
        if node.id not in self.settings:
            return Value(None, (), (f"{node.id}, which the input does not give",))
        return Value(self.settings[node.id], (f"{node.id}={self.settings[node.id]}",))

    def visit_Call(self, node: Any) -> Value:
        arguments = [each.value for each in node.args]
        if node.func.id == "depends":
            return Value(None, (), tuple(arguments))
        project = {"release": CORE, "transformer_engine": TE}[node.func.id]
        return self.within(project, Releases(*arguments))

    def visit_BoolOp(self, node: ast.BoolOp) -> Value:
        return _either([self.visit(each) for each in node.values], isinstance(node.op, ast.Or))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Value:
        operand: Value = self.visit(node.operand)
        return operand._replace(value=not operand.value)

    def visit_BinOp(self, node: ast.BinOp) -> Value:
        return self._operation(node.op, node.left, node.right)

    def visit_Compare(self, node: ast.Compare) -> Value:
        [kind], [right] = node.ops, node.comparators
        return self._operation(kind, node.left, right)

    def _operation(self, kind: ast.AST, *nodes: ast.AST) -> Value:
        left, right = map(self.visit, nodes)
        is_open = left.open or right.open
        return _joined(
            None if is_open else OPERATORS[type(kind)](left.value, right.value), [left, right]
        )

    def generic_visit(self, node: ast.AST) -> None:
        raise SyntaxError(f"a trigger cannot hold {type(node).__name__}")
