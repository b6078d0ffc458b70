"""A run's settings, from the files that its trainer reads or writes. Imports no framework.

Every input takes the same way. A reader extracts candidate settings under flat keys (`inputs`),
one table gives them Megatron-LM's names (`aliases`), the trainer's profile says which keys count
and what the rest default to (`trainers`), and Megatron's own rules add the others (`derived`).
"""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple, Sequence

from ..triggers import CORE
from . import aliases, flags, inputs, interpolation, trainers
from .aliases import NOT_UNDERSTOOD
from .candidates import Candidates, Form
from .derived import add_derived
from .settings import DEFAULTS, FALSE, FORMS, NOTHING, Settings, Unreadable, in_release
from .trainers import Trainer

# Megatron-Bridge's dataset has these too, with values that say nothing of the job.
NOT_THE_JOBS = ("dataset.context_parallel_size", "dataset.data_parallel_size")
FALLBACKS = (
    "The script is taken to run with no argument and no variable set for it. What only follows "
    "from that can expose the run, but cannot clear it."
)


class Recipe(NamedTuple):
    """One job."""

    trainer: str
    settings: Settings
    likely: Settings  # also with a script's fallbacks, which its environment may have replaced
    source: Candidates
    remarks: list[str]


def read(
    path: Path | None,
    typed: Sequence[str] = (),
    trainer: str | None = None,
    release: str | None = None,
) -> list[Recipe]:
    """The jobs in a file or folder, or in the typed flags. With both, the flags add to the file.

    A job that does not name its megatron-core takes the defaults of `release`.
    """
    if path is None:
        jobs, added = [flags.read_typed(typed)], {}
    else:
        jobs = inputs.extract(path)
        added = _gather(flags.read_typed(typed), trainers.OTHER) if typed else {}
    recipes: list[Recipe] = []
    seen = set()
    for job in jobs:
        likely = job.unattended or job
        profile = trainers.TRAINERS[trainer] if trainer else trainers.recognise(likely)
        if profile.switch and likely.texts.get(profile.switch, "true").lower() in FALSE:
            raise Unreadable(f"{profile.switch} is false, so this job does not train with Megatron")
        if not _gather(likely, profile).keys() & DEFAULTS.keys():
            continue
        core = job.versions.get(CORE) or release
        certain, assumed = (_complete(each, profile, added, core) for each in (job, likely))
        remarks = [*job.remarks, _describe_defaults(job, profile), profile.remark]
        if certain != assumed:
            remarks.append(FALLBACKS)
        recipe = Recipe(profile.name, certain, assumed, job, list(filter(None, remarks)))
        identity = repr((recipe.likely, recipe.settings, job.versions, job.plugin_line))
        if identity not in seen:
            seen.add(identity)
            recipes.append(recipe)
    if not recipes:
        raise Unreadable(
            "it has no block of arguments, and no parallel sizes or other settings of Megatron's. "
            f"{FORMS}"
        )
    return recipes


def _complete(job: Candidates, trainer: Trainer, added: Settings, release: str | None) -> Settings:
    defaults = trainer.defaults if _takes_defaults(job) else {}
    left_out = _translate_all(job.left_out, list(job.left_out))
    found = {**in_release({**defaults, **left_out}, release), **_gather(job, trainer), **added}
    if trainer.adjust:
        trainer.adjust(found)
    if trainer is not trainers.OTHER:
        found["nemo_1"] = trainer is trainers.NEMO_1
    if trainer.converts_with_bridge is not None:
        found["megatron_bridge"] = trainer.converts_with_bridge
    return add_derived(found)


def _takes_defaults(job: Candidates) -> bool:
    return job.form in (Form.FLAGS, Form.COMMAND) and not job.is_partial


def _describe_defaults(job: Candidates, trainer: Trainer) -> str:
    if job.form not in (Form.FLAGS, Form.COMMAND):
        return ""
    if job.is_partial or not trainer.defaults:
        return "These may not be all of the job's flags, so those left out are not known."
    return (
        f"Flags that are left out have {trainer.name}'s defaults. If another trainer or a wrapper "
        "script got these flags, name it with --trainer, or say --trainer other."
    )


def _gather(job: Candidates, trainer: Trainer) -> Settings:
    """The settings that the input gives, in the trainer's sections."""
    by_section: dict[str, list[str]] = {}
    for key in job.texts:
        section = key.replace("._target_", "").rpartition(".")[0]
        is_read = section in trainer.sections or section in trainer.overriding
        if is_read and aliases.translate(key, "") and key not in NOT_THE_JOBS:
            by_section.setdefault(key if key in trainer.overriding else section, []).append(key)
    texts = interpolation.resolve(job.texts, (key for keys in by_section.values() for key in keys))

    found: Settings = {}
    for section in trainer.sections:
        for name, value in _translate_all(texts, by_section.get(section, [])).items():
            found[name] = value if found.get(name, value) == value else NOT_UNDERSTOOD
    for section in trainer.overriding:
        keys = [key for key in by_section.get(section, []) if texts[key].lower() not in NOTHING]
        found.update(_translate_all(texts, keys))
    return found


def _translate_all(texts: dict[str, str], keys: list[str]) -> Settings:
    found: Settings = {}
    for key in keys:
        is_unset_dtype = aliases.name_of(key) == "precision" and texts[key].lower() in NOTHING
        if not is_unset_dtype:
            found.update(aliases.translate(key, texts[key]))
    return found
