"""The families of models that llama.cpp builds as transformers does: their settings, and how their tensors differ."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor

from qat.errors import QatError

_GELU = ("gelu_pytorch_tanh", "gelu_new")


class Family(NamedTuple):
    architecture: gguf.MODEL_ARCH
    activations: tuple[str, ...] = ("silu", "swish")
    biases: tuple[str, ...] = ()  # the layers whose bias llama.cpp adds
    pairs_neighbours: bool = False  # its rotary embedding turns rows 2i and 2i + 1, not i and i + half
    norms_add_one: bool = False
    only_tied: bool = False
    window_period: int = 1  # all but each this many-th layer attend within a window
    wide_depth: int | None = None  # at this depth, llama.cpp scales scores by the width per head, not the head's size


_QKV = ("q_proj", "k_proj", "v_proj")
FAMILIES = {
    "llama": Family(
        gguf.MODEL_ARCH.LLAMA, biases=(*_QKV, "o_proj", "gate_proj", "up_proj", "down_proj"), pairs_neighbours=True
    ),
    "qwen2": Family(gguf.MODEL_ARCH.QWEN2, biases=_QKV),
    "qwen3": Family(gguf.MODEL_ARCH.QWEN3),
    "gemma": Family(gguf.MODEL_ARCH.GEMMA, _GELU, norms_add_one=True, only_tied=True),
    "gemma2": Family(gguf.MODEL_ARCH.GEMMA2, _GELU, norms_add_one=True, only_tied=True, window_period=2, wide_depth=46),
    "gemma3_text": Family(gguf.MODEL_ARCH.GEMMA3, _GELU, norms_add_one=True, window_period=6, wide_depth=62),
}


def family_of(model: Any) -> Family:
    """Raises unless llama.cpp computes what this model does."""
    config, name = model.config, type(model).__name__
    family = FAMILIES.get(config.model_type)
    if family is None or not name.endswith("ForCausalLM"):
        raise QatError(
            f"This is a {name} of the family '{config.model_type}', and GGUF is written for causal language models "
            f"of: {', '.join(FAMILIES)}. Choose format='compressed-tensors'."
        )
    for difference in _differences(family, model):
        raise QatError(f"llama.cpp would not compute this {name}: it does not take {difference}.")
    return family


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _rope(config: Any, layers: str = "full_attention") -> dict[str, Any]:
    return config.rope_parameters.get(layers, config.rope_parameters)


def _differences(family: Family, model: Any) -> Iterator[str]:
    config = model.config
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    if activation not in family.activations:
        yield f"the activation {activation}"
    for name, _ in model.named_parameters():
        if name.endswith(".bias") and not any(f".{layer}." in name for layer in family.biases):
            yield f"the bias {name}"
    for number, kind in enumerate(getattr(config, "layer_types", None) or (), 1):
        if kind != ("sliding_attention" if number % family.window_period else "full_attention"):
            yield f"{kind} in layer {number - 1}"
    is_wide = config.num_hidden_layers == family.wide_depth
    scalar = config.hidden_size // config.num_attention_heads if is_wide else _head_size(config)
    if getattr(config, "query_pre_attn_scalar", scalar) != scalar:
        yield f"query_pre_attn_scalar={config.query_pre_attn_scalar}"
    if getattr(config, "use_bidirectional_attention", False):
        yield "bidirectional attention"
    if family.window_period == 6 and config.attn_logit_softcapping:
        yield "attn_logit_softcapping"
    if family.window_period == 2 and not (config.attn_logit_softcapping and config.final_logit_softcapping):
        yield "logits without a soft cap"
    rope, local = _rope(config), _rope(config, "sliding_attention")
    known = {"default": (), "linear": ("factor",), "yarn": ("factor", "original_max_position_embeddings")}
    if family.pairs_neighbours:
        known["llama3"] = (*known["yarn"], "low_freq_factor", "high_freq_factor")
    given = {key for key, value in rope.items() if value is not None} - {"rope_type", "type", "rope_theta"}
    if rope["rope_type"] not in known or not given <= set(known[rope["rope_type"]]):
        yield f"rope_parameters={rope}"
    if family.window_period > 1 and local["rope_type"] != "default":
        yield f"rope_parameters={local} within a window"


def add_settings(writer: gguf.GGUFWriter, family: Family, config: Any) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(_head_size(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if family.window_period > 1:
        writer.add_sliding_window(config.sliding_window)
        writer.add_rope_freq_base_swa(_rope(config, "sliding_attention")["rope_theta"])
    if cap := getattr(config, "attn_logit_softcapping", None):
        writer.add_attn_logit_softcapping(cap)
    if cap := getattr(config, "final_logit_softcapping", None):
        writer.add_final_logit_softcapping(cap)

    rope = _rope(config)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "llama3":
        writer.add_tensor("rope_freqs.weight", _slowing(config).numpy())


def _slowing(config: Any) -> Tensor:
    """What each rotary frequency is divided by."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    plain = torch.logspace(0, -math.log10(_rope(config)["rope_theta"]), len(scaled) + 1, dtype=torch.float64)[:-1]
    return (plain / scaled).float()


def stored_rows(family: Family, config: Any, name: str, rows: Tensor) -> Tensor:
    """A tensor as llama.cpp reads it. The rows of a quantized one are bytes, and so carry their scales along."""
    if family.norms_add_one and name.endswith("norm.weight"):
        return rows + 1
    if family.pairs_neighbours and name.split(".")[-2] in ("q_proj", "k_proj"):
        return rows.unflatten(0, (-1, 2, _head_size(config) // 2)).transpose(1, 2).flatten(0, 2)
    return rows
