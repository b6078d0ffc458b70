"""The settings that trainers print as they start. A log may hold several jobs."""

from __future__ import annotations

import json
import mmap
import re
from typing import Callable, Iterator, NamedTuple, Union

from .. import projects
from ..triggers import CORE, TE
from .candidates import UNKNOWN, Candidates, Form
from .settings import DEFAULTS

Content = Union[bytes, mmap.mmap]

LONGEST_BLOCK = 16 * 2**20  # bytes, with other ranks' lines in between
LONGEST_OPEN_BLOCK = 2**18  # if no line marks its end
LONGEST_LINE = 1000
COLOUR = re.compile(r"\x1b\[[0-9;]*m")
FOLDED_BY_RAY = re.compile(r"\[repeated \d+x across cluster\].*")
ENTRY = re.compile(r"( *)(?:([a-z_]\w*):(?: (.*))?|- (.*))")
NEMO_GROUPS = {
    "tensor_model_parallel_size": "All tensor model parallel group ranks: [[",
    "pipeline_model_parallel_size": "All pipeline model parallel group ranks: [[",
    "context_parallel_size": "All context parallel group ranks: [[",
    "expert_model_parallel_size": "All expert model parallel group ranks: [[",
    "expert_tensor_parallel_size": "All expert tensor parallel group ranks: [[",
    "data_parallel_size": "has data parallel group : [",
}
VERSION_LINES = {CORE: b"Megatron-Core version ..", TE: b"Transformer Engine version .."}
PLUGIN_LINE = re.compile(r"mcore-fixes [\w.+]+ on [\w .,:+-]* off, \d+ failed\.")
VERSION = r"(\d+\.\d+[\w.+]*\w|\d+\.\d+)"
# What Megatron-Bridge's summary leaves out if it is megatron-core's default, or None.
_AS_MEGATRON_LM = """
activation_func_clamp_value add_bias_linear bf16 calculate_per_token_loss context_parallel_size
cross_entropy_fusion_impl cross_entropy_loss_fusion decoupled_lr defer_embedding_wgrad_compute
experimental_attention_variant expert_model_parallel_size expert_tensor_parallel_size fp16
is_hybrid_model load moe_aux_loss_coeff moe_grouped_gemm moe_latent_size moe_layer_recompute
moe_router_enable_expert_bias moe_router_load_balancing_type moe_shared_expert_overlap
moe_z_loss_coeff mtp_num_layers multi_latent_attention num_experts optimizer_cpu_offload
overlap_grad_reduce perform_initialization pipeline_model_parallel_size recompute_granularity
recompute_modules rotary_interleaved save sequence_parallel softmax_type tensor_model_parallel_size
transformer_impl use_distributed_optimizer use_megatron_fsdp use_precision_aware_optimizer
variable_seq_lengths virtual_pipeline_model_parallel_size window_size
"""
_OFF_IN_CORE = """
apply_rope_fusion bias_dropout_fusion bias_swiglu_fusion gated_linear_unit masked_softmax_fusion
optimizer_offload_fraction overlap_p2p_comm
"""
LEFT_OUT_BY_BRIDGE = {
    **{name: str(DEFAULTS[name]) for name in _AS_MEGATRON_LM.split()},
    **dict.fromkeys(_OFF_IN_CORE.split(), "0"),
    "batch_p2p_comm": "True",
    "data_parallel_sharding_strategy": "no_shard",
}


class Block(NamedTuple):
    """One way in which a trainer prints its settings."""

    start: bytes
    end: bytes | None
    read: Callable[[list[str], bool], Candidates]  # from its lines, and whether it is whole


def _read_arguments(lines: list[str], is_whole: bool) -> Candidates:
    """Anything may come before a name, such as a rank or a time."""
    texts: dict[str, str] = {}
    for line in lines:
        before, dots, after = line.partition(" ..")
        if dots and (name := re.split(r"\W", before[-80:])[-1]):
            # An empty value is rather a line that another rank's has broken in two.
            texts.setdefault(name, after.lstrip(".").strip() or UNKNOWN)
    return Candidates(Form.ARGUMENTS, texts)


def _read_nested(lines: list[str], is_whole: bool) -> Candidates:
    """YAML, line by line, since other output may stand between its lines."""
    texts: dict[str, str] = {}
    parents: list[tuple[int, str]] = []
    for match in filter(None, map(ENTRY.fullmatch, lines)):
        indent, name, value, item = match.groups()
        if item is None:
            parents = [(depth, parent) for depth, parent in parents if depth < len(indent)]
            parents.append((len(indent), name))
        key = ".".join(parent for _, parent in parents)
        if item is None:
            texts.setdefault(key, value or UNKNOWN)
        elif key in texts:
            texts[key] = f"{texts[key].replace(UNKNOWN, '')} {item}"
    texts = {
        key: text for key, text in texts.items() if key != "mixed_precision" or text != UNKNOWN
    }
    return Candidates(Form.CONFIG, texts, clues=texts.get("_target_", "nemo.collections.nlp"))


