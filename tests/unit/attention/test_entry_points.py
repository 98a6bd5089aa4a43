"""The other ways into the fake kernels: Paddle's gradient and varlen operators, FA4's two passes, and the facade."""

import contextlib
import importlib
from itertools import pairwise
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle import _C_ops
from paddle.nn.functional.flash_attention import flash_attention, flash_attention_v3_varlen, flash_attn_unpadded

from opmatrix.checks.bridge import PaddleBridge
from opmatrix.checks.compare import within
from opmatrix.matrix.marks import identify
from opmatrix.reference import masks
from opmatrix.reference.attention import attention
from opmatrix.testing import inject

BRIDGE = PaddleBridge()
GRADIENTS = ("dq", "dk", "dv")
MASK = masks.causal_document([50, 90])
SCALE = 0.3
SEED = paddle.zeros([2], "int64")
FA3_DEFAULTS = (-1, -1, 0.0, 1, False, False, 0)


@contextlib.contextmanager
def cell(host, flag, name="new+flash_mask", fault=None):
    with inject(name, host, fault=fault):
        paddle.set_flags({"FLAGS_flash_attn_version": flag})
        yield


def fleet(module):
    return importlib.import_module(f"paddlefleet_ops.{module}")


def arrays(queries=140, keys=140, heads=4, kv_heads=2, dim=16, value_dim=16, dtype=ml_dtypes.bfloat16):
    """q, k, v and dout."""
    shapes = [(queries, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, value_dim), (queries, heads, value_dim)]
    rng = np.random.default_rng(0)
    return [rng.standard_normal((1, *shape)).astype(dtype) for shape in shapes]


def tensors(*given, grad=False):
    return [BRIDGE.tensor(array, grad=grad) for array in given]


def agree(expected, **results):
    for name, result in results.items():
        wanted = {"out": expected.out, "lse": expected.lse, **expected.gradients}[name]
        within(name, BRIDGE.array(result) if BRIDGE.is_tensor(result) else result, wanted.value, wanted.bound)


def not_modelled(words):
    return pytest.raises(NotImplementedError, match=f"{words}.* do not model it")


def fa2_passes(q, k, v, mask):
    if mask is None:
        out, _, lse, seed = _C_ops.flash_attn(q, k, v, None, None, 0.0, True, False, False, "")
        return out, lse, lambda out, lse, dout: _C_ops.flash_attn_grad(q, k, v, out, lse, seed, None, dout, 0.0, True)
    out, _, lse, seed = _C_ops.flashmask_attention(q, k, v, mask, None, 0.0, True, False, False, "")
    return out, lse, lambda o, lse, dout: _C_ops.flashmask_attention_grad(q, k, v, mask, o, lse, seed, dout, 0.0, True)


def fa3_passes(q, k, v, mask):
    def backward(out, lse, dout):
        if mask is None:
            return _C_ops.flash_attn_v3_grad(q, k, v, out, lse, dout, SCALE, True, -1, -1, 0.0, 0)
        return _C_ops.flashmask_attention_v2_grad(q, k, v, out, lse, mask, None, dout, SCALE, True)

    if mask is None:
        return *_C_ops.flash_attn_v3(q, k, v, None, None, None, None, SCALE, True, *FA3_DEFAULTS), backward
    return *_C_ops.flashmask_attention_v2(q, k, v, mask, None, SCALE, True), backward


def fa4_passes(q, k, v, mask):
    cute, options = fleet("flash_mask.cute.interface"), {"softmax_scale": SCALE, "causal": True}
    info = None if mask is None else fleet("flash_mask.cute.flashmask_utils").FlashMaskInfoPaddle(True, mask)
    out, lse = cute._flash_attn_fwd(q, k, v, return_lse=True, startend_row_indices=mask, pack_gqa=False, **options)
    return out, lse, lambda out, lse, dout: cute._flash_attn_bwd(q, k, v, out, dout, lse, info, **options)[:3]


every_pair_of_passes = pytest.mark.parametrize(
    ("host", "passes", "conventions"),
    [
        ("sm80", fa2_passes, {"top_left": True}),
        ("sm90", fa3_passes, {"softmax_scale": SCALE}),
        ("sm100", fa4_passes, {"softmax_scale": SCALE}),
    ],
    ids=["FA2", "FA3", "FA4"],
)
masked_or_not = pytest.mark.parametrize("mask", [None, MASK.indices], ids=["unmasked", "masked"])


