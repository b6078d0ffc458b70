"""A run's settings, from the files that its trainer reads or writes. Imports no framework.

Every input takes the same way. A reader extracts candidate settings under flat keys (`inputs`),
one table gives them Megatron-LM's names (`aliases`), the trainer's profile says which keys count
and what the rest default to (`trainers`), and Megatron's own rules add the others (`derived`).
"""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Sequence

from ..triggers import CORE
from . import aliases, flags, hugging_face, inputs, interpolation, trainers
from .aliases import NOT_UNDERSTOOD
from .candidates import Candidates, Form
from .derived import add_derived
from .settings import DEFAULTS, FORMS, NOTHING, TRUE, Settings, Unreadable, in_release
from .trainers import Trainer

# Megatron-Bridge's dataset has these too, with values that say nothing of the job.
NOT_THE_JOBS = ("dataset.context_parallel_size", "dataset.data_parallel_size")
FALLBACKS = (
    "Some settings are only likely: they hold if no argument, variable or unread file changes "
    "them. Those can expose the run, but cannot clear it."
)
GUESSED = (
    "The trainer is a guess, so its defaults can expose the run, but cannot clear it. Name it "
    "with --trainer."
)
MODEL_BESIDE = (
    "The config.json in the same folder may be the run's model, so it can expose the run. Name it "
    "after the recipe, and it can clear the run too."
)


class Recipe(NamedTuple):
    """One job."""

    trainer: str
    settings: Settings
    likely: Settings  # also with fallbacks, which the job's environment may have replaced
    source: Candidates
    remarks: list[str]


def read(
    path: Path | None,
    typed: Sequence[str] = (),
    trainer: str | None = None,
    release: str | None = None,
    model: Path | None = None,
) -> list[Recipe]:
    """The jobs in a file or folder, or in the typed flags. With both, the flags add to the file.

    A job that does not name its megatron-core takes the defaults of `release`. `model` is a Hugging
    Face config, which gives what the job leaves out.
    """
    if path is None:
        jobs, added = [flags.read_typed(typed)], {}
    else:
        jobs = inputs.extract(path)
        added = _gather(flags.read_typed(typed), trainers.OTHER) if typed else {}
    of_the_model = hugging_face.read(model) if model else {}
    beside = _read_model_beside(path) if path and not model else {}
    recipes: list[Recipe] = []
    seen, refusals = set(), []
    for job in jobs:
        likely = job.likely or job
        profile, is_sure = (
            (trainers.TRAINERS[trainer], True) if trainer else trainers.recognise(likely)
        )
        if switch := _find_other_backend(likely, profile):
            refusals.append(f"by its {switch}, this job does not train with Megatron")
            continue
        if not _gather(likely, profile).keys() & DEFAULTS.keys():
            continue
        core = job.versions.get(CORE) or release
        sure_of = profile if is_sure else trainers.OTHER
        certain = _complete(job, sure_of, of_the_model, added, core)
        assumed = _complete(likely, profile, of_the_model, added, core)
        remarks = [*job.remarks, _describe_defaults(job, profile), profile.remark]
        if certain != assumed:
            remarks.append(FALLBACKS if is_sure else GUESSED)
        if beside and (with_model := _complete(likely, profile, beside, added, core)) != assumed:
            assumed = with_model
            remarks.append(MODEL_BESIDE)
        recipe = Recipe(profile.name, certain, assumed, job, list(filter(None, remarks)))
        identity = repr((recipe.likely, recipe.settings, job.versions, job.plugin_line))
        if identity not in seen:
            seen.add(identity)
            recipes.append(recipe)
    if not recipes and refusals:
        raise Unreadable(refusals[0])
    if not recipes:
        raise Unreadable(
            "it has no block of arguments, and no parallel sizes or other settings of Megatron's. "
            f"{FORMS}"
        )
    return recipes


def _read_model_beside(path: Path) -> Settings:
    file = path.parent / hugging_face.NAME
    with suppress(Unreadable, OSError):  # which is then some other config.json
        if path.is_file() and file.is_file() and file != path:
            return hugging_face.read(file)
    return {}


def _find_other_backend(job: Candidates, trainer: Trainer) -> str:
    """The key that says so, if the job does not train with Megatron."""
    for key, text in job.texts.items() if trainer.switch else ():
        is_ours = "megatron" in text.lower() or text.lower() in TRUE or "${" in text
        if re.fullmatch(trainer.switch, key) and not is_ours:
            return key
    return ""


def _complete(
    job: Candidates, trainer: Trainer, model: Settings, added: Settings, release: str | None
) -> Settings:
    defaults = trainer.defaults if _takes_defaults(job) else {}
    left_out = _translate_all(job.left_out, list(job.left_out))
    given = _gather(job, trainer)
    found = {**model, **in_release({**defaults, **left_out}, release), **given, **added}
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
    written = trainer.prepare(job.texts)
    for key in written:
        section = key.replace("._target_", "").rpartition(".")[0]
        is_read = section in trainer.sections or section in trainer.overriding
        if is_read and aliases.translate(key, "") and key not in NOT_THE_JOBS:
            by_section.setdefault(key if key in trainer.overriding else section, []).append(key)
    texts = interpolation.resolve(written, (key for keys in by_section.values() for key in keys))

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
