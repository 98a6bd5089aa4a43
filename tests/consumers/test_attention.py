"""PaddleFormers' flashmask attention, unchanged, against the reference.

With a sink it runs plain attention, and scales each row by m = sigmoid(lse - sink) afterwards. Backward adds what
arrives through lse. Each step rounds to bfloat16, so the bounds here extend the reference's, to first order.
"""

import ml_dtypes
import numpy as np
import paddle
import pytest

from opmatrix.checks.bridge import PaddleBridge
from opmatrix.checks.compare import within
from opmatrix.reference import masks
from opmatrix.reference.attention import attention

pytestmark = pytest.mark.opmatrix(cells="new+flash_mask", hosts=["sm80", "sm90", "sm100"])
masked_or_not = pytest.mark.parametrize("masked", [True, False], ids=["documents", "causal"])

BRIDGE = PaddleBridge()
BFLOAT16, ROUNDOFF = ml_dtypes.bfloat16, 2.0**-8
BATCHES, TOKENS, HEADS, KV_HEADS, DIM = 2, 140, 4, 2, 16
SCALE = DIM**-0.5
SINK = np.array([2, 3, 4, 5], BFLOAT16)


class Inputs:
    def __init__(self, masked):
        rng = np.random.default_rng(0)

        def draw(heads, mean=0.5):
            return rng.normal(mean, 1, (BATCHES, TOKENS, heads, DIM)).astype(BFLOAT16)

        # With a mean in k, v and dout, what arrives through lse does not cancel, so the bounds are tight.
        self.q, self.k, self.v, self.dout = draw(HEADS, 0), draw(KV_HEADS), draw(KV_HEADS), draw(HEADS)
        documents = [[50, 90], [130, 10]] if masked else [[TOKENS]] * BATCHES
        self.mask = masks.stack([[masks.causal_document(lengths)] for lengths in documents])
        self.masked = masked

    def reference(self, v, dout, sink=None):
        return attention(self.q, self.k, v, self.mask.indices, causal=True, dout=dout, learnable_sink=sink)

    def run(self, sink=None):
        """The output and the gradients, by name. PaddleFormers knows FA2 and, on Hopper, FA3."""
        from paddleformers.nn.attention.flashmask_attention import flashmask_attention_forward

        paddle.set_flags({"FLAGS_flash_attn_version": 3 if paddle.cuda.get_device_capability()[0] == 9 else 2})
        leaves = {"dq": self.q, "dk": self.k, "dv": self.v, **({} if sink is None else {"dsink": sink})}
        leaves = {name: BRIDGE.tensor(array, grad=True) for name, array in leaves.items()}
        operands = [leaves[name].transpose([0, 2, 1, 3]) for name in ("dq", "dk", "dv")]
        indices = BRIDGE.tensor(self.mask.indices) if self.masked else None
        out, _ = flashmask_attention_forward(None, *operands, indices, sink=leaves.get("dsink"), is_causal=True)
        out.backward(BRIDGE.tensor(self.dout.reshape(out.shape)))
        gradients = {name: BRIDGE.array(leaf.grad) for name, leaf in leaves.items()}
        return {"out": BRIDGE.array(out).reshape(self.dout.shape), **gradients}


