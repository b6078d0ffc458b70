"""`audit` on launch scripts. bash itself says what each of these would really pass."""

import os
import subprocess
import sys

import pytest

from mcore_fixes import recipe
from mcore_fixes.recipe.settings import Unreadable

TP, SP = "tensor_model_parallel_size", "sequence_parallel"
UNKNOWN = "unknown"
RUN = "launch pretrain_gpt.py --num-layers 2"
SIZE = "--tensor-model-parallel-size"
# Each with what is certain of TP and of SP.
SCRIPTS = [
    (f'N=2\nA=(\n  {SIZE} $N\n  # --sequence-parallel\n)\n{RUN} "${{A[@]}}"', 2, False),
    (f'A="{SIZE} 2"\nA="$A --sequence-parallel"\n{RUN} $A', 2, True),
    (f'A=" \\\n  {SIZE} 2 \\\n"\nB=--sequence-parallel\nC="${{A}} $B"\n{RUN} ${{C}}', 2, True),
    (f"A=({SIZE} 2)\nA+=(--sequence-parallel)\n{RUN} ${{A[*]}}", 2, True),
    (f"N=2\nexport M=$((N * ($N + 1)))\n{RUN} {SIZE}=$M", 6, False),
    (f"N=${{SIZE:-2}}\n{RUN} {SIZE} $N --sequence-parallel", UNKNOWN, True),
    (f'N=2\nif [ -n "$BIG" ]; then N=4; fi\n{RUN} {SIZE} $N', UNKNOWN, False),
    (f'if [ -n "$BIG" ]; then N=2; else N=2; fi\n{RUN} {SIZE} $N', 2, False),
    (f'A=({SIZE} 2)\n[ -n "$BIG" ] && A+=(--sequence-parallel)\n{RUN} "${{A[@]}}"', 2, UNKNOWN),
    (
        f'A="{SIZE} 2"\ncase $BIG in 1) A="{SIZE} 4 --sequence-parallel";; esac\n{RUN} $A',
        UNKNOWN,
        UNKNOWN,
    ),
    (f'if [ -n "$BIG" ]; then S=--sequence-parallel; fi\n{RUN} {SIZE} 2 $S', UNKNOWN, UNKNOWN),
    (f'S=\nif [ -n "$BIG" ]; then S=--sequence-parallel; fi\n{RUN} {SIZE} 2 $S', 2, UNKNOWN),
    (f"for N in 2 4; do {RUN} {SIZE} $N; done", UNKNOWN, False),
    (f"{RUN} {SIZE} 2 $EXTRA_ARGS", UNKNOWN, UNKNOWN),
    (f"{RUN} $MORE {SIZE} 2", 2, UNKNOWN),
    (f'{RUN} {SIZE} 2 "$@"', UNKNOWN, UNKNOWN),
    (f'{RUN} --wandb-exp-name "start #3 $(echo 1)" {SIZE} 2 \\', 2, False),
    (f"{RUN} {SIZE} 2 --use-flash-attn $MORE", UNKNOWN, UNKNOWN),
    (f"{RUN} --bf16 {{{{layout}}}}", UNKNOWN, UNKNOWN),
    (f"N=2\nsource ./absent.sh\n{RUN} {SIZE} $N", UNKNOWN, False),
    (f"source ./absent.sh\nN=2\n{RUN} {SIZE} $N", 2, False),
    (f'N=1\nexport "N=4"\n{RUN} {SIZE} $N', 4, False),
    (f"N=1\n(( N *= 4 ))\n{RUN} {SIZE} $N", UNKNOWN, False),
    (f"N=4\nf() {{ local N=1; }}\nf\n{RUN} {SIZE} $N", 4, False),
    (f"go() {{ shift; {RUN} {SIZE} $1; }}\ngo 1 4", 4, False),
    (f"{RUN} {SIZE} $(echo 2)", UNKNOWN, False),
    (f'C="{RUN} {SIZE} 2"\necho $C --sequence-parallel >&2\neval $C', 2, False),
    (f'N=4\nbash -c "{RUN} {SIZE} $N" 2>&1 | cat', 4, False),
    (f"C=$(cat <<END\n{RUN} {SIZE} 2\nEND\n)\neval $C", 2, False),
    (f"N=4\nbash <<END\n{RUN} \\\n  {SIZE} $N\nEND", 4, False),
    (f'bash -c "{RUN} {SIZE} 2 --sequence-parallel;"', 2, True),
    (f"go() {{ {RUN} {SIZE} $1; }}\ngo 4", 4, False),
    (f"N=2\n(N=4)\nN=8 true\n{RUN} {SIZE} $N", 2, False),
    (f'D=$(dirname "$0")\nsource "$D/model.sh"\n{RUN} "${{MODEL[@]}}"', 8, True),
]
ENVIRONMENTS = [
    ([], {}),
    (
        ["--sequence-parallel"],
        {"SIZE": "8", "BIG": "1", **dict.fromkeys(["EXTRA_ARGS", "MORE"], "--sequence-parallel")},
    ),
]


