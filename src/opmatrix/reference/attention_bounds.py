"""Attention and its error bounds for one band of query rows. docs/explanation/attention-bounds.md derives them."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from opmatrix.errors import UsageError
from opmatrix.reference.attention_visibility import Array, Keys

# One float32 operation. Twice the unit roundoff, because tensor cores truncate.
STEP = 2.0**-23
FLOAT32_TINY = 2.0**-126
# The approximate exp and log. FA4's cubic exp2 takes 0.36 of this.
EXP_ALLOWANCE = 2.0**-12
# An exp may stop at a floor in place of zero. Paddle's softmax on a CPU stops at exp(-64), a fifth of this.
EXP_FLOOR = 2.0**-90
# Unit roundoff and smallest normal number.
FORMATS = {"bfloat16": (2.0**-8, 2.0**-126), "float16": (2.0**-11, 2.0**-14)}

_EXPONENT_BITS = np.uint64(0x7FF << 52)

# Beyond this, float32 leaves a probability uncertain by a factor of e squared, and a bound says nothing.
MAX_LSE_BOUND = 1.0


def growth(steps: Array | float) -> Array:
    """The relative error of a float32 sum of this many terms, in any order."""
    return np.asarray(np.expm1(np.multiply(steps, STEP)))


def summed(error: Array, terms: Array | float) -> Array:
    """Add what float32 underflow takes from each term. A sum of nothing but zeros stays exact."""
    return np.asarray(error + (error > 0) * np.multiply(terms, FLOAT32_TINY))


@dataclass(frozen=True)
class Rounding:
    """Each method takes a true value and the error it has in float32, and gives the error once it has 16 bits."""

    dtype: np.dtype[Any]
    # Round the very values that the kernel rounds, in place of charging each the worst case.
    exact: bool = False

    @functools.cached_property
    def unit(self) -> float:
        return FORMATS[self.dtype.name][0]

    @functools.cached_property
    def tiny(self) -> float:
        return FORMATS[self.dtype.name][1]

    def operand(self, value: Array, error: Array, factor: float = 1.0) -> Array:
        """For an operand of the next product, which a kernel may or may not multiply by `factor` first."""
        size, tiny = np.abs(value) + error, self.tiny / min(1.0, factor)
        if self.exact:
            # Rounding keeps order, so the ends of the interval are the worst cases.
            rounded = np.maximum(self._round(value + error) - value, value - self._round(value - error))
        else:
            rounded = error + self.unit * size
        flushed = _may_underflow(size, error, tiny)
        rounded[flushed] += np.minimum(size[flushed], tiny)
        return np.asarray(rounded)

    def probability(self, value: Array, relative_error: Array) -> Array:
        """`operand` for a relative error. A kernel may round a probability before or after it normalises."""
        most = 1 + relative_error
        flushed = value < self.tiny * most
        if self.exact:
            # Before, the weight is 1, which is on the grid. Rounding at most doubles an error beside a grid point.
            return np.asarray(np.abs(self._round(value) - value) + value * (2 * relative_error + most * flushed))
        rounded = relative_error + self.unit * most
        return np.asarray(value * np.where(flushed, rounded + most, rounded))

    def result(self, value: Array, error: Array) -> Array:
        """For a stored result: half a unit in the last place."""
        size = np.abs(value) + error
        bound = (size.view(np.uint64) & _EXPONENT_BITS).view(np.float64)
        bound *= self.unit
        bound += error
        bound[_may_underflow(size, error, self.tiny)] += self.tiny
        return np.asarray(bound)

    def _round(self, value: Array) -> Array:
        return value.astype(np.float32).astype(self.dtype).astype(np.float64)


def _may_underflow(size: Array, error: Array, tiny: float) -> Array:
    """What may be below the smallest normal number may be flushed to zero. A certain zero stays exact."""
    return np.asarray((size > 0) & (size - 2 * error < tiny))


@dataclass(frozen=True)
class Bounded:
    """The float64 truth, and how far from it each element of a correct kernel's result can lie."""

    value: Array
    bound: Array


class KeyHead:
    """One head of k and v in float64, and what could leak if all its keys, hidden ones too, had weight EXP_FLOOR."""

    def __init__(self, k: Array, v: Array) -> None:
        self.k, self.v = k.astype(np.float64), v.astype(np.float64)
        self.k_total = np.abs(self.k).sum(axis=0)
        self.out_leak = EXP_FLOOR * np.abs(self.v).sum(axis=0)
        # Through each key's own term, and through delta.
        self._ds_leak = EXP_FLOOR * (len(v) + 2) * _norms(self.v).max()

    def ds_leak(self, dout: Array) -> Array:
        """For each row, what any one of its score gradients could gain."""
        return np.asarray(self._ds_leak * _norms(dout)[:, None])


