"""The references, bounds included, and the fake tensor cores, against plain NumPy."""

from __future__ import annotations

import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial

import ml_dtypes
import numpy as np

from benchmarks.measure import Row, medians
from opmatrix.checks.subject import open_subject
from opmatrix.checks.target import Target
from opmatrix.reference import attention as attention_reference
from opmatrix.reference import gemm as gemm_reference
from opmatrix.reference import masks
from opmatrix.reference.quantise import PER_BLOCK, dequantise, quantise

_HEAD = 128


def attention() -> Iterator[Row]:
    documents = masks.causal_document([1024] * 8)
    ours, dense = _reference(8192, documents), _dense_attention(8192, 1024)
    reference_time, dense_time = medians(ours, dense, rounds=3)
    yield Row("attention reference", reference_time, dense_time, 1 / 5)
    yield Row("attention reference, peak memory", _peak_mib(ours), _peak_mib(dense), 1 / 10, "MiB")
    long, short = medians(*(_reference(size, masks.sliding_window(size, 512)) for size in (81920, 8192)), rounds=3)
    yield Row("81,920 tokens against 8,192, window 512", long, short, 11)


def gemm() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    a = quantise(rng.standard_normal((4096, 7168), np.float32))
    b = quantise(rng.standard_normal((4096, 7168), np.float32), PER_BLOCK)
    left, right = dequantise(a), dequantise(b)
    ours, matmul = medians(lambda: gemm_reference.dense(a, b), lambda: left @ right.T, rounds=7)
    yield Row("GEMM reference", ours, matmul, 2)


def fake_gemm() -> Iterator[Row]:
    """Against the least that an emulation must do in NumPy: write down each product."""
    m, n, k = 256, 512, 1024
    rng, products = np.random.default_rng(0), np.empty((32, 64, 256), np.float32)
    operands = [quantise(rng.standard_normal((rows, k)), power_of_two=True) for rows in (m, n)]
    left, right = (rng.random(shape, np.float32) for shape in ((32, 64, 1), (32, 1, 256)))

    def each_product() -> None:
        for _ in range(m * n * k // products.size):
            np.multiply(left, right, out=products)

    for host in ("sm90", "sm100"):
        with open_subject(Target("deep_gemm", "fake", host=host)) as subject:
            a, b = (tuple(map(subject.bridge.tensor, operand)) for operand in operands)
            d = subject.bridge.tensor(np.zeros((m, n), np.float32))
            call = partial(subject.value.fp8_gemm_nt, a, b, d, c=d, recipe=(1, 1, 128))
            ours, baseline = medians(call, each_product, rounds=7)
        yield Row(f"fake GEMM on {host}, {m * n * k / ours / 1e9:.2f} G products/s", ours, baseline, 6)


def _reference(tokens: int, mask: masks.Mask) -> Callable[[], object]:
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, tokens, 1, _HEAD), np.float32).astype(ml_dtypes.bfloat16)
    return lambda: attention_reference.attention(q, k, v, mask.indices, causal=mask.causal)


def _dense_attention(tokens: int, document: int) -> Callable[[], object]:
    q, k, v = np.random.default_rng(0).standard_normal((3, tokens, _HEAD))
    index = np.arange(tokens)

    def run() -> object:
        # In place throughout, so that the baseline holds one score matrix and no more.
        scores = q @ k.T
        scores *= _HEAD**-0.5
        scores[(index[:, None] < index) | (index[:, None] // document != index // document)] = -np.inf
        scores -= scores.max(axis=1, keepdims=True)
        np.exp(scores, out=scores)
        return scores @ v / scores.sum(axis=1, keepdims=True)

    return run


def _peak_mib(work: Callable[[], object]) -> float:
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()