@pytest.fixture
def script(tmp_path):
    (tmp_path / "model.sh").write_text(f"MODEL=({SIZE} 8 --sequence-parallel)")
    (tmp_path / "launch").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "launch").chmod(0o755)

    def write(text):
        (tmp_path / "job.sh").write_text(f"#!/bin/bash\n{text}\n")
        return tmp_path / "job.sh"

    return write


@pytest.mark.parametrize("text, tp, sp", SCRIPTS, ids=range(len(SCRIPTS)))
def test_what_is_certain_holds_in_every_environment(script, text, tp, sp):
    file = script(text)
    [job] = recipe.read(file)
    assert (job.settings.get(TP, UNKNOWN), job.settings.get(SP, UNKNOWN)) == (tp, sp)
    for arguments, variables in ENVIRONMENTS:
        environment = {"PATH": f"{file.parent}:{os.environ['PATH']}", **variables}
        printed = subprocess.check_output(["bash", file, *arguments], env=environment, text=True)
        for command in printed.splitlines():
            words = [word for word in command.split() if word[0] not in "#{"]
            [real] = recipe.read(None, words)
            assert job.settings.items() <= real.settings.items()
            assert variables or job.likely.items() <= real.settings.items()


def test_the_dp_size_of_an_sbatch_script(script):
    launch = "srun torchrun --nnodes $SLURM_NNODES --nproc_per_node 8 pretrain_gpt.py"
    [job] = recipe.read(script(f"#SBATCH --nodes=4\n{launch} {SIZE} 2"))
    assert job.likely["data_parallel_size"] == 16 and "data_parallel_size" not in job.settings


@pytest.mark.parametrize("options, size", [("", 8), ("--ntasks=4", None), ("-l", 8)])
def test_the_dp_size_of_slurms_tasks(script, options, size):
    header = "#SBATCH --nodes=2\n#SBATCH --ntasks-per-node=8"
    [job] = recipe.read(script(f"{header}\nsrun {options} python pretrain_gpt.py {SIZE} 2"))
    assert job.likely.get("data_parallel_size") == size


@pytest.mark.parametrize(
    "text",
    [
        f'{RUN} {SIZE} 2 "$@" $EXTRA_ARGS',
        f"N=2\nsource venv/bin/activate\n{RUN} {SIZE} $N",
        f"N=2\nmodule load cuda\n{RUN} {SIZE} $N",
        f"export N=2\nsrun bash -c '{RUN} {SIZE} $N'",
        f'A=({SIZE} 2)\nfor d in $DATA; do A+=(--data-path $d); done\n{RUN} "${{A[@]}}"',
        f'C="{RUN} {SIZE} 2"\n[ -n "$BIG" ] && C="nsys profile $C"\n$C',
        f"IFS=$'\\n\\t'\nN=2\n{RUN} {SIZE} $N",
    ],
)
def test_what_a_script_most_likely_passes_can_still_expose_it(script, text):
    assert recipe.read(script(text))[0].likely[TP] == 2


@pytest.mark.parametrize("line", ["module load cuda", "conda activate train"])
def test_a_function_of_the_clusters_profile_can_set_any_variable(script, line):
    [job] = recipe.read(script(f"N=1\n{line}\n{RUN} {SIZE} $N"))
    assert TP not in job.settings


def test_each_launch_is_a_job(script):
    jobs = recipe.read(script(f"{RUN} {SIZE} 1\n{RUN} {SIZE} 2"))
    assert [(job.source.place, job.settings[TP]) for job in jobs] == [("line 2", 1), ("line 3", 2)]


def test_nothing_is_run(script, tmp_path):
    trap = f"touch {tmp_path / 'ran'}"
    [job] = recipe.read(script(f"{trap}\nA=$({trap})\nB=`{trap}`\n{RUN} {SIZE} 2"))
    assert job.settings[TP] == 2 and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "text, cause",
    [
        ("ls", "no command in it"),
        (f"A=(\n{RUN}\nif", "does not understand it"),
        ("A=xx\n" + "A=$A$A\n" * 40, "grows beyond"),
        ("f() { f; }\nf", "nested too deeply"),
        ("source job.sh", "nested too deeply"),
        ("".join(f"f{n}() {{ f{n + 1}; f{n + 1}; }}\n" for n in range(30)) + "f0", "too intricate"),
    ],
    ids=range(6),
)
def test_unreadable_script(script, text, cause):
    with pytest.raises(Unreadable, match=cause):
        recipe.read(script(text))


@pytest.mark.parametrize(
    "name, text", [("a.sh", RUN), ("a.yaml", f"two: 2\nmodel:\n  {TP}: ${{two}}")]
)
def test_without_the_extra_the_error_names_it(tmp_path, monkeypatch, name, text):
    for module in ("tree_sitter", "omegaconf"):
        monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / name).write_text(text)
    with pytest.raises(Unreadable, match=r"mcore-fixes\[audit\]"):
        recipe.read(tmp_path / name)
    (tmp_path / "command.txt").write_text(f"{RUN} \\\n  {SIZE} 2")
    assert recipe.read(tmp_path / "command.txt")[0].settings[TP] == 2
