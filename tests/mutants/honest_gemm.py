"""Correct FP8 GEMMs that sum in other ways than the fake does. They share no code with it, or with the reference."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np

from opmatrix.checks.bridge import BRIDGES
from opmatrix.checks.subject import implementation

SMALLEST_NORMAL = np.float32(2.0**-126)


def in_blocks(width, *, backwards=False, flush=False):
    """Float32 sums over `width` of K, scaled and added in turn."""

    def flushed(values):
        return np.where(np.abs(values) < SMALLEST_NORMAL, np.float32(0), values) if flush else values

    def product(a, a_scales, b, b_scales):
        total = np.zeros((len(a), len(b)), np.float32)
        for start in range(0, a.shape[1], width)[:: -1 if backwards else 1]:
            scale = flushed(a_scales[:, start, None] * b_scales[:, start])
            total = flushed(total + flushed(scale * (a[:, start : start + width] @ b[:, start : start + width].T)))
        return total

    return product


def dequantised_first(a, a_scales, b, b_scales):
    return (a * a_scales) @ (b * b_scales).T


def tensor_core(bits, step, cut):
    """`step` products and the running sum, each cut to `bits` below the largest. Promoted every 128 of K."""

    def add(running, terms):
        largest = np.maximum(np.abs(terms).max(axis=0), np.abs(running))
        up = np.ldexp(np.float32(1), bits - np.frexp(largest)[1])
        return shortened((cut(terms * up).sum(axis=0) + cut(running * up)) / up, bits, cut)

    def product(a, a_scales, b, b_scales):
        total = np.zeros((len(a), len(b)), np.float32)
        left, right = a.T.copy(), b.T.copy()
        for block in range(0, len(left), 128):
            running = np.zeros_like(total)
            for start in range(block, min(block + 128, len(left)), step):
                running = add(running, left[start : start + step, :, None] * right[start : start + step, None, :])
            total += running * a_scales[:, block, None] * b_scales[:, block]
        return total

    return product


def truncating_float32(a, a_scales, b, b_scales):
    """One accumulator for the whole of K, cut toward zero after every 32 products."""
    left, right = a.astype(np.float64) * a_scales, b.astype(np.float64) * b_scales
    total = np.zeros((len(a), len(b)))
    for start in range(0, a.shape[1], 32):
        total = shortened(total + left[:, start : start + 32] @ right[:, start : start + 32].T, 24, np.trunc)
    return total.astype(np.float32)


def shortened(values, bits, cut):
    fractions, exponents = np.frexp(values)
    return np.ldexp(cut(np.ldexp(fractions, bits)), exponents - bits)


@dataclass
class Kernel:
    """A library around one way of summing. It computes whole tiles, padding and all, as a device may."""

    product: object
    tile: tuple = (128, 128)
    framework: str = "paddle"

    def __post_init__(self):
        self.bridge = BRIDGES[self.framework]("cpu")

    def subject(self, *, blackwell=False, old_names=False):
        new = {
            "fp8_gemm_nt": self.dense,
            "m_grouped_fp8_gemm_nt_contiguous": self.contiguous,
            "m_grouped_fp8_gemm_nt_masked": self.masked,
            "k_grouped_fp8_gemm_nt_contiguous": self.k_grouped_nt,
            "k_grouped_fp8_gemm_tn_contiguous": self.k_grouped_tn,
        }
        old = {
            "gemm_fp8_fp8_bf16_nt": lambda lhs, rhs, out: self.dense(lhs, rhs, out),
            "wgrad_gemm_fp8_fp8_fp32_nt": lambda lhs, rhs, out: self.dense(lhs, rhs, out, out),
            "m_grouped_gemm_fp8_fp8_bf16_nt_contiguous": self.contiguous,
            "m_grouped_gemm_fp8_fp8_bf16_nt_masked": self.masked,
            "k_grouped_wgrad_gemm_fp8_fp8_fp32_nt": lambda lhs, rhs, out, batch_sizes: self.k_grouped_nt(
                (lhs[0], lhs[1].T), (rhs[0], rhs[1].T), out, batch_sizes, None, out
            ),
        }
        subject = implementation("deep_gemm", SimpleNamespace(**(old if old_names else new)), framework=self.framework)
        return replace(subject, capability=(10, 0) if blackwell else None)

    def dense(self, a, b, d, c=None, recipe=None):
        total = self._tiled(*self._read(a), *self._read(b))
        self._write(d, total if c is None else total + self.bridge.array(c))

    def contiguous(self, a, b, d, m_indices, recipe=None):
        (codes, scales), (weights, weight_scales) = self._read(a), self._read(b)
        indices, total = self.bridge.array(m_indices), self.bridge.array(d).astype(np.float32)
        for top in range(0, len(indices), self.tile[0]):
            rows, group = slice(top, top + self.tile[0]), indices[top]
            if group >= 0:
                total[rows] = self._tiled(codes[rows], scales[rows], weights[group], weight_scales[group])
        self._write(d, total)

    def masked(self, a, b, d, masked_m, expected_m, recipe=None):
        (codes, scales), (weights, weight_scales) = self._read(a), self._read(b)
        total = np.zeros(tuple(d.shape), np.float32)
        for group, count in enumerate(masked_m.tolist()):
            rows = (group, slice(count + -count % self.tile[0]))
            total[rows] = self._tiled(codes[rows], scales[rows], weights[group], weight_scales[group])
        self._write(d, total)

    def k_grouped_nt(self, a, b, d, ks, ks_tensor, c):
        def joined(operand, rows):
            parts = np.split(self.bridge.array(operand[0]), np.cumsum(ks)[:-1] * rows)
            return np.hstack([part.reshape(rows, -1) for part in parts]), self.bridge.array(operand[1])

        self._along_k(joined(a, d.shape[1]), joined(b, d.shape[2]), d, ks, c)

    def k_grouped_tn(self, a, b, d, ks, ks_tensor, c):
        left, right = ([self.bridge.array(tensor).T for tensor in operand] for operand in (a, b))
        self._along_k(left, right, d, ks, c)

    def _along_k(self, a, b, d, ks, c):
        total, parts = self.bridge.array(c), (*widened(*a), *widened(*b))
        for group, end in enumerate(np.cumsum(ks)):
            total[group] += self._tiled(*(part[:, end - ks[group] : end] for part in parts))
        self._write(d, total)

    def _tiled(self, a, a_scales, b, b_scales):
        total = np.empty((len(a), len(b)), np.float32)
        with np.errstate(all="ignore"):
            for top in range(0, len(a), self.tile[0]):
                for left in range(0, len(b), self.tile[1]):
                    rows, columns = slice(top, top + self.tile[0]), slice(left, left + self.tile[1])
                    total[rows, columns] = self.product(a[rows], a_scales[rows], b[columns], b_scales[columns])
        return total

    def _read(self, operand):
        return widened(*map(self.bridge.array, operand))

    def _write(self, d, total):
        d.copy_(self.bridge.tensor(total.astype(self.bridge.array(d).dtype)))


def widened(codes, scales):
    """Float32 codes, and a scale for each of them."""
    if scales.dtype == np.int32:
        scales = np.ldexp(np.float32(1), np.ascontiguousarray(scales).view(np.uint8).astype(int) - 127)
    rows, k = codes.shape[-2:]
    if scales.shape[-2] != rows:
        scales = scales.repeat(128, axis=-2)[..., :rows, :]
    return codes.astype(np.float32), scales.repeat(128, axis=-1)[..., :k]
