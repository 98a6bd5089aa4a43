"""Attention bugs from public reports and upstream fixes, each with the trigger that its source gives.

They were written without sight of the checks. Where a source shows only the symptom, the wrong values are a model.
"""

import functools

import ml_dtypes
import numpy as np
import paddle

from mutants.bugs import Bug
from opmatrix.checks.bridge import PaddleBridge

BRIDGE = PaddleBridge("cpu")

TILE = 128


def _floats(tensor):
    return BRIDGE.array(tensor).astype(np.float32)


def _like(tensor, values):
    return BRIDGE.tensor(values.astype(BRIDGE.array(tensor).dtype))


class _Edited(paddle.autograd.PyLayer):
    """The identity, but for the functions of arrays that it applies on the way forward and on the way back."""

    @staticmethod
    def forward(ctx, tensor, forward=np.copy, backward=np.copy):
        ctx.edit = backward
        return _like(tensor, forward(_floats(tensor)))

    @staticmethod
    def backward(ctx, gradient):
        with np.errstate(all="ignore"):
            return _like(gradient, ctx.edit(_floats(gradient)))


def _fault(faulty):
    """Make a `wrap` of faulty(attend, q, k, v, indices, options). `attend` and `faulty` both return [out, lse, ...]."""

    def wrap(honest):
        @functools.wraps(honest)
        def attention(query, key, value, startend_row_indices=None, *args, **kwargs):
            unusual = any(kwargs.get(name) for name in ("dropout", "use_varlen", "return_seed_offset"))
            unusual |= any(kwargs.get(name) is not None for name in ("window_size", "block_mask"))
            if unusual or any(x.ndim != 4 or 0 in x.shape for x in (query, key, value)):
                return honest(query, key, value, startend_row_indices, *args, **kwargs)

            def attend(*operands, **changes):
                return list(honest(*operands, *args, **{**kwargs, "return_softmax_lse": True, **changes}))

            result = faulty(attend, query, key, value, startend_row_indices, kwargs)
            return result if kwargs.get("return_softmax_lse") else result[0]

        return attention

    return wrap


def _hidden(columns, causal, rows, keys):
    i, j = np.arange(rows)[:, None], np.arange(keys)
    hidden = (j > i + keys - rows) & bool(causal)
    if columns is None:
        return hidden
    x = columns.T
    if len(x) == 1:
        return hidden | (i >= x[0])
    if len(x) == 2 and not causal:
        return (i >= x[0]) | (i < x[1])
    return hidden | ((i >= x[0::2, None]) & (i < x[1::2, None])).any(axis=0)


