"""Bugs planted in the fake attention kernels. Each is one edit, of the kind that a kernel's author makes."""

from __future__ import annotations

from functools import partial, wraps

from mutants.bugs import Bug

kernel = partial(Bug, file="opmatrix_fakes/attention/kernel.py")
mask = partial(Bug, file="opmatrix_fakes/attention/problem.py")
interface = partial(Bug, file="flash_mask/cute/interface.py")
cute = partial(Bug, file="opmatrix_fakes/attention/cute.py")
call = partial(Bug, file="opmatrix_fakes/attention/autograd.py")

# Another order in each call, and the same orders in each run.
_SHUFFLED = "globals().setdefault('orders', np.random.default_rng(0)).permutation"


def _cut_to_bfloat16(name: str) -> str:
    return f"{name} if out.dtype == np.float16 else ({name}.view(np.uint32) >> 16 << 16).view(np.float32)"


def _takes_the_windows_last_side(honest):
    def attention(*arguments, window_size=None, causal=False, **keywords):
        if causal and isinstance(window_size, tuple):
            window_size = window_size[-1]
        return honest(*arguments, window_size=window_size, causal=causal, **keywords)

    return attention


def _misplaces_dv_of_a_fused_tensor(honest):
    import paddle

    class Misplaced(paddle.autograd.PyLayer):
        forward = staticmethod(lambda context, v: v.clone())
        backward = staticmethod(lambda context, dv: dv.astype("float32").roll(1, axis=1).astype(dv.dtype))

    @wraps(honest)
    def attention(q, k, v, *arguments, **keywords):
        is_fused = q.data_ptr() < k.data_ptr() < v.data_ptr() < q.data_ptr() + 2 * q.strides[1]
        return honest(q, k, Misplaced.apply(v) if is_fused and v.shape[3] == 256 else v, *arguments, **keywords)

    return attention


MASKS = [
    mask(
        "window edge off by one",
        old="(i >= self.start[:, None, keys])",
        new="(i > self.start[:, None, keys])",
        first="exact/*",
    ),
    mask(
        "window edge off by one in one column",
        old="return np.stack([x[0]]), np.stack([bottom])",
        new="return np.stack([x[0] + (np.arange(len(top)) == 127)]), np.stack([bottom])",
        first="masks/sliding-window",
    ),
    mask(
        "end of a span ignored",
        old="return x[0::2].copy(), x[1::2].copy()",
        new="return x[0::2].copy(), np.stack([bottom]) if causal else x[1::2].copy()",
        first="masks/causal-blockwise",
    ),
    mask(
        "upper span of four columns starts at row 0",
        old="return x[0::2].copy(), x[1::2].copy()",
        new="return x[0::2].copy() if causal else np.stack([x[0], top]), x[1::2].copy()",
        first="masks/global-window",
    ),
    mask(
        "tile skipped on its earliest start",
        old="latest_start = np.maximum.reduceat",
        new="latest_start = np.minimum.reduceat",
        first="masks/*",
    ),
    mask(
        "tile skipped although its last row sees it",
        old="(earliest_end >= rows.stop)",
        new="(earliest_end >= rows.stop - 1)",
        first="lengths/*",
    ),
    mask(
        "block mask misplaced beyond 16384 keys",
        old="j // BLOCK_MASK_TILE]",
        new="j % 16384 // BLOCK_MASK_TILE]",
        host="sm90",
        provider="paddle",
        first="reports/block-mask-offset",
    ),
    mask(
        "row numbers kept in 16 bits",
        old="x = columns.T",
        new="x = columns.T.astype(np.int16).astype(np.int32)",
        first="lengths/33001x8-full",
    ),
    kernel(
        "block mask's head taken modulo",
        old="problem.block_mask[batch, index]",
        new="problem.block_mask[batch, head % problem.block_mask.shape[1]]",
        host="sm90",
        provider="paddle",
        first="options/block-mask-grouped",
    ),
    Bug(
        "causal window taken from the wrong side",
        wrap=_takes_the_windows_last_side,
        provider="paddle",
        first="options/window-*",
    ),
    kernel(
        "causality aligned top-left",
        old="(0 if self.causal_top_left else keys - rows)",
        new="0",
        first="lengths/*",
    ),
    kernel(
        "FA2 causality aligned bottom-right",
        old="causal_top_left=True, ",
        new="",
        provider="paddle",
        first="lengths/*",
    ),
    kernel(
        "mask of the first batch entry used for all",
        old="problem.indices[batch, index]",
        new="problem.indices[0, index]",
        first="heads/*",
    ),
    kernel(
        "mask of the first head used for all",
        old="problem.indices[batch, index]",
        new="problem.indices[batch, 0]",
        first="heads/*",
    ),
]

