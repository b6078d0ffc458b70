"""The settings that each family's converter ignores.

A rule looks at both configs. It speaks up only if the converted one has the value that ignoring the
setting leaves there, so it does nothing after a converter that knows the setting.
"""

from __future__ import annotations

import math
import sys
from typing import Any, Callable, Iterator, NamedTuple

SLIDING = "sliding_attention"
# By the key of the original's RoPE scaling: Megatron's field, the value that Bridge always gives
# GPT-OSS, and the original's default.
YARN = {
    "factor": ("yarn_rotary_scaling_factor", 32, None),
    "original_max_position_embeddings": ("yarn_original_max_position_embeddings", 4096, None),
    "beta_fast": ("yarn_beta_fast", 32, 32),
    "beta_slow": ("yarn_beta_slow", 1, 1),
    "truncate": ("yarn_correction_range_round_to_int", False, True),
    "mscale": ("yarn_mscale", None, None),
    "mscale_all_dim": ("yarn_mscale_all_dim", None, None),
}


class Ignored(NamedTuple):
    setting: str
    cure: dict[str, Any] | None = None  # Megatron's fields; None if it has none for this


Rule = Callable[[Any, Any], Iterator[Ignored]]


def _read_rope(original: Any) -> tuple[str, dict[str, Any]]:
    scaling = getattr(original, "rope_scaling", None) or {}
    return scaling.get("rope_type") or scaling.get("type") or "default", scaling


def _list_windows(original: Any) -> list[int]:
    return [int(each == SLIDING) for each in getattr(original, "layer_types", None) or ()]


def qwens_window(original: Any, converted: Any) -> Iterator[Ignored]:
    has_window = _list_windows(original) or [1] * original.num_hidden_layers
    is_used = original.use_sliding_window and original.sliding_window and any(has_window)
    if is_used and converted.window_size is None:
        window = original.sliding_window - 1, 0
        cure = {"window_size": window, "window_attn_skip_freq": has_window}
        yield Ignored("use_sliding_window=True", cure)


def attention_bias(original: Any, converted: Any) -> Iterator[Ignored]:
    """The original then has a bias in the output projection too, and none in the MLP."""
    is_dropped = not converted.add_qkv_bias or converted.multi_latent_attention
    if getattr(original, "attention_bias", False) and is_dropped and not converted.add_bias_linear:
        yield Ignored("attention_bias=True")


def rope_type(original: Any, converted: Any) -> Iterator[Ignored]:
    """Dynamic scaling is left out, since it changes nothing up to the model's own length."""
    kind, scaling = _read_rope(original)
    if kind == "linear" and scaling["factor"] != 1 and not converted.seq_len_interpolation_factor:
        yield Ignored("rope_type='linear'", {"seq_len_interpolation_factor": scaling["factor"]})
    elif kind in ("llama3", "longrope") and not converted.rope_scaling:
        yield Ignored(f"rope_type={kind!r}")


def yarn(original: Any, converted: Any) -> Iterator[Ignored]:
    """Older converters drop it for some families, or leave out the original's defaults."""
    kind, scaling = _read_rope(original)
    if kind != "yarn":
        return
    fields = {name: getattr(converted, name, None) for name, _, _ in YARN.values()}
    if converted.position_embedding_type != "yarn":
        fields = {name: scaling.get(key, default) for key, (name, _, default) in YARN.items()}
        length = "yarn_original_max_position_embeddings"
        fields[length] = fields[length] or original.max_position_embeddings
        yield Ignored("rope_type='yarn'", {"position_embedding_type": "yarn", **fields})
    for key, (name, _, default) in YARN.items():
        if fields[name] is None and default is not None:
            yield Ignored(f"YaRN's default {key}", {name: scaling.get(key, default)})
    if wanted := scaling.get("attention_factor"):
        # Megatron's factor is (1 + slope * mscale) / (1 + slope * mscale_all_dim).
        slope = 0.1 * math.log(max(scaling["factor"], 1))
        mscale, of_all = fields["yarn_mscale"], fields["yarn_mscale_all_dim"]
        mscale, of_all = (1, 0) if mscale is None or of_all is None else (mscale, of_all)
        if not math.isclose((1 + slope * mscale) / (1 + slope * of_all), wanted, rel_tol=1e-6):
            cure = (
                {"yarn_mscale": (wanted - 1) / slope, "yarn_mscale_all_dim": 0.0} if slope else None
            )
            yield Ignored(f"attention_factor={wanted}", cure)


