"""The command line of `mcore-fixes`. Each subcommand sets `run` to the function that does it."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import NoReturn, Sequence

from .. import projects
from ..audit import DEPENDS, EXPOSED
from ..engine import registry, settings
from ..fix import Fix
from ..recipe.trainers import TRAINERS
from ..version import __version__
from . import audit, check, patch, report, require, status, verify
from .output import make_safe

LONGEST_DEADLINE = 24 * 60 * 60  # seconds


class Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(make_safe(message, sys.stderr))


def parse(words: Sequence[str]) -> Namespace:
    own_words = list(words)
    flags_of_the_job = []
    if own_words[:1] == ["audit"] and "--" in own_words:  # argparse would take them for a path
        separator = own_words.index("--")
        flags_of_the_job = own_words[separator + 1 :]
        own_words = own_words[:separator]
    return _build_parser().parse_args(own_words, Namespace(flags=flags_of_the_job))


def _build_parser() -> ArgumentParser:
    parser = Parser(
        prog="mcore-fixes", description="Fixes for released Megatron-Core, NeMo and PyTorch."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _set_up_audit(commands.add_parser("audit", help="say which bugs a run's settings expose it to"))
    _set_up_check(commands.add_parser("check", help="look for bugs in a recorded run"))
    _set_up_report(commands.add_parser("report", help="say which fixes fired in a job"))
    _set_up_status(commands.add_parser("status", help="show each fix's state"))
    _set_up_verify(commands.add_parser("verify", help="run each bug without its fix and with it"))
    _set_up_patch(commands.add_parser("patch", help="work with the source patches"))
    return parser


def _set_up_audit(command: ArgumentParser) -> None:
    command.usage = (
        "%(prog)s [--release X.Y] [--transformer-engine X.Y] [--trainer NAME] "
        "[--fail-on VERDICT] [--json] [FILE_OR_FOLDER [MODEL]] [-- FLAG ...]"
    )
    _add_json(command)
    command.add_argument(
        "path",
        nargs="?",
        type=Path,
        metavar="FILE_OR_FOLDER",
        help="a log, a checkpoint, a config or a launch script; - is standard input",
    )
    command.add_argument(
        "model",
        nargs="?",
        type=Path,
        metavar="MODEL",
        help="the Hugging Face config.json from which the trainer takes the model, or its folder",
    )
    command.add_argument(
        "--release",
        type=release,
        metavar="X.Y",
        help="the run's megatron-core, unless its log names it (default: installed)",
    )
    command.add_argument(
        "--transformer-engine",
        type=release,
        metavar="X.Y",
        help="the run's Transformer Engine (default: installed)",
    )
    command.add_argument("--trainer", choices=TRAINERS, help="whose names and defaults apply")
    command.add_argument(
        "--fail-on",
        choices=[EXPOSED, DEPENDS],
        default=EXPOSED,
        help="the mildest verdict that makes the exit status 1 (default: %(default)s)",
    )
    command.set_defaults(run=audit.run)


def _set_up_check(command: ArgumentParser) -> None:
    _add_json(command)
    command.add_argument("folder", type=Path, metavar="RUN", help=f"the job's {settings.RECORD}")
    references = command.add_mutually_exclusive_group()
    references.add_argument(
        "--against",
        type=Path,
        metavar="REFERENCE",
        help="a record of the same steps in another layout or release, or with other fixes",
    )
    references.add_argument(
        "--against-hf",
        metavar="MODEL",
        help="the name or the folder of the Hugging Face model that the run was converted from; "
        f"the job needs {settings.RECORD_ACTIVATIONS}=1",
    )
    command.add_argument(
        "--trust-remote-code", action="store_true", help="let that model's own code run"
    )
    command.set_defaults(run=check.run)


def _set_up_report(command: ArgumentParser) -> None:
    _add_json(command)
    command.add_argument("folder", type=Path, metavar="DIR", help=f"the job's {settings.REPORT}")
    command.set_defaults(run=report.run)


def _set_up_status(command: ArgumentParser) -> None:
    _add_json(command)
    _add_require(command)
    command.set_defaults(run=status.run)


def _set_up_verify(command: ArgumentParser) -> None:
    _add_fix_ids(command)
    _add_json(command)
    _add_require(command)
    command.add_argument(
        "--deadline",
        type=seconds,
        metavar="SECONDS",
        help="when a run counts as hung (default: 30 on gloo, 120 on NCCL)",
    )
    command.add_argument(
        "--backend",
        choices=["nccl", "gloo"],
        help="default: nccl if each rank can have a GPU of its own",
    )
    command.add_argument("--verbose", action="store_true", help="show the ranks' own output")
    command.set_defaults(run=verify.run)


def _set_up_patch(command: ArgumentParser) -> None:
    actions = command.add_subparsers(required=True, metavar="ACTION")

    action = actions.add_parser("list", help="show each patch's state")
    _add_tree(action)
    _add_json(action)
    action.set_defaults(run=patch.run_list)

    action = actions.add_parser("apply", help="apply patches, all or none")
    _add_tree(action)
    action.add_argument("--dry-run", action="store_true", help="check, and change nothing")
    action.add_argument(
        "--skip", type=fix_id, action="append", default=[], metavar="ID", help="may be repeated"
    )
    action.set_defaults(run=patch.run_change, reverse=False)

    action = actions.add_parser("revert", help="take patches out again")
    _add_tree(action)
    action.set_defaults(run=patch.run_change, reverse=True, dry_run=False, skip=[])

    action = actions.add_parser("export", help="stage a fix as an upstream pull request")
    action.add_argument("fix", type=fix_id, metavar="ID")
    action.add_argument("--output", type=Path, required=True, metavar="DIR")
    variant = action.add_mutually_exclusive_group()
    variant.add_argument(
        "--release", type=release, metavar="X.Y", help="default: the newest that has a patch"
    )
    variant.add_argument(
        "--target", type=Path, metavar="CHECKOUT", help="take the variant that fits this checkout"
    )
    action.set_defaults(run=patch.run_export)


def _add_json(command: ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print JSON instead of a table")


def _add_fix_ids(command: ArgumentParser) -> None:
    command.add_argument("fixes", nargs="*", type=fix_id, metavar="ID", help="default: every fix")


def _add_require(command: ArgumentParser) -> None:
    command.add_argument(
        "--require",
        type=require.parse_names,
        action="extend",
        default=[],
        metavar="NAME,...",
        help="fail without these fixes, or these projects with their fixes; `all` is every fix",
    )


def _add_tree(command: ArgumentParser) -> None:
    _add_fix_ids(command)
    command.add_argument(
        "--target",
        type=Path,
        metavar="DIR",
        help="a source checkout or a site-packages folder (default: the installed packages)",
    )


# argparse's messages name these functions, as in "invalid release value".


def fix_id(typed: str) -> Fix:
    fix = registry.fixes().get(settings.normalize_id(typed))
    if fix is None:
        raise ArgumentTypeError(settings.describe_unknown_id(typed, registry.fixes()))
    return fix


def seconds(typed: str) -> float:
    if not 0 < float(typed) <= LONGEST_DEADLINE:
        raise ArgumentTypeError("give a number of seconds above 0 and up to a day")
    return float(typed)


def release(typed: str) -> str:
    return str(projects.parse(typed))
