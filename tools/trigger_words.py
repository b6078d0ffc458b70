"""A fix's triggers in words, for the catalogue."""

from __future__ import annotations

import ast

from mcore_fixes.fix import When
from mcore_fixes.recipe.settings import KNOWN

SIZES = {
    "tensor_model_parallel_size": "TP",
    "pipeline_model_parallel_size": "PP",
    "context_parallel_size": "CP",
    "data_parallel_size": "DP",
    "expert_model_parallel_size": "EP",
    "expert_tensor_parallel_size": "expert TP",
    "micro_batch_size": "a microbatch size",
}
# The settings that Megatron-LM has no flag of that name for.
WITHOUT_FLAG = {
    "batch_p2p_comm": "batched pipeline messages (`batch_p2p_comm`)",
    "gated_delta_net": "GatedDeltaNet layers",
    "mamba": "Mamba layers",
    "megatron_bridge": "Megatron-Bridge's converter",
    "peft": "an adapter",
    "nemo_1": "NeMo 1",
    "variable_seq_lengths": "`variable_seq_lengths`",
    "virtual_pipeline_model_parallel_size": "the interleaved schedule",
}
COMPARISONS = {ast.Gt: "above", ast.Eq: "equal to", ast.NotEq: "other than"}


def describe_trigger(trigger: When) -> str:
    parts = [describe_settings(trigger.settings)] if trigger.settings else []
    if trigger.releases:
        parts.append(f"on megatron-core {trigger.releases}")
    if trigger.transformer_engine:
        parts.append(f"on Transformer Engine {trigger.transformer_engine}")
    if trigger.only_if:
        parts.append(f"only if {trigger.only_if}")
    return ", ".join(parts)


def describe_settings(expression: str) -> str:
    return "with " + _describe(ast.parse(expression, mode="eval").body)


def _describe(node: ast.expr, is_nested: bool = False) -> str:
    if isinstance(node, ast.BoolOp):
        *leading, last = (_describe(each, is_nested=True) for each in node.values)
        words = f"{', '.join(leading)} {'or' if isinstance(node.op, ast.Or) else 'and'} {last}"
        return f"({words})" if is_nested else words
    if isinstance(node, ast.UnaryOp):
        return _describe_absence(node.operand)
    if isinstance(node, ast.BinOp):
        return f"{_describe(node.left)} \N{MULTIPLICATION SIGN} {_describe(node.right)}"
    if isinstance(node, ast.Compare):
        return _describe_comparison(node)
    if isinstance(node, ast.Name):
        if KNOWN[node.id].negated_by:
            return f"no `{KNOWN[node.id].negated_by}`"
        return SIZES.get(node.id) or WITHOUT_FLAG.get(node.id) or f"`{_flag(node.id)}`"
    return str(ast.literal_eval(node))


def _describe_absence(node: ast.expr) -> str:
    if isinstance(node, ast.BoolOp):
        return "none of " + _describe(node)
    if isinstance(node, ast.Name) and KNOWN[node.id].negated_by:
        return f"`{KNOWN[node.id].negated_by}`"
    return "no " + _describe(node)


def _describe_comparison(node: ast.Compare) -> str:
    left, [comparison], [right] = node.left, node.ops, node.comparators
    if isinstance(comparison, ast.In) and isinstance(right, ast.Name):
        return f"a `{_flag(right.id)}` that names `{_describe(left)}`"
    if isinstance(left, ast.Name) and left.id not in SIZES:
        negation = "no " if isinstance(comparison, ast.NotEq) else ""
        return f"{negation}`{_flag(left.id)} {_describe(right)}`"
    return f"{_describe(left)} {COMPARISONS[type(comparison)]} {_describe(right)}"


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
