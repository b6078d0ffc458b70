"""What a reader extracts from an input, before any name or default is applied."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from enum import Enum

# Marks stand in the place of what the input does not fix. No setting takes a text with "${" in it,
# and no command line holds a NUL.
MARK = "${\0"
UNKNOWN = MARK + "}"  # a value
MORE_FLAGS = MARK + "@}"  # any number of words, with any flags
MAYBE = re.compile(r"\$\{\0\?([^}]*)\}")  # a flag that may be there or not, with its values
ANY_MARK = re.compile(r"\$\{\0[^}]*\}")


def maybe(option: str) -> str:
    return option if MAYBE.fullmatch(option) else f"{MARK}?{option.partition('=')[0]}=}}"


class Form(Enum):
    ARGUMENTS = "the arguments that the job ran with"
    CONFIG = "a config"
    FLAGS = "a list of flags"
    COMMAND = "a command"


@dataclass
class Candidates:
    """Of one job."""

    form: Form
    texts: dict[str, str]  # by a flag's name with underscores, or by a dotted key
    clues: str = ""  # beside the keys, what may give the trainer away
    is_partial: bool = False  # whether other settings may come from elsewhere
    left_out: dict[str, str] = field(default_factory=dict)  # what the input means by silence
    place: str = ""  # in the input, if that holds several jobs
    versions: dict[str, str] = field(default_factory=dict)  # that the input names, by project
    plugin_line: str | None = None  # that mcore-fixes wrote at start-up
    remarks: list[str] = field(default_factory=list)
    resembles_megatron_lm: bool = False  # by its flags, though its script has another name
    likely: Candidates | None = None  # the job as it is if nothing unknown changes it