@masked_or_not
@every_pair_of_passes
def test_the_two_passes_agree_with_the_reference(host, passes, conventions, mask):
    *operands, dout = arrays(queries=100 if mask is None else 140)
    with cell(host, 2):
        out, lse, backward = passes(*tensors(*operands), None if mask is None else BRIDGE.tensor(mask))
        gradients = dict(zip(GRADIENTS, backward(out, lse, BRIDGE.tensor(dout)), strict=True))
    agree(attention(*operands, mask, causal=True, dout=dout, **conventions), out=out, lse=lse, **gradients)


@masked_or_not
@every_pair_of_passes
def test_backward_uses_the_output_and_lse_that_it_is_given(host, passes, conventions, mask):
    """Given those of attention with a sink, it must return that attention's gradients."""
    *operands, dout = arrays()
    sink = np.full(4, 4, ml_dtypes.bfloat16)
    expected = attention(*operands, mask, causal=True, learnable_sink=sink, dout=dout, **conventions)
    given = tensors(expected.out.value.astype(dout.dtype), expected.lse.value.astype(np.float32), dout)
    with cell(host, 2):
        *_, backward = passes(*tensors(*operands), None if mask is None else BRIDGE.tensor(mask))
        agree(expected, **dict(zip(GRADIENTS, backward(*given), strict=True)))


def test_fa2s_gradient_drops_what_its_seed_dropped():
    *operands, dout = arrays()
    q, k, v = tensors(*operands, grad=True)
    with cell("sm80", 2):
        out, _, lse, seed = _C_ops.flash_attn(q, k, v, None, None, 0.5, False, False, False, "")
        wanted = BRIDGE.array(BRIDGE.gradients(out, [v], dout)[0])
        same, other = (
            BRIDGE.array(_C_ops.flash_attn_grad(q, k, v, out, lse, given, None, BRIDGE.tensor(dout), 0.5, False)[2])
            for given in (seed, SEED)
        )
    assert np.array_equal(same, wanted) and not np.array_equal(other, wanted)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_unmasked_fa3_serves_both_types_under_autograd(dtype):
    *operands, dout = arrays(queries=100, dtype=dtype)
    inputs = tensors(*operands, grad=True)
    with cell("sm90", 3):
        out, _ = flash_attention(*inputs, causal=True, softmax_scale=SCALE)
        gradients = dict(zip(GRADIENTS, BRIDGE.gradients(out, inputs, dout), strict=True))
    agree(attention(*operands, causal=True, softmax_scale=SCALE, dout=dout), out=out, **gradients)


def test_flash_attention_takes_its_kernel_inside_a_cell_only():
    q = paddle.ones([1, 4, 1, 8])
    with cell("sm80", 2):
        with pytest.raises(RuntimeError, match="`flash_attn` is not registered"):
            flash_attention(q, q, q)
        assert paddle.allclose(paddle.nn.functional.scaled_dot_product_attention(q, q, q), q)
    assert paddle.allclose(flash_attention(q, q, q)[0], q)


def lengths(*values):
    return paddle.to_tensor(values, "int32")


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("host", "flag"), [("sm80", 2), ("sm90", 3)])
def test_varlen_attends_to_each_sequence_alone(host, flag, causal):
    row_edges, key_edges = (0, 1, 31, 171), (0, 20, 70, 210)
    *operands, dout = arrays(queries=171, keys=210)
    inputs = tensors(*(x[0] for x in operands), grad=True)
    arguments = [*inputs, lengths(*row_edges), lengths(*key_edges), 140, 140]
    with cell(host, flag):
        if flag == 2:
            out, lse = flash_attn_unpadded(*arguments, SCALE, causal=causal)
        else:
            out, lse = flash_attention_v3_varlen(*arguments, softmax_scale=SCALE, causal=causal)
        out, dq, dk, dv = (BRIDGE.array(x)[None] for x in (out, *BRIDGE.gradients(out, inputs, dout[0])))
    q, k, v = operands
    for own_rows, own_keys in zip(pairwise(row_edges), pairwise(key_edges), strict=True):
        rows, keys = np.s_[:, slice(*own_rows)], np.s_[:, slice(*own_keys)]
        conventions = {"causal": causal, "softmax_scale": SCALE, "top_left": flag == 2}
        expected = attention(q[rows], k[keys], v[keys], dout=dout[rows], **conventions)
        agree(expected, out=out[rows], dq=dq[rows], dk=dk[keys], dv=dv[keys])
        if flag == 3:
            agree(expected, lse=BRIDGE.array(lse)[rows][None])


