"""What is known of a script's variables at one point of it."""

from __future__ import annotations

import itertools
import re
from typing import Dict, Iterable, Sequence, Tuple

from .. import flags
from ..candidates import MARK, MAYBE, MORE_FLAGS, UNKNOWN, maybe
from ..settings import FORMS, Unreadable

Value = Tuple[str, ...]  # an array's elements; any other variable has one
Values = Dict[str, Value]
LARGEST = 2**20  # characters, of a script and of a variable
ARGUMENTS = "@"
NAMED_LIKE_FLAGS = re.compile(r"@|EXTRA|(ARGS?|OPTS?|OPTIONS|FLAGS?|PARAMS|OVERRIDES)\b", re.I)


class Variables:
    """A strict walk assumes nothing. The other takes the script to get no argument or variable."""

    def __init__(self, is_strict: bool) -> None:
        self.is_strict = is_strict
        self.values: Values = {ARGUMENTS: (MORE_FLAGS,) if is_strict else ()}
        self.special = {"IFS"}  # to which an assignment does more, or less, than store the value
        self.is_lost = False  # whether any variable can change from now on, at any time

    def get(self, name: str) -> Value:
        value = self.values.get(name)
        return _make_unknown(name, value or ()) if value is None or self.is_lost else value

    def get_or_empty(self, name: str) -> Value:
        """For what is added to a variable, which often has not been set before."""
        return self.get(name) if self.is_strict or name in self.values else ()

    def assign(self, name: str, value: Value) -> None:
        if sum(map(len, value)) + len(value) > LARGEST:
            raise Unreadable(f"one of the script's variables grows beyond 1 MiB. {FORMS}")
        self.values[name] = value
        if name in self.special:
            self.lose_track()
            self.forget([name])

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self.values[name] = _make_unknown(name, self.values.get(name, ()))

    def forget_all(self) -> None:
        self.forget(list(self.values))

    def lose_track(self) -> None:
        self.is_lost = self.is_strict

    def merge(self, outcomes: Sequence[Values]) -> None:
        """Keep what holds for each of the ways in which the script can have come here."""
        self.values = {}
        for name in dict.fromkeys(itertools.chain(*outcomes)):
            # A name with a space is where a function keeps the value that its local one hides.
            is_open = self.is_strict or " " in name
            unset = _make_unknown(name, ()) if is_open else ()
            self.values[name] = _merge([each.get(name, unset) for each in outcomes], self.is_strict)


def _make_unknown(name: str, before: Value) -> Value:
    text = " ".join(before)
    has_flags = flags.HOLDS_FLAGS.search(text) or MORE_FLAGS in text or MAYBE.search(text)
    return (MORE_FLAGS if has_flags or NAMED_LIKE_FLAGS.search(name) else UNKNOWN,)


def _merge(values: list[Value], is_strict: bool) -> Value:
    if len(set(values)) == 1:
        return values[0]
    if max(map(len, values)) > 1:
        start, middle, end = _compare([list(value) for value in values], is_strict)
        return (*start, *middle, *end)
    start, middle, end = _compare(
        [re.findall(r"\s*\S+|\s+", "".join(each)) for each in values], is_strict
    )
    text = " ".join(middle)
    if start or end or text != UNKNOWN:
        text = f" {text} " if text else ""
    return ("".join([*start, text, *end]),)


def _compare(
    alternatives: list[list[str]], is_strict: bool
) -> tuple[list[str], list[str], list[str]]:
    """The words with which all begin, marks for those that differ, and those with which all end."""
    start = _find_common_start(alternatives)
    rests = [words[len(start) :] for words in alternatives]
    end = _find_common_start([rest[::-1] for rest in rests])[::-1]
    middles = [" ".join(rest[: len(rest) - len(end)]).split() for rest in rests]
    marks = []
    if any(words and not flags.is_option(words[0]) for words in middles):
        marks.append(UNKNOWN)
    for words in filter(None, middles):
        after_a_value = words if flags.is_option(words[0]) else words[1:]
        if MORE_FLAGS in words[0] or flags.find_open_words(after_a_value, is_strict):
            marks.append(MORE_FLAGS)
        marks += [maybe(word) for word in words if flags.is_option(word)]
    # A loop would otherwise add the same marks in each turn.
    earlier = itertools.takewhile(lambda word: word.startswith(MARK), "".join(start).split()[::-1])
    repeated = {*earlier, *itertools.takewhile(lambda word: word.startswith(MARK), start[::-1])}
    marks = [mark for mark in dict.fromkeys(marks) if mark not in repeated]
    return start, marks or ([] if repeated else [UNKNOWN]), end


def _find_common_start(alternatives: list[list[str]]) -> list[str]:
    same = itertools.takewhile(lambda words: len(set(words)) == 1, zip(*alternatives))
    return [words[0] for words in same]