@_fault
def _maximum_stuck_at_zero(attend, q, k, v, indices, options):
    out, lse, *rest = attend(q, k, v, indices)
    dtype, rows, keys, heads = BRIDGE.array(q).dtype, q.shape[1], k.shape[1], q.shape[2]
    new_lse = _floats(lse)
    # With a maximum of 0 in place of the true one, only weights that underflow come out differently.
    low = np.isfinite(new_lse) & (new_lse < np.log(float(ml_dtypes.finfo(dtype).smallest_normal)))
    if not low.any():
        return [out, lse, *rest]
    new_out, scale = _floats(out), options.get("softmax_scale")
    for b, h in np.argwhere(low[..., :rows].any(axis=2)):
        columns = None if indices is None else indices.numpy()[b, h * indices.shape[1] // heads]
        hidden, kv = _hidden(columns, options.get("causal"), rows, keys), h * k.shape[2] // heads
        for row in np.flatnonzero(low[b, h, :rows]):
            # Key tiles are visited from right to left, starting at the last that has work for this tile of rows.
            first = np.flatnonzero(~hidden[row - row % TILE :][:TILE].all(axis=0)).max(initial=0) // TILE * TILE
            if hidden[row, first:].all() and not hidden[row].all():
                scores = _floats(k[int(b), :, int(kv)]) @ _floats(q[int(b), int(row), int(h)])
                weights = np.exp(np.where(hidden[row], -np.inf, scores * (scale or q.shape[3] ** -0.5)))
                weights[weights < 2.0**-126] = 0
                products = weights.astype(dtype).astype(np.float32) @ _floats(v[int(b), :, int(kv)])
                new_out[b, row, h] = products / (weights.sum() or 1)
    return [_Edited.apply(out, forward=lambda _: new_out), lse, *rest]


@_fault
def _diagonal_never_hidden(attend, q, k, v, indices, options):
    if indices is not None and options.get("causal") and q.shape[1] == k.shape[1] == indices.shape[-2]:
        below = np.arange(1, k.shape[1] + 1, dtype=np.int32)[:, None]
        indices = paddle.to_tensor(np.maximum(indices.numpy(), below))
    return attend(q, k, v, indices)


@_fault
def _sink_over_an_empty_row(attend, q, k, v, indices, options):
    sink = options.get("learnable_sink")
    if sink is None:
        return attend(q, k, v, indices)
    with paddle.no_grad():
        empty = np.isinf(_floats(attend(q, k, v, indices, learnable_sink=None)[1]))
    if not empty.any():
        return attend(q, k, v, indices)
    sink = _Edited.apply(sink, backward=lambda dsink: np.where(empty.any(axis=(0, 2)), np.nan, dsink))
    out, lse, *rest = attend(q, k, v, indices, learnable_sink=sink)
    return [out, _Edited.apply(lse, forward=lambda values: np.where(empty, np.nan, values)), *rest]


@_fault
def _dv_stored_in_chunks_of_dk(attend, q, k, v, indices, options):
    half, value_half = (-(-x.shape[3] // 16) * 8 for x in (q, v))
    leftover = value_half % np.gcd(32, half)

    def misplace(dv):
        # The last, partial chunk of the first half runs on into the second.
        count = min(leftover, dv.shape[3] - value_half)
        dv[..., value_half : value_half + count] = dv[..., value_half - leftover :][..., :count]
        return dv

    affected = q.shape[3] == 128 and leftover and v.shape[3] > value_half
    return attend(q, k, _Edited.apply(v, backward=misplace) if affected else v, indices)


@_fault
def _padded_keys_overflow(attend, q, k, v, indices, options):
    if q.stop_gradient or k.shape[1] % TILE == 0:
        return attend(q, k, v, indices)
    overflows = []
    query = _Edited.apply(q, backward=lambda dq: np.where(overflows[-1][..., None], np.nan, dq))
    out, lse, *rest = attend(query, k, v, indices)
    values, row_lse = _floats(out), _floats(lse)[..., : q.shape[1]].transpose(0, 2, 1)
    largest = float(ml_dtypes.finfo(BRIDGE.array(q).dtype).max)

    def note(dout):
        # A key past the end scores 0. Its dS rounds to infinity, and then meets that key's zeros.
        overflows.append(np.isfinite(row_lse) & (np.abs(np.exp(-row_lse) * (dout * values).sum(axis=3)) > largest))
        return dout

    overflows.append(np.zeros(row_lse.shape, bool))
    return [_Edited.apply(out, backward=note), lse, *rest]


class _DenseGradient(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, tensor):
        return _like(tensor, BRIDGE.array(tensor))

    @staticmethod
    def backward(ctx, gradient):
        if gradient.is_contiguous() or gradient.strides[3] != 1:
            return gradient
        in_memory = BRIDGE.array(gradient).transpose(
            np.argsort([-stride for stride in gradient.strides], kind="stable")
        )
        return _like(gradient, in_memory.reshape(gradient.shape))


@_fault
def _dout_taken_for_contiguous(attend, q, k, v, indices, options):
    out, *rest = attend(q, k, v, indices)
    return [out if out.stop_gradient else _DenseGradient.apply(out), *rest]


@_fault
def _causal_rows_taken_for_packed(attend, q, k, v, indices, options):
    ratio, rows, keys = q.shape[2] // k.shape[2], q.shape[1], k.shape[1]
    out, lse, *rest = attend(q, k, v, indices)
    if indices is not None or not options.get("causal") or ratio == 1:
        return [out, lse, *rest]
    spans = np.zeros((q.shape[0], 1, keys, 2), np.int32)
    spans[..., 0], spans[..., 1] = rows, np.clip((np.arange(keys) - keys + rows) * ratio, 0, rows)
    with paddle.no_grad():
        wrong = attend(q, k, v, paddle.to_tensor(spans), causal=False)
    return [_Edited.apply(out, forward=lambda _: _floats(wrong[0])), wrong[1], *rest]


BUGS = [
    # Dao-AILab/flash-attention 2082
    Bug(
        "a row's maximum stays at zero when its first key tile is hidden",
        wrap=_maximum_stuck_at_zero,
        first="values/shifted-documents",
    ),
    # PaddlePaddle/flash-attention 48
    Bug(
        "a causal mask's indices never hide the diagonal",
        wrap=_diagonal_never_hidden,
        first="backward/one-hot-two-spans",
    ),
    # PaddlePaddle/flash-attention 332565a
    Bug("a sink turns the lse of an empty row into NaN", wrap=_sink_over_an_empty_row, first="pairs"),
    # Dao-AILab/flash-attention 2552
    Bug("dv is stored in chunks sized for dk", wrap=_dv_stored_in_chunks_of_dk, first="pairs"),
    # Dao-AILab/flash-attention 334
    Bug(
        "keys past the end make dq NaN when lse is very negative",
        wrap=_padded_keys_overflow,
        first="values/shifted-bfloat16",
    ),
    # Dao-AILab/flash-attention 355
    Bug(
        "backward reads a transposed dout as if it were contiguous",
        wrap=_dout_taken_for_contiguous,
        first="again/layouts-128",
    ),
    # Dao-AILab/flash-attention 2528
    Bug(
        "the plain causal mask divides the row by the number of heads in a group",
        wrap=_causal_rows_taken_for_packed,
        first="pairs",
    ),
]
