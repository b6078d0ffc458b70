"""Seeded scripts of plain and odd constructs: what `audit` calls known, bash really passes."""

import os
import random
import subprocess

import pytest

from mcore_fixes import recipe
from mcore_fixes.recipe.settings import Unreadable

VALUED = ["tensor-model-parallel-size", "pipeline-model-parallel-size", "context-parallel-size"]
SWITCHES = ["sequence-parallel", "bf16", "swiglu"]
# In these, {v} and {w} are variables with a number, {n} is a number, {f} is a flag with its value
# if it has one, and {s} is another statement. S is a text of flags, and L an array of them.
PLAIN = [
    "{v}={n}",
    '{v}="${w}"',
    "export {v}={n}",
    "{v}=$(({w} * 2))",
    "{v}=${{{w}:-{n}}}",
    "{v}=${{OUTSIDE:-{n}}}",
    'S="$S {f}"',
    'S="{f} $S"',
    'S+=" {f}"',
    "L+=({f})",
    "L=(\n  {f} # not {f}\n)",
    'echo "{v}={n}" >/dev/null',
    'if [ -n "$BIG" ]; then\n{s}\nfi',
    'if [[ $BIG = 1 ]]; then\n{s}\nelif [ "${v}" -gt 2 ]; then\n{s}\nelse\n{s}\nfi',
    'case "$BIG" in\n1)\n{s}\n;;\n*)\n{s}\n;;\nesac',
    "for each in a b; do\n{s}\ndone",
    "f{i}() {{\n{s}\n}}\nf{i}",
]
ODD = [
    "(( {v} += {n} ))",
    "(( {v}++ ))",
    'let "{v} = {w} + {n}"',
    ": $(( {v} = {n} ))",
    'E="{v}={n}"; : $((E))',
    "name={v}; (( $name = {n} ))",
    "[[ $(( {v} *= 2 )) = 0 ]]",
    'export "{v}={n}"',
    "name={v}; export $name={n}",
    'declare "{v}={n}"',
    "export $(echo {v}={n})",
    'eval "{v}={n}"',
    'eval "$(echo {v}={n})"',
    'for pair in {v}={n}; do eval "$pair"; done',
    "for {v} in {n} {n}; do :; done",
    "for (( {v} = 1; {v} < {n}; {v}++ )); do :; done",
    "read {v} <<< {n}",
    "echo {n} | read {v}",
    "printf -v {v} %s {n}",
    'read -ra L <<< "{f}"',
    "mapfile -t L < <(echo --bf16)",
    'unset {v}; : "${{{v}:={n}}}"',
    "unset S",
    "L[0]=--swiglu; L=(${{L[0]}})",
    'L=("${{L[@]}}" {f})',
    'S="${{S/--bf16/}}"',
    'S="${{BIG:+{f}}} $S"',
    'S="$S $(echo {f})"',
    "name={w}; {v}=${{!name}}",
    "declare -n r{i}={v}; r{i}={n}",
    "declare -i {v}; {v}={n}+1",
    "trap '{v}={n}' DEBUG",
    "{v}={n} true",
    "{v}={n} &\nwait",
    "{v}={n} {w}={n}",
    "{v}+={n}",
    "(\n{s}\n)",
    "{{\n{s}\n}} | cat",
    "{{\n{s}\n}} > /dev/null",
    ": $(\n{s}\n)",
    '[ -n "$BIG" ] && {v}={n} || {w}={n}',
    "command eval {v}={n}",
    "set -o posix; {v}={n} :; set +o posix",
    'if [ -n "$BIG" ]; then\ng{i}() {{ {v}={n}; }}\nfi\ng{i} 2>/dev/null',
    "case x in $(({v}={n}))) ;; esac",
    "A=(a [{v}={n}]=b)",
    'A=(a); test -v "A[{v}={n}]"',
    ': "${{NOTHING:-$[{v}={n}]}}"',
    "command -p eval {v}={n}",
    "true() {{ {v}={n}; }}\ncommand true\nunset -f true",
    "time {v}={n} {w}={n}",
    "g{i}() {{ {v}={n}; }}\ntime -p g{i}",
    "time ((  {v} = {n} ))",
    "exec {{{v}}}>/dev/null",
    ": ${{NOTHING:-$(({v}={n}))}}",
    "source beside.sh",
    "source $FAR",
    "g{i}() {{\nlocal {v}={n}\n{s}\n}}\ng{i}",
    "g{i}() {{\ndeclare {v}={n}\n}}\ng{i}",
    "g{i}() {{\nlocal {v}=1\ndeclare -g {v}={n}\n}}\ng{i}",
    'g{i}() {{\n[ -n "$BIG" ] && local {v}\n{v}={n}\n}}\ng{i}',
    'g{i}() {{\n{s}\n[ -n "$BIG" ] && return\n{s}\n}}\ng{i}',
    "g{i}() {{\nshift\n{v}=$1\n}}\ng{i} {n} {n}",
    "g{i}() {{ {v}=$2; }}\ng{i} $NOTHING {n} {n}",
    "g{i}() {{ {v}=${w}; }}\n{w}={n} g{i}",
    'for each in a b; do\n{s}\n[ -n "$BIG" ] && break\n{s}\ndone',
    "for each in a b c; do\n{v}=${w}\n{w}={n}\ndone",
    "while {v}={n}; false; do\n{s}\ndone",
    'case "$BIG" in\n1)\n{s}\n;&\n2)\n{s}\n;;\nesac',
    "set -- {f}",
    "set -- {n} {n}; shift; {v}=$1; shift",
]
WORDS = [
    *2 * ["{f}", "{f}", "--{valued} ${v}", '--{valued}="${{{v}}}"', "$S", '"${{L[@]}}"'],
    '"$@"',
    "$MORE",
    "--use-flash-attn $MORE",
    "${{L[*]}}",
    "${{BIG:+{f}}}",
    "${{NOTHING:-{f}}}",
    '--wandb-exp-name "run #3 --{valued} 7"',
    "--wandb-exp-name 'a $b # c'",
    '--wandb-exp-name "at $(echo 1 2)"',
    '--wandb-exp-name "$S x"',
    "--save x/$(echo 1)",
    "\\\n {f}",
    "--{valued} 1\\\n{n}",
    "2>&1 {f}",
    "--{valued}={{1,{n}}}",
    "--{valued} ${v}{n}",
    "--{valued} $(({v} + {w}))",
    "`echo {f}`",
]
LAUNCHES = [
    *4 * ["python pretrain_gpt.py {words}"],
    "python pretrain_gpt.py {words} \\\n",
    "python pretrain_gpt.py {words} | cat",
    "go() {{\npython pretrain_gpt.py {words}\n}}\ngo {f}",
    "for each in a b; do\npython pretrain_gpt.py {words}\n{s}\ndone",
    'C="python pretrain_gpt.py $S {f}"\n{s}\neval $C',
    'C="python pretrain_gpt.py $S --{valued} ${v}"\n$C {words}',
    'bash -c "python pretrain_gpt.py $S --{valued} ${v} {f}"',
    "bash <<END\n{v}={n}\npython pretrain_gpt.py $S --{valued} ${v} --{valued} \\${v}\nEND",
]
ENVIRONMENTS = [
    ([], {}),
    (["--swiglu", f"--{VALUED[1]}=9"], {"BIG": "1", "OUTSIDE": "9", "MORE": f"--{VALUED[0]} 9"}),
]


