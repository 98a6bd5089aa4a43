"""flashmask_attention in float64, with a bound on each element's error. See docs/reference/attention.md."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass

import numpy as np

from opmatrix.errors import UsageError
from opmatrix.reference.attention_bounds import (
    EXP_ALLOWANCE,
    EXP_FLOOR,
    FORMATS,
    STEP,
    Bounded,
    KeyHead,
    Rounding,
    Strip,
    growth,
    summed,
)
from opmatrix.reference.attention_visibility import TILE, Array, Keys, Visibility, check_indices

MAX_TOKENS = 2**17
# In each of q, k, v and the output. A result and its bound take 16 bytes for each.
MAX_ELEMENTS = 2**26
# Query-key pairs in tiles that are not wholly hidden, over all heads.
MAX_PAIRS = 2**32
SINK_TYPES = (*FORMATS, "float32")

__all__ = ["Attention", "Bounded", "attention"]


@dataclass(frozen=True)
class Call:
    q: Array
    k: Array
    v: Array
    indices: Array | None
    causal: bool
    top_left: bool
    scale: float | None = None
    block_mask: Array | None = None
    sink: Array | None = None
    dout: Array | None = None

    def __post_init__(self) -> None:
        for name in ("q", "k", "v", "indices", "block_mask", "sink", "dout"):
            array = getattr(self, name)
            if not isinstance(array, np.ndarray) and (array is not None or name in ("q", "k", "v")):
                remedy = "Pass a mask's .indices" if name == "indices" else "Convert it bit for bit"
                raise UsageError(f"{name} must be a NumPy array, not {type(array).__name__}. {remedy}.")
        self._check_operands()
        self._check_mask()
        self._check_work()
        for name in ("q", "k", "v", "dout", "sink"):
            array = getattr(self, name)
            if array is not None and not np.isfinite(array).all():
                raise UsageError(f"{name} holds NaN or infinity. Even hidden values must be finite: 0 x NaN is NaN.")

    def visibility(self, batch: int, head: int) -> Visibility:
        """The mask of a query head."""
        indices, blocks = (
            None if mask is None else mask[batch, head * mask.shape[1] // self.q.shape[2]]
            for mask in (self.indices, self.block_mask)
        )
        queries, keys = self.q.shape[1], self.k.shape[1]
        return Visibility(queries, keys, indices, self.causal, top_left=self.top_left, block_mask=blocks)

    def _check_operands(self) -> None:
        q, k, v = self.q, self.k, self.v
        dtypes = [x.dtype.name for x in (q, k, v, self.dout) if x is not None]
        if len(set(dtypes)) > 1 or dtypes[0] not in FORMATS:
            raise UsageError(
                f"q, k, v and dout must all be float16 or all ml_dtypes.bfloat16, not {', '.join(dtypes)}. "
                "Round them first; view Paddle's uint16 arrays as ml_dtypes.bfloat16."
            )
        shapes = f"q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}"
        if any(x.ndim != 4 or x.size == 0 for x in (q, k, v)):
            raise UsageError(f"Each of {shapes} must be [batch, sequence, head, dimension], and not empty.")
        if (k.shape[0], k.shape[3]) != (q.shape[0], q.shape[3]) or v.shape[:3] != k.shape[:3]:
            raise UsageError(f"{shapes} do not fit: q and k share batch and dimension, k and v all but the dimension.")
        if q.shape[2] % k.shape[2]:
            raise UsageError(f"The {k.shape[2]} heads of k must divide the {q.shape[2]} heads of q.")
        out_shape = (*q.shape[:3], v.shape[3])
        if self.dout is not None and self.dout.shape != out_shape:
            raise UsageError(f"dout must have the output's shape {list(out_shape)}, not {list(self.dout.shape)}.")
        if self.sink is not None and (self.sink.shape != q.shape[2:3] or self.sink.dtype.name not in SINK_TYPES):
            raise UsageError(
                f"learnable_sink must be {' or '.join(SINK_TYPES)} [{q.shape[2]}], "
                f"not {self.sink.dtype} {list(self.sink.shape)}."
            )
        if self.scale is not None and not (isinstance(self.scale, numbers.Real) and 0 < self.scale < math.inf):
            raise UsageError(f"softmax_scale must be positive and finite, not {self.scale!r}.")
        if max(q.shape[1], k.shape[1]) > MAX_TOKENS or max(q.size, k.size, v.size, math.prod(out_shape)) > MAX_ELEMENTS:
            raise UsageError(
                f"{shapes} are beyond the reference's limits of {MAX_TOKENS:,} tokens and {MAX_ELEMENTS:,} elements "
                "in an array. Check fewer heads at a time, or a shorter sequence."
            )

    def _check_mask(self) -> None:
        batches, queries, heads, _ = self.q.shape
        _, keys, shared_heads, _ = self.k.shape
        if self.indices is not None:
            check_indices(self.indices, self.causal, queries)
        for name, mask, tail in [
            ("startend_row_indices", self.indices, (keys,)),
            ("block_mask", self.block_mask, (-(-queries // TILE), -(-keys // TILE))),
        ]:
            allowed = [(batches, mask_heads, *tail) for mask_heads in sorted({1, shared_heads, heads})]
            if mask is not None and (mask.ndim != 4 or mask.shape[: 2 + len(tail)] not in allowed):
                starts = " or ".join(str(list(shape)) for shape in allowed)
                raise UsageError(f"{name} has the shape {list(mask.shape)}; it needs four axes that start {starts}.")

    def _check_work(self) -> None:
        batches, queries, heads, _ = self.q.shape
        if batches * heads * queries * self.k.shape[1] <= MAX_PAIRS:
            return
        pairs = 0
        for batch, head in np.ndindex(batches, heads):
            pairs += self.visibility(batch, head).pairs()
            if pairs > MAX_PAIRS:
                raise UsageError(
                    f"This call has more than {MAX_PAIRS:,} query-key pairs outside hidden tiles, the reference's "
                    "limit. Check fewer heads at a time, or use a sparser mask."
                )


@dataclass(frozen=True)
class Attention:
    """`lse` is [batch, head, query], and -inf on a row that sees nothing. The rest have their tensors' shapes."""

    out: Bounded
    lse: Bounded
    # [batch, head, query]: True where a row sees no key.
    empty: Array
    # By name: "dq", "dk", "dv" and, with a sink, "dsink". Empty without `dout`.
    gradients: dict[str, Bounded]


