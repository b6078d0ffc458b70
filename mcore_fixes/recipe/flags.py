"""A command line: flags, Hydra's overrides, and the launcher's words before them."""

from __future__ import annotations

import re
import shlex
from typing import Iterator, Sequence

from .aliases import NOT_UNDERSTOOD, name_of, translate
from .candidates import MARK, MAYBE, MORE_FLAGS, UNKNOWN, Candidates, Form
from .settings import DEFAULTS, FALSE, FORMS, KNOWN, TRUE, Choices, Unreadable, parse_bool

FLAG = re.compile(r"--([A-Za-z][\w.-]*)(?:=(.*)|[;&|>)\\].*)?", re.DOTALL)
OVERRIDE = re.compile(r"\+*([a-z_][\w.]*|NPROC_PER_NODE|NNODES)=(.*)", re.DOTALL)
HOLDS_FLAGS = re.compile(r"(^|\s)(--[A-Za-z]|\+*[a-z_]+\.[\w.]+=)")
QUOTED_OR_COMMENT = re.compile(
    r"""("(?:\\.|[^"\\])*"|'[^']*'|\\.)|(?:^|(?<=\s))#.*""", re.MULTILINE
)
VARIABLE_OR_DASH = re.compile(r"\$[{\w]|[\u2010-\u2015]")  # a dash as word processors set it
SHELL_SCRIPT = re.compile(r"\S+\.(sh|sbatch|slurm|sub|bash)\b")
LISTS = ("moe_aux_loss_coeff", "moe_router_load_balancing_type", "recompute_modules", "spec")
PATHS = ("load", "save", "nccl_communicator_config_path")
ABSENT = MARK + "-}"  # as the value of a flag that may not be there at all
SCRIPT = re.compile(r"\S*\.py|megatron")
# How the flags end that take a value. A test holds this to Megatron's parser.
TAKES_A_VALUE = re.compile(
    r"(^|_)(addr|alpha|backend|base|beta[12]|channels|coeff|config|dir|dropout|dtype|eps|epsilon"
    r"|factor|file|fraction|format|freq|function|granularity|groups|heads|id|impl|interval|iters"
    r"|length|level|layers|method|mins|model|name|nodes|path|percent|port|project|rate|recipe"
    r"|samples|seed|size|split|std|style|tokens|topk|type|workers|entity|gpus)$"
    r"|^(clip_grad|(min_)?lr|max_position_embeddings|normalization|weight_decay|loss_scale"
    r"|(hf|pretrained)_checkpoint|ref_load|dataset|\w*_rank)$"
)
TAKES_NONE = re.compile(
    r"(^|_)(no|use|log|disable|enable|check|overlap|account|reset|empty|freeze|detect|detach"
    r"|update_legacy|include|shared_query|normalize|create|pair|mhc)_"
)
PLACEHOLDER = re.compile(r"\{\{|\{%|\{\w*\}|<\w+>|^%\S|^@\w+@?$|^_*[A-Z]+_[A-Z_]+$")
# These take more settings from another file.
ELSEWHERE = ("use_checkpoint_args", "yaml_cfg", "config", "config_name", "custom_config_path")
STOCK_CONFIG = "ppo_megatron_trainer"  # verl's, whose values are its profile's defaults


def read_typed(typed: Sequence[str]) -> Candidates:
    """Flags that a person gave, in which a mistake is an error."""
    words: list[str] = []
    for each in typed:
        if (
            each.startswith("#")
            and not (words and takes_a_value(_get_key(words[-1])))
            and not re.search(r"\s", each)
        ):
            raise Unreadable(
                "the end of a comment is lost among separate words. Remove the comments, or pass "
                "the flags as a file."
            )
        is_a_value = bool(words) and takes_a_value(_get_key(words[-1]))
        is_several = re.search(r"\s", each) and HOLDS_FLAGS.search(each) and not is_a_value
        words += _split(each) if is_several else [each]
    for word in words:
        if VARIABLE_OR_DASH.match(word):
            raise Unreadable(
                f"{word} is no flag or value. Expand variables, and type `--` plainly."
            )
    for key, values in _group(words):
        _check_value(key, values)
    words = [re.sub(r"\$\{[^}]*\}|\$\w+", UNKNOWN, word) for word in words]
    found = read_both_ways(words)
    if not has_settings(found):
        raise Unreadable(f"none of these flags is one of Megatron-LM's that matter here. {FORMS}")
    return found


def remove_comments(text: str) -> str:
    return QUOTED_OR_COMMENT.sub(lambda match: match[1] or "", text)


def _split(text: str) -> list[str]:
    try:
        return shlex.split(remove_comments(text).replace("\\\n", " "))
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
    is_areals = "megatron:" in candidates.texts.get("actor.backend", "")
    return bool(names - {"load", "save", "spec"}) or is_areals


def is_option(word: str) -> bool:
    return bool(FLAG.fullmatch(word) or OVERRIDE.fullmatch(word) or MAYBE.fullmatch(word))


def find_script(words: Sequence[str]) -> int:
    """The position of the trainer's script, or 0. The words before it are the launcher's."""
    for position, word in enumerate(words):
        is_a_value = position and takes_a_value(_get_key(words[position - 1]))
        if SCRIPT.fullmatch(word) and not is_a_value and not is_option(word):
            return position
        if name_of(_get_key(word)) in DEFAULTS:
            break
    return 0


