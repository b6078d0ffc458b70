"""`mcore-fixes audit` on one run, written in each form that it reads."""

import argparse
import collections
import gzip
import io
import json
import os
import pickle
import subprocess
import sys
import textwrap
import time
import zipfile
from types import SimpleNamespace

import pytest
import yaml

from mcore_fixes import audit as judging
from mcore_fixes import triggers
from mcore_fixes.cli import main
from mcore_fixes.engine import registry
from mcore_fixes.recipe import settings

FLAGS = """--tensor-model-parallel-size 2 --sequence-parallel --num-experts=8 --bf16
--expert-model-parallel-size 4 --moe-router-enable-expert-bias --disable-bias-linear
--no-initialization --moe-aux-loss-coeff 1e-3 --fork-only 3 --lr=1e-4"""
ARGUMENTS = {
    **settings.DEFAULTS,
    "tensor_model_parallel_size": 2,
    "sequence_parallel": True,
    "num_experts": 8,
    "bf16": True,
    "expert_model_parallel_size": 4,
    "moe_router_enable_expert_bias": True,
    "add_bias_linear": False,
    "perform_initialization": False,
    "moe_aux_loss_coeff": [0.001],
    "moe_router_load_balancing_type": ["aux_loss"],
}
EXPOSED = ["expert-bias-counts", "uninitialized-grad-norm"]
LOG = "\n".join(
    [
        "using world size: 8",
        f"{'-' * 24} arguments {'-' * 24}",
        *(f"  {name} {'.' * (48 - len(name))} {value}" for name, value in ARGUMENTS.items()),
        f"{'-' * 20} end of arguments {'-' * 21}",
        "",
    ]
)
BRIDGE = """\
_target_: megatron.bridge.training.config.ConfigContainer
comm_overlap: null
mixed_precision: bf16_mixed
model:
  activation_func: {_call_: false, _target_: torch.nn.functional.silu}
  bf16: false
  add_bias_linear: false
  moe_router_enable_expert_bias: true
  num_moe_experts: 8
  perform_initialization: false
  tensor_model_parallel_size: 2
"""
NEMO_1 = """\
trainer: {precision: bf16}
sizes: &sizes {tensor_model_parallel_size: 2}
model:
  <<: *sizes
  num_moe_experts: 8
  moe_router_enable_expert_bias: True
  perform_initialization: no
  data: {data_prefix: '???'}
"""
NEMO_1_PLAIN = """\
trainer:
  precision: bf16
model:
  tensor_model_parallel_size: 2
  num_moe_experts: 8
  moe_router_enable_expert_bias: true
  perform_initialization: false
"""
FLAGS_AS_YAML = """\
MODEL_ARGS:
  --tensor-model-parallel-size: 2
  --num-experts: 8
  --moe-router-enable-expert-bias: true
  --no-initialization: true
  --bf16: true
  --save: ${CHECKPOINTS}
"""
ONE_LINE = " ".join(FLAGS.split())
NEMO_2 = """\
model:
  config: {tensor_model_parallel_size: 1, num_moe_experts: 8, perform_initialization: false,
           moe_router_enable_expert_bias: true}
trainer:
  plugins: {precision: bf16-mixed}
  strategy: {tensor_model_parallel_size: 2, fsdp: null}
"""


@pytest.fixture
def audit(capsys):
    """Returns the exit status, and the results by id or else the error."""

    def run(*arguments, release="0.16"):
        code = main(["audit", "--json", "--release", release, *map(str, arguments)])
        out, error = capsys.readouterr()
        return code, error or {each["id"]: each for each in json.loads(out)["results"]}

    return run


def exposed(answer):
    code, results = answer
    found = [fix_id for fix_id, each in results.items() if each["verdict"] == "exposed"]
    assert code == bool(found) and found == list(results)[: len(found)]
    return found


def written(folder, content, name="input"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def as_torch_saves(state):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(state, 2))
    return stream.getvalue()


def test_flags_and_what_an_upgrade_gains(audit):
    assert exposed(audit("--", *FLAGS.split())) == exposed(audit("--", FLAGS)) == EXPOSED
    assert exposed(audit("--", *FLAGS.split(), release="0.18.2")) == EXPOSED[:1]
    assert exposed(audit("--", *FLAGS.split(), release="0.21")) == []
    results = audit("--", *FLAGS.split())[1]
    assert results.keys() == registry.fixes().keys()
    assert "perform_initialization=False" in results["uninitialized-grad-norm"]["because"]