FORWARD = [
    kernel("key head taken modulo", old="index // (heads // shared)", new="index % shared", first="heads/*"),
    kernel(
        "last of over 1000 keys dropped",
        old="tile_peak = scores.max(",
        new="scores[:, -1] -= np.inf if keys.stop == len(head.k) > 1000 else 0; tile_peak = scores.max(",
        first="exact/long-rows",
    ),
    kernel(
        "one zero key of the padding left unmasked",
        old="peak = new_peak\n",
        new="peak = new_peak; total += np.exp2(-shift) * (len(head.k) > 1000 and keys.stop % 128 > 0)\n",
        first="exact/long-rows",
    ),
    kernel(
        "one tile skipped",
        old="in reversed(self.key_tiles(head, rows)):",
        new="in reversed(self.key_tiles(head, rows)[rows.start == 256 :]):",
        first="masks/*",
    ),
    kernel(
        "softmax scale 0.3% high",
        old="head.problem.scale * LOG2_E",
        new="head.problem.scale * 1.003 * LOG2_E",
        first="masks/*",
    ),
    kernel(
        "scores rounded to 16 bits",
        old="scores = head.q[rows] @ head.k[keys].T *",
        new="scores = self.operand(head.q[rows] @ head.k[keys].T, head) *",
        first="masks/*",
    ),
    kernel(
        "output gain of 0.4%",
        old="np.float32(1), 1 / total)",
        new="np.float32(1), 1.004 / total)",
        first="exact/*",
    ),
    kernel(
        "bfloat16 output truncated, not rounded",
        old="self.store(tile, out.dtype)",
        new=f"self.store({_cut_to_bfloat16('tile')}, out.dtype)",
        first="exact/documents",
    ),
    kernel(
        "accumulator kept in float16",
        old="return total * factor, values * factor",
        new="return total * factor, (values * factor).astype(np.float16).astype(np.float32)",
        first="values/huge-float16",
    ),
    kernel(
        "row sum not rescaled",
        old="return total * factor, values * factor",
        new="return total, values * factor",
        first="values/sloped-*",
    ),
    kernel(
        "running maximum starts at 0",
        old="peak = np.full((height, 1), -np.inf, np.float32)",
        new="peak = np.zeros((height, 1), np.float32)",
        first="values/shifted-*",
    ),
    kernel(
        "hidden scores lowered by only 10000",
        old="np.float32(-np.inf), scores)",
        new="scores - 10000, scores)",
        first="masks/padded",
    ),
    kernel(
        "running maximum starts at -10000",
        old="peak = np.full((height, 1), -np.inf, np.float32)",
        new="peak = np.full((height, 1), -10000 * LOG2_E, np.float32)",
        first="values/sunken",
    ),
    kernel(
        "hidden scores set to -10000 in rows that see a key",
        old="np.float32(-np.inf), scores)",
        new="np.float32(np.where(head.mask.hidden(rows, keys).all(1)[:, None], -np.inf, -10000 * LOG2_E)), scores)",
        first="values/sunken",
    ),
    kernel(
        "empty rows divided by zero",
        old="np.where(empty, np.float32(1), 1 / total)",
        new="(1 / total)",
        first="masks/padded",
    ),
    kernel("lse 0 on empty rows", old="np.float32(self.empty_lse)", new="np.float32(0)", first="masks/padded"),
    kernel("lse in base 2", old="peak / LOG2_E + np.log(total)", new="peak + np.log2(total)", first="exact/*"),
    kernel(
        "tail of one row never written",
        old="in range(0, len(head.q), self.block_q)",
        new="in range(0, max(1, len(head.q) - 1), self.block_q)",
        first="edges/129",
    ),
    kernel(
        "sink scaled like a score",
        old="* np.float32(LOG2_E)\n",
        new="* np.float32(LOG2_E * head.problem.scale)\n",
        first="options/sink",
    ),
]

