"""The reference against outside evidence. The docstring is read from the installed Paddle."""

import ast
import re

import ml_dtypes
import numpy as np
import paddle
import pytest

from opmatrix.checks import compare
from opmatrix.checks.failures import CheckFailed
from opmatrix.reference import masks
from opmatrix.reference.attention import attention

DOCSTRING = paddle.nn.functional.flashmask_attention.__doc__
FOUR_AXES = re.compile(r"\[\[\[\[.*?\]\]\]\]", re.DOTALL)


def printed_arrays(text):
    return [np.array(ast.literal_eval(" ".join(found.split()))) for found in FOUR_AXES.findall(text)]


def paddle_rand(draw, shape, seed=2023):
    """What the draw-th paddle.rand gives on a GPU: the first word of Philox4x32-10, one counter for each element."""
    low = np.uint64(0xFFFFFFFF)
    elements = np.arange(np.prod(shape), dtype=np.uint64)
    a, b, c, d = np.full_like(elements, draw), np.zeros_like(elements), elements, np.zeros_like(elements)
    for step in range(10):
        key = [np.uint64(word % 2**32) for word in (seed + step * 0x9E3779B9, step * 0xBB67AE85)]
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (
            (second >> np.uint64(32)) ^ b ^ key[0],
            second & low,
            (first >> np.uint64(32)) ^ d ^ key[1],
            first & low,
        )
    uniform = a.astype(np.float32) * np.float32(2.0**-32) + np.float32(2.0**-33)
    return uniform.astype(ml_dtypes.bfloat16).reshape(shape)


def margin_of_the_gpu_output(first_hidden_rows):
    printed = printed_arrays(DOCSTRING)[0].astype(ml_dtypes.bfloat16)
    q, k, v = (paddle_rand(draw, (1, 10, 2, 32)) for draw in range(3))
    # Row 0 sees one key, so it shows that these are the GPU's inputs.
    assert np.array_equal(printed[:, 0], v[:, 0])
    expected = attention(q, k, v, np.repeat(first_hidden_rows, 10).reshape(1, 2, 10, 1), causal=True)
    return compare.within("out", printed, expected.out.value, expected.out.bound)


def test_the_real_gpu_output_is_within_the_bound_and_uses_much_of_it():
    assert 0.5 < margin_of_the_gpu_output([8, 5]) <= 1


def test_the_real_gpu_output_does_not_fit_another_mask():
    with pytest.raises(CheckFailed, match="out of bounds"):
        margin_of_the_gpu_output([9, 5])


def pictures():
    sections = re.findall(r"For `(.+?) Mask`, where `causal=(\w+)`(.*?)(?=For `|\Z)", DOCSTRING, re.DOTALL)
    return {name: (causal == "True", *printed_arrays(text)) for name, causal, text in sections}


FAMILIES = {
    "Causal": masks.causal(10, queries=8),
    "Sliding Window": masks.sliding_window(10, 3),
    "Causal Document": masks.causal_document([4, 3, 3]),
    "Document": masks.document([4, 3, 3]),
    "Share Question": masks.shared_question([(4, 3, 3)]),
    "Global + Sliding Window": masks.global_sliding_window(10, 2, 1, 1),
    "Causal Blockwise": masks.causal_blockwise([4, 3, 3]),
    "Prefix LM Document": masks.prefix_lm_document([(2, 3), (2, 2), (2, 5)]),
    "Prefix LM Causal": masks.prefix_lm_causal(10, 5),
    "QK-sparse": masks.qk_sparse(10, [(2, 5), (6, 8)]),
}


def test_every_picture_in_the_docstring_has_a_family():
    assert pictures().keys() == FAMILIES.keys()


@pytest.mark.parametrize("name", FAMILIES)
def test_the_reference_sees_what_the_docstrings_picture_shows(name):
    causal, picture, indices = pictures()[name]
    zeros, identity = np.zeros((1, 10, 1, 8), np.float16), np.eye(10, dtype=np.float16)[None, :, None]
    weights = attention(zeros, zeros, identity, indices, causal=causal).out.value[0, :, 0]
    assert np.array_equal(weights > 0, picture[0, 0])


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_draws_the_docstrings_picture(name):
    _, picture, _ = pictures()[name]
    assert np.array_equal(FAMILIES[name].picture(), picture)


def paddles_dense_mask(mask):
    """Runs the conversion that the docstring gives."""
    lines = re.search(r">>> (def flashmask_to_densemask.*?return m)\n", DOCSTRING, re.DOTALL)[1]
    names = {"paddle": paddle, "np": np}
    exec(re.sub(r"\n *\.\.\. ", "\n", lines), names)
    return names["flashmask_to_densemask"](mask.indices, "float32", mask.causal)


@pytest.mark.parametrize(
    "grid",
    [
        [[masks.causal_document([70, 80])], [masks.sliding_window(150, 20)]],
        [[masks.causal_blockwise([40, 60, 50])], [masks.qk_sparse(150, [(100, 140)])]],
        [[masks.prefix_lm_document([(9, 20), (50, 130)])], [masks.band(150, 3, 40)]],
        [[masks.global_sliding_window(150, 4, 10, 5)], [masks.global_sliding_window(150, 1, 0, 70)]],
    ],
    ids=["causal, 1 column", "causal, 2 columns", "2 columns", "4 columns"],
)
def test_paddles_float32_attention_and_its_gradients_agree(grid):
    mask, rng = masks.stack(grid), np.random.default_rng(0)
    q, k, v, dout = (rng.standard_normal((2, 150, heads, 32)).astype(np.float16) for heads in (4, 2, 2, 4))
    leaves = [paddle.to_tensor(x.astype(np.float32), stop_gradient=False) for x in (q, k, v)]
    repeated = [x.repeat_interleave(4 // x.shape[2], 2) for x in leaves]
    out = paddle.nn.functional.scaled_dot_product_attention(*repeated, attn_mask=paddles_dense_mask(mask))
    gradients = paddle.grad(out, leaves, paddle.to_tensor(dout.astype(np.float32)))

    expected = attention(q, k, v, mask.indices, causal=mask.causal, dout=dout)
    for theirs, ours in zip([out, *gradients], [expected.out, *expected.gradients.values()], strict=True):
        np.testing.assert_allclose(theirs.numpy(), ours.value, rtol=1e-4, atol=1e-5)