@pytest.mark.parametrize(
    "flags, fix_id, verdict",
    [
        ("--pipeline-model-parallel-size 2 {vpp}", "pipeline-order", "not exposed"),
        ("--pipeline-model-parallel-size 2 {vpp} {batched}", "pipeline-order", "exposed"),
        ("--pipeline-model-parallel-size 4 {vpp} {batched}", "pipeline-order", "not exposed"),
        ("--defer-embedding-wgrad-compute --overlap-grad-reduce", "deferred-wgrad", "depends"),
        ("--tensor-model-parallel-size 2 --softmax-type new", "attention-sink-norm", "depends"),
        ("--tensor_model_parallel_size 2 --bf16 true", "uninitialized-grad-norm", "depends"),
        ("--use-checkpoint-args --bf16", "expert-bias-counts", "depends"),
        ("--num-experts 8 --moe-router-enable-expert-bias", "expert-bias-counts", "depends"),
        ("--mtp-num-layers 1 --context-parallel-size=2", "mtp-cp-loss", "exposed"),
    ],
)
def test_verdict(audit, flags, fix_id, verdict):
    vpp = "--num-layers 16 --num-layers-per-virtual-pipeline-stage 2"
    flags = flags.format(vpp=vpp, batched="--no-overlap-p2p-communication")
    assert audit("--", *flags.split())[1][fix_id]["verdict"] == verdict


@pytest.mark.parametrize(
    "engine, verdict", [("2.12", "not exposed"), ("2.13", "exposed"), (None, "depends")]
)
def test_release_of_transformer_engine(audit, engine, verdict):
    given = ["--transformer-engine", engine] if engine else []
    results = audit(*given, "--", *FLAGS.split(), "--moe-grouped-gemm")[1]
    assert results["expert-grad-norm"]["verdict"] == verdict


def each_line(change):
    return "".join(change(line) for line in LOG.splitlines(keepends=True))


@pytest.mark.parametrize(
    "content",
    [
        LOG,
        "\ufeff" + LOG.replace("\n", "\r\n"),
        LOG.replace("\n", "\r"),
        LOG.replace(" ..", "\xa0.."),
        each_line("[default0]:{}".format),
        each_line(" 0: {}".format),
        each_line("\x1b[36m(Worker pid=7)\x1b[0m 2026-01-01 10:00:00 {}".format),
        each_line("{}[rank3] loading ... done\n".format),
        b"\xff\0" + LOG.encode(),
        LOG + LOG.replace("True", "False"),
        BRIDGE,
        "\ufeff" + BRIDGE.replace("\n", "\r\n"),
        BRIDGE + "code: !!python/object/apply:os.abort []\n",
        NEMO_1,
        NEMO_2,
        each_line(lambda line: json.dumps({"log": line, "stream": "stdout"}) + "\n"),
        f"- Task Configuration -------\n{BRIDGE}{'-' * 34}\n".replace("- T", "------- T"),
        textwrap.indent(f"------- Task Configuration -------\n{BRIDGE}{'-' * 34}\n", " 12: "),
        "***** Experiment configuration *****\n[NeMo I]\n" + textwrap.indent(NEMO_1_PLAIN, "    "),
        BRIDGE.replace("size: 2", "size: ${sizes.tp}") + "sizes: {tp: '${.two}', two: 2}",
        BRIDGE.replace("size: 2", "size: ${oc.select:sizes.tp,2}"),
        yaml.dump({"model": {"transformer": ARGUMENTS}}),
        yaml.dump({name: {"value": value} for name, value in ARGUMENTS.items()}),
        json.dumps(ARGUMENTS, indent="\t"),
        json.dumps({"program": "pretrain_gpt.py", "args": FLAGS.split()}),
        FLAGS_AS_YAML,
        gzip.compress(LOG.encode()),
        gzip.compress(BRIDGE.encode()),
        json.dumps({**ARGUMENTS, "tensor_model_parallel_size": 2.0}),
        json.dumps({"name": "first try \U0001f680", **ARGUMENTS}),
        each_line(lambda line: f"{line[:-1]}\x1b[32m [repeated 3x across cluster]\x1b[0m\n"),
        f'--wandb-exp-name "start #3" {ONE_LINE}',
        FLAGS + "\n# --tensor-model-parallel-size 1",
        f"torchrun --nproc_per_node 8 \\\n  pretrain_gpt.py {ONE_LINE}",
        f"#!/bin/sh\nA='{FLAGS}'\npython pretrain_gpt.py $A\n".replace("\n", "\r\n"),
    ],
    ids=range(35),
)
def test_same_answer_for_each_form(audit, tmp_path, content):
    assert exposed(audit(written(tmp_path, content))) == EXPOSED