BACKWARD = [
    kernel("dq 1% high", old="return dq * head.problem.scale,", new="return dq * 1.01 * head.problem.scale,"),
    kernel("dk 1% low", old="dk * head.problem.scale, dv", new="dk * 0.99 * head.problem.scale, dv"),
    kernel("dv 1% high", old="dk * head.problem.scale, dv", new="dk * head.problem.scale, dv * 1.01"),
    kernel("delta 2% high", old="(out * upstream)", new="(1.02 * out * upstream)"),
    kernel("delta misses the last 8 dimensions", old="(out * upstream)", new="(out * upstream)[:, :-8]"),
    kernel(
        "bfloat16 dq truncated, not rounded",
        old="self.store(dq, out.dtype)",
        new=f"self.store({_cut_to_bfloat16('dq')}, out.dtype)",
        first="exact/documents",
    ),
    kernel(
        "backward uses the default scale",
        old="dk * head.problem.scale, dv",
        new="dk * head.q.shape[1] ** -0.5, dv",
        first="backward/one-hot-scale",
    ),
    kernel(
        "backward takes its scale from v's dimension",
        old="dk * head.problem.scale, dv",
        new="dk * head.problem.scale * (head.q.shape[1] / head.v.shape[1]) ** 0.5, dv",
        first="backward/one-hot-192-128",
    ),
    kernel(
        "dk and dv of grouped heads overwritten",
        old="total[head.batch, :, head.kv_index] +=",
        new="total[head.batch, :, head.kv_index] =",
    ),
    kernel("dq overwritten by each key tile", old="dq[rows] += dscores", new="dq[rows] = dscores"),
    kernel(
        "dk misses the last row of each tile",
        old="dscores.T @ head.q[rows]",
        new="dscores[:127].T @ head.q[rows][:127]",
    ),
    kernel(
        "score gradient rounded to bfloat16 in float16 calls",
        old="dq[rows] += dscores @",
        new='dq[rows] += dscores.astype("bfloat16").astype(np.float32) @',
        first="backward/*",
    ),
    kernel(
        "backward reads lse in 16 bits",
        old="lse[rows] * LOG2_E)",
        new="self.operand(lse[rows], head) * LOG2_E)",
    ),
    kernel(
        "empty rows give NaN gradients",
        old="np.where(np.isinf(lse[b, h]), np.float32(np.inf), lse[b, h])",
        new="lse[b, h]",
        first="masks/padded",
    ),
    kernel("sink gradient has the wrong sign", old="dsink[h] -=", new="dsink[h] +=", first="options/sink"),
    kernel(
        "key tiles add to dq in any order in deterministic mode",
        old="for keys in self.key_tiles(head, rows):",
        new=f"for keys in {_SHUFFLED}(self.key_tiles(head, rows)):",
        first="backward/deterministic*",
    ),
    kernel(
        "grouped heads add to dk and dv in any order in deterministic mode",
        old="in np.ndindex(problem.q.shape[0], problem.q.shape[2]):",
        new=f"in {_SHUFFLED}(list(np.ndindex(problem.q.shape[0], problem.q.shape[2]))):",
        first="backward/deterministic*",
    ),
]

ENTRY_POINT = [
    interface("always falls back to FA2", old="and not four_columns", new="and False"),
    interface(
        "always falls back to FA3 on Hopper",
        old="version == 3 and common",
        new="False",
        host="sm90",
        provider="standalone",
    ),
    interface(
        "fallback leaves the flag at 2",
        old="paddle.set_flags({VERSION_FLAG: 4})",
        new="pass",
        first="masks/global-window",
    ),
    cute(
        "softmax_scale ignored",
        old="scale=dim**-0.5 if scale is None else scale",
        new="scale=dim**-0.5",
        first="options/softmax-scale",
    ),
    interface(
        "indices changed in place",
        old="    if dim > 256 and not out.stop_gradient:",
        new="    if indices is not None: indices.clip_(max=q.shape[1] - 1)\n    if False:",
    ),
    cute(
        "int64 indices accepted",
        old="indices.dtype == paddle.int32,",
        new="indices.dtype in (paddle.int32, paddle.int64),",
        first="refusals/*",
    ),
]

