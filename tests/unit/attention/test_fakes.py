"""The awkward parts of the fakes. That they compute the right numbers is the rehearsal's business."""

import contextlib
import importlib

import ml_dtypes
import numpy as np
import paddle
import pytest

from opmatrix.checks.bridge import PaddleBridge
from opmatrix.reference import masks
from opmatrix.testing import inject

FLAG = "FLAGS_flash_attn_version"
BRIDGE = PaddleBridge()
builtin = paddle.nn.functional.flashmask_attention


@contextlib.contextmanager
def flash_mask(host="sm100", flag=4):
    with inject("neither+flash_mask", host):
        paddle.set_flags({FLAG: flag})
        yield importlib.import_module("flash_mask")


def flag():
    return paddle.get_flags([FLAG])[FLAG]


def operands(queries=10, keys=10, heads=2, kv_heads=2, dim=16, value_dim=None, dtype=ml_dtypes.bfloat16, grad=False):
    rng = np.random.default_rng(0)
    shapes = [(1, queries, heads, dim), (1, keys, kv_heads, dim), (1, keys, kv_heads, value_dim or dim)]
    return [BRIDGE.tensor(rng.standard_normal(shape).astype(dtype), grad=grad) for shape in shapes]


def indices(mask):
    return BRIDGE.tensor(mask.indices)


def values(tensor):
    return BRIDGE.array(tensor).astype(np.float32)


@pytest.mark.parametrize(("host", "version"), [("sm100", 4), ("sm90", 3)])
def test_its_own_kernel_marks_empty_rows_with_minus_infinity(host, version):
    with flash_mask(host, version) as library:
        result = library.flashmask_attention(
            *operands(), indices(masks.causal(10, 8)), causal=True, return_softmax_lse=True
        )
    assert isinstance(result, list) and result[1].shape == [1, 2, 10]
    assert np.isneginf(values(result[1])[..., 8:]).all() and not values(result[0])[:, 8:].any()


@pytest.mark.parametrize(
    ("version", "dim", "mask"),
    [(2, 16, masks.full(10, 8)), (4, 160, masks.full(10, 8)), (4, 16, masks.global_sliding_window(10, 1, 1, 1))],
    ids=["default flag", "head dimension", "four columns"],
)
def test_the_fallback_is_silent_and_has_fa2s_lse(version, dim, mask, capsys):
    with flash_mask(flag=version) as library:
        capsys.readouterr()
        _, lse = library.cute.flashmask_attention(*operands(dim=dim), indices(mask), return_softmax_lse=True)
        assert flag() == version
    assert capsys.readouterr() == ("", "")
    assert lse.shape == [1, 2, 10]
    assert np.isposinf(values(lse)[..., 8:10]).all() == (mask.indices.shape[3] == 2)


def test_a_refused_fallback_leaves_the_flag_at_2():
    with flash_mask() as library:
        with pytest.raises(AssertionError, match="Fallback"):
            library.cute.flashmask_attention(*operands(queries=4, dim=160), causal=True)
        assert flag() == 2


def test_an_error_inside_the_fallback_restores_the_flag():
    with flash_mask() as library:
        with pytest.raises(AssertionError, match="softmax_scale"):
            library.cute.flashmask_attention(*operands(dim=160), indices(masks.full(10)), softmax_scale=0.5)
        assert flag() == 4


@pytest.mark.parametrize(
    ("shape", "keywords", "words"),
    [
        ({}, {"window_size": 2}, "window_size"),
        ({}, {"training": False}, "training"),
        ({}, {"return_seed_offset": True}, "return_seed_offset"),
        ({}, {"learnable_sink": paddle.zeros([2])}, "must be bfloat16"),
        ({"dim": 160}, {"learnable_sink": paddle.zeros([2], "bfloat16")}, "learnable_sink needs"),
        ({"dim": 12}, {}, "divisible by 8"),
        ({"heads": 4}, {"startend_row_indices": paddle.zeros([1, 4, 10, 2], "int32")}, "head_num"),
    ],
)
def test_fa4_refuses_with_assertion_errors(shape, keywords, words):
    with flash_mask() as library, pytest.raises(AssertionError, match=words):
        library.cute.flashmask_attention(*operands(**shape), **keywords)


def test_fa4_refuses_ampere():
    with flash_mask("sm80") as library, pytest.raises(AssertionError, match="compute capability"):
        library.flashmask_attention(*operands())


def test_the_large_head_dimensions_have_no_deterministic_backward():
    with flash_mask() as library:
        paddle.set_flags({"FLAGS_cudnn_deterministic": True})
        q, k, v = operands(dim=512, grad=True)
        out = library.flashmask_attention(q, k, v)
        # Paddle wraps whatever a backward pass raises.
        with pytest.raises(OSError, match="AssertionError: backward is not deterministic"):
            paddle.grad(out, [q, k, v], paddle.ones_like(out))