def test_log_has_all_that_the_flags_say(audit, tmp_path):
    assert audit(written(tmp_path, LOG)) == audit("--", *FLAGS.split())


def test_a_job_at_the_end_of_64_mib(audit, tmp_path):
    line = " [2026-01-01 10:00:00] iteration 10/ 200 | lm loss: 3.1E+00 | grad norm: 0.9 |\n"
    converter = LOG.replace("True", "False").replace(". 2\n", ". 1\n")
    log = written(tmp_path, converter + line * (2**26 // len(line)) + LOG)
    start = time.process_time()
    assert exposed(audit(log)) == EXPOSED
    assert time.process_time() - start < 2


@pytest.mark.parametrize(
    "content",
    [
        LOG[: LOG.index("  perform_init")],
        LOG[: LOG.index("  perform_init") + 54],
        LOG.replace(f"tion {'.' * 26} False", f"tion {'.' * 26} False[rank1] hello"),
        LOG.replace(f"tion {'.' * 26} False", f"tion {'.' * 26} \nFalse"),
        BRIDGE.replace("initialization: false", "initialization: ${oc.env:INIT}"),
        BRIDGE.replace("initialization: false", "initialization: !!python/name:os.abort ''"),
        BRIDGE.replace("  perform_initialization: false\n", ""),
        BRIDGE + "train: {perform_initialization: true}",
    ],
    ids=range(8),
)
def test_what_it_does_not_understand_is_never_not_exposed(audit, tmp_path, content):
    found = audit(written(tmp_path, content))[1]["uninitialized-grad-norm"]
    assert found["verdict"] == "depends" and "perform_initialization" in found["because"]


class Index:
    def __init__(self, fqn):
        self.fqn = fqn


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("name", ["common.pt", "mp_rank_00_000/model_optim_rng.pt", ".metadata"])
def test_checkpoint_whose_code_does_not_run(audit, tmp_path, name):
    arguments = argparse.Namespace(**ARGUMENTS, trap=Trap(tmp_path / "ran"))
    content = as_torch_saves(collections.OrderedDict(args=arguments))
    if name == ".metadata":
        written(tmp_path, b"weights" + content, "iter_0000020/__0_0.distcp")
        place = SimpleNamespace(relative_path="__0_0.distcp", offset=7, length=len(content))
        content = pickle.dumps(SimpleNamespace(storage_data={Index("common_state/0"): place}))
    written(tmp_path, content, f"iter_0000020/{name}")
    written(tmp_path, b"cut short", "iter_0000030/common.pt")
    written(tmp_path, "20\r\n", "latest_checkpointed_iteration.txt")
    assert exposed(audit(tmp_path)) == exposed(audit(tmp_path / "iter_0000020")) == EXPOSED
    assert not (tmp_path / "ran").exists()
    assert "common.pt is damaged" in audit(tmp_path / "iter_0000030")[1]


@pytest.mark.parametrize("name", ["iter_0000001/run_config.yaml", "context/model.yaml"])
def test_checkpoint_with_yaml(audit, tmp_path, name):
    written(tmp_path, BRIDGE, name)
    assert exposed(audit(tmp_path)) == EXPOSED


@pytest.mark.parametrize(
    "content, cause",
    [
        ("", "no block of arguments"),
        ("iteration 10 | loss 2.5\n", "no block of arguments"),
        ("a: [1\nb: 2", "is not YAML"),
        ("name: something else", "no parallel sizes"),
        (LOG.encode("utf-16"), "not UTF-8"),
        ("[" * 100 + "]" * 100, "nested at most 64"),
        (BRIDGE + "#" * 2**20, "at most 1 MiB"),
        (gzip.compress(BRIDGE.encode() + b"#" * 2**20), "at most 1 MiB"),
    ],
    ids=range(8),
)
def test_unreadable_file(audit, tmp_path, content, cause):
    code, error = audit(written(tmp_path, content))
    assert code == 2 and cause in error and settings.FORMS in error


def test_standard_input(sandbox):
    for content in (LOG.encode(), gzip.compress(LOG.encode())):
        command = sys.executable, "-m", "mcore_fixes", "audit", "--release", "0.16", "-"
        done = subprocess.run(command, input=content, capture_output=True)
        assert done.returncode == 1 and b"exposed: expert-bias-counts" in done.stdout


def test_gzip_that_is_cut_short_or_too_large(audit, tmp_path):
    assert "cut short" in audit(written(tmp_path, gzip.compress(LOG.encode())[:-20]))[1]
    code, error = audit(written(tmp_path, gzip.compress(b"\n" * 2**20) * 2000))
    assert code == 2 and "at most 256 MiB, unpacked" in error


def test_aliases_are_not_expanded(audit, tmp_path):
    levels = [f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}" for n in range(60)]
    text = "\n".join(["a0: &a0 {x: 1}", *levels, "ddp: *a60", BRIDGE])
    assert exposed(audit(written(tmp_path, text))) == EXPOSED


@pytest.mark.parametrize("section, length", [("", 60), ("model:\n", 60), ("", 25_000)])
def test_a_long_chain_of_merges(audit, tmp_path, section, length):
    indent = "  " * bool(section)
    chain = [f"a{n + 1}: &a{n + 1} {{<<: *a{n}, k{n}: 1}}" for n in range(length)]
    lines = ["a0: &a0 {perform_initialization: false}", *chain, f"<<: *a{length}"]
    text = section + "".join(f"{indent}{line}\n" for line in lines)
    file = written(tmp_path, f"{text}{indent}tensor_model_parallel_size: 2")
    start = time.process_time()
    answer = audit(file)
    assert (
        "at most" in answer[1] if length > 500 else exposed(answer) == ["uninitialized-grad-norm"]
    )
    assert time.process_time() - start < 5


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ([], "give one file"),
        (["missing.log"], "No such file"),
        (["--", "--what", "ever"], "none of these flags"),
        (["--", "--tensor-model-parallel-size", "two"], "cannot be 'two'"),
        (["--", "--tensor-model-parallel-size"], "expected one argument"),
        (["--", "--bf16", "#", "--fp16"], "Remove the comments"),
        (["--", "--bf16", "${MOE_ARGS[@]}"], "Expand variables"),
    ],
)
def test_wrong_arguments(audit, arguments, cause):
    code, error = audit(*arguments)
    assert code == 2 and cause in error