def attention(
    q: Array,
    k: Array,
    v: Array,
    startend_row_indices: Array | None = None,
    *,
    causal: bool = False,
    softmax_scale: float | None = None,
    block_mask: Array | None = None,
    learnable_sink: Array | None = None,
    dout: Array | None = None,
    top_left: bool = False,
    exact: bool = False,
) -> Attention:
    """What flashmask_attention should give for these float16 or bfloat16 arrays; with `dout`, its gradients too.

    Causality aligns the last query with the last key, or with `top_left` the first with the first, as FA2 does.
    `exact` tightens the bounds for inputs in which each row's visible scores are equal and the scale is a power
    of two. Raises UsageError for a wrong call, and for one beyond the limits in `attention_call`.
    """
    call = Call(q, k, v, startend_row_indices, causal, top_left, softmax_scale, block_mask, learnable_sink, dout)
    scale = q.shape[3] ** -0.5 if softmax_scale is None else float(softmax_scale)
    if exact and (learnable_sink is not None or math.frexp(scale)[0] != 0.5):
        raise UsageError("exact=True needs a softmax_scale that is a power of two, and no sink.")
    return _Walk(call, scale, Rounding(q.dtype, exact)).run()


class _Walk:
    """Fills the results one key head at a time, so that only that head is ever held in float64."""

    def __init__(self, call: Call, scale: float, rounding: Rounding) -> None:
        self.call, self.scale, self.rounding = call, scale, rounding
        batches, queries, heads, _ = call.q.shape
        self.group = heads // call.k.shape[2]
        self.sinks = np.full(heads, -np.inf) if call.sink is None else call.sink.astype(np.float64)
        self.out = _zeros((batches, queries, heads, call.v.shape[3]))
        self.lse = _zeros((batches, heads, queries))
        self.lse.value[...] = self.sinks[:, None]
        self.empty = np.ones((batches, heads, queries), bool)
        self.gradients = {}
        if call.dout is not None:
            self.gradients = {"dq": _zeros(call.q.shape), "dk": _zeros(call.k.shape), "dv": _zeros(call.v.shape)}
        self.sink_terms = _zeros((batches, heads, queries))

    def run(self) -> Attention:
        for batch, shared in np.ndindex(self.call.k.shape[0], self.call.k.shape[2]):
            self._key_head(batch, shared)
        if self.call.sink is not None:
            # A row that sees nothing has the sink alone in its sum.
            self.lse.bound[self.empty] = EXP_ALLOWANCE + 4 * STEP * np.abs(self.lse.value[self.empty])
            if self.gradients:
                self.gradients["dsink"] = self._sink_gradient(self.call.sink)
        return Attention(self.out, self.lse, self.empty, self.gradients)

    def _key_head(self, batch: int, shared: int) -> None:
        kv = KeyHead(self.call.k[batch, :, shared], self.call.v[batch, :, shared])
        heads = range(shared * self.group, (shared + 1) * self.group)
        masks = [self.call.visibility(batch, head) for head in heads]
        viewers = np.sum([mask.viewers() for mask in masks], axis=0) + self.group
        where = np.s_[batch, :, shared]
        for head, mask in zip(heads, masks, strict=True):
            shares = self._empty_shares(batch, head, kv)
            for rows, keys in mask.strips():
                q = self.call.q[batch, rows, head].astype(np.float64)
                strip = Strip(q, kv, keys, mask.hidden(rows, keys), self.scale, self.sinks[head], self.rounding)
                self._keep(strip, batch, head, rows)
                if shares:
                    self._keep_gradients(strip, batch, head, rows, keys, viewers, shares)
            # FA2 rounds each query head's share before it adds them up.
            for name, share in shares.items():
                self.gradients[name].value[where] += share.value
                self.gradients[name].bound[where] += self.rounding.result(share.value, share.bound)
        if self.gradients and self.group > 1:
            for total in (self.gradients["dk"], self.gradients["dv"]):
                total.bound[where] = self.rounding.result(total.value[where], total.bound[where])

    def _keep(self, strip: Strip, batch: int, head: int, rows: slice) -> None:
        self.empty[batch, head, rows, None] = strip.seen == 0
        _put(self.out, np.s_[batch, rows, head], strip.out)
        _put(self.lse, np.s_[batch, head, rows, None], strip.lse)

    def _keep_gradients(
        self, strip: Strip, batch: int, head: int, rows: slice, keys: Keys, viewers: Array, shares: dict[str, Bounded]
    ) -> None:
        assert self.call.dout is not None
        dq, dk, dv, dsink = strip.gradients(self.call.dout[batch, rows, head].astype(np.float64), viewers[keys])
        _put(self.gradients["dq"], np.s_[batch, rows, head], dq)
        _put(self.sink_terms, np.s_[batch, head, rows, None], dsink)
        for share, part in ((shares["dk"], dk), (shares["dv"], dv)):
            share.value[keys] += part.value
            share.bound[keys] += part.bound

    def _empty_shares(self, batch: int, head: int, kv: KeyHead) -> dict[str, Bounded]:
        """One query head's sums for dk and dv. They start at zero, give or take float32 underflow and exp's floor."""
        if self.call.dout is None:
            return {}
        q, dout = (np.abs(x[batch, :, head].astype(np.float64)) for x in (self.call.q, self.call.dout))
        dk, dv = _zeros(kv.k.shape), _zeros(kv.v.shape)
        dk.bound[...] = summed(self.scale * (kv.ds_leak(dout) * q).sum(axis=0), max(1.0, self.scale) * len(q))
        dv.bound[...] = summed(EXP_FLOOR * dout.sum(axis=0), len(q))
        return {"dk": dk, "dv": dv}

    def _sink_gradient(self, sink: Array) -> Bounded:
        terms, errors = self.sink_terms.value, self.sink_terms.bound
        count = terms.shape[0] * terms.shape[2]
        error = (errors + growth(count) * (np.abs(terms) + errors)).sum(axis=(0, 2))
        total = terms.sum(axis=(0, 2))
        error = summed(error, count)
        return Bounded(total, error if sink.dtype == np.float32 else Rounding(sink.dtype).result(total, error))


def _zeros(shape: tuple[int, ...]) -> Bounded:
    return Bounded(np.zeros(shape), np.zeros(shape))


def _put(whole: Bounded, where: tuple[int | slice | None, ...], part: Bounded) -> None:
    whole.value[where], whole.bound[where] = part.value, part.bound
