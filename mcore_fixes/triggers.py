"""A fix's triggers, worked out in three values: true, false, and not known."""

from __future__ import annotations

import ast
import operator
from typing import Any, Callable, Dict, NamedTuple, Optional

from . import projects
from .fix import Fix, Releases, When

CORE, TE = "megatron-core", "transformer-engine"
OPERATORS: dict[type, Callable[[Any, Any], object]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Gt: operator.gt,
    ast.Mult: operator.mul,
    ast.In: lambda part, whole: part in str(whole or ""),  # which may be a list of words
}

Settings = Dict[str, Any]  # under Megatron-LM's names; one that is not in it is not known
Versions = Dict[str, Optional[str]]  # of megatron-core and Transformer Engine


class Value(NamedTuple):
    value: object
    facts: tuple[str, ...] = ()  # the settings that decide it
    unknowns: tuple[str, ...] = ()  # if there are any, the value is not known


def is_triggered(fix: Fix, settings: Settings, versions: Versions) -> Value:
    parts = [_is_affected(fix, name, versions) for name in (CORE, TE) if name in fix.affected]
    if fix.requires:
        parts.append(_evaluate(fix.requires, settings))
    parts.append(_any_of([holds(trigger, settings, versions) for trigger in fix.triggers]))
    return _all_of(parts)


def _is_affected(fix: Fix, project: str, versions: Versions) -> Value:
    version, affected = versions[project], fix.affected[project]
    is_too_old = project == CORE and version and projects.predates_measurements(CORE, version)
    if is_too_old and affected.start_after(version):
        return _unknown(f"whether {project} {version} has the bug, which was not measured")
    found = _is_within(affected, project, versions)
    return found._replace(facts=()) if found.value else found  # which goes without saying


def _is_within(releases: Releases, project: str, versions: Versions) -> Value:
    version = versions[project]
    if version is None:
        return _unknown(f"the release of {project}")
    if releases.may_be_fixed_in(version):
        return _unknown(f"whether the build {project} {version} has upstream's fix")
    return Value(releases.include(version), (f"{project} {version}",))


def holds(trigger: When, settings: Settings, versions: Versions) -> Value:
    parts = [_evaluate(trigger.settings, settings)] if trigger.settings else []
    if trigger.releases:
        parts.append(_is_within(trigger.releases, CORE, versions))
    if trigger.transformer_engine:
        parts.append(_is_within(trigger.transformer_engine, TE, versions))
    if trigger.only_if:
        parts.append(_unknown(f"only if {trigger.only_if}"))
    return _all_of(parts)


def _evaluate(expression: str, settings: Settings) -> Value:
    return _value_of(ast.parse(expression, mode="eval").body, settings)


def _value_of(node: ast.expr, settings: Settings) -> Value:
    if isinstance(node, ast.Constant):
        return Value(node.value)
    if isinstance(node, ast.Name):
        return _look_up(node.id, settings)
    if isinstance(node, ast.BoolOp):
        parts = [_value_of(each, settings) for each in node.values]
        return _any_of(parts) if isinstance(node.op, ast.Or) else _all_of(parts)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        operand = _value_of(node.operand, settings)
        return operand._replace(value=not operand.value)
    if isinstance(node, ast.BinOp):
        return _apply(node.op, _value_of(node.left, settings), _value_of(node.right, settings))
    if isinstance(node, ast.Compare):
        [comparison], [right] = node.ops, node.comparators
        return _apply(comparison, _value_of(node.left, settings), _value_of(right, settings))
    raise SyntaxError(f"A trigger cannot hold {type(node).__name__}.")


def _look_up(name: str, settings: Settings) -> Value:
    if name not in settings:
        return _unknown(name)
    return Value(settings[name], (f"{name}={settings[name]}",))


def _apply(operation: ast.AST, left: Value, right: Value) -> Value:
    if left.unknowns or right.unknowns:
        return _combine(None, [left, right])
    return _combine(OPERATORS[type(operation)](left.value, right.value), [left, right])


def _all_of(parts: list[Value]) -> Value:
    for part in parts:
        if not part.unknowns and not part.value:
            return part._replace(value=False)
    return _combine(True, parts)


def _any_of(parts: list[Value]) -> Value:
    for part in parts:
        if not part.unknowns and part.value:
            return part._replace(value=True)
    undecided = [part for part in parts if part.unknowns]
    return _combine(False, undecided or parts)


def _combine(value: object, parts: list[Value]) -> Value:
    facts = dict.fromkeys(fact for part in parts for fact in part.facts)
    unknowns = dict.fromkeys(unknown for part in parts for unknown in part.unknowns)
    return Value(value, tuple(facts), tuple(unknowns))


def _unknown(what: str) -> Value:
    return Value(None, unknowns=(what,))
