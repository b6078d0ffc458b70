"""What a reader extracts from an input, before any name or default is applied."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum

# In place of a value that the input does not fix. No setting takes a text with "${" in it.
UNKNOWN = "${}"
MAYBE = "${?}"  # as the value of a flag that may not be there at all
MORE_FLAGS = "${@}"  # in place of a word that may hold any flags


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
    # A script's job as it is if the environment and the command line change nothing.
    unattended: Candidates | None = None
