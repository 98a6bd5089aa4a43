"""The kinds of values for q, k, v and the output's gradient. Each aims at its own class of bugs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from opmatrix.checks.bridge import Array


@dataclass
class Values:
    """Float32 arrays. They start as standard normal, and a kind changes them in place."""

    rng: Generator
    dtype: str
    scale: float
    q: Array
    k: Array
    v: Array
    dout: Array


def _normal(values: Values) -> None:
    """As drawn."""


def _positive(values: Values) -> None:
    """Nothing cancels in the output or in dv, so their bounds are relative ones and a small gain shows."""
    values.v, values.dout = np.abs(values.v), np.abs(values.dout)


def _peaked(values: Values) -> None:
    """A few keys take nearly all the weight, and the rest underflow."""
    values.q *= 4
    values.k *= 4


def _shifted(values: Values) -> None:
    """Each row's scores lie near +100 or -100: exp overflows or vanishes unless the maximum is subtracted."""
    values.k[..., 0] = 16
    values.q[..., 0] = values.rng.choice([-100, 100], values.q.shape[:3]) / (16 * values.scale)


def _sunken(values: Values) -> None:
    """Every score lies near -12,000, below the -10,000 that often stands in for minus infinity."""
    values.k[..., 0] = 128
    values.q[..., 0] = -12_000 / (128 * values.scale)


def _sloped(values: Values) -> None:
    """Scores rise along the keys for some rows and fall for others, so the running maximum moves in every tile."""
    values.k[..., 0] = np.linspace(-8, 8, values.k.shape[1])[:, None]
    values.q[..., 0] = values.rng.uniform(-2, 2, values.q.shape[:3]) / values.scale


def _tiny(values: Values) -> None:
    """Results lie on both sides of the smallest normal number."""
    factor = 2.0**-11 if values.dtype == "float16" else 2.0**-123
    values.v = np.copysign(np.maximum(np.abs(values.v), 0.125), values.v) * factor


def _huge(values: Values) -> None:
    """An accumulator of 16 bits would overflow."""
    factor = 2.0**13 if values.dtype == "float16" else 2.0**80
    values.v = np.minimum(np.abs(values.v), 4) * factor
    values.dout *= 2.0**-10


def _aligned(values: Values) -> None:
    """Nothing cancels in any gradient, so the bounds stay relative on rows of any length.

    A key's k and v share one sign, and its score gradient then has that sign too. Few keys are negative, so that
    the output does not cancel either. The signs of q alternate, which keeps the scores near 0.
    """
    signs = values.rng.choice([1, 1, 1, -1], (*values.k.shape[:3], 1))
    values.q = np.abs(values.q) * np.resize(np.array([0.25, -0.25], np.float32), values.q.shape[3])
    values.k, values.v = np.copysign(values.k, signs, dtype=np.float32), np.copysign(values.v, signs, dtype=np.float32)
    values.dout = np.abs(values.dout) * 2.0**-4


def _aimed(values: Values) -> None:
    """However long a row is, three keys take its weight: the last that causality allows, the next, and any one."""
    (_, queries, heads, dim), (_, keys, kv_heads, _) = values.q.shape, values.k.shape
    values.k *= math.sqrt(dim) / np.linalg.norm(values.k, axis=3, keepdims=True)
    own = np.arange(queries) + keys - queries
    targets = (own % keys, (own + 1) % keys, values.rng.integers(keys, size=queries))
    aim = np.sum([values.k[:, target] for target in targets], axis=0) * ((math.log(keys) + 2) / (dim * values.scale))
    values.q = np.repeat(aim, heads // kv_heads, axis=2) + values.q / 4


def _one_hot(values: Values) -> None:
    """dq, dk and dv each read out single terms of the score gradient, so their bounds are tight."""
    values.q, values.k, values.dout = (
        _diagonal(x.shape) * np.copysign(1 + np.abs(x), x) for x in (values.q, values.k, values.dout)
    )


def _exact(values: Values) -> None:
    """All scores are 0, as q and k use different dimensions. Most intermediate values then need no rounding."""
    half = values.q.shape[3] // 2
    for x, part in ((values.q, np.s_[..., :half]), (values.k, np.s_[..., half:])):
        x[...] = 0
        x[part] = _diagonal(x[part].shape) * values.rng.choice([-7, -3, 1, 5], x[part].shape)
    values.v = _integers(values, values.v.shape, [-4, -3, -2, -1, 0, 1, 2, 3, 4])
    values.dout = _integers(values, values.dout.shape, [-2, -1, 1, 2]) * _diagonal(values.dout.shape)


def _integers(values: Values, shape: tuple[int, ...], small: list[int]) -> Array:
    """Odd dimensions fill all 8 bits instead, so that their sums must be rounded, and rounded to nearest."""
    x = values.rng.choice(small, shape).astype(np.float32)
    x[..., 1::2] = values.rng.integers(128, 256, x[..., 1::2].shape) / 64
    return x


def _diagonal(shape: tuple[int, ...]) -> Array:
    """Token t has a one in dimension t, wrapping round."""
    return np.asarray(np.arange(shape[1])[:, None, None] % shape[3] == np.arange(shape[3]))


KINDS: dict[str, Callable[[Values], None]] = {
    "normal": _normal,
    "exact": _exact,
    "one-hot": _one_hot,
    "positive": _positive,
    "peaked": _peaked,
    "shifted": _shifted,
    "sunken": _sunken,
    "sloped": _sloped,
    "tiny": _tiny,
    "huge": _huge,
    "aligned": _aligned,
    "aimed": _aimed,
}