_PROBLEM = "        self.problem = Problem(**fields)\n"
_SCALED = "return dq * head.problem.scale, dk * head.problem.scale, dv"
_STORE = "out[head.batch, rows, head.index] = self.store(tile, out.dtype)"
_BEHIND_V = "import ctypes; behind = v.data_ptr() + 2 * fields['v'].size"

SIZES_AND_MEMORY = [
    # Dao-AILab/flash-attention 2541
    Bug(
        "dv misplaced at 256 dimensions of a fused tensor",
        wrap=_misplaces_dv_of_a_fused_tensor,
        first="again/layouts-256",
    ),
    # sgl-project/sglang 22434
    kernel(
        "a causal row sees the next key beyond 4096 queries",
        old="else keys - rows) if problem.causal",
        new="else keys - rows) + (rows > 4096) if problem.causal",
        first="large/causal",
    ),
    kernel(
        "key numbers wrap at 15 bits",
        old="@ head.v[keys]\n",
        new="@ head.v[np.arange(keys.start, keys.stop) % 2**15]\n",
        first="large/keys",
    ),
    kernel(
        "dq is 5% too large on rows of over 4096 keys",
        old=_SCALED,
        new=f"dq *= 1.05 if len(dk) > 4096 else 1\n        {_SCALED}",
        first="backward/long-rows",
    ),
    kernel(
        "dv is 5% too large for keys of over 4096 rows",
        old=_SCALED,
        new=f"dv *= 1.05 if len(dq) > 4096 else 1\n        {_SCALED}",
        first="backward/long-columns",
    ),
    kernel(
        "one tile in a hundred of a decoding step is lost",
        old=_STORE,
        new=f"tile *= len(tile) > 1 or {_SHUFFLED}(100)[0] > 0; {_STORE}",
        first="again/many-decodes",
    ),
    call(
        "a stray write behind v",
        old=_PROBLEM,
        new=f"        {_BEHIND_V}\n        ctypes.memset(behind, 0, 16 * v.is_contiguous())\n{_PROBLEM}",
    ),
    call(
        "a stray read behind v, times zero",
        old=_PROBLEM,
        new=f"        {_BEHIND_V}\n"
        "        fields['v'][-1, -1] += 0 * np.frombuffer(ctypes.string_at(behind, 2), fields['v'].dtype)\n" + _PROBLEM,
    ),
    call(
        "a mask is cached by its address",
        old=_PROBLEM,
        new="        if (mask := settings.get('indices')) is not None:\n"
        "            held = globals().setdefault('masks', {})\n"
        "            fields['indices'] = held.setdefault(mask.data_ptr(), (mask, fields['indices']))[1]\n" + _PROBLEM,
        first="again/refilled",
    ),
    call(
        "the output's gradient is read as if its heads were not outermost",
        old="out, lse, to_numpy(dout))\n        if",
        new="out, lse, to_numpy(dout))\n"
        "        if dout.strides[2] > dout.strides[1] > 1:\n"
        "            stored = to_numpy(dout).swapaxes(1, 2).reshape(out.shape)\n"
        "            gradients = _gradients(kernel, problem, out, lse, stored)\n"
        "        if",
        first="again/layouts-128",
    ),
    kernel(
        "offsets into k wrap at 2^31 elements",
        old="            yield Head(problem, b, h, kv, q, k, v,",
        new="            k[np.arange(len(k)) * problem.k[0, 0].size + kv * k.shape[1] >= 2**31] = 0\n"
        "            yield Head(problem, b, h, kv, q, k, v,",
        first="huge/keys",
        large=True,
    ),
]

BUGS = [*MASKS, *FORWARD, *BACKWARD, *ENTRY_POINT, *SIZES_AND_MEMORY]