def _read_bridge_summary(lines: list[str], is_whole: bool) -> Candidates:
    texts, section = {}, None
    for line in lines:
        if header := re.search(r"\[(\w+)\](:$| Non-default)", line):
            section = header[1]
            if "MLATransformerConfig" in line:  # whose default this is
                texts["model.multi_latent_attention"] = "True"
        elif section and (entry := re.search(r"  (\w+): (.*?)(  \(Mcore default.*)?$", line)):
            texts[f"{section}.{entry[1]}"] = entry[2]
    texts.pop("model.use_cpu_initialization", None)  # Bridge sets it later
    defaults = LEFT_OUT_BY_BRIDGE if is_whole and "model.num_layers" in texts else {}
    return Candidates(Form.CONFIG, texts, clues="megatron.bridge.", left_out=defaults)


def _read_nemo_groups(lines: list[str], is_whole: bool) -> Candidates:
    texts: dict[str, str] = {}
    for line in lines:
        for name, words in NEMO_GROUPS.items():
            ranks, end, _ = line.partition(words)[-1].partition("]")
            if end:
                texts.setdefault(name, str(len(ranks.split(","))))
        if config := re.search(r"(Optimizer|DistributedDataParallel)Config\((.*)", line):
            texts.update(re.findall(r"(\w+)=([^,)]*)[,)]", config[2]))
    if "pipeline_model_parallel_size" in texts:  # which follows the experts' line, if there is one
        texts.setdefault("expert_model_parallel_size", "1")
    return Candidates(Form.CONFIG, texts, clues="nemo.lightning")


BLOCKS = (
    Block(b"- arguments ------", b"- end of arguments -", _read_arguments),
    Block(b"- Task Configuration -", b"-" * 30, _read_nested),
    Block(b"Configuration Summary (Non-Default", b"[rng]:", _read_bridge_summary),
    Block(b"* Experiment configuration *", None, _read_nested),
)
NEMO_2_BLOCK = Block(b"has data parallel group : [", None, _read_nemo_groups)


def read(content: Content) -> list[Candidates]:
    """No job, if it is not a log."""
    starts = sorted((at, block) for block in BLOCKS for at in _find_all(content, block.start))
    if not starts:  # NeMo 1 prints these lines too, after its config
        starts = [(at, NEMO_2_BLOCK) for at in _find_all(content, NEMO_2_BLOCK.start)]
    bounds = [0, *(at for at, _ in starts), len(content)]
    jobs = []
    for number, (start, block) in enumerate(starts):
        previous, following = bounds[number], bounds[number + 2]
        job = _read_block(content, block, start, following)
        job.place = f"job {number + 1}"
        for project, words in VERSION_LINES.items():  # which come before the settings
            line = _get_line(content, content.rfind(words, previous, start))
            if stated := re.search(rf"version \.+ {VERSION}", line):
                job.versions[project] = stated[1]
        line = _get_line(content, content.find(b" fixes in force, ", start, following))
        if plugin_line := PLUGIN_LINE.search(line):
            job.plugin_line = plugin_line[0]
            job.versions.update(re.findall(rf"({CORE}|{TE}) {VERSION}", line))
        job.versions = {name: each for name, each in job.versions.items() if _is_version(each)}
        jobs.append(job)
    return jobs


def _is_version(text: str) -> bool:
    try:
        projects.parse(text)
    except ValueError:
        return False
    return True


def _find_all(content: Content, words: bytes) -> Iterator[int]:
    at = content.find(words, 0)
    while at >= 0:
        yield at
        at = content.find(words, at + 1)


def _start_of_line(content: Content, at: int) -> int:
    earliest = max(at - LONGEST_LINE, 0)
    return max(earliest, *(content.rfind(end, earliest, at) + 1 for end in (b"\n", b"\r")))


def _get_line(content: Content, at: int) -> str:
    if at < 0:
        return ""
    line, *_ = content[_start_of_line(content, at) : at + LONGEST_LINE].splitlines()
    return _unwrap(line.decode(errors="replace"))


def _read_block(content: Content, block: Block, start: int, following: int) -> Candidates:
    limit = min(following, start + (LONGEST_BLOCK if block.end else LONGEST_OPEN_BLOCK))
    end = content.find(block.end, start, limit) if block.end else -1
    text = content[_start_of_line(content, start) : limit if end < 0 else end]
    *lines, _ = map(_unwrap, re.split(r"[\r\n]+", text.decode(errors="replace")))  # one is cut
    if lines and block.read is _read_nested:
        # A launcher puts the same before each line, but for the digits of a time.
        prefix = re.split(r"-{5}|\*{5}", lines[0])[0]
        pattern = re.compile("^" + re.sub(r"\d+", r"\\d+", re.escape(prefix)))
        lines = [pattern.sub("", line) for line in lines]
    return block.read(lines, end >= 0)


def _unwrap(line: str) -> str:
    """Without colours, and without the JSON that a container runtime puts around each line."""
    if line.startswith('{"'):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            return ""
        line = str(next(filter(None, map(record.get, ("log", "message", "textPayload"))), ""))
    line = COLOUR.sub("", line) if "\x1b" in line else line
    line = FOLDED_BY_RAY.sub("", line) if "[repeated " in line else line
    return line.replace("\xa0", " ").rstrip()
