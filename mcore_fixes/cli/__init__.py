"""The `mcore-fixes` command: its arguments, and how it ends."""

from __future__ import annotations

import argparse
import signal
import sys
from pathlib import Path
from typing import Sequence

from ..bundle import PatchError
from ..engine import registry, reports, settings
from ..fix import Fix
from ..version import __version__
from . import audit, patch, report, require, status, verify


def main(argv: Sequence[str] | None = None) -> int:
    own = list(sys.argv[1:] if argv is None else argv)
    # All after `--` is the audited job's, which argparse would take for a path.
    end = own.index("--") if own[:1] == ["audit"] and "--" in own else len(own)
    arguments = _parser().parse_args(own[:end], argparse.Namespace(flags=own[end + 1 :]))
    reports.stop()
    for number in (signal.SIGTERM, signal.SIGHUP):  # unwind, so that nothing is left behind
        signal.signal(number, lambda received, frame: sys.exit(128 + received))
    try:
        return int(arguments.run(arguments))
    except (PatchError, OSError) as error:
        print(f"mcore-fixes: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _fix(typed: str) -> Fix:
    fix = registry.fixes().get(settings.normalize_id(typed))
    if fix is None:
        raise argparse.ArgumentTypeError(settings.describe_unknown_id(typed, registry.fixes()))
    return fix


def _seconds(typed: str) -> float:
    if not 0 < float(typed) <= 86400:
        raise argparse.ArgumentTypeError("give a number of seconds above 0 and up to a day")
    return float(typed)


def _release(typed: str) -> str:
    from packaging.version import Version

    return str(Version(typed))


_release.__name__ = "release"  # for argparse's message


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mcore-fixes", description="Fixes for released Megatron-Core, NeMo and PyTorch."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    as_json = argparse.ArgumentParser(add_help=False)
    as_json.add_argument("--json", action="store_true", help="print JSON instead of a table")
    ids = argparse.ArgumentParser(add_help=False)
    ids.add_argument("fixes", nargs="*", type=_fix, metavar="ID", help="default: every fix")

    gate = argparse.ArgumentParser(add_help=False)
    gate.add_argument(
        "--require",
        type=require.parse_names,
        action="extend",
        default=[],
        metavar="NAME,...",
        help="fail without these projects or fixes; `all` is Megatron and every default fix",
    )

    command = commands.add_parser(
        "audit",
        parents=[as_json],
        help="say which faults a run's settings expose it to",
        usage="%(prog)s [--release X.Y] [--transformer-engine X.Y] [--json] "
        "(FILE_OR_FOLDER | -- FLAG ...)",
    )
    command.add_argument(
        "path", nargs="?", type=Path, metavar="FILE_OR_FOLDER", help="a log, YAML or a checkpoint"
    )
    for flag, project in (
        ("release", "megatron-core"),
        ("transformer-engine", "Transformer Engine"),
    ):
        command.add_argument(
            f"--{flag}",
            type=_release,
            metavar="X.Y",
            help=f"the run's {project} (default: installed)",
        )
    command.set_defaults(run=audit.run)

    command = commands.add_parser("report", parents=[as_json], help="say what fired in a job")
    command.add_argument("folder", type=Path, metavar="DIR", help=f"the job's {settings.REPORT}")
    command.set_defaults(run=report.run)

    command = commands.add_parser("status", parents=[as_json, gate], help="show each fix's state")
    command.set_defaults(run=status.run)

    command = commands.add_parser(
        "verify", parents=[ids, as_json, gate], help="run each fault without its fix and with it"
    )
    command.add_argument(
        "--deadline",
        type=_seconds,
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

    actions = commands.add_parser("patch", help="work with the source patches").add_subparsers(
        required=True, metavar="ACTION"
    )
    tree = argparse.ArgumentParser(add_help=False, parents=[ids])
    tree.add_argument(
        "--target",
        type=Path,
        metavar="DIR",
        help="a source checkout or a site-packages folder (default: the installed packages)",
    )
    command = actions.add_parser("list", parents=[tree, as_json], help="show each patch's state")
    command.set_defaults(run=patch.list_)
    command = actions.add_parser("apply", parents=[tree], help="apply patches, all or none")
    command.add_argument("--dry-run", action="store_true", help="check, and change nothing")
    command.add_argument(
        "--skip", type=_fix, action="append", default=[], metavar="ID", help="may be repeated"
    )
    command.set_defaults(run=patch.change, reverse=False)
    command = actions.add_parser("revert", parents=[tree], help="take patches out again")
    command.set_defaults(run=patch.change, reverse=True, dry_run=False, skip=[])
    command = actions.add_parser("export", help="stage a fix as an upstream pull request")
    command.add_argument("fix", type=_fix, metavar="ID")
    command.add_argument("--output", type=Path, required=True, metavar="DIR")
    variant = command.add_mutually_exclusive_group()
    variant.add_argument(
        "--release", type=_release, metavar="X.Y", help="default: the newest that has a patch"
    )
    variant.add_argument(
        "--target", type=Path, metavar="CHECKOUT", help="take the variant that fits this checkout"
    )
    command.set_defaults(run=patch.export_)
    return parser