@pytest.mark.parametrize(
    ("window", "causal", "left", "right"),
    [((5, 2), False, 5, 2), ((5, 2), True, 5, 0), ((-1, 2), False, 40, 2), ((0, -1), False, 0, 40)],
)
def test_varlen_fa3_has_a_window_over_the_keys_in_use(window, causal, left, right):
    q, k, v, _ = arrays(queries=40, keys=50)
    # The 10 queries are the last of the 40 tokens in use.
    options = {"seqused_k": lengths(40), "window_size": window, "causal": causal}
    with cell("sm90", 3):
        inputs = tensors(q[0, 30:], k[0], v[0])
        out, _ = flash_attention_v3_varlen(*inputs, lengths(0, 10), lengths(0, 50), 10, 50, **options)
    expected = attention(q, k[:, :40], v[:, :40], masks.band(40, left, right).indices).out
    within("out", BRIDGE.array(out), expected.value[0, 30:], expected.bound[0, 30:])


def test_varlen_leaves_nan_where_the_device_promises_nothing():
    """The sequences: an empty one, one without keys, a sound one, one beyond max_seqlen; then tokens of none."""
    inputs = tensors(*(x[0] for x in arrays(queries=20, keys=20)[:3]))
    arguments = [*inputs, lengths(0, 0, 2, 6, 16), lengths(0, 0, 0, 4, 14), 8, 8]
    with cell("sm90", 3):
        fa2, fa3 = flash_attn_unpadded(*arguments, SCALE)[0], flash_attention_v3_varlen(*arguments)[0]
    fa2, fa3 = (BRIDGE.array(out).astype(np.float32) for out in (fa2, fa3))
    assert np.isnan(fa2[:2]).all() and (fa3[:2] == 0).all()
    assert all(np.isfinite(out[2:6]).all() and np.isnan(out[6:]).all() for out in (fa2, fa3))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"cu_seqlens_q": paddle.to_tensor([0, 8])}, "int32"),
        ({"cu_seqlens_k": lengths(0, 4, 8)}, "same length"),
        ({"seqused_k": lengths(4, 4)}, "seqused"),
        ({"max_seqlen_q": 0}, "max_seqlen"),
        ({"softcap": 30.0}, "softcap"),
        ({"pack_gqa": False}, "pack_gqa"),
    ],
)
def test_varlen_fa3_refuses_what_paddle_refuses(change, words):
    q = paddle.ones([8, 1, 64], "bfloat16")
    sound = {"cu_seqlens_q": lengths(0, 8), "cu_seqlens_k": lengths(0, 8), "max_seqlen_q": 8, "max_seqlen_k": 8}
    with cell("sm90", 3), pytest.raises(ValueError, match=words):
        flash_attention_v3_varlen(q, q, q, **{**sound, **change})


def test_every_attention_operator_of_paddle_computes_or_is_named_as_not_modelled():
    with cell("sm90", 3):
        fakes = importlib.import_module("opmatrix_fakes.attention.builtin")
        for name in (name for name in dir(_C_ops) if name.startswith("flash")):
            # A modelled one misses its arguments. Paddle's own binding would raise neither error.
            with pytest.raises((TypeError, fakes.NotModelled), match=name):
                getattr(_C_ops, name)()
        q, k, v, _ = tensors(*arrays())
        with not_modelled("flash_attn with attn_mask"):
            _C_ops.flash_attn(q, k, v, None, q, 0.0, False, False, False, "")


def test_fa4s_passes_take_a_sink_buffers_and_bare_indices():
    *operands, dout = arrays()
    sink = np.arange(4).astype(ml_dtypes.bfloat16)
    inputs, (mask, *buffers) = tensors(*operands), tensors(MASK.indices, dout, np.zeros((1, 4, 140), np.float32))
    options = {"causal": True, "learnable_sink": BRIDGE.tensor(sink)}
    with cell("sm100", 2):
        cute = fleet("flash_mask.cute.interface")
        out, lse = cute._flash_attn_fwd(*inputs, out=buffers[0], lse=buffers[1], startend_row_indices=mask, **options)
        gradients = cute._flash_attn_bwd(*inputs, out, BRIDGE.tensor(dout), lse, mask, **options)
    assert out is buffers[0] and lse is buffers[1]
    expected = attention(*operands, MASK.indices, causal=True, learnable_sink=sink, dout=dout)
    agree(expected, out=out, lse=lse, **dict(zip((*GRADIENTS, "dsink"), gradients, strict=True)))


