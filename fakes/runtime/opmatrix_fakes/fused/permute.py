"""Paddle's moe_permute and moe_unpermute: from the tokens that deep_ep delivers to rows for each expert, and back."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ..tensors import Array, poisoned, to_tensor
from . import count_blocks, enforce, read

_MOST_EXPERTS, _MOST_CHOICES = 384, 16
_TOKENS_PER_BLOCK = 32


def moe_permute(
    hidden_states: Any,
    scale: Any,
    expert_routemap_topk: Any,
    expert_prob_topk: Any,
    num_experts: int,
    tokens_per_expert: Sequence[int],
    padding_alignment: int,
    do_gather: bool,
    using_ue8m0_scale: bool = False,
    return_expert_indices: bool = False,
    override_buffer_size: int = -1,
) -> tuple[Any, ...]:
    tokens = read("hidden_states", hidden_states, 2, "bfloat16", "float8_e4m3fn")
    choices = read("expert_routemap_topk", expert_routemap_topk, 2, "int32")
    probs = read("expert_prob_topk", expert_prob_topk, 2, "float32")
    scale_type = "int32" if using_ue8m0_scale else "float32"
    has_scales = scale is not None or (do_gather and tokens.dtype == ml_dtypes.float8_e4m3fn)
    scales = read("scale", scale, 2, scale_type) if has_scales else None
    enforce(choices.shape[1] <= _MOST_CHOICES, f"topk must be at most {_MOST_CHOICES}")
    enforce(0 < num_experts <= _MOST_EXPERTS, f"num_experts must be from 1 to {_MOST_EXPERTS}")
    enforce(padding_alignment > 0, "padding_alignment must be positive")
    agree = probs.shape == choices.shape and len(choices) == len(tokens) <= len(tokens if scales is None else scales)
    enforce(agree, "the routing, its probabilities and the scales must have a row for each token")

    chosen = choices[:, :, None] == np.arange(num_experts)
    routed = chosen.any(axis=1)
    overridden = override_buffer_size >= 0
    counts = routed.sum(axis=0) if overridden else np.array(tokens_per_expert[:num_experts], np.int64)
    # The device checks neither of these, and writes over other memory.
    enforce(len(counts) == num_experts and (counts >= routed.sum(axis=0)).all(), "tokens_per_expert is too small")
    sizes = counts + -counts % padding_alignment
    starts, length = sizes.cumsum() - sizes, override_buffer_size if overridden else int(sizes.sum())
    rowmap = _place(routed, starts, counts)
    enforce(rowmap.max(initial=-1) < length, "override_buffer_size is too small")

    token, expert = np.nonzero(routed)
    # With an overridden size, nothing clears the padding.
    padding = [] if overridden else list(map(slice, starts + counts, starts + sizes))

    def scatter(rows: Array, filler: int = 0) -> Any:
        result = poisoned((length, *rows.shape[1:]), rows.dtype)
        for gap in padding:
            result[gap] = filler
        result[rowmap[token, expert]] = rows
        return to_tensor(result)

    return (
        scatter(tokens[token]) if do_gather else to_tensor(tokens[:0]),
        to_tensor(rowmap),
        scatter(probs[token, chosen[token, :, expert].argmax(axis=1)]),
        scatter(scales[token]) if do_gather and scales is not None else to_tensor(np.empty(0, scale_type)),
        scatter(expert.astype(np.int32), -1) if return_expert_indices else to_tensor(np.empty(0, np.int32)),
    )


def moe_unpermute(
    unzipped_tokens: Any,
    zipped_expertwise_rowmap: Any,
    expert_routemap_topk: Any,
    unzipped_token_probs: Any,
    total_zipped_tokens_num: int,
    num_experts: int,
    use_mix_precision: bool,
    using_weighted_combine: bool = False,
) -> tuple[Any, Any]:
    """The device sums in float32 whatever use_mix_precision says."""
    rows = read("unzipped_tokens", unzipped_tokens, 2, "bfloat16")
    rowmap = read("zipped_expertwise_rowmap", zipped_expertwise_rowmap, 2, "int32")[:total_zipped_tokens_num]
    choices = read("expert_routemap_topk", expert_routemap_topk, 2, "int32")[:total_zipped_tokens_num]
    probs = read("unzipped_token_probs", unzipped_token_probs, None, "float32").ravel()
    enforce(0 < num_experts <= _MOST_EXPERTS, f"num_experts must be from 1 to {_MOST_EXPERTS}")
    # The device checks none of these, and reads other memory.
    agree = rowmap.shape == (total_zipped_tokens_num, num_experts) and len(choices) == total_zipped_tokens_num
    enforce(agree, "the row map must be [tokens, experts], and the routing must have a row for each token")
    enforce(choices.max(initial=-1) < num_experts, "the routing names an expert beyond num_experts")
    enforce(rowmap.max(initial=-1) < min(len(rows), len(probs)), "the row map points beyond the rows or their probs")

    total = np.zeros((len(rowmap), rows.shape[1]), np.float32)
    if not rows.size:  # The device returns before it writes anything.
        return to_tensor(poisoned(total.shape, rows.dtype)), to_tensor(poisoned(choices.shape, np.float32))
    # The device copies the row of a token that has one expert, and so leaves out its weight.
    weighted = using_weighted_combine & ((rowmap >= 0).sum(axis=1) > 1)
    with np.errstate(all="ignore"):
        for sources in rowmap.T:
            here = sources >= 0
            weights = np.where(weighted[here], probs[sources[here]], 1)
            total[here] += rows[sources[here]].astype(np.float64) * weights[:, None]
        summed = total.astype(rows.dtype)
    sources = np.take_along_axis(rowmap, np.maximum(choices, 0), axis=1)
    zipped_probs = np.where(choices < 0, 0, np.where(sources < 0, np.nan, probs[sources]))
    return to_tensor(summed), to_tensor(zipped_probs.astype(np.float32))


def _place(routed: Array, starts: Array, counts: Array) -> Array:
    """Each token's row under each expert, or -1. The later half of the tokens is placed from the expert's end, so a
    count that is too large leaves a gap in the middle."""
    rows = starts + routed.cumsum(axis=0) - 1
    earlier_half = _TOKENS_PER_BLOCK * count_blocks(len(routed), 2 * _TOKENS_PER_BLOCK)
    rows[earlier_half:] += counts - routed.sum(axis=0)
    return np.where(routed, rows, -1).astype(np.int32)
