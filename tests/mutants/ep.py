"""Bugs planted in the fake deep_ep. Upstream's own tests, with identity experts and one global metric, miss many."""

from mutants.bugs import Bug


def normal(name, old, new, first):
    return Bug(name, "opmatrix_fakes/ep/normal.py", old, new, first=f"2-ranks/{first}")


def low_latency(name, old, new, first, **where):
    return Bug(name, "opmatrix_fakes/ep/low_latency.py", old, new, first=f"2-ranks/{first}", **where)


def layout(name, old, new, first):
    return Bug(name, "opmatrix_fakes/ep/layout.py", old, new, first=f"2-ranks/{first}")


ARRIVED = "np.concatenate([parcel[name] for parcel in arrived])"
ADD = "total[in_rank[:, rank]] += rows.astype(np.float32)"
WEIGHTED = "weights[token, slot] * row.astype(np.float32)"
PER_TOKEN = "scales, factors = amax, PER_TOKEN_PEAK / amax"
SCALES = 'columns["scales"] = to_numpy(scales)'
COMBINED = "    if weights is None:\n        return to_tensor(combined), None"
CHOSEN = "np.nonzero(indices == expert)[0] for"

BUGS = [
    layout(
        "minus one selects the last rank",
        "in_rank[tokens, chosen //",
        "in_rank[np.arange(len(indices))[:, None], indices //",
        "normal/minus-one",
    ),
    layout("tokens misrouted round robin", "chosen // (experts // ranks)", "chosen % ranks", "normal/random"),
    layout(
        "a repeated expert counts once",
        "np.bincount(chosen,",
        "np.bincount(np.unique(tokens * experts + chosen) % experts,",
        "normal/repeated-expert",
    ),
    normal("the last token is lost", "rows[wanted] for name", "rows[wanted][:-1] for name", "normal/random"),
    normal(
        "a token is doubled over the next",
        "rows[wanted] for name",
        "rows[wanted][np.where(np.arange(wanted.sum()) == 32, 31, np.arange(wanted.sum()))] for name",
        "normal/random",
    ),
    normal(
        "a queue wraps onto unread slots",
        "rows[wanted] for name",
        "rows[wanted][np.arange(wanted.sum()) % 2560] for name",
        "normal/queues-wrap",
    ),
    normal("ranks arrive in reverse", ARRIVED, ARRIVED.replace("in arrived", "in arrived[::-1]"), "normal/random"),
    normal("scales parted from their rows", ARRIVED, f"np.roll({ARRIVED}, name == 'scales', axis=0)", "normal/fp8"),
    normal(
        "the payload passes through floats",
        'data = to_tensor(columns["x"])',
        'data = to_tensor(columns["x"] + np.zeros(1, columns["x"].dtype))',
        "normal/fp8",
    ),
    normal("other ranks' weights are kept", "np.where(here, weights, np.float32(0))", "weights", "normal/random"),
    normal("indices stay global", "indices - first_expert, -1)", "indices, -1)", "normal/random"),
    normal(
        "an idle expert is padded",
        "round_up(int(count), alignment)",
        "round_up(max(int(count), alignment > 1), alignment)",
        "generated/normal",
    ),
    normal(
        "alignment must be a power of two",
        "round_up(int(count), alignment)",
        "(int(count) + alignment - 1) & -alignment",
        "normal/alignment-3",
    ),
    normal(
        "a cached dispatch uses stale routes",
        "    _, _, in_rank = _read_handle(runtime, handle, config)\n",
        "    _, _, in_rank = _read_handle(runtime, handle, config)\n"
        "    in_rank = vars(runtime).setdefault(f'routes {len(in_rank)}', in_rank)\n",
        "normal/several-handles",
    ),
    normal(
        "combine applies the weights again",
        '        columns["weights"] = to_numpy(weights)\n',
        '        columns["weights"] = to_numpy(weights)\n'
        '        columns["x"] = (columns["x"] * columns["weights"].sum(1, keepdims=True)).astype("bfloat16")\n',
        "normal/random",
    ),
    normal("combine keeps one rank's row", ADD, ADD.replace("+=", "="), "normal/random"),
    normal(
        "combine adds in bfloat16",
        ADD,
        f"{ADD}\n        total = total.astype(rows.dtype).astype(np.float32)",
        "normal/two-biases",
    ),
    normal(
        "combine truncates",
        "return total.astype(returned[0].dtype)",
        "total.view(np.uint32)[...] &= 0xFFFF0000 if returned[0].itemsize == 2 else 0xFFFFFFFF\n"
        "    return total.astype(returned[0].dtype)",
        "normal/random",
    ),
    normal(
        "a token sent nowhere is unwritten",
        "    return total.astype(",
        "    total[~in_rank.any(axis=1)] = np.nan\n    return total.astype(",
        "normal/sent-nowhere",
    ),
    normal(
        "the second bias is dropped",
        "    for bias in biases:\n        total",
        "    for bias in biases[:1]:\n        total",
        "normal/two-biases",
    ),
    low_latency(
        "an expert loses its eighth token", CHOSEN, "np.nonzero(indices == expert)[0][:7] for", "low-latency/one-expert"
    ),
    low_latency(
        "a row goes to the next expert", CHOSEN, "np.nonzero(indices == expert ^ 1)[0] for", "low-latency/bf16"
    ),
    low_latency(
        "low-latency scales parted from their rows",
        "= part[order]",
        "= part if part.dtype == np.float32 else part[order]",
        "low-latency/fp8",
    ),
    low_latency(
        "rows return to the wrong tokens",
        "= part[order]",
        "= part if part.ndim == 1 else part[order]",
        "low-latency/bf16",
    ),
    low_latency("weights swapped between slots", WEIGHTED, WEIGHTED.replace("slot]", "-1 - slot]"), "low-latency/bf16"),
    low_latency("weights applied twice", WEIGHTED, f"weights[token, slot] * {WEIGHTED}", "low-latency/bf16"),
    low_latency(
        "weights rounded to bfloat16",
        WEIGHTED,
        WEIGHTED.replace("slot]", "slot].astype(row.dtype).astype('f4')"),
        "low-latency/bf16",
    ),
    low_latency(
        "a stale buffer is combined",
        "    total = weigh(",
        "    vars(runtime).setdefault('stale', by_expert)\n    by_expert = runtime.stale\n    total = weigh(",
        "low-latency/repeats",
    ),
    low_latency(
        "the hook delivers nothing",
        "        if hooked:\n            for tensor, array in zip(tensors, arrays,",
        "        if hooked:\n            for tensor, array in zip(tensors[:4], arrays[:4],",
        "low-latency/hook",
    ),
    low_latency("out is ignored", "to_tensor(total) if out is None else out", "to_tensor(total)", "low-latency/out"),
    low_latency(
        "one row is wrong in a full buffer",
        "    return total.astype(",
        "    total[255:, 512:1024] = total[255:, 512:1024][:, ::-1]\n    return total.astype(",
        "reports/700-full-buffer",
        # On Blackwell such a row is a known defect.
        host="sm90",
    ),
    low_latency("the scale has no floor", "np.float32(1e-4)", "np.float32(1e-30)", "low-latency/fp8"),
    low_latency("FP8 peaks at 440", "np.float32(448)", "np.float32(440)", "low-latency/fp8", provider="paddle"),
    *(
        low_latency(name, old, new, "reports/paddle-76686-per-token-fp8", provider="paddle")
        for name, old, new in [
            (
                "a token's peak is taken from stale memory",
                PER_TOKEN,
                f"amax = np.maximum.accumulate(amax); {PER_TOKEN}",
            ),
            ("per-token scales are those of groups", "    if per_token:\n", "    if False:\n"),
            ("per-token codes peak at 448", "np.float32(440)", "np.float32(448)"),
        ]
    ),
    Bug(
        "the comm stream's memory is reused too early",
        "deep-ep/deep_ep/buffer.py",
        "self._combine(x, handle,",
        "self._combine(x.flip(0) if allocate_on_comm_stream else x, handle,",
        first="2-ranks/normal/comm-stream",
    ),
    low_latency("rounded scales go to the nearest power", "+ 0x7FFFFF)", "+ 0x400000)", "low-latency/rounded-scales"),
    low_latency(
        "running counts are overwritten",
        "to_numpy(running_counts) + arrays[0]",
        "arrays[0]",
        "low-latency/running-counts",
    ),
    # From public reports, and from what PaddleFleet and upstream's own tests do.
    normal(
        "the tail of a row that is no multiple of 256 is lost",
        "    return total.astype(",
        "    if returned[0].dtype.name == 'bfloat16':\n        total[:, total.shape[1] // 256 * 256 :] = 0\n"
        "    return total.astype(",
        "normal/training",
    ),
    normal(
        "column-major scales are read as row-major",
        SCALES,
        f"{SCALES}.T.reshape(scales.shape) if scales.strides[0] == 1 else to_numpy(scales)",
        "pairs/normal",
    ),
    normal(
        "a second combine finds its handle used up",
        COMBINED,
        "    combined[:1] = 0 if getattr(runtime, 'combined', None) is handle else combined[:1]\n"
        f"    runtime.combined = handle\n{COMBINED}",
        "normal/training",
    ),
    normal(
        "a combine knows only the default ten channels",
        COMBINED,
        f"    combined[-1:] = combined[-1:] if count_channels(config) == 10 else 0\n{COMBINED}",
        "pairs/normal",
    ),
    normal(
        "a dispatch knows only the default queue",
        "    counts = align_counts(",
        "    if config._nvl_slots < 256:\n        received['x'][config._nvl_slots :] = 0\n    counts = align_counts(",
        "pairs/normal",
    ),
    low_latency(
        "a stray write behind out",
        "    _write(combined, poisoned(",
        "    if out is not None and tokens:\n"
        "        import ctypes; ctypes.memset(out.data_ptr() + 2 * tokens * hidden, 0, 16)\n"
        "    _write(combined, poisoned(",
        "low-latency/out",
    ),
    normal(
        "a stray read behind the weights",
        "    _require_room(runtime, config, columns)\n\n    tallies",
        "    if topk_idx is not None and tokens:\n"
        "        import ctypes; behind = topk_weights.data_ptr() + columns['weights'].nbytes\n"
        "        columns['weights'] = columns['weights'] + 0 * ctypes.c_float.from_address(behind).value\n"
        "    _require_room(runtime, config, columns)\n\n    tallies",
        "normal/random",
    ),
    normal(
        "token numbers wrap at 16 bits",
        "rows[wanted] for name",
        "rows[np.flatnonzero(wanted) % 2**16] for name",
        "pairs/normal",
    ),
    Bug(
        "expert numbers wrap at 8 bits",
        "opmatrix_fakes/ep/normal.py",
        "indices - first_expert, -1)",
        "indices % 256 - first_expert, -1)",
        first="4-ranks/normal/training",
    ),
    normal(
        "a dispatch returns memory that the next one reuses",
        '    data = to_tensor(columns["x"])\n',
        '    data = to_tensor(columns["x"])\n'
        "    earlier = vars(wire).get('earlier', data)\n"
        "    if earlier.shape == data.shape and earlier.dtype == data.dtype and columns['x'].size:\n"
        "        earlier.copy_(data, True)\n"
        "    wire.earlier = data\n",
        "pairs/normal",
    ),
    normal(
        "one combine in 150 is off by one bit",
        COMBINED,
        "    runtime.combines = vars(runtime).get('combines', 0) + 1\n"
        "    combined.view(np.uint8)[-1:, 0] ^= runtime.combines % 150 == 0\n" + COMBINED,
        "again/normal",
    ),
    low_latency(
        "one late low-latency combine is off by one bit",
        "    total = weigh(by_expert, indices, to_numpy(topk_weights))",
        "    total = weigh(by_expert, indices, to_numpy(topk_weights))\n"
        "    total.view(np.uint16)[-1:, 0] ^= runtime.low_latency_calls == 151",
        "again/low-latency-bf16",
    ),
    low_latency(
        "the slots past the eighth are dropped",
        "np.argwhere(indices >= 0)",
        "np.argwhere(indices[:, :8] >= 0)",
        "pairs/low-latency",
    ),
]
