"""The body of every numerical check: call the subject on each route, and hold it to the reference."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

import numpy as np
from packaging.version import Version

from opmatrix.checks import compare
from opmatrix.checks.attention.cases import Case
from opmatrix.checks.attention.inputs import Inputs
from opmatrix.checks.attention.library import VERSION_FLAG, Route, accepts, routes, taking
from opmatrix.checks.bridge import Array, Tensor
from opmatrix.checks.failures import CheckFailed, NotRun
from opmatrix.checks.trial import Trial

# Paddle's cast to float16 on a CPU turns values near 1e-24 into anything up to this. That is not the caller's bug.
PADDLE_CPU_CAST_ERROR = 2.0**-13

# A build option, which is off by default and which only this error reveals.
NO_FLOAT16 = "does not support FP16"
# Paddle 3.3.0 says this of a mask for each query head. 3.3.1 takes one.
NO_MASK_BY_QUERY_HEAD = "1(broadcast) or head_num_k"
# Before this, Paddle rounded the rows of FA2's lse up to a multiple of 128.
UNPADDED_SINCE = Version("3.3.0")

FAR_LSE = "lse far below the sink"
# How often a deterministic call is made again.
REPEATS = 2

BY_QUERY = ("batch", "query", "head", "dim")
BY_KEY = ("batch", "key", "head", "dim")
BY_HEAD = ("batch", "head", "query")
GRADIENTS = {
    "dq": ("q", BY_QUERY),
    "dk": ("k", BY_KEY),
    "dv": ("v", BY_KEY),
    "dsink": ("learnable_sink", ("head",)),
}


def matches_reference(trial: Trial, case: Case) -> None:
    ways = routes(trial.subject)
    inputs, judged = None, False
    for route in ways:
        try:
            if lack := route.lacks(case):
                raise NotRun(lack)
            inputs = inputs or Inputs(case, trial.rng)
            _Run(trial, inputs, route, prefix=f"{route.kernel} " if len(ways) > 1 else "").judge()
            judged = True
        except NotRun as reason:
            trial.leave_out(route.kernel, str(reason))
    if not judged:
        raise NotRun("; ".join(trial.left_out[route.kernel] for route in ways))


def matches_reference_at_flag_2(trial: Trial, case: Case) -> None:
    """What a caller gets who never sets the flag: FA2 from flash_mask, and from flashmask its own kernel."""
    if trial.subject.backend == "impl" or trial.subject.provider == "paddle":
        raise NotRun("only flash_mask has a fallback")
    (own,) = routes(trial.subject)
    route = Route("FA2", 2) if own.has_fallback else replace(own, flag=2)
    _Run(trial, Inputs(case, trial.rng), route).judge()


class _Run:
    """One call on one route. It is judged by the conventions of the kernel that was seen to run."""

    def __init__(self, trial: Trial, inputs: Inputs, route: Route, prefix: str = "") -> None:
        self.trial, self.inputs, self.case, self.route, self.prefix = trial, inputs, inputs.case, route, prefix
        self.top_left = False
        bridge = trial.bridge
        masks = {"startend_row_indices": inputs.indices, "block_mask": inputs.block_mask}
        self.tensors = {"q": self._operand(inputs.q), "k": self._operand(inputs.k), "v": self._operand(inputs.v)}
        self.tensors |= {name: bridge.tensor(mask) for name, mask in masks.items() if mask is not None}
        if inputs.sink is not None:
            self.tensors["learnable_sink"] = bridge.tensor(inputs.sink, grad=self.case.backward)

    def judge(self) -> None:
        trial, case = self.trial, self.case
        with taking(self.route, trial.subject, case.deterministic) as built_in, trial.unchanged(**self.tensors):
            out, lse = self._forward(built_in)
            self._judge_route(built_in)
            self.top_left = case.alignment_matters and built_in[-1:] == ["FA2"]
            self._compare("out", out, BY_QUERY)
            far = self.inputs.far_below_sink
            if lse is not None:
                self._judge_lse("lse", lse, ~far, built_in)
            gradients = self._backward(out) if case.backward else {}
            for name, gradient in gradients.items():
                self._compare(name, gradient, GRADIENTS[name][1])
            if case.deterministic:
                self._judge_repeats({"out": out, **gradients}, built_in)
        # Last, so that FA4's known overflow there hides no other fault.
        if lse is not None and far.any():
            self._judge_lse(FAR_LSE, lse, far, built_in)

    def _operand(self, array: Array) -> Tensor:
        if not self.case.strided:
            return self.trial.bridge.tensor(array, grad=self.case.backward)
        _, tokens, heads, dim = array.shape
        row = (heads + 2) * dim
        return self.trial.bridge.strided(array, [tokens * row, row, dim, 1])

    def _forward(self, built_in: list[str]) -> tuple[Tensor, Tensor | None]:
        """The output, and lse if the case asks for it and the subject can give it."""
        if not self.case.lse:
            return self._call(built_in), None
        try:
            returned = self._call(built_in, return_softmax_lse=True)
        except NotRun as declined:
            reason = str(declined)
        else:
            is_pair = isinstance(returned, list | tuple) and len(returned) == 2 and returned[1] is not None
            self.trial.require(is_pair, f"expected [out, lse] for return_softmax_lse, got {_sketch(returned)}")
            return returned[0], returned[1]
        # Outside the handler, or the traceback of an error here would begin with the refusal.
        out = self._call(built_in)
        self.trial.leave_out("lse", reason)
        return out, None

    def _call(self, built_in: list[str], **keywords: Any) -> Any:
        case, tensors, function = self.case, self.tensors, self.trial.subject.value
        options = {
            "causal": case.family.causal or None,
            "softmax_scale": case.softmax_scale,
            "window_size": case.window_size,
            "block_mask": tensors.get("block_mask"),
            "learnable_sink": tensors.get("learnable_sink"),
        }
        keywords |= {name: value for name, value in options.items() if value is not None}
        if unknown := [name for name in keywords if not accepts(function, name)]:
            raise NotRun(f"it takes no {unknown[0]}")
        arguments = [tensors[name] for name in ("q", "k", "v", "startend_row_indices") if name in tensors]
        if self.inputs.indices is None:
            arguments.append(None)
        self._soil_memory(self.inputs.dout, np.empty((case.batch, case.heads, case.queries), np.float32))
        try:
            with contextlib.nullcontext() if case.backward else self.trial.bridge.module.no_grad():
                return self.trial.call(function, *arguments, **keywords)
        except CheckFailed as failure:
            self._judge_fallback(built_in)
            if built_in[-1:] == ["FA3"] and case.dtype == "float16" and NO_FLOAT16 in failure.detail:
                raise NotRun("this build of FA3 has no float16") from None
            if case.mask_heads not in (1, case.kv_heads) and NO_MASK_BY_QUERY_HEAD in failure.detail:
                raise NotRun("this version of Paddle has no masks by query head") from None
            expects_own_kernel = self.route.flag == 4 and not self.route.falls_back(case)
            if built_in and self.route.has_fallback and expects_own_kernel and case.dims[0] > 128:
                raise NotRun(f"this flash_mask predates its kernel for head dimensions {case.dims}") from None
            raise

    def _soil_memory(self, *like: Array) -> None:
        """Kernels allocate their own results. Free some NaNs first, so that what they leave unwritten is likely NaN."""
        held = [self.trial.bridge.tensor(np.full_like(array, np.nan)) for array in like]
        held.clear()

    def _judge_fallback(self, built_in: list[str]) -> None:
        """Where the library has a kernel of its own, a pass would be the built-in's under FA4's name."""
        if built_in and not self.route.has_fallback:
            raise CheckFailed("it fell back to Paddle's built-in, which this library never does")
        if built_in and self.trial.subject.backend != "impl" and self.route.must_serve(self.case):
            raise CheckFailed(
                f"with {VERSION_FLAG}={self.route.flag}, FA4's entry point fell back to Paddle's built-in"
            )

    def _judge_route(self, built_in: list[str]) -> None:
        trial, flag = self.trial, self.route.flag
        self._judge_fallback(built_in)
        if built_in and flag == 3 and not self.case.masked:
            raise NotRun("it fell back to Paddle's unmasked operator, which picks its kernel where Python cannot see")
        if built_in:
            trial.note(kernel=built_in[-1] + (" (fallback)" if trial.subject.provider not in ("paddle", None) else ""))
        elif trial.subject.backend != "impl":
            trial.note(kernel="FA4")
        if flag is None:
            return
        left = trial.bridge.module.get_flags([VERSION_FLAG])[VERSION_FLAG]
        trial.require(left == flag, f"the call changed {VERSION_FLAG} from {flag} to {left}")

    def _judge_lse(self, name: str, tensor: Tensor, rows: Array, built_in: list[str]) -> None:
        bridge, expected = self.trial.bridge, self.inputs.expected(self.top_left)
        lse = bridge.array(tensor, "lse")
        if built_in and Version(bridge.module.__version__) < UNPADDED_SINCE:
            lse = lse[..., : self.case.queries]
        value, bound = expected.lse.value, expected.lse.bound
        if lse.shape == value.shape:
            # Kernels mark an empty row with either infinity. On any other row an infinity fails.
            value = np.where(expected.empty & np.isposinf(lse), np.inf, value)
        # With a sink, FA4 may leave an empty row's lse infinite.
        defined = rows & ~expected.empty if self.case.sink else rows
        self.trial.within(self.prefix + name, lse, value, bound, dtype=np.float32, axes=BY_HEAD, where=defined)

    def _backward(self, out: Tensor) -> dict[str, Tensor]:
        """The gradients by name. There are none from an implementation without a backward pass."""
        trial, inputs = self.trial, self.inputs
        sources = {name: source for name, (source, _) in GRADIENTS.items() if source in self.tensors}
        leaves = [self.tensors[source] for source in sources.values()]
        self._soil_memory(inputs.q, inputs.k, inputs.v)
        try:
            with trial.unchanged(out=out):
                gradients = trial.call(trial.bridge.gradients, out, leaves, inputs.dout)
        except NotRun as reason:
            trial.require(trial.subject.backend == "impl", str(reason))
            trial.leave_out("backward", str(reason))
            return {}
        for source, gradient in zip(sources.values(), gradients, strict=True):
            trial.require(gradient is not None, f"backward gave no gradient for {source}")
        return dict(zip(sources, gradients, strict=True))

    def _judge_repeats(self, results: dict[str, Tensor], built_in: list[str]) -> None:
        # Copies, since a kernel may hand out the same buffers again.
        first = {name: self.trial.bridge.array(tensor) for name, tensor in results.items()}
        for _ in range(REPEATS):
            out, _lse = self._forward(built_in)
            for name, tensor in {"out": out, **(self._backward(out) if self.case.backward else {})}.items():
                label = f"{self.prefix}{name} of a repeated deterministic call"
                axes = GRADIENTS[name][1] if name in GRADIENTS else BY_QUERY
                self.trial.exact(label, tensor, first[name], bits=True, axes=axes)

    def _compare(self, name: str, actual: Tensor, axes: tuple[str, ...]) -> None:
        label, array = f"{self.prefix}{name}", self.trial.bridge.array(actual, name)
        dtype = "bfloat16" if name == "dsink" else self.case.dtype
        self.trial.within(label, array, *self._wanted(name, exact=False), dtype=dtype, axes=axes)
        if self.inputs.is_exact:
            # An honest kernel reaches this bound at every tie, so its margin would only hide the others.
            compare.within(label, array, *self._wanted(name, exact=True), axes=axes)

    def _wanted(self, name: str, *, exact: bool) -> tuple[Array, Array]:
        subject, expected = self.trial.subject, self.inputs.expected(self.top_left, exact)
        wanted = expected.out if name == "out" else expected.gradients[name]
        on_cpu_paddle = (subject.backend, subject.device, subject.bridge.name) == ("impl", "cpu", "paddle")
        if on_cpu_paddle and self.case.dtype == "float16":
            return wanted.value, np.maximum(wanted.bound, PADDLE_CPU_CAST_ERROR * (wanted.bound > 0))
        return wanted.value, wanted.bound


def _sketch(returned: object) -> str:
    if isinstance(returned, list | tuple):
        return f"[{', '.join(type(item).__name__ for item in returned[:4])}]"
    return f"one {type(returned).__name__}"
