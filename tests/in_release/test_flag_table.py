"""`audit`'s flags and defaults, against the release's own parser. Wheels have one from 0.17."""

import argparse
import contextlib
import io

import pytest

from mcore_fixes import projects, recipe
from mcore_fixes.recipe import aliases
from mcore_fixes.recipe.settings import DEFAULTS, KNOWN, in_release, parse_bool

arguments = pytest.importorskip("megatron.training.arguments")
PARSER = argparse.ArgumentParser()
arguments.add_megatron_arguments(PARSER)
ACTIONS = [action for action in PARSER._actions if action.dest in KNOWN]
# validate_args sets these.
WITHOUT_FLAG = {"variable_seq_lengths", "virtual_pipeline_model_parallel_size"}


def as_audit_reads(name, value):
    return aliases.translate(name, str(value))[name] or None


def test_every_default_is_megatrons():
    assert DEFAULTS.keys() - {action.dest for action in ACTIONS} == WITHOUT_FLAG
    defaults = in_release(DEFAULTS, projects.version("megatron-core"))
    for name in DEFAULTS.keys() - WITHOUT_FLAG:
        assert as_audit_reads(name, PARSER.get_default(name)) == (defaults[name] or None), name


def test_every_flag_and_choice_is_read_as_megatron_reads_it():
    tried = 0
    for action in ACTIONS:
        is_switch = action.nargs == 0 and KNOWN[action.dest].parse is parse_bool
        values = [[]] if is_switch else [[str(each)] for each in action.choices or ["2"]]
        for words in ([flag, *value] for flag in action.option_strings for value in values):
            with contextlib.redirect_stderr(io.StringIO()):
                right = as_audit_reads(action.dest, getattr(PARSER.parse_args(words), action.dest))
            shielded = ["--tensor-model-parallel-size=2", "--position-embedding-type=rope", *words]
            [job] = recipe.read(None, shielded)
            found = job.settings[action.dest] or None
            assert str(found).strip("[]'()") == str(right).strip("[]'(),"), words
            tried += 1
    assert tried > len(DEFAULTS)
