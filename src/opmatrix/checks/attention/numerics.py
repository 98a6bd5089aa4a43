"""The body of every numerical check: call the subject on each route, and hold it to the reference."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

import numpy as np

from opmatrix.checks import compare
from opmatrix.checks.attention.cases import Case
from opmatrix.checks.attention.inputs import Inputs
from opmatrix.checks.attention.library import VERSION_FLAG, Route, accepts, has_fallback, routes, taking
from opmatrix.checks.bridge import Array, Tensor
from opmatrix.checks.failures import CheckFailed, NotRun
from opmatrix.checks.trial import Trial
from opmatrix.reference.attention import Attention

# Paddle's cast to float16 on a CPU turns values near 1e-24 into anything up to this. That is not the caller's bug.
PADDLE_CPU_CAST_ERROR = 2.0**-13

# A build option, which is off by default and which only this error reveals.
NO_FLOAT16 = "does not support FP16"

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
    route = Route("FA2", 2) if has_fallback(trial.subject) else replace(routes(trial.subject)[0], flag=2)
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
            expected = self.inputs.expected(self.top_left)
            self._compare("out", out, BY_QUERY)
            if lse is not None:
                self._judge_lse(lse, expected, may_be_padded=bool(built_in))
            if case.backward:
                self._judge_gradients(out, expected)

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
            if built_in[-1:] == ["FA3"] and case.dtype == "float16" and NO_FLOAT16 in failure.detail:
                raise NotRun("this build of FA3 has no float16") from None
            expects_own_kernel = self.route.kernel == "FA4" and not self.route.falls_back(case)
            if built_in and self.route.has_fallback and expects_own_kernel and case.dims[0] > 128:
                raise NotRun(f"this flash_mask predates its kernel for head dimensions {case.dims}") from None
            raise

    def _soil_memory(self, *like: Array) -> None:
        """Kernels allocate their own results. Free some NaNs first, so that what they leave unwritten is likely NaN."""
        held = [self.trial.bridge.tensor(np.full_like(array, np.nan)) for array in like]
        held.clear()

    def _judge_route(self, built_in: list[str]) -> None:
        trial, flag = self.trial, self.route.flag
        is_impl = trial.subject.backend == "impl"
        if not self.route.has_fallback:
            trial.require(not built_in, "it fell back to Paddle's built-in, which this library never does")
        if built_in and flag == 3 and not self.case.masked:
            raise NotRun("it fell back to Paddle's unmasked operator, which picks its kernel where Python cannot see")
        if built_in:
            trial.note(kernel=built_in[-1] + (" (fallback)" if trial.subject.provider not in ("paddle", None) else ""))
        elif not is_impl:
            trial.note(kernel="FA4")
        if flag is None:
            return
        left = trial.bridge.module.get_flags([VERSION_FLAG])[VERSION_FLAG]
        trial.require(left == flag, f"the call changed {VERSION_FLAG} from {flag} to {left}")
        # Every release of FA4 serves these itself. If it does not, a pass would be FA2's under FA4's name.
        if flag == 4 and not is_impl and self.case.dims in [(64, 64), (128, 128)] and self.case.family.columns < 4:
            trial.require(not built_in, f"with {VERSION_FLAG}=4, FA4's entry point fell back to Paddle's built-in")

    def _judge_lse(self, tensor: Tensor, expected: Attention, *, may_be_padded: bool) -> None:
        name, lse = f"{self.prefix}lse", self.trial.bridge.array(tensor, "lse")
        if may_be_padded:
            lse = lse[..., : self.case.queries]
        value, bound = expected.lse.value, expected.lse.bound
        if lse.shape == value.shape:
            # Kernels mark an empty row with either infinity. On any other row an infinity fails.
            value = np.where(expected.empty & np.isposinf(lse), np.inf, value)
        # With a sink, FA4 may leave an empty row's lse infinite.
        defined = ~expected.empty if self.case.sink else True
        self.trial.within(name, lse, value, bound, dtype=np.float32, axes=BY_HEAD, where=defined)

    def _judge_gradients(self, out: Tensor, expected: Attention) -> None:
        trial, inputs = self.trial, self.inputs
        leaves = [self.tensors[GRADIENTS[name][0]] for name in expected.gradients]
        self._soil_memory(inputs.q, inputs.k, inputs.v)
        try:
            with trial.unchanged(out=out):
                gradients = trial.call(trial.bridge.gradients, out, leaves, inputs.dout)
        except NotRun as reason:
            trial.require(trial.subject.backend == "impl", str(reason))
            trial.leave_out("backward", str(reason))
            return
        for name, gradient in zip(expected.gradients, gradients, strict=True):
            source, axes = GRADIENTS[name]
            trial.require(gradient is not None, f"backward gave no gradient for {source}")
            self._compare(name, gradient, axes)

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
