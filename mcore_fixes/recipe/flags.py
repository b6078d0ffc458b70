"""Megatron-LM's command line."""

from __future__ import annotations

import argparse
import re
import shlex
from typing import Any, NoReturn, Sequence

from .settings import DEFAULTS, FORMS, KNOWN, Settings, Unreadable, completed, size, truth

VIRTUAL = "virtual_pipeline_model_parallel_size"
LISTS = ("moe_aux_loss_coeff", "moe_router_load_balancing_type", "high_priority_stream_groups")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Unreadable(f"{message}. Give the flags as the job got them.")


def _parser() -> _Parser:
    parser = _Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name, setting in KNOWN.items():
        options: dict[str, Any] = {"nargs": "*"} if name in LISTS else {}
        if setting.parse is truth:  # some forks write --bf16 true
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
    parser.add_argument("--num-layers-per-virtual-pipeline-stage", dest="per_chunk", type=size)
    parser.add_argument("--num-layers", type=size)
    parser.add_argument("--pipeline-model-parallel-layout", "--hybrid-layer-pattern", dest="layout")
    parser.add_argument("--use-checkpoint-args", dest="elsewhere", action="store_true")
    parser.add_argument("--yaml-cfg", dest="elsewhere")
    return parser


def read(typed: Sequence[str]) -> Settings:
    try:  # a shell may have passed several as one
        words = [w for t in typed for w in (shlex.split(t) if re.match(r"\s*--\S+\s", t) else [t])]
    except ValueError as error:
        raise Unreadable(f"the flags cannot be split: {error}") from error
    for word in words:
        if re.match(r"\$[{\w]|[\u2010-\u2015]", word):
            raise Unreadable(
                f"{word} is no flag or value. Expand variables, and type `--` plainly."
            )
    spelled = [re.sub(r"^--[^=]*", lambda flag: flag[0].replace("_", "-"), word) for word in words]
    given = vars(_parser().parse_known_args(spelled)[0])
    if not given:
        raise Unreadable(f"none of these flags is one of Megatron-LM's that matter here. {FORMS}")

    # Trainers that spell them with underscores, such as ms-swift, have other defaults.
    is_other = any(
        word.partition("=")[0][2:] in KNOWN and "_" in word.partition("=")[0] for word in words
    )
    found = {} if is_other or given.get("elsewhere") else dict(DEFAULTS)
    for name in sorted(given.keys() & KNOWN.keys()):
        text = " ".join(given[name]) if name in LISTS else given[name]
        try:
            found[name] = KNOWN[name].parse(text)
        except ValueError as error:
            if KNOWN[name].parse.__name__ != "choice":
                raise Unreadable(f"--{name.replace('_', '-')} cannot be {text!r}") from error
            found.pop(name, None)  # a fork's own choice
    if "per_chunk" in given:
        layers = given["per_chunk"] * found.get("pipeline_model_parallel_size", 1)
        found[VIRTUAL] = -(-given.get("num_layers", 2 * layers) // layers)
    elif "layout" in given:
        found.pop(VIRTUAL, None)
    return completed(found)
