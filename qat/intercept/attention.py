"""PyTorch's opaque attention functions, written out as ops that can be sites."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.intercept import ops
from qat.intercept.scopes import Call

# Runs one op under a label. Labels name sites in checkpoints: changing one changes the format.
Step = Callable[..., Any]


def decompose(call: Call, op: ops.Op, args: ops.Args, kwargs: ops.Kwargs) -> Any:
    """Run an attention function as its parts, in sight of `call`."""
    outer = call.label

    def step(label: str, function: Callable[..., Any], *operands: Any, **options: Any) -> Any:
        call.label = f"{outer} {label}"
        return function(*operands, **options)

    try:
        with call:
            return (_multi_head if op is ops.MULTI_HEAD else _scaled_dot_product)(step, *args, **kwargs)
    finally:
        call.label = outer


def _attend(
    step: Step, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, scale: float | None
) -> tuple[Tensor, Tensor]:
    scores = step("scores", torch.matmul, query, key.transpose(-2, -1))
    scores = step("scale", torch.mul, scores, 1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if mask is None:
        probabilities = step("probabilities", torch.softmax, scores, -1)
    else:
        if mask.dtype == torch.bool:
            blind = ~mask.any(-1, keepdim=True)
            scores = scores.masked_fill(~mask, -math.inf)
        else:
            blind = (mask == -math.inf).all(-1, keepdim=True)
            scores = step("mask", torch.add, scores, mask.to(scores.dtype))
        # A query that may see nothing gets zeros, as from the fused kernel, and not NaN.
        probabilities = step("probabilities", torch.softmax, scores.masked_fill(blind, 0), -1).masked_fill(blind, 0)
    if dropout > 0:
        probabilities = F.dropout(probabilities, dropout)
    return step("context", torch.matmul, probabilities.to(value.dtype), value), probabilities


def _scaled_dot_product(
    step: Step,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    if is_causal:
        past = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device).tril()
        attn_mask = past if attn_mask is None else _hide(attn_mask, ~past)
    return _attend(step, query, key, value, attn_mask, dropout_p, scale)[0]


def _hide(mask: Tensor, hidden: Tensor) -> Tensor:
    return mask & ~hidden if mask.dtype == torch.bool else torch.where(hidden, -math.inf, mask)


def _merge_masks(step: Step, masks: list[Tensor]) -> Tensor | None:
    """nn.MultiheadAttention's masks, where True hides, as one mask for SDPA, where True shows."""
    if not masks:
        return None
    merged = ~masks[0] if masks[0].dtype == torch.bool else masks[0]
    for mask in masks[1:]:
        if mask.dtype == torch.bool:
            merged = _hide(merged, mask)
        else:
            merged = _hide(mask, ~merged) if merged.dtype == torch.bool else step("masks", torch.add, merged, mask)
    return merged


def _multi_head(
    step: Step,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`F.multi_head_attention_forward`. Sequences are (length, batch, width)."""
    if is_causal and attn_mask is None:
        raise RuntimeError("is_causal is only a hint about attn_mask, so attn_mask must be given too")
    batched = query.ndim == 3
    if not batched:
        query, key, value = query.unsqueeze(1), key.unsqueeze(1), value.unsqueeze(1)
    length, batch, width = query.shape

    separate = in_proj_weight is None or use_separate_proj_weight
    weights = (q_proj_weight, k_proj_weight, v_proj_weight) if separate else in_proj_weight.chunk(3)  # type: ignore[union-attr]
    biases = (None, None, None) if in_proj_bias is None else in_proj_bias.chunk(3)
    query = step("query", F.linear, query, weights[0], biases[0])
    key = step("key", F.linear, key, weights[1], biases[1])
    value = step("value", F.linear, value, weights[2], biases[2])
    if bias_k is not None and bias_v is not None:
        key = step("key_bias", torch.cat, [key, bias_k.expand(1, batch, -1)])
        value = step("value_bias", torch.cat, [value, bias_v.expand(1, batch, -1)])

    query, key, value = [torch.unflatten(x, -1, (num_heads, -1)).permute(1, 2, 0, 3) for x in (query, key, value)]
    key = key if static_k is None else torch.unflatten(static_k, 0, (batch, num_heads))
    value = value if static_v is None else torch.unflatten(static_v, 0, (batch, num_heads))
    if add_zero_attn:
        key, value = F.pad(key, (0, 0, 0, 1)), F.pad(value, (0, 0, 0, 1))

    masks = []
    if attn_mask is not None:
        masks.append(torch.unflatten(attn_mask, 0, (batch, num_heads)) if attn_mask.ndim == 3 else attn_mask)
    if key_padding_mask is not None:
        masks.append(key_padding_mask.reshape(batch, 1, 1, -1))
    added_keys = (bias_k is not None) + add_zero_attn
    mask = _merge_masks(step, [F.pad(mask, (0, added_keys)) if added_keys else mask for mask in masks])

    dropout = dropout_p if training else 0.0
    probabilities = None
    if need_weights:
        context, probabilities = _attend(step, query, key, value, mask, dropout, None)
        if average_attn_weights:
            probabilities = step("average", torch.mean, probabilities, 1)
        if not batched:
            probabilities = probabilities.squeeze(0)
    else:
        context = step("attention", F.scaled_dot_product_attention, query, key, value, mask, dropout)
    context = context.permute(2, 0, 1, 3).reshape(length, batch, width)
    output = step("output", F.linear, context, out_proj_weight, out_proj_bias)
    return output if batched else output.squeeze(1), probabilities