class SinkPath:
    """The errors that the path with a sink may have. Arrays are [batch, token, head, dimension]."""

    def __init__(self, inputs):
        q, k, v, dout = (x.astype(np.float64) for x in (inputs.q, inputs.k, inputs.v, inputs.dout))
        k, v = (np.repeat(x, HEADS // KV_HEADS, axis=2) for x in (k, v))
        self.truth = inputs.reference(inputs.v, inputs.dout, SINK)
        plain = inputs.reference(inputs.v, None)
        raw, lse = plain.out, plain.lse.value
        weights = np.exp(SCALE * np.einsum("bihd,bjhd->bhij", q, k) - lse[..., None]) * inputs.mask.picture()
        m = 1 / (1 + np.exp(SINK.astype(np.float64)[:, None] - lse)).transpose(0, 2, 1)[..., None]
        # The relative error of m and of 1 - m: that of lse, and a few float32 operations.
        relative = np.expm1(plain.lse.bound).transpose(0, 2, 1)[..., None] + 2.0**-21 / (1 - m)

        # The gradient kernel gets dout * m, rounded. It has its own error, and passes that rounding on.
        main = inputs.reference(inputs.v, (dout * m).astype(BFLOAT16)).gradients
        given = np.abs(dout * m) * (relative + ROUNDOFF)
        delta = np.einsum("bihd,bihd->bhi", given, np.abs(raw.value))[..., None]
        dscores = SCALE * weights * (np.einsum("bihd,bjhd->bhij", given, np.abs(v)) + delta)

        # The gradient of lse is rowsum(dout * raw) m (1 - m), with the products and their sum in bfloat16.
        total = (dout * raw.value).sum(axis=3, keepdims=True)
        products = (np.abs(dout) * (raw.bound + ROUNDOFF * np.abs(raw.value))).sum(axis=3, keepdims=True)
        dlse = total * m * (1 - m)
        dlse_error = (products + np.abs(total) * (ROUNDOFF + 2 * relative)) * m * (1 - m)

        # Its shares of dq and dk come from a second attention, with k for v and dlse * q for dout.
        self.second = inputs.reference(inputs.k, (dlse * q).astype(BFLOAT16))
        mean_key = self.second.out
        self.errors = {
            "out": m * (raw.bound + relative * np.abs(raw.value)),
            "dq": main["dq"].bound
            + np.einsum("bhij,bjhd->bihd", dscores, np.abs(k))
            + SCALE * (dlse_error * np.abs(mean_key.value) + np.abs(dlse) * mean_key.bound),
            "dk": main["dk"].bound + by_key(dscores, np.abs(q)),
            "dv": main["dv"].bound + by_key(weights, given),
            "dsink": dlse_error.sum(axis=(0, 1, 3)),
        }
        # The second dout's error, and what each gradient of the second attention may make of it.
        second = (dlse_error + 2 * ROUNDOFF * np.abs(dlse)) * np.abs(q)
        delta = np.einsum("bihd,bihd->bhi", second, np.abs(mean_key.value))[..., None]
        dscores = SCALE * weights * (np.einsum("bihd,bjhd->bhij", second, np.abs(k)) + delta)
        self.passed_on = {"dk": by_key(dscores, np.abs(q)), "dv": by_key(weights, second)}
        self.true_share = SCALE * by_key(weights, dlse * q)

    def expected(self, name):
        value = (self.truth.out if name == "out" else self.truth.gradients[name]).value
        return value, rounded(value, self.errors[name])

    def expected_dk(self, share_from):
        """With lse's share of dk taken from this gradient of the second attention. Its "dv" is the right one."""
        share = self.second.gradients[share_from]
        value = self.truth.gradients["dk"].value - self.true_share + SCALE * share.value
        return value, rounded(value, self.errors["dk"] + SCALE * (share.bound + self.passed_on[share_from]))


def by_key(weights, rows):
    """weights.T @ rows, added over the query heads that share a key head."""
    return np.einsum("bhij,bihd->bjhd", weights, rows).reshape(BATCHES, TOKENS, KV_HEADS, -1, DIM).sum(axis=3)


def rounded(value, error):
    return error + ROUNDOFF * (np.abs(value) + error)


@masked_or_not
def test_without_a_sink(masked):
    inputs = Inputs(masked)
    expected = inputs.reference(inputs.v, inputs.dout)
    results = inputs.run()
    for name, wanted in {"out": expected.out, **expected.gradients}.items():
        within(name, results[name], wanted.value, wanted.bound)


@masked_or_not
def test_with_a_sink(masked):
    inputs = Inputs(masked)
    results, path = inputs.run(SINK), SinkPath(inputs)
    for name in ("out", "dq", "dv", "dsink"):
        value, bound = path.expected(name)
        within(name, results[name], value, bound)
        assert np.median(bound / np.abs(value)) < 0.25, f"the bound on {name} says too little"


@masked_or_not
def test_with_a_sink_dk_is_wrong_in_paddleformers_itself(masked):
    """sink_impl.py takes the second attention's dk where it needs its dv. Any correct kernel gives this result."""
    inputs = Inputs(masked)
    dk, path = inputs.run(SINK)["dk"], SinkPath(inputs)
    within("dk", dk, *path.expected_dk(share_from="dk"))
    with pytest.raises(AssertionError):
        within("dk", dk, *path.expected_dk(share_from="dv"))


@masked_or_not
def test_with_a_sink_dk_is_right_once_that_gradient_is_swapped(masked, monkeypatch):
    from paddleformers.nn.attention import sink_impl

    name = "_flashmask_attention_backward_dispatch" if masked else "_flash_attention_backward_dispatch"
    backward = getattr(sink_impl, name)

    def mended(dout, q, k, v, *arguments, **keywords):
        dq, dk, dv = backward(dout, q, k, v, *arguments, **keywords)
        return (dq, dv, dk) if v is k else (dq, dk, dv)

    monkeypatch.setattr(sink_impl, name, mended)
    inputs = Inputs(masked)
    path = SinkPath(inputs)
    within("dk", inputs.run(SINK)["dk"], path.truth.gradients["dk"].value, path.expected_dk(share_from="dv")[1])
