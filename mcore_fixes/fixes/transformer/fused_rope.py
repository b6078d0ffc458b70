"""The fused rotary embedding drops YaRN's scale, and on packed rows also the interleaving.

We send those calls down the unfused path, which heeds both.
"""

from __future__ import annotations

import importlib
import warnings
from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .._backends import ProbeGroup
from .._calls import Arguments, parameter_names, replacing_attribute
from .._compiling import never_compiled
from .._upstream import MEGATRON_LM, ROPE_UTILS
from ._rotary import APPLY_ROPE, PARAMETERS, without_fusion

if TYPE_CHECKING:
    from torch import Tensor

ID = "fused-rope"
MESSAGE = (
    "The fused rotary embedding would ignore {option}. The fix uses the unfused one for these "
    "calls, which is slower."
)

_probed: dict[object, bool] = {}
_is_probing = False


def wrap(original: Function) -> Function:
    def apply_rotary_pos_emb(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(PARAMETERS, args, kwargs)
        option = None if _is_probing else _find_dropped_option(arguments)
        if option and should_fix(ID, MESSAGE.format(option=option)):
            arguments["config"] = without_fusion(arguments.get("config"))
        return arguments.pass_to(original)

    return apply_rotary_pos_emb


@never_raises(ID)
def _find_dropped_option(arguments: Arguments) -> str | None:
    config = arguments.get("config")
    if not config.apply_rope_fusion or config.multi_latent_attention:  # which has its own kernels
        return None
    is_packed = arguments.get("cu_seqlens") is not None
    if arguments.get("mscale") not in (None, 1.0) and _is_dropped("mscale", is_packed):
        return "mscale"
    if is_packed and config.rotary_interleaved and _is_dropped("rotary_interleaved", is_packed):
        return "rotary_interleaved"
    return None


@never_compiled
def _is_dropped(option: str, is_packed: bool) -> bool:
    """Asks the function that attention calls, so that a trainer's cure above ours counts too."""
    from megatron.core.transformer import attention

    global _is_probing
    case = attention.apply_rotary_pos_emb, option, is_packed
    if case not in _probed:
        _is_probing = True
        try:
            _probed[case] = _comes_back_unchanged(*case)
        finally:
            _is_probing = False
    return _probed[case]


def _comes_back_unchanged(apply: Function, option: str, is_packed: bool) -> bool:
    """With kernels that return their input, unless they are told of the option."""
    import torch

    from megatron.core.transformer import TransformerConfig

    def kernel(t: Tensor, *others: object, interleaved: bool = False, **more: object) -> Tensor:
        return -t if interleaved else t

    config = TransformerConfig(num_layers=1, hidden_size=2, num_attention_heads=1)
    config.apply_rope_fusion = True
    config.rotary_interleaved = option == "rotary_interleaved"
    t = torch.ones((2, 1, 2) if is_packed else (2, 1, 1, 2), device="cpu")
    options: dict[str, object] = {"mscale": 2.0} if option == "mscale" else {}
    if is_packed:
        options["cu_seqlens"] = torch.tensor([0, 2], dtype=torch.int, device="cpu")
    rope_utils = importlib.import_module(ROPE_UTILS)
    if "cp_group" in parameter_names(rope_utils.apply_rotary_pos_emb, "apply_rotary_pos_emb"):
        options["cp_group"] = ProbeGroup(1)
    packed_kernel = replacing_attribute(rope_utils, "fused_apply_rotary_pos_emb_thd", kernel)
    plain_kernel = replacing_attribute(rope_utils, "fused_apply_rotary_pos_emb", kernel)
    with packed_kernel, plain_kernel, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        rotated = apply(t, torch.ones(2, 1, 1, 2, device="cpu"), config=config, **options)
    return bool(rotated.equal(t))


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
    targets=[Target(wrap, APPLY_ROPE)],
    report=f"{MEGATRON_LM}/pull/2038",
    upstream_commit="987395813bc2b45f0ba7a72983a3a41c7e92292b",
    every_rank=False,
)