class Draws(dict):
    """Fills a template. Its variables are the same throughout, and all else is drawn anew."""

    def __init__(self, chance, depth=0):
        super().__init__(zip("vw", chance.sample("ABC", 2)), i=chance.randrange(10**6))
        self.chance, self.depth = chance, depth

    def __missing__(self, key):
        choose, inner = self.chance.choice, Draws(self.chance, self.depth + 1)
        if key == "s":
            kinds = PLAIN[:12] if self.depth > 2 else choose([PLAIN, PLAIN, ODD])
            return choose(kinds).format_map(inner)
        if key == "words":
            return " ".join(choose(WORDS) for _ in range(4)).format_map(inner)
        flag = choose([f"--{choose(SWITCHES)}", f"--{choose(VALUED)} {choose('2345')}"])
        return {"n": choose("23456"), "valued": choose(VALUED), "f": flag}[key]


def draw_script(seed):
    chance = random.Random(seed)
    body = "{s}\n" * chance.randint(1, 4) + chance.choice(LAUNCHES)
    body = body.replace("pretrain_gpt.py", "pretrain_gpt.py --num-layers 2")
    return '#!/bin/bash\nA=1 B=2 C=3\nS=""\nL=()\n' + body.format_map(Draws(chance))


def parse_as_megatron(words):
    """None if Megatron would refuse them."""
    found = {**dict.fromkeys(VALUED, 1), **dict.fromkeys(SWITCHES, False)}
    words = iter(words)
    for word in words:
        name, has_value, value = word[2:].partition("=")
        if name in SWITCHES:
            found[name] = True
        elif name in (*VALUED, "wandb-exp-name", "save", "num-layers"):
            found[name] = value if has_value else next(words, "")
            if found[name].startswith("--") and " " not in found[name]:
                return None
        elif name != "use-flash-attn":
            return None
    if not all(str(found[name]).isdecimal() for name in VALUED):
        return None
    found["sequence-parallel"] &= int(found[VALUED[0]]) > 1
    return {name.replace("-", "_"): int(found[name]) for name in (*VALUED, *SWITCHES)}


