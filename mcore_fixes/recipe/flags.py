"""Megatron-LM's command line."""

from __future__ import annotations

import argparse
import math
import re
import shlex
from typing import Any, NoReturn, Sequence

from .settings import (
    DEFAULTS,
    FORMS,
    KNOWN,
    Choices,
    Settings,
    Unreadable,
    add_derived,
    parse_bool,
    parse_size,
)

VIRTUAL = "virtual_pipeline_model_parallel_size"
LISTS = ("moe_aux_loss_coeff", "moe_router_load_balancing_type", "high_priority_stream_groups")
SEVERAL_WORDS = re.compile(r"\s*--\S+\s")
VARIABLE_OR_DASH = re.compile(r"\$[{\w]|[\u2010-\u2015]")  # a dash as word processors set it


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Unreadable(f"{message}. Give the flags as the job got them.")


def _parser() -> _Parser:
    parser = _Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name, setting in KNOWN.items():
        options: dict[str, Any] = {"nargs": "*"} if name in LISTS else {}
        if setting.parse is parse_bool:  # some forks write --bf16 true
            options = {"nargs": "?", "const": "true"}
        parser.add_argument("--" + name.replace("_", "-"), dest=name, **options)
        if setting.negated_by:
            parser.add_argument(setting.negated_by, dest=name, action="store_const", const="false")
    parser.add_argument(
        "--recompute-activations",
        dest="recompute_granularity",
        action="store_const",
        const="selective",
    )
    parser.add_argument("--num-virtual-stages-per-pipeline-rank", dest=VIRTUAL)
    parser.add_argument(
        "--num-layers-per-virtual-pipeline-stage", dest="layers_per_chunk", type=parse_size
    )
    parser.add_argument("--num-layers", type=parse_size)
    parser.add_argument("--pipeline-model-parallel-layout", "--hybrid-layer-pattern", dest="layout")
    parser.add_argument("--use-checkpoint-args", dest="elsewhere", action="store_true")
    parser.add_argument("--yaml-cfg", dest="elsewhere")
    return parser


def read(typed: Sequence[str]) -> Settings:
    words = _split(typed)
    flags, _ = _parser().parse_known_args([_spell_with_hyphens(word) for word in words])
    given = vars(flags)
    if not given:
        raise Unreadable(f"none of these flags is one of Megatron-LM's that matter here. {FORMS}")

    has_usual_defaults = not given.get("elsewhere") and not any(map(_has_underscores, words))
    found = dict(DEFAULTS) if has_usual_defaults else {}
    for name in sorted(given.keys() & KNOWN.keys()):
        text = " ".join(given[name]) if name in LISTS else given[name]
        try:
            found[name] = KNOWN[name].parse(text)
        except ValueError as error:
            if not isinstance(KNOWN[name].parse, Choices):
                raise Unreadable(f"--{name.replace('_', '-')} cannot be {text!r}") from error
            found.pop(name, None)  # a fork's own choice
    if "layers_per_chunk" in given:
        layers = given["layers_per_chunk"] * found.get("pipeline_model_parallel_size", 1)
        found[VIRTUAL] = math.ceil(given["num_layers"] / layers) if "num_layers" in given else 2
    elif "layout" in given:
        found.pop(VIRTUAL, None)
    return add_derived(found)


def _split(typed: Sequence[str]) -> list[str]:
    """A shell may have passed several flags as one word."""
    words = []
    for each in typed:
        try:
            words += shlex.split(each) if SEVERAL_WORDS.match(each) else [each]
        except ValueError as error:
            raise Unreadable(f"the flags cannot be split: {error}") from error
    for word in words:
        if VARIABLE_OR_DASH.match(word):
            raise Unreadable(
                f"{word} is no flag or value. Expand variables, and type `--` plainly."
            )
    return words


def _spell_with_hyphens(word: str) -> str:
    if not word.startswith("--"):
        return word
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value


def _has_underscores(word: str) -> bool:
    """Trainers that spell the flags so, such as ms-swift, have other defaults."""
    flag, _, _ = word.partition("=")
    return "_" in flag and flag[len("--") :] in KNOWN
