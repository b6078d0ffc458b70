"""One command of a script: a builtin, a function, another shell, or a trainer's launch."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

from .. import flags
from ..candidates import ANY_MARK, MARK, MAYBE, MORE_FLAGS, UNKNOWN
from .variables import ARGUMENTS, LARGEST
from .words import Piece, get_text

if TYPE_CHECKING:
    from tree_sitter import Node

    from .statements import Walk

_NO_LAUNCH = """
: cat chmod cp date echo exit false grep hash hostname kill ln ls mkdir mv printf pwd rm sed sleep
tee touch true type ulimit umask
"""
NO_LAUNCH = _NO_LAUNCH.split()
# Even after code that we have not read, we take these for the programs and not for functions.
_PROGRAMS = "bash env export mpirun nvidia-smi pip python python3 ray srun torchrun uv"
PROGRAMS = _PROGRAMS.split()
# A cluster's profile defines these as functions, which set variables in the script's own shell.
USUAL_FUNCTIONS = ("conda", "mamba", "micromamba", "ml", "module", "spack", "workon")
RUNS_THE_REST = ("builtin", "command", "exec", "time")
# After those the parser takes an option, or the start of a whole statement, for a plain word.
NO_PROGRAM = re.compile(r"-(?![vV]$).*|[{!]|\[\[|case|for|function|if|select|until|while")
KEEPS_ITS_ENVIRONMENT = (":", "break", "continue", "return", "set", "shift", "trap")  # as sh does
SETS_WHAT_IT_NAMES = ("getopts", "mapfile", "read", "readarray", "wait")
_CHANGES_THE_SHELL = """
alias coproc declare enable export local readonly shopt typeset unset
"""
CHANGES_THE_SHELL = _CHANGES_THE_SHELL.split()
BEFORE_A_COMMAND = re.compile(r"-[a-z]*c|--(wrap|command)")
RUNS_ITS_INPUT = re.compile(r"(.*/)?(sbatch|bash|sh)")
UNREAD = "Line {} runs code that was not read, so the variables that were set before are not known."


def run(walk: Walk, command: Node, redirects: list[Node]) -> None:
    assignments = [each for each in command.named_children if each.type == "variable_assignment"]
    parts = [each for each in command.children if each not in (*assignments, *redirects)]
    for redirect in [*redirects, *command.named_children]:  # whose target can be followed by words
        parts += redirect.children_by_field_name("destination")[1:]
        parts += redirect.children_by_field_name("argument") if "heredoc" in redirect.type else []
    words = walk.words.split(each for each in parts if not each.type.endswith("redirect"))
    environment = {get_text(each.named_children[0]): walk.evaluate(each) for each in assignments}
    words, may_be_a_function = _skip_prefixes(walk, words)
    place = tuple(caller.start_byte for caller in walk.callers)
    for earlier in list(walk.launches) if walk.is_strict else ():
        if earlier[: len(place)] == place:  # from a loop's turn in which more was known
            del walk.launches[earlier]

    texts = [word.text for word in words]
    functions = walk.functions if may_be_a_function else {}
    if not texts or texts[0] in (*functions, "source", ".", "eval"):
        walk.variables.values.update(environment)
        _run_own_code(walk, texts)
        walk.variables.forget(environment)
    elif _run_builtin(walk, texts):
        walk.variables.forget(environment if texts[0] in KEEPS_ITS_ENVIRONMENT else [])
    elif not texts[0].startswith("--"):
        settings = [f"{name}={' '.join(value)}" for name, value in environment.items()]
        _run_program(walk, [*map(Piece, settings), *words], redirects, environment)
        is_plain = texts[0] in PROGRAMS or "/" in texts[0] or flags.find_script(texts) > 0
        is_unread = MARK in texts[0] or texts[0] in USUAL_FUNCTIONS or walk.has_unread_code
        if is_unread and not is_plain:
            _pass_unread_code(walk)


def _skip_prefixes(walk: Walk, words: list[Piece]) -> tuple[list[Piece], bool]:
    """The words after `time`, `command` and the like, and whether they can call a function."""
    may_be_a_function = True
    while words and words[0].text in RUNS_THE_REST and words[0].text not in walk.functions:
        prefix, words = words[0].text, words[1:]
        may_be_a_function &= prefix == "time"
        following = words[0].text if words else ""
        if NO_PROGRAM.fullmatch(following):
            walk.variables.lose_track()
        elif prefix == "time" and "=" in following:
            walk.words.forget_what_is_set(" ".join(word.text for word in words))
    return words, may_be_a_function


def _run_own_code(walk: Walk, words: list[str]) -> None:
    program, *arguments = words or [""]
    if program in walk.functions:
        walk.call(program, tuple(arguments))
    elif program == "eval":
        text = " ".join(arguments)
        begins_unknown = re.search(rf"(^|[;&\n])\s*\w*{re.escape(MARK)}", text)
        is_launch = flags.HOLDS_FLAGS.search(text) and flags.find_script(text.split()) > 0
        if not _run_text(walk, text) or (begins_unknown and not is_launch):
            _pass_unread_code(walk)
            walk.variables.forget_all()
    elif arguments:
        _source(walk, arguments[0], tuple(arguments[1:]))


def _run_text(walk: Walk, text: str) -> bool:
    """What is unknown in it goes through the parser as a variable that has that mark."""

    def name_mark(match: re.Match[str]) -> str:
        name = f"mark_{match[0].encode().hex()}"
        walk.variables.values[name] = (match[0],)
        return f"${{{name}}}"

    return walk.run_text(ANY_MARK.sub(name_mark, text))


def _source(walk: Walk, name: str, arguments: tuple[str, ...]) -> None:
    file, outside = walk.words.folder / name, walk.words.folder
    is_read = False
    if name.endswith((".sh", ".bash", ".env")) and _is_small_file(file):
        walk.words.folder = file.parent
        if arguments:
            walk.variables.assign(ARGUMENTS, arguments)
        with walk.returning():
            is_read = walk.run_text(file.read_text("utf-8-sig", "replace"))
        walk.variables.forget([ARGUMENTS] if arguments else [])
        walk.words.folder = outside
    if is_read:
        walk.remarks[f"Line {_find_line(walk)} sources a file, which was read too."] = None
    if not is_read or (walk.has_left_its_folder and not Path(name).is_absolute()):
        _pass_unread_code(walk)


def _is_small_file(file: Path) -> bool:
    try:
        return file.is_file() and file.stat().st_size <= LARGEST
    except OSError:  # such as a name that is too long
        return False


def _pass_unread_code(walk: Walk) -> None:
    """Most such code only sets up an environment, so what is likely stays as it is."""
    if walk.is_strict:
        walk.variables.forget_all()
        if not walk.has_unread_code:
            walk.remarks[UNREAD.format(_find_line(walk))] = None
    walk.has_unread_code = True


def _find_line(walk: Walk) -> int:
    return int(walk.callers[0].start_point[0]) + 1


def _run_builtin(walk: Walk, words: list[str]) -> bool:
    """Whether it is one, or a program that launches nothing."""
    program, *arguments = words
    text, variables = " ".join(arguments), walk.variables
    if program in ("return", "break", "continue"):
        ends = walk.early_ends if program == "return" or arguments else walk.turn_ends
        ends.append(dict(variables.values))
    elif program == "shift":
        count, given = (
            int(text or 1) if re.fullmatch(r"\d{0,3}", text) else None,
            variables.get("@"),
        )
        if count is None or not walk.words.is_countable(given[:count]):
            variables.forget([ARGUMENTS])
        elif count <= len(given):
            variables.assign(ARGUMENTS, given[count:])
    elif program == "set":
        if arguments[:1] == ["--"]:
            variables.assign(ARGUMENTS, tuple(arguments[1:]))
        elif re.search(r"(^| )-[a-zA-Z]*k|keyword", text):  # any NAME=value is then an assignment
            variables.lose_track()
        elif not re.fullmatch(r"( ?[-+][aefuvxE]*(o (pipefail|errexit|nounset|xtrace))?)*", text):
            variables.forget([ARGUMENTS])
    elif program == "let":
        walk.words.forget_what_arithmetic_sets(text)
        variables.forget(list(variables.values) if text.startswith(MARK) else [])
    elif program in SETS_WHAT_IT_NAMES or (program == "printf" and text.startswith("-v")):
        named = re.findall(r"(?:(?<=-[vap])|\b)(?=([A-Za-z_]\w*))", text)
        for name in [*named, "REPLY", "MAPFILE", "OPTARG"]:
            variables.assign(name, (text,) if "--" in text else variables.get(name))
            variables.forget([name])
        targets = " ".join(arguments[:2]) if program == "printf" else text
        variables.forget(list(variables.values) if MARK in targets and program != "wait" else [])
    elif program in ("cd", "pushd", "popd"):
        walk.has_left_its_folder |= text != str(walk.words.folder)
    elif program == "trap":
        if not all(each in ("EXIT", "0") for each in arguments[1:]):
            variables.lose_track()
    elif program in CHANGES_THE_SHELL:  # the parser has other nodes for plain declarations
        variables.lose_track()
    elif program in ("test", "["):
        walk.words.forget_what_is_set(" ".join(re.findall(r"\w\[.*", text)))  # in an index
    else:
        return program in NO_LAUNCH
    return True


def declare(walk: Walk, node: Node) -> None:
    keyword, variables = get_text(node.children[0]), walk.variables
    given: list[tuple[str, tuple[str, ...] | None]] = []
    options = ""
    for part in node.named_children:  # all are expanded before any is assigned
        if part.type == "variable_assignment":
            given.append((get_text(part.named_children[0]).partition("[")[0], walk.evaluate(part)))
            continue
        for word in walk.words.split([part]):
            if match := re.fullmatch(r"([A-Za-z_]\w*)(?:=(.*))?", word.text, re.DOTALL):
                is_array = (match[2] or "").startswith("(")
                text = MORE_FLAGS if is_array else match[2]
                given.append((match[1], None if text is None else (text,)))
            elif re.fullmatch(r"[-+][A-Za-z-]+", word.text):
                options += word.text[1:]
            else:
                variables.forget_all()

    is_local = walk.depth and keyword in ("local", "declare", "typeset") and "g" not in options
    for name, value in given:
        if "f" in options or (keyword == "unset" and name in walk.functions):
            if keyword == "unset":
                variables.lose_track()
                walk.has_unread_code = True
            continue
        if set(options) - set("arvxp-") and (keyword, options) != ("export", "n"):
            # Numbers, references, other letter cases, or a global that a local one may hide.
            variables.special.update([name] if walk.is_strict or options != "g" else [])
        if keyword == "unset" and not walk.depth:
            value = ()
        elif keyword == "unset" or (keyword == "local" and not walk.depth):
            variables.forget([name])
            continue
        if is_local and walk.make_local(name) and value is None:
            value = ()
        if value is not None:
            variables.assign(name, value)
        if keyword == "readonly" or "r" in options:
            variables.special.add(name)


def _run_program(
    walk: Walk, words: list[Piece], redirects: list[Node], environment: dict[str, tuple[str, ...]]
) -> None:
    own_words: list[str] = []
    for previous, word in zip(["", *(word.text for word in words)], words):
        option, _, rest = word.text.partition("=")
        previous, text = (
            (option, rest) if BEFORE_A_COMMAND.fullmatch(option) else (previous, word.text)
        )
        has_a_script = flags.find_script(text.split()) > 0 and flags.HOLDS_FLAGS.search(text)
        is_a_command = BEFORE_A_COMMAND.fullmatch(previous) and re.search(r"[\s$]", text)
        if is_a_command or (has_a_script and flags.find_script(own_words) == 0):
            _run_another_shell(walk, text, environment)
            own_words.append(MORE_FLAGS)
        elif word.is_quoted and re.match(r"--[\w-]+\s", word.text):  # one word, by mistake or not
            own_words += [MORE_FLAGS] if walk.is_strict else word.text.split()
        elif MAYBE.fullmatch(word.text.strip()):
            own_words.append(word.text.strip())
        elif word.is_quoted:
            own_words.append(MAYBE.sub(UNKNOWN, word.text).replace(MORE_FLAGS, UNKNOWN).lstrip())
        else:
            own_words.append(word.text)

    if any(RUNS_ITS_INPUT.fullmatch(word) for word in own_words):
        for redirect in (each for each in redirects if each.type == "heredoc_redirect"):
            _run_another_shell(walk, walk.words.expand_here_document(redirect), environment)
    _launch(walk, own_words)


def _run_another_shell(walk: Walk, text: str, environment: dict[str, tuple[str, ...]]) -> None:
    """We do not follow which variables are exported to it."""
    with walk.apart():
        walk.variables.forget(list(walk.variables.values) if walk.is_strict else [ARGUMENTS])
        walk.variables.values.update(environment)
        if not _run_text(walk, text) and not walk.is_strict:
            _launch(walk, [word.strip("'\";") for word in text.split()])


def _launch(walk: Walk, words: list[str]) -> None:
    job = flags.read(words, is_strict=walk.is_strict)
    if not flags.has_settings(job):
        return
    options = " ".join(words[: flags.find_script(words)])
    starts_each_rank = re.search(r"(^| )srun( \S+)* \S*python[\d.]*( -u)?$", options)
    if starts_each_rank and not re.search(r" (-[nN]|--n(odes|tasks))|torchrun", options):
        job.texts.setdefault("world_size", walk.variables.get("SLURM_NTASKS")[0])
    job.place = f"line {_find_line(walk)}"
    walk.launches[tuple(caller.start_byte for caller in walk.callers)] = job