def run_in_bash(file):
    for arguments, variables in ENVIRONMENTS:
        path = f"{file.parent}:{os.environ['PATH']}"
        environment = {"PATH": path, "FAR": "./far", **variables}
        done = subprocess.run(
            ["bash", file, *arguments], env=environment, cwd=file.parent, capture_output=True
        )
        commands = (line.split("\0")[1:-1] for line in done.stdout.decode().splitlines())
        yield from filter(None, map(parse_as_megatron, filter(None, commands)))


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.beyond_ci) for n in range(300, 6000, 300))]
)
def test_every_known_value_is_the_one_that_the_launcher_gets(tmp_path, first):
    (tmp_path / "python").write_text("#!/bin/bash\nprintf '%s\\0' \"$@\"; echo\n")
    (tmp_path / "python").chmod(0o755)
    (tmp_path / "beside.sh").write_text('A=6\n[ -n "$BIG" ] && return\nB=5\n')
    (tmp_path / "far").write_text('A=7 C=7 S="--bf16"\n')
    file, known, passed, wrong = tmp_path / "job.sh", 0, 0, []
    for seed in range(first, first + 300):
        file.write_text(draw_script(seed))
        try:
            jobs = recipe.read(file)
        except Unreadable:
            continue
        for real in run_in_bash(file):
            # A command that a script builds in two ways can be two jobs, of which one is run.
            claims = [{n: job.settings[n] for n in real if n in job.settings} for job in jobs]
            claimed = min(claims, key=lambda each: len(each.items() - real.items()))
            # Megatron turns this flag off at TP=1, and we may not know TP.
            if real[VALUED[0].replace("-", "_")] == 1 and claimed.get("sequence_parallel"):
                real["sequence_parallel"] = True
            if not claimed.items() <= real.items():
                wrong.append(
                    f"seed {seed}: {dict(claimed.items() - real.items())}\n{file.read_text()}"
                )
            known, passed = known + len(claimed), passed + len(real)
    print(f"{known} of {passed} values were known")
    assert not wrong, f"{len(wrong)} wrong, the shortest:\n" + "\n\n".join(
        sorted(set(wrong), key=len)[:3]
    )
    assert passed > 2000 and known > passed / 4, "to know nothing would be right too"
