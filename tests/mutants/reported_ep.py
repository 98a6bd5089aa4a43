"""Expert-parallel bugs from public reports and upstream fixes, each with the trigger that its source gives.

They were written without sight of the checks. Where a source shows only the symptom, the wrong values are a model.
"""

import functools
import inspect
from types import SimpleNamespace

import numpy as np

from mutants.bugs import Bug
from opmatrix.checks.bridge import PaddleBridge

BRIDGE = PaddleBridge("cpu")


def _after(**edits):
    """Make a `wrap` that passes each named method's result through edit(buffer, arguments by name, result)."""

    def method(honest, edit):
        @functools.wraps(honest)
        def faulty(self, *args, **kwargs):
            result = honest(self, *args, **kwargs)
            return edit(self, inspect.signature(honest).bind(self, *args, **kwargs).arguments, result)

        return faulty

    def wrap(module):
        methods = {name: method(getattr(module.Buffer, name), edit) for name, edit in edits.items()}
        return SimpleNamespace(**vars(module) | {"Buffer": type("Buffer", (module.Buffer,), methods)})

    return wrap


def _write(tensor, values):
    BRIDGE.overwrite(tensor, BRIDGE.tensor(values))


def _on_arrival(result, damage):
    """Do the damage once a low-latency call has its data: now, or in its hook."""
    *values, hook = result
    if hook is None:
        damage()
        return result

    def faulty_hook():
        hook()
        damage()

    return (*values, faulty_hook)


def _stage_refilled_early(buffer, given, result):
    def damage():
        rows = BRIDGE.array(result[0])
        # Only a block with several tokens reuses a stage. The next token's load then lands in part of it.
        token = np.random.default_rng([buffer.rank, len(rows)]).integers(len(rows) - 1)
        rows[token, : rows.shape[1] // 4] = rows[token + 1, : rows.shape[1] // 4]
        _write(result[0], rows)

    return _on_arrival(result, damage) if result[0].shape[0] > 256 else result


def _padding_keeps_old_experts(buffer, given, result):
    if result[1] is None or 0 in result[1].shape:
        return result
    indices = BRIDGE.array(result[1])
    if given.get("num_worst_tokens", 0) > 0:
        padding = (indices < 0).all(axis=1)
        indices[padding] = np.resize(getattr(buffer, "_freed", np.zeros(1, np.int64)), indices.shape)[padding]
        _write(result[1], indices)
    buffer._freed = indices
    return result


def _counts_move_with_the_shape(buffer, given, result):
    shape = given["x"].shape[1], given["num_max_dispatch_tokens_per_rank"]
    earlier, buffer._shape = getattr(buffer, "_shape", None), shape
    if earlier in (None, shape):
        return result

    def damage():
        # A flag that nobody cleaned passes for a sender's count, so its rows are not waited for.
        counts = BRIDGE.array(result[1])
        counts[counts.argmax()] //= 2
        _write(result[1], counts)

    return _on_arrival(result, damage)


def _forget_shape(buffer, given, result):
    buffer._shape = None
    return result


def _slot_freed_before_it_is_read(module):
    class Config(module.Config):
        @functools.wraps(module.Config.__init__)
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self._given = inspect.signature(module.Config).bind(*args, **kwargs).arguments

    def edit(buffer, given, result):
        config = getattr(given.get("config"), "_given", {"num_sms": buffer.num_sms})
        channels, slots = config.get("num_sms", 20) // 2, config.get("num_max_nvl_chunked_recv_tokens", 256)
        if result[0].shape[0] <= slots:
            return result
        rows, in_rank = BRIDGE.array(result[0]), given["handle"][4].numpy()
        share = -(-len(rows) // max(channels, 1))
        for start in range(0, len(rows), share):
            for sent in in_rank[start : start + share].T:
                # A sender that waits on a full queue refills the first slot while its end is still being read.
                if len(queue := start + np.flatnonzero(sent)) > slots:
                    rows[queue[0], rows.shape[1] // 2 :] = rows[queue[slots], rows.shape[1] // 2 :]
        _write(result[0], rows)
        return result

    return SimpleNamespace(**vars(_after(combine=edit)(module)) | {"Config": Config})


def _peak_starts_from_old_memory(buffer, given, result):
    if given.get("num_per_channel") != -1 or not isinstance(result[0], tuple):
        return result

    def damage():
        codes, peaks = map(BRIDGE.array, result[0])
        used = np.arange(codes.shape[1]) < BRIDGE.array(result[1])[:, None]
        old, buffer._peak = getattr(buffer, "_peak", np.float32(0)), peaks[used].max(initial=0)
        low = used & (peaks[..., 0] < old)
        if low.any():
            codes[low], peaks[low] = (codes[low].astype(np.float32) * (peaks[low] / old)).astype(codes.dtype), old
            _write(result[0][0], codes)
            _write(result[0][1], peaks)

    return _on_arrival(result, damage)


def _event_fires_early(buffer, given, result):
    _land(buffer, given, None)
    tensor = result[0][0] if isinstance(result[0], tuple) else result[0]
    if given.get("async_finish") and 0 not in tensor.shape:
        rows = BRIDGE.array(tensor)
        buffer._in_flight = tensor, rows.copy()
        rows[-1] = 0
        _write(tensor, rows)
    return result


def _land(buffer, given, result):
    if in_flight := vars(buffer).pop("_in_flight", None):
        _write(*in_flight)
    return result


BUGS = [
    # deepseek-ai/DeepEP 621
    Bug(
        "a large low-latency combine mixes two tokens' rows",
        wrap=_after(low_latency_combine=_stage_refilled_early),
        first="2-ranks/reports/427-*",
    ),
    # deepseek-ai/DeepEP 739
    Bug(
        "rows that pad a dispatch to its worst case keep old experts",
        wrap=_after(dispatch=_padding_keeps_old_experts),
        first="2-ranks/normal/worst-tokens",
    ),
    # deepseek-ai/DeepEP 313
    Bug(
        "low-latency dispatch reads stale counts after the hidden size or the token limit changes",
        wrap=_after(low_latency_dispatch=_counts_move_with_the_shape, clean_low_latency_buffer=_forget_shape),
        first="2-ranks/reports/313-*",
    ),
    # deepseek-ai/DeepEP 82dcf48
    Bug(
        "combine frees a slot of a full queue before it has read it",
        wrap=_slot_freed_before_it_is_read,
        first="2-ranks/normal/queues-wrap",
    ),
    # PaddlePaddle/Paddle 76686
    Bug(
        "a token's FP8 peak starts from what shared memory last held",
        wrap=_after(low_latency_dispatch=_peak_starts_from_old_memory),
        provider="paddle",
        first="2-ranks/pairs/low-latency",
    ),
    # PaddlePaddle/Paddle 76901
    Bug(
        "the event of an asynchronous dispatch fires before the last row lands",
        wrap=_after(dispatch=_event_fires_early, combine=_land),
        first="2-ranks/normal/asynchronous",
    ),
]