def test_fa4s_forward_keeps_lse_for_a_gradient_and_has_no_autograd():
    operands = arrays()[:3]
    with cell("sm100", 4):
        forward = fleet("flash_mask.cute.interface")._flash_attn_fwd
        assert forward(*tensors(*operands))[1] is None
        out, lse = forward(*tensors(*operands, grad=True))
    assert out.stop_gradient and lse.shape == [1, 4, 140]


def test_flash_mask_tells_what_it_refuses_from_what_is_not_modelled():
    q, k, v, _ = tensors(*arrays())
    with cell("sm100", 4):
        cute = fleet("flash_mask.cute.interface")
        with pytest.raises(AssertionError, match="varlen"):
            cute._flash_attn_fwd(q, k, v, lengths(0, 140))
        with pytest.raises(AssertionError, match="lse must have shape"):
            cute._flash_attn_bwd(q, k, v, q, q, paddle.zeros([1, 140, 4]))
        with not_modelled("window_size_left"):
            cute._flash_attn_fwd(q, k, v, window_size_left=0)
        with not_modelled("mask of shape"):
            cute._flash_attn_fwd(q, k, v, startend_row_indices=BRIDGE.tensor(MASK.indices))
        with not_modelled("context parallelism"):
            cute.flashmask_attention(q, k, v, group=SimpleNamespace(world_size=2))
        with not_modelled("flash_attn_varlen_func"):
            fleet("flash_mask").flash_attn_varlen_func(q, k, v)
        with not_modelled("bshd_slice_contiguous_kv"):
            fleet("flash_mask.utils").bshd_slice_contiguous_kv(k, v, 0, 1)


@pytest.mark.parametrize(("name", "root"), [("old", "paddlefleet.ops"), ("new", "paddlefleet_ops")])
def test_fa4s_passes_are_attention_from_their_provider(name, root):
    with inject(f"{name}+flash_mask", "sm100"):
        cute = importlib.import_module(f"{root}.flash_mask.cute.interface")
        assert identify(cute._flash_attn_fwd) == identify(cute._flash_attn_bwd) == ("flashmask_attention", name)
        assert identify(cute.FlashMaskInfoPaddle) is None


@pytest.mark.parametrize(
    ("name", "host", "fault", "flag", "provider"),
    [
        ("new+flash_mask", "sm100", None, 4, "new"),
        ("new+flash_mask", "sm90", None, 3, "paddle"),
        ("new", "sm100", None, 2, "paddle"),
        ("new+flash_mask", "sm90", "late-new-api", 3, "new"),
        ("new", "sm80", "late-new-api", 2, "paddle"),
        ("new+flash_mask", "sm90", "flashmask", 3, "new"),
        ("new+flash_mask", "sm100", "flashmask", 2, "new"),
        ("new", "sm80", "flashmask", 2, "paddle"),
    ],
)
def test_the_facade_computes_with_whatever_the_cell_has(name, host, fault, flag, provider):
    *operands, dout = arrays()
    inputs = tensors(*operands, grad=True)
    with cell(host, flag, name, fault):
        facade = fleet("flash_mask_facade")
        assert identify(facade) == identify(facade.flashmask_attention) == ("flashmask_attention", provider)
        assert identify(facade.get_fa_version) is None
        out = facade.flashmask_attention(*inputs, BRIDGE.tensor(MASK.indices), causal=True)
        gradients = dict(zip(GRADIENTS, BRIDGE.gradients(out, inputs, dout), strict=True))
        unmasked, _ = facade.flash_attention(*inputs)
    agree(attention(*operands, MASK.indices, causal=True, dout=dout), out=out, **gradients)
    agree(attention(*operands), out=unmasked)


