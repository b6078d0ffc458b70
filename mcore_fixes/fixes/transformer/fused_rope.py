"""The fused rotary embedding drops YaRN's scale, and on packed rows also the interleaving.

We keep the kernel, which reads nothing on the host. We reorder the channels around it, and scale
its result.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .._calls import Arguments
from .._probing import probe
from .._upstream import MEGATRON_LM
from ._rotary import APPLY_ROPE, PARAMETERS, comes_back_unchanged

if TYPE_CHECKING:
    from torch import Tensor

ID = "fused-rope"
SCALE = "The fused rotary embedding would ignore YaRN's scale. The fix scales its result."
INTERLEAVING = (
    "The fused rotary embedding would ignore rotary_interleaved on packed rows. The fix reorders "
    "the channels around it."
)


def wrap(original: Function) -> Function:
    def apply_rotary_pos_emb(*args: Any, **kwargs: Any) -> Any:
        config = args[2] if len(args) > 2 else kwargs.get("config")
        has_scale = len(args) > 4 or kwargs.get("mscale", 1.0) != 1.0
        if not (has_scale or getattr(config, "__dict__", {}).get("rotary_interleaved")):
            return original(*args, **kwargs)
        arguments = Arguments(PARAMETERS, args, kwargs)
        drops_scale, drops_interleaving = _find_what_is_dropped(arguments) or (False, False)
        must_scale = drops_scale and should_fix(ID, SCALE)
        must_reorder = drops_interleaving and should_fix(ID, INTERLEAVING)
        if not (must_scale or must_reorder):
            return original(*args, **kwargs)
        import torch

        t, freqs, mscale = arguments.get("t"), arguments.get("freqs"), arguments.get("mscale")
        width = freqs.size(-1)  # the channels after these are not rotated
        arguments["t"] = t[..., :width]
        if must_reorder:
            arguments["t"] = _regroup_channels(t[..., :width], -1, 2)
            arguments["freqs"] = _regroup_channels(freqs, -1, 2)
        if must_scale:
            arguments["mscale"] = 1.0
        rotated = arguments.pass_to(original)
        if must_reorder:
            rotated = _regroup_channels(rotated, 2, -1)
        if must_scale:
            rotated = rotated * mscale
        return rotated if width == t.size(-1) else torch.cat([rotated, t[..., width:]], dim=-1)

    return apply_rotary_pos_emb


def _regroup_channels(tensor: Tensor, rows: int, columns: int) -> Tensor:
    """With (-1, 2), the channels a, A, b, B become a, b, A, B. (2, -1) undoes that."""
    regrouped: Tensor = tensor.unflatten(-1, (rows, columns)).transpose(-1, -2).flatten(-2)
    return regrouped


@never_raises(ID)
def _find_what_is_dropped(arguments: Arguments) -> tuple[bool | None, bool | None]:
    """The probes ask the function that attention calls, so that a cure above ours counts too."""
    from megatron.core.transformer.attention import apply_rotary_pos_emb as apply

    config, is_packed = arguments.get("config"), arguments.get("cu_seqlens") is not None
    if not config.apply_rope_fusion or config.multi_latent_attention:  # which has its own kernels
        return False, False
    return (
        arguments.get("mscale") not in (None, 1.0) and _probe_scale(apply, is_packed),
        is_packed and config.rotary_interleaved and _probe_interleaving(apply),
    )


@probe(ID)
def _probe_scale(apply: Function, is_packed: bool) -> bool:
    return comes_back_unchanged(apply, is_packed, mscale=2.0)


@probe(ID)
def _probe_interleaving(apply: Function) -> bool:
    return comes_back_unchanged(apply, is_packed=True, rotary_interleaved=True)


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="The fused rotary embedding ignores YaRN's scale, and on packed rows the interleaving",
    example="In a packed row, (1, 0, 0, 0) is turned by a quarter, interleaved and with a scale of "
    "2. It becomes (0, 0, 1, 0), or from 0.17 (0, 1, 0, 0). It should become (0, 2, 0, 0).",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.12", fixed_in="0.20")},
    only_with="transformer-engine",
    requires="apply_rope_fusion and not multi_latent_attention",
    triggers=[
        When(
            "rotary_interleaved",
            releases=Releases(fixed_in="0.17"),
            only_if="the trainer packs sequences",
        ),
        When("position_embedding_type == 'yarn'", releases=Releases("0.15", fixed_in="0.16")),
        When(
            "position_embedding_type == 'yarn'",
            releases=Releases("0.16"),
            only_if="the trainer packs sequences",
        ),
    ],
    check_finds=("layer",),
    targets=[Target(wrap, APPLY_ROPE)],
    report=f"{MEGATRON_LM}/pull/2038",
    upstream_commit="987395813bc2b45f0ba7a72983a3a41c7e92292b",
    every_rank=False,
)