def _get_key(word: str) -> str:
    match = FLAG.fullmatch(word)
    return match[1].replace("-", "_").lower() if match and match[2] is None else ""


def takes_a_value(key: str) -> bool:
    if name := name_of(key):
        return KNOWN[name].parse is not parse_bool
    is_a_number = key.endswith(("interval", "level"))
    return bool(TAKES_A_VALUE.search(key)) and (is_a_number or not TAKES_NONE.search(key))


def _group(words: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Each flag or override with the words after it. The command comes first, with no key."""
    key = ""
    values: list[str] = []
    for word in words:
        if option := MAYBE.fullmatch(word):
            word = option[1] + ABSENT
        if match := FLAG.fullmatch(word) or OVERRIDE.fullmatch(word):
            yield key, values
            key = match[1].replace("-", "_").lower()
            values = [] if match[2] is None else [match[2]]
        else:
            values.append(word)
    yield key, values


def find_open_words(words: Sequence[str], is_strict: bool = True) -> list[int]:
    """The positions of the words that may stand for any flags.

    What is unknown is taken for a value only in a path, or where the flag before it needs one.
    Unless strict, a flag that we do not know is taken to need one.
    """
    found = []
    for position, word in enumerate(words):
        key = _get_key(words[position - 1]) if position else ""
        name = name_of(key)
        if MAYBE.fullmatch(word):
            continue
        if MORE_FLAGS in word or MAYBE.search(word):
            is_open = True
        elif is_option(word):
            is_open = False
        elif word.startswith("--") and MARK in word:
            is_open = True
        elif takes_a_value(key):
            is_open = False
        elif name:  # a switch
            is_open = word.lower() not in (*TRUE, *FALSE)
        elif key and not is_strict and not TAKES_NONE.search(key):
            is_open = False
        else:
            is_unknown_key = re.match(rf"[+\w.]*{re.escape(MARK)}", word)
            is_open = bool(is_unknown_key or PLACEHOLDER.search(word)) and "/" not in word
        found += [position] if is_open else []
    return found


def read_both_ways(words: Sequence[str]) -> Candidates:
    found = read(words, is_strict=True)
    found.likely = read(words, is_strict=False)
    return found


def read(words: Sequence[str], is_strict: bool) -> Candidates:
    """A later flag replaces an earlier one, so if strict we trust no value before an open word."""
    script = find_script(words)
    open_words = [position for position in find_open_words(words, is_strict) if position > script]
    if words and not script and (MORE_FLAGS in words[0] or words[0] == UNKNOWN):
        open_words.insert(0, 0)
    is_partial = bool(open_words)
    end = open_words[-1] + 1 if is_strict and open_words else 0
    launcher = dict(_group(words[:script]))
    doubted = {key for key, values in _group(words[script:end]) if _can_be_replaced(key, values)}
    if is_strict and find_open_words(words[:script]):
        doubted |= launcher.keys()
    doubted -= dict(_group(words[max(end, script) :])).keys()
    texts: dict[str, str] = {}
    for key, values in _group(words):
        if key:
            texts.pop(key, None)  # the last one wins, also over its aliases
            texts[key] = UNKNOWN if key in doubted else _join_values(key, values, is_strict)

    clues = " ".join(word for word in words if not re.search(r"\s", word))
    is_partial |= any(STOCK_CONFIG not in texts[key] for key in ELSEWHERE if key in texts)
    is_partial |= bool(re.search(r"\bmegatron \w+ \S+\.(ya?ml|json)\b", clues))
    if "nproc_per_node" in texts and re.search(r"torchrun|torch\.distributed\.", clues):
        texts.setdefault("nnodes", UNKNOWN if find_open_words(words[: script or None]) else "1")

    # A wrapper script adds flags of its own, and trainers that spell ours otherwise are others.
    is_for_a_wrapper = bool(SHELL_SCRIPT.search(clues)) and not re.search(
        r"\.py\b|\bmegatron ", clues
    )
    flags = [match[1] for match in map(FLAG.fullmatch, words) if match]
    is_others = is_for_a_wrapper or any("_" in flag and flag in DEFAULTS for flag in flags)
    is_a_list = bool(words) and FLAG.fullmatch(words[0]) and not is_others
    return Candidates(
        Form.FLAGS if is_a_list else Form.COMMAND,
        texts,
        clues,
        is_partial=is_partial or is_for_a_wrapper,
        resembles_megatron_lm="num_layers" in texts and not is_others,
    )


def _can_be_replaced(key: str, values: list[str]) -> bool:
    """Megatron's switches cannot be turned off again, but for one."""
    is_a_switch = not takes_a_value(key) and not (values and values[0].lower() in (*TRUE, *FALSE))
    return not is_a_switch or name_of(key) == "moe_grouped_gemm"


def _join_values(key: str, values: list[str], is_strict: bool) -> str:
    name = name_of(key)
    if name and not takes_a_value(key):
        # A switch of ms-swift's, or an override, has a value. After Megatron's come other flags.
        return values[0] if values and values[0] != MORE_FLAGS else "true"
    values = [value for value in values if is_strict or value != MORE_FLAGS]
    if not values:
        return UNKNOWN if name else "true"
    if name in PATHS and values[0] != ABSENT:
        return "given" if MARK in values[0] else values[0]
    return " ".join(values) if name in LISTS else values[0]
