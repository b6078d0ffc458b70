"""A command line: flags, Hydra's overrides, and the launcher's words before them."""

from __future__ import annotations

import re
import shlex
from typing import Iterator, Sequence

from .aliases import NOT_UNDERSTOOD, name_of, translate
from .candidates import MAYBE, MORE_FLAGS, UNKNOWN, Candidates, Form
from .settings import DEFAULTS, FORMS, KNOWN, Choices, Unreadable, parse_bool

FLAG = re.compile(r"--([A-Za-z][\w.-]*)(?:=(.*)|[;&|>)\\].*)?", re.DOTALL)
OVERRIDE = re.compile(r"\+*([a-z_][\w.]*|NPROC_PER_NODE|NNODES)=(.*)", re.DOTALL)
HOLDS_FLAGS = re.compile(r"(^|\s)(--[A-Za-z]|\+*[a-z_]+\.[\w.]+=)")
COMMENT = re.compile(r"(^|\s)#.*")
VARIABLE_OR_DASH = re.compile(r"\$[{\w]|[\u2010-\u2015]")  # a dash as word processors set it
SHELL_SCRIPT = re.compile(r"\S+\.(sh|sbatch|slurm|sub|bash)\b")
LISTS = ("moe_aux_loss_coeff", "moe_router_load_balancing_type", "recompute_modules", "spec")
PATHS = ("load", "save", "nccl_communicator_config_path")
# These take more settings from another file.
ELSEWHERE = ("use_checkpoint_args", "yaml_cfg", "config", "config_name", "custom_config_path")
STOCK_CONFIG = "ppo_megatron_trainer"  # verl's, whose values are its profile's defaults


def read_typed(typed: Sequence[str]) -> Candidates:
    """Flags that a person gave, in which a mistake is an error."""
    words = []
    for each in typed:
        if each.startswith("#") and not re.search(r"\s", each):
            raise Unreadable(
                "the end of a comment is lost among separate words. Remove the comments, or pass "
                "the flags as a file."
            )
        words += _split(each) if re.search(r"\s", each) and HOLDS_FLAGS.search(each) else [each]
    for word in words:
        if VARIABLE_OR_DASH.match(word):
            raise Unreadable(
                f"{word} is no flag or value. Expand variables, and type `--` plainly."
            )
    for key, values in _group(words):
        _check_value(key, values)
    found = read(words)
    if not has_settings(found):
        raise Unreadable(f"none of these flags is one of Megatron-LM's that matter here. {FORMS}")
    return found


def _split(text: str) -> list[str]:
    try:
        return shlex.split(COMMENT.sub("", text).replace("\\\n", " "))
    except ValueError as error:
        raise Unreadable(f"the flags cannot be split: {error}") from error


def _check_value(key: str, values: list[str]) -> None:
    if key not in (*DEFAULTS, "micro_batch_size") or isinstance(KNOWN[key].parse, Choices):
        return  # a fork may have choices of its own
    flag = f"--{key.replace('_', '-')}"
    if not values and KNOWN[key].parse is not parse_bool and key not in LISTS:
        raise Unreadable(f"{flag}: expected one argument. Give the flags as the job got them.")
    if values and NOT_UNDERSTOOD in translate(key, values[0]).values():
        raise Unreadable(f"{flag} cannot be {values[0]!r}")


def has_settings(candidates: Candidates) -> bool:
    """Whether it is a trainer's command, and not that of a launcher or some other program."""
    names = {name_of(key) for key in candidates.texts} & DEFAULTS.keys()
    return bool(names - {"load", "save", "spec"})


def _group(words: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Each flag or override with the words after it. The command comes first, with no key."""
    key = ""
    values: list[str] = []
    for word in words:
        if match := FLAG.fullmatch(word) or OVERRIDE.fullmatch(word):
            yield key, values
            key = match[1].replace("-", "_").lower()
            values = [] if match[2] is None else [match[2]]
        else:
            values.append(word)
    yield key, values


def read(words: Sequence[str]) -> Candidates:
    texts: dict[str, str] = {}
    unclear_flags = (w for w in words if "--" in w and UNKNOWN in w and not FLAG.fullmatch(w))
    is_partial = any(MORE_FLAGS in word for word in words) or any(unclear_flags)
    for key, values in _group(words):
        name = name_of(key)
        is_switch = name is not None and KNOWN[name].parse is parse_bool
        # A variable may hold flags, unless it stands where the flag before it needs a value.
        is_partial |= bool(key) and UNKNOWN in (values if is_switch else values[1:])
        if key:
            texts.pop(key, None)  # the last one wins, also over its aliases
            texts[key] = _join_values(name, values)
    text = " ".join(words)
    is_partial |= any(STOCK_CONFIG not in texts[key] for key in ELSEWHERE if key in texts)
    is_partial |= bool(re.search(r"\bmegatron \w+ \S+\.(ya?ml|json)\b", text))
    if "nproc_per_node" in texts and re.search(r"torchrun|torch\.distributed\.", text):
        texts.setdefault("nnodes", UNKNOWN if is_partial else "1")

    # A wrapper script adds flags of its own, and trainers that spell ours otherwise are others.
    is_for_a_wrapper = SHELL_SCRIPT.search(text) and not re.search(r"\.py\b|\bmegatron ", text)
    flags = [match[1] for match in map(FLAG.fullmatch, words) if match]
    has_underscores = any("_" in flag and flag in DEFAULTS for flag in flags)
    is_whole_list = FLAG.fullmatch(words[0]) or "num_layers" in texts
    is_megatrons = is_whole_list and not has_underscores and not is_for_a_wrapper
    form = Form.FLAGS if is_megatrons else Form.COMMAND
    return Candidates(form, texts, clues=text, is_partial=is_partial or bool(is_for_a_wrapper))


def _join_values(name: str | None, values: list[str]) -> str:
    values = [value for value in values if value != MORE_FLAGS]
    if not values:
        return "true" if name is None or KNOWN[name].parse is parse_bool else UNKNOWN
    if name in PATHS and values[0] != MAYBE:
        return values[0].replace(UNKNOWN, "...")  # whatever it is, it is given
    return " ".join(values) if name in LISTS else values[0]
