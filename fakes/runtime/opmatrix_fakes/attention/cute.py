"""What flash_mask and flashmask share: the checks before their CuTe kernels, and the way into those."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import paddle

from opmatrix_fakes.unmodelled import NotModelled

if TYPE_CHECKING:
    from opmatrix_fakes.attention.autograd import Call

__opmatrix_fake__ = True

# Of q, k and v.
LARGE_DIMS = ((512, 512, 512), (576, 576, 512))
MASK_HELPERS = """
    build_flashmask_block_lists compute_flashmask_block_lists is_flashmask_enabled prepare_block_maxmin
    reduce_block_count to_cute_flashmask_info
"""


@dataclass
class FlashMaskInfoPaddle:
    is_causal: bool
    startend_row_indices: Any
    # The real kernels keep each tile's extreme indices here. The fakes find them anew.
    LTS_nblock_max: Any = None
    LTS_nblock_min: Any = None
    LTE_nblock_max: Any = None
    LTE_nblock_min: Any = None
    UTS_nblock_max: Any = None
    UTS_nblock_min: Any = None
    UTE_nblock_max: Any = None
    UTE_nblock_min: Any = None
    valid_block_count: Any = None


def is_usual(dims: tuple[int, int, int]) -> bool:
    return max(dims) <= 128 or dims in [(192, 192, 128), (256, 256, 256)]


def refuse(options: dict[str, Any]) -> None:
    defaults = {"dropout": 0.0, "return_seed_offset": False, "return_softmax": False, "rng_name": "", "training": True}
    for option, value in options.items():
        untouched = value == defaults[option] if option in defaults else value is None
        assert untouched, f"flashmask v4 does not support setting {option}"


def check_indices(indices: Any, key: Any, causal: bool) -> None:
    assert indices.dtype == paddle.int32, f"startend_row_indices.dtype must be paddle.int32, but got {indices.dtype}"
    assert indices.ndim == 4, f"startend_row_indices rank must be 4, but got {indices.shape}"
    batch, heads, keys, columns = indices.shape
    assert batch == key.shape[0], f"startend_row_indices.shape[0] must be equal to batch_size, but got {batch}"
    assert keys == key.shape[1], f"startend_row_indices.shape[2] must be equal to seqlen_k, but got {keys}"
    assert heads in (1, key.shape[2]), f"startend_row_indices head_num must be equal to 1 or head_num_k, not {heads}"
    if columns not in ((1, 2) if causal else (2, 4)):
        raise ValueError(f"Invalid shape of startend_row_indices, when causal is {causal}: {columns} columns")


def check_bare_mask(indices: Any, q: Any, k: Any, causal: bool, *, four_columns: bool) -> None:
    """The kernel trusts its mask, so what it makes of one that does not fit is unknown."""
    if indices is None:
        return
    batch, heads, keys, columns = indices.shape
    if columns not in (1, 2, 4):
        raise ValueError(f"Unsupported num_vecs={columns} in flashmask_info")
    fits = indices.dtype == paddle.int32 and [batch, keys] == list(k.shape[:2]) and q.shape[2] % heads == 0
    if not fits or columns not in ((1, 2) if causal else (2, 4) if four_columns else (2,)):
        mask = f"a {indices.dtype} mask of shape {list(indices.shape)} and causal={causal}"
        raise NotModelled(f"flash_mask's kernel with {mask}", "Check the mask against the operands.")


def leave_out(function: str, group: Any, **options: Any) -> None:
    if group is not None and group.world_size > 1:
        raise NotModelled(f"{function} with context parallelism", "Pass group=None.")
    for option, value in options.items():
        if value is not None:
            raise NotModelled(f"{function} with {option}")


def _stored(result: Any, buffer: Any, name: str) -> Any:
    if buffer is None:
        return result
    assert (buffer.shape, buffer.dtype) == (result.shape, result.dtype), (
        f"{name} must be {result.dtype} of shape {result.shape}"
    )
    buffer.copy_(result, True)
    return buffer


def _check_strides(operands: dict[str, Any], indices: Any) -> None:
    """An operand whose last stride is not 1 is copied. The kernel trusts any other to lie on 16-byte steps."""
    for name, x in operands.items():
        steps = [stride for size, stride in zip(x.shape[:3], x.strides, strict=False) if size > 1]
        if x.strides[3] == 1 and any(step % 8 for step in [x.data_ptr() // 2, *steps]):
            raise NotModelled(f"FA4's kernel with a {name} that is not aligned to 16 bytes", "Pass a copy of it.")
    if indices is not None and indices.shape[3] > 1 and indices.strides[3] != 1:
        raise NotModelled("FA4's kernel with indices whose last stride is not 1", "Pass a contiguous copy of them.")


def call(
    q: Any, k: Any, v: Any, indices: Any, causal: bool, scale: float | None, sink: Any, *, any_sink: bool = False
) -> "Call":
    """With `any_sink`, as in flashmask, the sink need not be bfloat16."""
    from opmatrix_fakes.attention.autograd import Call

    major = paddle.cuda.get_device_capability()[0]
    assert major in (9, 10), "Unsupported compute capability. Supported: 9.x, 10.x"
    assert q.ndim == k.ndim == v.ndim == 4, "inputs must be [batch_size, seqlen, num_head, head_dim]"
    batch, _, heads, dim = q.shape
    assert (k.shape[0], k.shape[3]) == (batch, dim), f"k of shape {k.shape} does not fit q of shape {q.shape}"
    assert v.shape[:3] == k.shape[:3], f"v of shape {v.shape} does not fit k of shape {k.shape}"
    assert q.dtype in (paddle.float16, paddle.bfloat16), "inputs must be float16 or bfloat16"
    assert q.dtype == k.dtype == v.dtype, "inputs must have the same dtype"
    if sink is not None:
        assert list(sink.shape) == [heads], "learnable_sink needs one value for each query head"
        if any_sink:
            floats = (paddle.float16, paddle.bfloat16, paddle.float32)
            assert sink.dtype in floats, "learnable_sink must be float16, bfloat16 or float32"
        else:
            assert sink.dtype == paddle.bfloat16, "learnable_sink must be bfloat16"
    assert heads % k.shape[2] == 0, "num_head must be divisible by num_head_kv"
    assert dim % 8 == 0 and v.shape[3] % 8 == 0, "head_dim must be divisible by 8"
    _check_strides({"q": q, "k": k, "v": v}, indices)

    kernel = "FA4" if major == 10 else "FA3"
    return Call(kernel, q, k, v, indices=indices, sink=sink, scale=dim**-0.5 if scale is None else scale, causal=causal)


def forward(call: "Call", return_lse: bool, out: Any, lse: Any) -> tuple[Any, Any]:
    new_out, new_lse = call.forward()
    has_lse = return_lse or lse is not None or not all(x.stop_gradient for x in call.inputs[:3])
    return _stored(new_out, out, "out"), _stored(new_lse, lse, "lse") if has_lse else None


def indices_of(flashmask_info: Any, causal: bool, function: str) -> Any:
    if flashmask_info is None or isinstance(flashmask_info, paddle.Tensor):
        return flashmask_info
    assert isinstance(flashmask_info, FlashMaskInfoPaddle)
    if flashmask_info.is_causal != causal:
        raise NotModelled(f"{function} with is_causal unlike causal", "Give both the same value.")
    return flashmask_info.startend_row_indices


def backward(call: "Call", out: Any, dout: Any, lse: Any) -> tuple[Any, Any, Any, Any]:
    q, _, v = call.inputs[:3]
    batch, rows, heads, _ = q.shape
    shape = [batch, rows, heads, v.shape[3]]
    assert list(out.shape) == list(dout.shape) == shape, "out and dout must fit q and v"
    assert list(lse.shape) == [batch, heads, rows], "lse must have shape (batch_size, num_head, seqlen_q)"
    assert q.dtype == out.dtype == dout.dtype, "inputs must have the same dtype"
    assert lse.dtype == paddle.float32, "lse must be float32"
    dq, dk, dv, *dsink = call.backward(out, lse, dout)
    return dq, dk, dv, dsink[0] if dsink else None
