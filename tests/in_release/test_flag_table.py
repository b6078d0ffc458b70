"""`audit`'s flags and defaults, against the release's own parser. Wheels have one from 0.17."""

import argparse
import contextlib
import copy
import io
import random
import re

import pytest

from mcore_fixes import projects, recipe
from mcore_fixes.engine import registry
from mcore_fixes.recipe import aliases, flags
from mcore_fixes.recipe.settings import DEFAULTS, KNOWN, in_release, parse_bool, parse_text

arguments = pytest.importorskip("megatron.training.arguments")
PARSER = argparse.ArgumentParser()
arguments.add_megatron_arguments(PARSER)
ACTIONS = [action for action in PARSER._actions if action.dest in KNOWN]
# validate_args sets these.
WITHOUT_FLAG = {"variable_seq_lengths", "virtual_pipeline_model_parallel_size"}


def as_audit_reads(name, value):
    found = aliases.translate(name, str(value))[name] or None
    return found and "given" if KNOWN[name].parse is parse_text else found


def test_every_default_is_megatrons():
    without_flag = DEFAULTS.keys() - {action.dest for action in ACTIONS}
    assert without_flag - {"mlp_chunks_for_training"} == WITHOUT_FLAG  # which came with 0.18
    defaults = in_release(DEFAULTS, projects.version("megatron-core"))
    for name in DEFAULTS.keys() - without_flag:
        assert as_audit_reads(name, PARSER.get_default(name)) == as_audit_reads(
            name, defaults[name]
        ), name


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


def test_no_switch_is_taken_to_need_a_value():
    """A variable after it would pass for that value, though it holds flags."""
    every = [(flag, action) for action in PARSER._actions for flag in action.option_strings]
    taken = [(flag, a) for flag, a in every if flags.takes_a_value(flag[2:].replace("-", "_"))]
    assert [flag for flag, action in taken if action.nargs == 0] == [] and len(taken) > 200


# The config or the optimizer sets the first two later. 0.17 can drop the third, with a warning.
SET_LATER = ("recompute_granularity", "use_distributed_optimizer", "async_save")
BASE = """--num-layers 8 --hidden-size 64 --num-attention-heads 8 --seq-length 16
--micro-batch-size 1 --max-position-embeddings 16 --train-iters 1 --lr 0.1
--tokenizer-type NullTokenizer --vocab-size 8"""
DRAWN = """
--tensor-model-parallel-size 2; --pipeline-model-parallel-size 2; --context-parallel-size 2; --bf16
--num-experts 4 --disable-bias-linear; --num-experts 4 --expert-model-parallel-size 2; --fp16
--expert-tensor-parallel-size 1; --sequence-parallel; --num-layers-per-virtual-pipeline-stage 2
--num-virtual-stages-per-pipeline-rank 2; --no-overlap-p2p-communication; --swiglu
--hybrid-layer-pattern M-M*M-M*; --hybrid-layer-pattern M-MDM-MD; --hybrid-layer-pattern M-M*M-M*/M*
--hybrid-layer-pattern M-|M*|G-|M*; --mtp-num-layers 1; --recompute-activations
--moe-layer-recompute; --recompute-granularity selective --recompute-modules mlp
--use-distributed-optimizer
--use-megatron-fsdp --ckpt-format fsdp_dtensor; --overlap-grad-reduce; --optimizer muon
--use-megatron-fsdp --ckpt-format fsdp_dtensor --data-parallel-sharding-strategy optim_grads_params
--optimizer dist_muon; --position-embedding-type rope; --use-rotary-position-embeddings
--multi-latent-attention; --async-save; --calculate-per-token-loss; --fake-process-group
--experimental-attention-variant gated_delta_net; --use-cpu-initialization; --save x; --load x
--use-torch-fsdp2 --no-gradient-accumulation-fusion --untie-embeddings-and-output-weights
--moe-router-load-balancing-type none; --moe-router-load-balancing-type seq_aux_loss; --finetune
--optimizer-cpu-offload --use-precision-aware-optimizer; --rotary-interleaved; --quick-geglu
"""


def test_what_triggers_read_is_what_validate_args_makes_of_the_flags(monkeypatch):
    monkeypatch.delenv("CUDA_DEVICE_MAX_CONNECTIONS", raising=False)
    monkeypatch.setattr(arguments, "get_device_arch_version", lambda: 10)
    names = {name for fix in registry.fixes().values() for name in fix.setting_names()}
    options, accepted, wrong = re.split("[;\n]", DRAWN.strip()), 0, {}
    for seed in range(800):
        words = " ".join([BASE, *random.Random(seed).sample(options, 4)]).split()
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                real = copy.deepcopy(PARSER.parse_args(words))  # or a default list would grow
            real.rank, real.world_size = 1, 8
            arguments.validate_args(real)
        except (Exception, SystemExit):
            continue
        accepted += 1
        launch = ["torchrun", "--nproc_per_node=8", "pretrain_gpt.py"]
        [job] = recipe.read(None, [*launch, *words], release=projects.version("megatron-core"))
        for name in names & job.settings.keys() & vars(real).keys():
            found, right = job.settings[name] or None, as_audit_reads(name, getattr(real, name))
            if found not in (right, f"dist_{right}") and not (found and name in SET_LATER):
                wrong[name, found, right] = " ".join(words[len(BASE.split()) :])
    assert not wrong and accepted > 200
