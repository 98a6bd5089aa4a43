import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from opmatrix.errors import UsageError
from opmatrix.reference import masks
from opmatrix.reference.attention import attention
from opmatrix.reference.attention_visibility import STRIP_PAIRS, Visibility


def normal(*shape, seed=0, dtype=ml_dtypes.bfloat16):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def operands(queries=20, keys=20, heads=2, kv_heads=1, dim=16, **options):
    shapes = [(1, queries, heads, dim), (1, keys, kv_heads, dim), (1, keys, kv_heads, dim)]
    return [normal(*shape, seed=seed, **options) for seed, shape in enumerate(shapes)]


def whole_matrix(q, k, v, visible, scale, sink=-np.inf):
    """One batch entry and one key head, the textbook way."""
    q, k, v = (x[0].astype(np.float64) for x in (q, k, v))
    weights = np.exp(scale * np.einsum("ihd,jd->hij", q, k[:, 0])) * visible
    total = weights.sum(axis=2) + np.exp(np.asarray(sink, np.float64)).reshape(-1, 1)
    with np.errstate(all="ignore"):
        return np.einsum("hij,jd->ihd", np.nan_to_num(weights / total[..., None]), v[:, 0])[None], np.log(total)[None]


@pytest.mark.parametrize(("queries", "keys"), [(150, 300), (300, 150)])
@pytest.mark.parametrize("top_left", [False, True])
def test_causality_with_unequal_lengths(queries, keys, top_left):
    q, k, v = operands(queries, keys)
    visible = np.tri(queries, keys, 0 if top_left else keys - queries)
    out, lse = whole_matrix(q, k, v, visible, 0.1)
    found = attention(q, k, v, causal=True, top_left=top_left, softmax_scale=0.1)
    np.testing.assert_allclose(found.out.value, out, atol=1e-12)
    np.testing.assert_allclose(found.lse.value, lse, atol=1e-12)
    assert np.array_equal(found.empty[0, 0], ~visible.any(axis=1))


def test_block_mask_hides_tiles_of_128():
    q, k, v = operands(200, 300)
    blocks = np.array([[1, 0, 1], [0, 1, 0]])
    out, _ = whole_matrix(q, k, v, np.kron(blocks, np.ones((128, 128)))[:200, :300], 0.25)
    np.testing.assert_allclose(attention(q, k, v, block_mask=blocks[None, None]).out.value, out, atol=1e-12)


def test_a_sink_joins_the_sum_and_has_a_gradient():
    q, k, v = operands()
    sink, dout, mask = np.array([0.5, 3], ml_dtypes.bfloat16), normal(1, 20, 2, 16, seed=9), masks.causal(20, 15)
    found = attention(q, k, v, mask.indices, causal=True, learnable_sink=sink, dout=dout)

    def forward(step):
        return whole_matrix(q, k, v, mask.picture()[0], 0.25, sink.astype(np.float64) + step)

    np.testing.assert_allclose(found.out.value, forward(0)[0], atol=1e-12)
    np.testing.assert_allclose(found.lse.value, forward(0)[1], atol=1e-12)
    slope = ((forward(1e-6)[0] - forward(-1e-6)[0]) * dout.astype(np.float64)).sum(axis=(0, 1, 3)) / 2e-6
    np.testing.assert_allclose(found.gradients["dsink"].value, slope, rtol=1e-6)


def test_an_empty_row_must_be_exactly_zero():
    found = attention(*operands(), masks.causal(20, queries=15).indices, causal=True)
    assert found.empty[:, :, 15:].all() and not found.empty[:, :, :15].any()
    assert not found.out.value[:, 15:].any() and not found.out.bound[:, 15:].any()
    assert np.isneginf(found.lse.value[:, :, 15:]).all()


def test_garbage_in_hidden_keys_loosens_no_bound():
    q, k, v = operands()
    indices = np.array([20] * 12 + [0] * 8).reshape(1, 1, 20, 1)
    clean = attention(q, k, v, indices, causal=True, dout=q)
    k[:, 12:], v[:, 12:] = 1e4, -1e4
    soiled = attention(q, k, v, indices, causal=True, dout=q)
    for a, b in [(clean.out, soiled.out), (clean.lse, soiled.lse), (clean.gradients["dq"], soiled.gradients["dq"])]:
        np.testing.assert_allclose(a.bound, b.bound, rtol=1e-9, atol=1e-15)


def test_a_subnormal_output_may_be_flushed():
    q, k, v = operands(dtype=np.float16)
    found = attention(q, k, np.full_like(v, 3e-5))
    assert (found.out.bound > found.out.value).all() and found.out.bound.max() < 7e-5


