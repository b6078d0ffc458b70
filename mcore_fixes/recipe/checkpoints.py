"""The arguments or the YAML stored in a checkpoint. No weight is read, and no pickled code runs."""

from __future__ import annotations

import io
import pickle
import zipfile
from pathlib import Path
from typing import Dict

from . import configs, documents
from .candidates import UNKNOWN, Candidates, Form
from .settings import FORMS, Unreadable

ZIP = b"PK\3\4"
LARGEST_PICKLE = 256 * 2**20
YAML = ("run_config.yaml", "context/model.yaml", "model_config.yaml", "hparams.yaml", "args.json")
SAVED = ("common.pt", "mp_rank_00*/model_optim_rng.pt")


class Inert(Dict[object, object]):
    """Stands for every class and function that a pickle names. It keeps an object's attributes."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.update(state)

    def __call__(self, *args: object) -> Inert:
        return Inert()

    def extend(self, items: object) -> None:
        pass


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        # A new class each time, since a pickle can also set a class's attributes.
        return type("Inert", (Inert,), {})

    def persistent_load(self, identity: object) -> None:
        """In place of a tensor's storage."""


def read_folder(folder: Path) -> Candidates:
    """The stored arguments say more than the YAML beside them, but not every trainer has them."""
    problem = Unreadable(f"it holds none of {', '.join((*YAML, *SAVED))} and .metadata. {FORMS}")
    for place in (_latest(folder), folder):
        stored = [file for name in (*SAVED, ".metadata") for file in sorted(place.glob(name))]
        if stored:
            try:
                return read_file(stored[0])
            except Unreadable as error:
                problem = error
        for name in YAML:
            if (place / name).is_file():
                return configs.read(documents.read_file(place / name), place)
    raise problem


def _latest(folder: Path) -> Path:
    tracker = folder / "latest_checkpointed_iteration.txt"
    stated = tracker.read_text("utf-8-sig", "replace").strip() if tracker.is_file() else ""
    named = folder / (f"iter_{int(stated):07}" if stated.isdecimal() else "release")
    return named if named.is_dir() else max(folder.glob("iter_*"), default=folder)


def read_file(file: Path) -> Candidates:
    try:
        with zipfile.ZipFile(_common_state(file) if file.name == ".metadata" else file) as archive:
            [entry] = (each for each in archive.infolist() if each.filename.endswith("/data.pkl"))
            _check_size(entry.file_size)
            state = Unpickler(io.BytesIO(archive.read(entry))).load()
        arguments = (state[0] if isinstance(state, list) else state).get("args")
    except (Unreadable, OSError):
        raise
    except Exception as error:  # a damaged pickle can raise anything
        why = type(error).__name__
        raise Unreadable(f"{file.name} is damaged, or not a checkpoint ({why}). {FORMS}") from error
    if not isinstance(arguments, dict):
        raise Unreadable(f"{file.name} holds no arguments; try the job's log. {FORMS}")
    texts = {str(n): str(value) if _is_plain(value) else UNKNOWN for n, value in arguments.items()}
    return Candidates(Form.ARGUMENTS, texts)


def _common_state(metadata: Path) -> io.BytesIO:
    """From megatron-core 0.19 it lies among the weights, and the metadata says where."""
    _check_size(metadata.stat().st_size)
    with metadata.open("rb") as stream:
        places = Unpickler(stream).load()["storage_data"]
    for key, place in places.items():
        if key["fqn"].startswith("common_state"):
            _check_size(place["length"])
            with (metadata.parent / Path(place["relative_path"]).name).open("rb") as stream:
                stream.seek(place["offset"])
                return io.BytesIO(stream.read(place["length"]))
    raise Unreadable(f"the checkpoint holds no arguments; try the job's log. {FORMS}")


def _check_size(size: int) -> None:
    if not 0 <= size <= LARGEST_PICKLE:
        raise Unreadable(f"a checkpoint's pickle may have at most 256 MiB; try the log. {FORMS}")


def _is_plain(value: object) -> bool:
    items = value if isinstance(value, (list, tuple)) else [value]
    return all(item is None or isinstance(item, (str, int, float)) for item in items)