@pytest.mark.parametrize(
    ("host", "version", "shape", "error", "words"),
    [
        ("sm100", 4, {}, ValueError, "Invalid flash attention version"),
        ("sm100", 3, {}, RuntimeError, "Hopper"),
        ("sm80", 2, {"dtype": np.float32}, RuntimeError, "not registered"),
        ("sm80", 2, {"dim": 12}, OSError, "head_size % 8"),
        ("sm80", 2, {"dim": 264}, OSError, "head_size <= 256"),
        ("sm80", 2, {"heads": 3}, OSError, "num_heads"),
        ("sm90", 3, {"dtype": np.float16}, RuntimeError, "does not support FP16"),
        ("sm90", 3, {"heads": 3}, ValueError, "must divide"),
        ("sm90", 3, {"dim": 128, "value_dim": 64}, ValueError, "no kernel"),
    ],
)
def test_the_builtin_refuses_with_paddles_types(host, version, shape, error, words):
    with flash_mask(host, version), pytest.raises(error, match=words):
        builtin(*operands(**shape), indices(masks.full(10)))


def test_the_builtin_ignores_softmax_scale_without_a_mask():
    with inject("neither", "sm90"):
        assert flag() == 2
        assert np.array_equal(values(builtin(*operands(), softmax_scale=9.0)), values(builtin(*operands())))


def test_negative_indices_poison_fa2():
    with inject("neither", "sm80"):
        assert np.isnan(values(builtin(*operands(), paddle.full([1, 1, 10, 2], -1, "int32")))).all()


def test_nan_in_a_hidden_value_spoils_the_tile():
    q, k, v = operands()
    v[:, 9] = float("nan")
    with flash_mask() as library:
        assert np.isnan(values(library.flashmask_attention(q, k, v, causal=True))[:, 0]).all()


def test_dropout_repeats_with_its_seed_and_backward_drops_the_same_weights():
    q, k, _ = operands(queries=16, keys=16, dtype=np.float16)
    identity = np.broadcast_to(np.eye(16, dtype=np.float16)[None, :, None], (1, 16, 2, 16))
    v, mask = BRIDGE.tensor(identity, grad=True), indices(masks.full(16))
    with inject("neither", "sm80"):
        out, seed = builtin(q, k, v, mask, dropout=0.5, return_seed_offset=True)
        again = builtin(q, k, v, mask, dropout=0.5, fixed_seed_offset=seed)
        whole = builtin(q, k, v, mask, dropout=0.5, training=False)
        (dv,) = BRIDGE.gradients(out, [v], identity)
    weights = values(out)
    assert np.array_equal(weights, values(again)) and 0.3 < (weights == 0).mean() < 0.7
    np.testing.assert_allclose(weights, 2 * values(whole) * (weights != 0), rtol=5e-3)
    np.testing.assert_allclose(values(dv), weights.transpose(0, 3, 2, 1), rtol=5e-3)


def test_a_gradient_through_lse_is_dropped():
    q, k, v = operands(grad=True)
    with flash_mask() as library:
        _, lse = library.flashmask_attention(q, k, v, return_softmax_lse=True)
        assert not values(paddle.grad(lse.sum(), [q, k, v])[0]).any()


def test_only_the_builtin_gives_one_gradient_alone():
    q, k, v = operands(grad=True)
    dout = BRIDGE.array(q)
    with flash_mask() as library:
        every = BRIDGE.gradients(builtin(q, k, v), [q, k, v], dout)
        assert np.array_equal(values(BRIDGE.gradients(builtin(q, k, v), [k], dout)[0]), values(every[1]))
        with pytest.raises(ValueError, match="should return None"):
            BRIDGE.gradients(library.flashmask_attention(q, k, v), [k], dout)


def test_the_top_level_function_is_a_wrapper_without_group():
    with flash_mask() as library, pytest.raises(TypeError, match="group"):
        library.flashmask_attention(*operands(), group=None)


def test_varlen_agrees_on_documents_and_misreads_a_window():
    with flash_mask() as library:

        def both(mask):
            call = [*operands(), indices(mask)]
            return [values(library.flashmask_attention(*call, causal=mask.causal, use_varlen=on)) for on in (0, 1)]

        assert np.array_equal(*both(masks.causal_document([4, 6])))
        assert np.array_equal(*both(masks.document([4, 6])))
        assert not np.array_equal(*both(masks.sliding_window(10, 3)))


def test_flash_attention_gives_the_output_and_none():
    with flash_mask() as library:
        out, softmax = library.flash_attention(*operands(), causal=True)
        assert softmax is None
        assert np.array_equal(values(out), values(library.flashmask_attention(*operands(), causal=True)))