@pytest.mark.parametrize(("flag", "dim", "value_dim"), [(2, 32, 16), (4, 32, 16), (4, 192, 128)])
def test_the_facade_serves_a_narrower_value(flag, dim, value_dim):
    *operands, _ = arrays(heads=1, kv_heads=1, dim=dim, value_dim=value_dim)
    with cell("sm100", flag):
        call = fleet("flash_mask_facade").flashmask_attention
        out, lse = call(*tensors(*operands, MASK.indices), causal=True, return_softmax_lse=True)
    agree(attention(*operands, MASK.indices, causal=True), out=out, lse=BRIDGE.array(lse)[:, None])


def test_the_facade_is_as_awkward_as_upstreams():
    inputs = tensors(*arrays()[:3], MASK.indices)
    with cell("sm100", 2, "new"):
        call = fleet("flash_mask_facade").flashmask_attention
        with pytest.raises(AttributeError, match="clone"):
            call(*inputs[:3])
        with pytest.raises(ValueError, match="shape"):
            call(*inputs, causal=True, return_softmax_lse=True)
        with pytest.raises(NotImplementedError, match="learnable_sink needs FA4"):
            call(*inputs, causal=True, learnable_sink=paddle.zeros([4], "bfloat16"))


@pytest.mark.parametrize(
    ("flag", "deterministic", "arguments", "version"),
    [
        (4, False, (128,), 4),
        (4, False, (192,), 2),
        (4, False, (576, 512), 4),
        (4, True, (576, 512), 2),
        (4, False, (64, 64, paddle.zeros([1, 1, 8, 4], "int32")), 2),
        (3, False, (192,), 3),
        (3, True, (192,), 2),
    ],
)
def test_the_facade_gives_2_where_a_version_has_no_kernel(flag, deterministic, arguments, version):
    with cell("sm100", flag):
        paddle.set_flags({"FLAGS_cudnn_deterministic": deterministic})
        assert fleet("flash_mask_facade").get_fa_version(*arguments) == version


def test_the_late_facade_chooses_its_fa3_backend_once():
    q, k, v, _ = tensors(*arrays())
    options = {"causal": True, "learnable_sink": paddle.zeros([4], "bfloat16")}
    with cell("sm90", 3, fault="late-new-api"):
        facade = fleet("flash_mask_facade")
        assert facade.uses_cutedsl_backend(3) and facade.get_fa_version(192) == 2
        assert facade.flashmask_attention(q, k, v, BRIDGE.tensor(MASK.indices), **options).shape == q.shape
        facade.set_fa3_backend("cpp")
        assert facade.get_fa_version(192) == 3 and facade.needs_value_padding(3, 192, 128)
        with pytest.raises(NotImplementedError, match="learnable_sink"):
            facade.flashmask_attention(q, k, v, BRIDGE.tensor(MASK.indices), **options)
        with pytest.raises(ValueError, match="cannot change"):
            facade.set_fa3_backend("cutedsl")


def test_the_facade_imports_on_a_cpu_but_not_without_cutlass():
    with inject("new", "cpu"):
        assert identify(fleet("flash_mask_facade")) is None
    with inject("new+flash_mask", "sm100", fault="no-cutlass"), pytest.raises(ImportError):
        fleet("flash_mask_facade")


def test_flashmasks_two_passes_agree_with_the_reference():
    *operands, dout = arrays()
    q, k, v = tensors(*operands)
    with cell("sm90", 2, "new+flash_mask", "flashmask"):
        cute, indices = fleet("flashmask.cute.interface"), BRIDGE.tensor(MASK.indices)
        out, lse = cute._flash_attn_fwd(q, k, v, causal=True, return_lse=True, startend_row_indices=indices)
        info = fleet("flashmask.cute.flashmask_utils").FlashMaskInfoPaddle(True, indices)
        gradients = cute._flash_attn_bwd(q, k, v, out, BRIDGE.tensor(dout), lse, info, causal=True)
        assert fleet("flashmask.cute").flashmask_attention is cute.flashmask_attention
    named = dict(zip(GRADIENTS, gradients[:3], strict=True))
    agree(attention(*operands, MASK.indices, causal=True, dout=dout), out=out, **named)


def test_flashmask_has_no_kernel_on_sm120_whatever_its_flag_says():
    with cell("sm120", 2, "new+flash_mask", "flashmask"), pytest.raises(AssertionError, match="this device is 12"):
        fleet("flashmask").flashmask_attention(*tensors(*arrays()[:3]))