def test_a_subnormal_probability_may_be_flushed():
    q, k, v = (np.zeros((1, tokens, 1, 8), np.float16) for tokens in (1, 2, 2))
    q[..., 0], k[0, 1, 0, 0], v[0, 1] = 1, -11, 30000
    found = attention(q, k, v, softmax_scale=1.0).out
    assert found.value.min() > 0.5 and (found.bound > found.value).all()


def test_exact_inputs_leave_little_but_the_last_rounding():
    _, k, _ = operands(4, 4)
    v = np.arange(1, 65).reshape(k.shape).astype(k.dtype)
    loose, tight = (attention(np.zeros_like(k), k, v, exact=exact).out for exact in (False, True))
    assert np.array_equal(loose.value, tight.value)
    assert (tight.bound < loose.bound).all() and (tight.bound < 1.3 * 2.0**-8 * tight.value).all()


@pytest.mark.soak
def test_32768_tokens_fit_in_1_gib_with_rows_that_see_every_key():
    q, k, v = operands(32768, 32768, heads=1, dim=128)
    mask = masks.global_sliding_window(32768, 4, 16, 16)
    tracemalloc.start()
    try:
        found = attention(q, k, v, mask.indices, dout=q)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**30 - 2**27
    out, _ = whole_matrix(q[:, :2], k, v, 1, 128**-0.5)
    np.testing.assert_allclose(found.out.value[:, :2], out, atol=1e-12)


def scores_computed(mask):
    tokens = mask.indices.shape[2]
    strips = Visibility(tokens, tokens, mask.indices[0, 0], mask.causal).strips()
    return [(rows.stop - rows.start) * len(np.arange(tokens)[keys]) for rows, keys in strips]


def test_work_is_linear_in_tokens_at_a_fixed_window():
    short, long = (sum(scores_computed(masks.sliding_window(tokens, 512))) for tokens in (8192, 32768))
    assert 4 <= long / short < 4.1


def test_a_strip_is_bounded_however_dense_the_mask():
    sizes = scores_computed(masks.full(32768))
    assert sum(sizes) == 32768**2 and max(sizes) <= STRIP_PAIRS


def unallocated(*shape):
    return np.broadcast_to(np.float16(0), shape)


@pytest.mark.parametrize(
    ("shape", "words"),
    [((1, 2**17 + 1, 1, 8), "131,072 tokens"), ((64, 2**14, 1, 128), "elements"), ((1, 2**17, 1, 8), "pairs")],
)
def test_too_large_a_call_is_refused_before_any_work(shape, words):
    with pytest.raises(UsageError, match=words):
        attention(*[unallocated(*shape)] * 3)


Q, K, V = operands()
WRONG = {
    "must be a NumPy array": {"q": Q.tolist()},
    "must be a NumPy array, not NoneType": {"k": None},
    "must be a NumPy array, not Mask": {"startend_row_indices": masks.full(20)},
    "must all be float16": {"q": Q.view(np.uint16)},
    "not bfloat16, float16": {"k": K.astype(np.float16)},
    "and not empty": {"q": Q[:, :0]},
    "do not fit": {"v": V[:, 1:]},
    "must divide": {"q": Q[:, :, :1], "k": Q, "v": Q},
    "output's shape": {"dout": K},
    "positive and finite": {"softmax_scale": 0.0},
    "positive and finite, not '1'": {"softmax_scale": "1"},
    "NaN or infinity": {"v": np.full_like(V, np.nan)},
    "must be integers": {"startend_row_indices": np.zeros((1, 1, 20, 2))},
    "has 2 or 4 columns": {"startend_row_indices": masks.causal(20).indices},
    r"must lie in \[0, 20\]": {"startend_row_indices": masks.full(20, queries=21).indices},
    "needs four axes": {"startend_row_indices": masks.full(19).indices},
    "block_mask has the shape": {"block_mask": np.ones((1, 1, 2, 2), int)},
    "learnable_sink must be": {"learnable_sink": np.zeros(2)},
    "float32 cannot resolve": {"softmax_scale": 1e9},
    "needs equal scores": {"exact": True},
    "power of two": {"exact": True, "softmax_scale": 0.3},
}


@pytest.mark.parametrize("words", WRONG)
def test_a_wrong_call_names_its_cause(words):
    with pytest.raises(UsageError, match=words):
        attention(**{"q": Q, "k": K, "v": V, **WRONG[words]})