def deepseeks_settings(original: Any, converted: Any) -> Iterator[Ignored]:
    """Megatron always normalizes sigmoid scores, and its latent attention always interleaves."""
    if not original.norm_topk_prob and converted.moe_router_topk > 1:
        yield Ignored("norm_topk_prob=False")
    if not getattr(original, "rope_interleave", True):
        yield Ignored("rope_interleave=False")


def olmoes_settings(original: Any, converted: Any) -> Iterator[Ignored]:
    if original.norm_topk_prob and converted.moe_router_pre_softmax:
        can_be_set = converted.moe_router_topk > 1
        yield Ignored(
            "norm_topk_prob=True", {"moe_router_pre_softmax": False} if can_be_set else None
        )
    if original.clip_qkv is not None:
        yield Ignored(f"clip_qkv={original.clip_qkv}")


def gpt_oss_settings(original: Any, converted: Any) -> Iterator[Ignored]:
    limit = getattr(original, "swiglu_limit", 7)
    if converted.activation_func_clamp_value == 7 != limit:
        yield Ignored(f"swiglu_limit={limit}", {"activation_func_clamp_value": limit})
    window = original.sliding_window
    if tuple(converted.window_size or ()) in ((128, 0), (window, 0)) and window != 129:
        # Megatron's number leaves out the token itself.
        yield Ignored(f"sliding_window={window}", {"window_size": (window - 1, 0)})
    has_window = _list_windows(original)
    alternating = [(index + 1) % 2 for index in range(len(has_window))]
    if converted.window_attn_skip_freq == 2 and has_window != alternating:
        yield Ignored("layer_types", {"window_attn_skip_freq": has_window})


def gpt_oss_rope(original: Any, converted: Any) -> Iterator[Ignored]:
    kind, scaling = _read_rope(original)
    if kind != "yarn":
        if converted.position_embedding_type == "yarn":
            yield Ignored(
                f"rope_type={kind!r}",
                {"position_embedding_type": "rope", "yarn_rotary_scaling_factor": 1.0},
            )
        return
    for key, (name, released, default) in YARN.items():
        wanted = scaling.get(key, default)
        if wanted is not None and getattr(converted, name, None) == released != wanted:
            yield Ignored(f"YaRN's {key}={wanted}", {name: wanted})


def gemmas_settings(original: Any, converted: Any) -> Iterator[Ignored]:
    has_window = _list_windows(original)
    usual = [int(index % 6 < 5) for index in range(len(has_window))]
    if has_window != usual and tuple(converted.interleaved_attn_pattern) == (5, 1):
        # From 0.8 the pattern may be the list itself.
        module = sys.modules["megatron.bridge.models.gemma.gemma3_provider"]
        cure = {"interleaved_attn_pattern": list(original.layer_types)}
        yield Ignored("layer_types", cure if _takes_a_list(module) else None)
    if original.final_logit_softcapping and not getattr(converted, "final_logit_softcapping", None):
        yield Ignored(f"final_logit_softcapping={original.final_logit_softcapping}")


def _takes_a_list(provider_module: Any) -> bool:
    try:
        return bool(provider_module._is_local_attn_layer(1, [SLIDING]))
    except (TypeError, ValueError):
        return False


QWEN_3 = (qwens_window, attention_bias, rope_type, yarn)
RULES: dict[str, tuple[Rule, ...]] = {
    "llama": (rope_type, yarn),
    "qwen2": (qwens_window, rope_type, yarn),
    "qwen3": QWEN_3,
    "qwen3_moe": QWEN_3,
    "deepseek_v3": (deepseeks_settings, attention_bias),
    "olmoe": (olmoes_settings, rope_type, yarn),
    "gpt_oss": (gpt_oss_settings, gpt_oss_rope, rope_type, yarn),
    "gemma3_text": (gemmas_settings,),
}