@pytest.mark.parametrize("flags", [FLAGS, "--num-experts a --micro-batch-size b --bf16 c"])
def test_output_does_not_depend_on_the_hash_seed(sandbox, flags):
    command = "-m", "mcore_fixes", "audit", "--json", "--release", "0.16", "--", *flags.split()
    runs = [sandbox.python(*command, PYTHONHASHSEED=seed) for seed in "123"]
    assert len({done.stdout + done.stderr for done in runs}) == 1


def test_table_for_the_installed_release(sandbox):
    command = "-m", "mcore_fixes", "audit", "--", *FLAGS.split()
    assert "--release X.Y" in sandbox.python(*command).stderr
    sandbox.package("megatron/core", "0.18.2")
    sandbox.write("megatron/core/__init__.py", "raise SystemExit('imported')")
    done = sandbox.python(*command)
    assert done.returncode == 1
    assert done.stdout.startswith("megatron-core 0.18.2\n  trainer     megatron-lm, from a list")
    assert "so the installed one is assumed" in done.stdout
    assert "\nexposed: expert-bias-counts\n  because " in done.stdout
    assert "fixed in megatron-core 0.20" in done.stdout and "still load" in done.stdout


@pytest.mark.parametrize("fix", registry.fixes().values(), ids=lambda fix: fix.id)
def test_no_settings_rule_out_no_affected_release(fix):
    versions = {triggers.CORE: "0.16", triggers.TE: None}
    versions.update({project: releases.first for project, releases in fix.affected.items()})
    assert judging.judge(fix, {}, versions).verdict == "depends"