class Strip:
    """Float64 rows of q, against the rows of k and v that they may see."""

    def __init__(
        self, q: Array, head: KeyHead, keys: Keys, hidden: Array, scale: float, sink: float, rounding: Rounding
    ) -> None:
        self.q, self.k, self.v = q, head.k[keys], head.v[keys]
        self.head, self.scale, self.rounding = head, scale, rounding
        self.seen = hidden.shape[1] - np.count_nonzero(hidden, axis=1, keepdims=True)
        self.p, lse = self._softmax(hidden, sink)
        self.p_sink = np.exp(sink - np.where(np.isinf(lse), 0.0, lse))
        self.lse = Bounded(lse, self._lse_bound(hidden, lse))
        # A probability inherits the error of its own score, and that of lse.
        self.relative = np.expm1(2 * self.lse.bound)
        self.p_error = rounding.probability(self.p, self.relative)
        out = self.p @ self.v
        error = _with_sum(self.p, self.p_error, self.seen + 2) @ np.abs(self.v)
        self.out_error = summed(error + (self.seen > 0) * head.out_leak, self.seen)
        self.out = Bounded(out, rounding.result(out, self.out_error))

    def gradients(self, dout: Array, viewers: Array) -> tuple[Bounded, Bounded, Bounded, Bounded]:
        """dq as stored, then this strip's share of dk, dv and dsink before rounding.

        `viewers` is the number of terms in each key's sum.
        """
        upstream, dims = np.abs(dout), dout.shape[1]
        # A kernel takes delta from its own rounded output, so that error comes in here.
        out_error = np.minimum(self.out.bound, self.rounding.operand(self.out.value, self.out_error))
        delta = _row_sums(dout * self.out.value)
        delta_error = _row_sums(upstream * _with_sum(np.abs(self.out.value), out_error, dims))
        dp_error = growth(dims) * np.outer(_norms(dout), _norms(self.v))
        difference = dout @ self.v.T - delta
        difference_error = summed(dp_error + delta_error, 2 * dims)

        ds = self.p * difference
        p_error = self.p * np.where(self.p < FLOAT32_TINY * (1 + self.relative), 1 + self.relative, self.relative)
        ds_error = p_error * np.abs(difference) + (self.p + p_error) * difference_error
        ds_size = np.abs(ds)
        ds_error = self.rounding.operand(ds, _with_sum(ds_size, ds_error, 3), self.scale)

        dq = self.scale * (ds @ self.k)
        dq_error = _with_sum(ds_size, ds_error, self.seen + 1) @ np.abs(self.k)
        dq_error += self.head.ds_leak(dout) * self.head.k_total
        dq_error = summed(self.scale * dq_error, max(1.0, self.scale) * self.seen)
        scaled_q = self.scale * self.q
        dsink_error = self.p_sink * (self.relative * np.abs(delta) + (1 + self.relative) * delta_error)
        return (
            Bounded(dq, self.rounding.result(dq, dq_error)),
            Bounded(ds.T @ scaled_q, _with_sum(ds_size, ds_error, viewers + 1).T @ np.abs(scaled_q)),
            Bounded(self.p.T @ dout, _with_sum(self.p, self.p_error, viewers).T @ upstream),
            Bounded(-self.p_sink * delta, dsink_error),
        )

    def _softmax(self, hidden: Array, sink: float) -> tuple[Array, Array]:
        """The probabilities and lse. An empty row has zeros, and -inf."""
        p = (self.scale * self.q) @ self.k.T
        np.copyto(p, -np.inf, where=hidden)
        peak = np.maximum(p.max(axis=1, keepdims=True), sink)
        peak[np.isinf(peak)] = 0.0
        p -= peak
        if self.rounding.exact and np.any(p, where=~hidden):
            raise UsageError("exact=True needs equal scores for all the keys that a row sees. Leave it out here.")
        # exp is several times slower on -inf.
        np.copyto(p, 0.0, where=hidden)
        np.exp(p, out=p)
        np.copyto(p, 0.0, where=hidden)
        total = _row_sums(p) + np.exp(sink - peak)
        p /= np.where(total > 0, total, 1.0)
        with np.errstate(divide="ignore"):
            return p, peak + np.log(total)

    def _lse_bound(self, hidden: Array, lse: Array) -> Array:
        # Hidden keys may hold garbage, which must not loosen the bound.
        longest_key = np.max(np.broadcast_to(_norms(self.k), hidden.shape), axis=1, where=~hidden, initial=0.0)
        reach = self.scale * _norms(self.q) * longest_key
        bound = (
            EXP_ALLOWANCE + growth(self.q.shape[1] + 8) * reach[:, None] + growth(self.seen) + 4 * STEP * np.abs(lse)
        )
        bound[np.isinf(lse)] = 0.0
        if bound.max() > MAX_LSE_BOUND:
            raise UsageError(
                f"Scores may reach {reach.max():.3g}, which float32 cannot resolve, so no bound would mean anything. "
                "Scale q or k down."
            )
        return np.asarray(bound)


def _with_sum(size: Array, error: Array, terms: Array | int) -> Array:
    """A factor's own error, and its share of the error of the float32 sum that it enters."""
    total = size + error
    total *= growth(terms)
    total += error
    return np.asarray(total)


def _row_sums(x: Array) -> Array:
    return np.asarray(x.sum(axis=1, keepdims=True))


def _norms(x: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", x, x)))
