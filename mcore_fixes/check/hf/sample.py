"""Reading the sampled sequences from all ranks' files, one site at a time."""

from __future__ import annotations

import json
from collections import defaultdict
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...engine import settings
from ...record import sample_files as names
from ...record.sample_files import GRADIENTS, PLACES, VALUES, About
from ..reading import mixed_runs
from ..result import CannotJudge

# A token's key sorts it by its microbatch, row, document and position.
MICROBATCH, PLACE_FACTORS = 2**52, torch.tensor([2**40, 2**24, 1])


def find(folder: Path) -> dict[tuple[int, int], list[Path]]:
    """By the model and the step, in order."""
    found = defaultdict(list)
    for path in sorted(folder.iterdir()):
        if name := names.NAME.fullmatch(path.name):
            found[int(name[1]), int(name[2])].append(path)
    if not found:
        raise CannotJudge(
            f"{folder} holds no activations. Record the run with {settings.RECORD_ACTIVATIONS}=1 "
            "too, and look in its log for a warning from mcore-fixes."
        )
    return dict(sorted(found.items()))


class Sample:
    """Its tokens are in the order of their sequences. Those that a mask hides are left out."""

    def __init__(self, paths: list[Path], attempt: str) -> None:
        self._holders: dict[str, list[Path]] = defaultdict(list)  # by the tensor's name
        abouts = [self._open(path, attempt) for path in paths]
        self.about = abouts[0]
        self.about.layers_with_experts = [n for each in abouts for n in each.layers_with_experts]
        self.about.trained_adapters = [n for each in abouts for n in each.trained_adapters]
        self._microbatches = {name.partition("/")[0] for name in self._holders} - {names.WEIGHTS}

        keys, tokens = self._gather(names.TOKENS, VALUES)
        if not len(keys):
            raise CannotJudge(_describe_missing("the tokens"))
        self._keys = keys
        mask = self.require(names.MASK)
        is_visible = ~mask[:, names.IS_HIDDEN]
        self._keys, self.tokens = keys[is_visible], tokens[is_visible]
        self.positions = self._keys % PLACE_FACTORS[1]
        is_first = (self.positions == 0) | mask[is_visible, names.STARTS_A_DOCUMENT]
        starts = [*is_first.nonzero().flatten().tolist(), len(self._keys)]
        self.sequences = [slice(*each) for each in zip(starts, starts[1:])]
        self.longest = max(each.stop - each.start for each in self.sequences)
        # How many tokens, and how many documents of its row, come before each token.
        self.offsets = torch.cat([torch.arange(s.stop - s.start) for s in self.sequences])
        rows, number = self._keys // PLACE_FACTORS[0], is_first.cumsum(0)
        self.documents = number - number[torch.searchsorted(rows, rows)]
        self.counts = self._find_counted_tokens()

    def _open(self, path: Path, attempt: str) -> About:
        try:
            with safe_open(path, "pt") as file:
                fields = json.loads(file.metadata()[names.METADATA])
                for name in file.keys():  # noqa: SIM118
                    self._holders[name].append(path)
            if fields.pop("format") != names.FORMAT:
                raise CannotJudge(f"{path} needs the later mcore-fixes that wrote it.")
            about = About(**fields)
        except (SafetensorError, ValueError, LookupError, TypeError) as error:
            raise CannotJudge(
                f"{path} is cut short or was changed. It is binary, so copy it again, and not as "
                "text."
            ) from error
        if about.attempt != attempt:
            raise mixed_runs(path)
        return about

    def _find_counted_tokens(self) -> Tensor:
        """Tokens after a sequence's last one with a gradient are taken for padding."""
        last_layer = names.name_layer(self.about.layers - 1)
        gradients = self.read(f"{last_layer}.{names.OUTPUT}", GRADIENTS)
        if gradients is None or not gradients.any():
            return torch.ones(len(self.tokens), dtype=torch.bool)
        has_one = (gradients != 0).any(1)
        return torch.cat([has_one[each].flip(0).cumsum(0).flip(0) > 0 for each in self.sequences])

    def _gather(self, site: str, part: str) -> tuple[Tensor, Tensor]:
        keys, rows = [], []
        for microbatch in self._microbatches:
            prefix = f"{microbatch}/{site}"
            for path in self._holders.get(f"{prefix}/{part}", []):
                with safe_open(path, "pt") as file:
                    places = file.get_tensor(f"{prefix}/{PLACES}")
                    keys.append(int(microbatch) * MICROBATCH + (places * PLACE_FACTORS).sum(1))
                    rows.append(file.get_tensor(f"{prefix}/{part}"))
        if not keys:
            return torch.zeros(0, dtype=torch.long), torch.zeros(0)
        in_order, order = torch.cat(keys).sort()
        return in_order, torch.cat(rows)[order]

    def read(self, site: str, part: str = VALUES) -> Tensor | None:
        """One row for each token. None unless all of them were recorded."""
        keys, rows = self._gather(site, part)
        if not torch.isin(self._keys, keys).all():
            return None
        return rows[torch.searchsorted(keys, self._keys)]

    def require(self, site: str) -> Tensor:
        rows = self.read(site)
        if rows is None:
            raise CannotJudge(_describe_missing(site))
        return rows

    def read_weights(self, owner: str) -> dict[str, Tensor]:
        """The first values of each of a layer's matrices, by its name."""
        prefix, found = f"{names.WEIGHTS}/{owner}/", {}
        for name in (name for name in self._holders if name.startswith(prefix)):
            with safe_open(self._holders[name][0], "pt") as file:
                found[f"{owner}.{name[len(prefix) :]}"] = file.get_tensor(name)
        return found


def _describe_missing(what: str) -> str:
    return (
        f"The activations lack {what} for some of the sampled tokens. Copy the "
        ".activations.safetensors files of all nodes into the folder. If they are all there, the "
        "layers were compiled, ran without a graph, or were not called as modules, as under "
        "--overlap-moe-expert-parallel-comm. Record without that."
    )
