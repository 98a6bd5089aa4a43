"""The body of every numerical check: call the subject on each route, and hold it to the reference."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from packaging.version import Version

from opmatrix.checks import compare
from opmatrix.checks.attention import layouts
from opmatrix.checks.attention.cases import TRAINED, Case
from opmatrix.checks.attention.inputs import Inputs
from opmatrix.checks.attention.library import VERSION_FLAG, Route, accepts, routes, taking
from opmatrix.checks.bridge import Array, Tensor
from opmatrix.checks.failures import CheckFailed, NotRun, named
from opmatrix.checks.trial import Trial
from opmatrix.reference.attention import Attention

# Paddle's cast to float16 on a CPU turns values near 1e-24 into anything up to this. That is not the caller's bug.
PADDLE_CPU_CAST_ERROR = 2.0**-13

# A build option, which is off by default and which only this error reveals.
NO_FLOAT16 = "does not support FP16"
# Paddle 3.3.0 says this of a mask for each query head. 3.3.1 takes one.
NO_MASK_BY_QUERY_HEAD = "1(broadcast) or head_num_k"
NO_OTHER_SINK = "learnable_sink must be bfloat16"
# Before this, Paddle rounded the rows of FA2's lse up to a multiple of 128.
UNPADDED_SINCE = Version("3.3.0")

FAR_LSE = "lse far below the sink"
# How often a deterministic call is made again.
REPEATS = 2
# An implementation for a CPU may well hold whole matrices of scores.
BYTES_OF_A_SCORE = 32

BY_QUERY = ("batch", "query", "head", "dim")
BY_KEY = ("batch", "key", "head", "dim")
AXES = {
    "out": BY_QUERY,
    "lse": ("batch", "head", "query"),
    "dq": BY_QUERY,
    "dk": BY_KEY,
    "dv": BY_KEY,
    "dsink": ("head",),
}
GRADIENTS = dict(zip(("dq", "dk", "dv", "dsink"), TRAINED, strict=True))

# By the names in AXES.
Results = dict[str, Tensor]


def matches_reference(trial: Trial, case: Case, ways: Sequence[Route] | None = None) -> None:
    if case.sampled:
        need_memory_for_scores(trial, case)
    inputs = functools.cache(lambda: Inputs(case, trial.rng))
    on_each_route(trial, [case], lambda route: Run(trial, inputs(), route).judge(), ways)


def matches_reference_at_flag_2(trial: Trial, case: Case) -> None:
    """What a caller gets who never sets the flag: FA2 from flash_mask, and from flashmask its own kernel."""
    if trial.subject.backend == "impl" or trial.subject.provider == "paddle":
        raise NotRun("only flash_mask has a fallback")
    (own,) = routes(trial.subject)
    route = Route("FA2", 2) if own.has_fallback else replace(own, flag=2)
    Run(trial, Inputs(case, trial.rng), route).judge()


def on_each_route(
    trial: Trial, cases: Sequence[Case], judge: Callable[[Route], object], ways: Sequence[Route] | None = None
) -> None:
    """Where a route has all that the cases need. NotRun if none has."""
    ways, judged = ways or routes(trial.subject), False
    for route in ways:
        try:
            if lack := next(filter(None, map(route.lacks, cases)), None):
                raise NotRun(lack)
            judge(route)
            judged = True
        except NotRun as reason:
            trial.leave_out(route.kernel, str(reason))
    if not judged:
        raise NotRun("; ".join(trial.left_out[route.kernel] for route in ways))


def need_memory_for_scores(trial: Trial, case: Case, copies: int = 1) -> None:
    if (trial.subject.backend, trial.subject.device) == ("impl", "cpu"):
        trial.need_memory(host=BYTES_OF_A_SCORE * copies * case.batch * case.heads * case.queries * case.keys)


class Run:
    """A case's tensors, and calls with them on one route. They are judged as the kernel that was seen to run."""

    def __init__(self, trial: Trial, inputs: Inputs, route: Route, tensors: dict[str, Tensor] | None = None) -> None:
        self.trial, self.inputs, self.case, self.route = trial, inputs, inputs.case, route
        self.prefix = f"{route.kernel} " if len(routes(trial.subject)) > 1 else ""
        self.tensors = tensors or self._placed()
        self.trains, self.wants_lse = self.case.backward, self.case.lse
        self.built_in: list[str] = []

    def judge(self) -> None:
        case = self.case
        with self.trial.unchanged(**{name: tensor for name, tensor in self.tensors.items() if name != "dout"}):
            first = self.forward()
            self.compare(first)
            gradients = self.backward(first["out"])
            self.compare(gradients)
            if case.deterministic:
                self._judge_repeats({**first, **gradients})
            if case.frozen and gradients:
                self._judge_frozen()
            if case.inference:
                self._judge_inference()
        self.time(with_backward=bool(gradients))
        # Last, so that FA4's known overflow there hides no other fault.
        if "lse" in first and self.inputs.far_below_sink.any():
            self._compare_lse(FAR_LSE, self._read("lse", first["lse"]), self.inputs.far_below_sink)

    def forward(self, **keywords: Any) -> Results:
        """The output, and lse if the case asks for it and the subject can give it."""
        with taking(self.route, self.trial.subject, self.case.deterministic) as self.built_in:
            results = self._forward(keywords)
            self._judge_route()
        return results

    def backward(self, out: Tensor, *, keep: bool = False) -> Results:
        """There are no gradients in a case without backward, and from an implementation without one."""
        trial, inputs = self.trial, self.inputs
        if not self.trains:
            return {}
        trial.bridge.soil(inputs.q.nbytes, inputs.k.nbytes, inputs.v.nbytes)
        try:
            with taking(self.route, trial.subject, self.case.deterministic), self._watching(out):
                gradients = trial.call(self._gradients, out, keep)
        except NotRun as reason:
            trial.require(trial.subject.backend == "impl", str(reason))
            trial.leave_out("backward", str(reason))
            return {}
        for name, gradient in gradients.items():
            trial.require(gradient is not None, f"backward gave no gradient for {GRADIENTS[name]}")
        return gradients

    def compare(self, results: Results) -> None:
        arrays = {name: self._read(name, tensor) for name, tensor in results.items()}
        if self.case.fused == "v-in-k" and "dk" in arrays:
            self._compare_shared(arrays.pop("dk"), arrays.pop("dv"))
        for name, array in arrays.items():
            if name == "lse":
                self._compare_lse(name, array, ~self.inputs.far_below_sink)
            else:
                self._compare(name, array)

    def compare_bits(self, results: Results, first: dict[str, Array]) -> None:
        for name, tensor in results.items():
            label = f"{self.prefix}{name} of a repeated deterministic call"
            self.trial.exact(label, tensor, first[name], bits=True, axes=AXES[name])

    def time(self, *, with_backward: bool) -> None:
        if not self.trial.settings.benchmark:
            return
        call = self._bound({"return_softmax_lse": self.wants_lse or None})
        with taking(self.route, self.trial.subject, self.case.deterministic):
            self.trial.time(f"{self.prefix}forward", call)
            if with_backward:
                before = (lambda: call()[0]) if self.wants_lse else call
                self.trial.time(f"{self.prefix}backward", self._gradients, before=before)

    def _placed(self) -> dict[str, Tensor]:
        case, bridge, tensors = self.case, self.trial.bridge, {}
        arrays = self.inputs.arrays
        if names := layouts.FUSED[case.fused]:
            parts = layouts.fused([arrays.pop(name) for name in names], case.fused)
            tensors = dict(zip(names, bridge.together(parts, grad=case.backward, name=names), strict=True))
        for name, array in arrays.items():
            grad = case.backward and name in TRAINED
            if array.ndim == 1:
                tensors[name] = bridge.tensor(array, grad=grad, name=name)
                continue
            part = layouts.placed(array, case.layouts.get(name, case.mask_layout), is_mask=name not in case.layouts)
            (tensors[name],) = bridge.together([part], grad=grad, name=name)
        return tensors

    def _forward(self, keywords: dict[str, Any]) -> Results:
        reason = ""
        if self.wants_lse:
            try:
                returned = self._call({**keywords, "return_softmax_lse": True})
            except NotRun as declined:
                reason = str(declined)
            else:
                is_pair = isinstance(returned, list | tuple) and len(returned) == 2 and returned[1] is not None
                self.trial.require(is_pair, f"expected [out, lse] for return_softmax_lse, got {_sketch(returned)}")
                return {"out": returned[0], "lse": returned[1]}
        # Outside the handler, or the traceback of an error here would begin with the refusal.
        out = self._call(keywords)
        if reason:
            self.wants_lse = False
            self.trial.leave_out("lse", reason)
        return {"out": out}

    def _bound(self, keywords: dict[str, Any]) -> Callable[[], Any]:
        case, tensors, function = self.case, self.tensors, self.trial.subject.value
        options = {
            **keywords,
            "causal": case.family.causal or None,
            "softmax_scale": case.softmax_scale,
            "window_size": case.window_size,
            "block_mask": tensors.get("block_mask"),
            "learnable_sink": tensors.get("learnable_sink"),
        }
        keywords = {name: value for name, value in options.items() if value is not None}
        if unknown := [name for name in keywords if not accepts(function, name)]:
            raise NotRun(f"it takes no {unknown[0]}")
        arguments = [tensors.get(name) for name in ("q", "k", "v", "startend_row_indices")]

        @functools.wraps(function)
        def call() -> Any:
            with contextlib.nullcontext() if self.trains else self.trial.bridge.module.no_grad():
                return function(*arguments, **keywords)

        return call

    def _call(self, keywords: dict[str, Any]) -> Any:
        case, built_in, call = self.case, self.built_in, self._bound(keywords)
        self.trial.bridge.soil(self.inputs.dout.nbytes, 4 * case.batch * case.heads * case.queries)
        try:
            return self.trial.call(call)
        except CheckFailed as failure:
            self._judge_fallback()
            if built_in[-1:] == ["FA3"] and case.dtype == "float16" and NO_FLOAT16 in failure.detail:
                raise NotRun("this build of FA3 has no float16") from None
            if case.mask_heads not in (1, case.kv_heads) and NO_MASK_BY_QUERY_HEAD in failure.detail:
                raise NotRun("this version of Paddle has no masks by query head") from None
            if case.sink_dtype != "bfloat16" and NO_OTHER_SINK in failure.detail:
                raise NotRun("this version takes a sink in bfloat16 only") from None
            expects_own_kernel = self.route.flag == 4 and not self.route.falls_back(case)
            if built_in and self.route.has_fallback and expects_own_kernel and case.dims[0] > 128:
                raise NotRun(f"this flash_mask predates its kernel for head dimensions {case.dims}") from None
            raise

    def _gradients(self, out: Tensor, keep: bool = False) -> Results:
        wanted = [name for name, tensor in self.tensors.items() if self.trial.bridge.has_gradient(tensor)]
        leaves = {name: self.tensors[source] for name, source in GRADIENTS.items() if source in wanted}
        gradients = self.trial.bridge.gradients(out, list(leaves.values()), self.tensors["dout"], keep=keep)
        return dict(zip(leaves, gradients, strict=True))

    def _watching(self, out: Tensor) -> contextlib.AbstractContextManager[None]:
        """In a model, a residual branch may hold the same tensors."""
        return self.trial.unchanged(out=out, dout=self.tensors["dout"])

    def _judge_fallback(self) -> None:
        """Where the library has a kernel of its own, a pass would be the built-in's under FA4's name."""
        if self.built_in and not self.route.has_fallback:
            raise CheckFailed("it fell back to Paddle's built-in, which this library never does")
        if self.built_in and self.trial.subject.backend != "impl" and self.route.must_serve(self.case):
            raise CheckFailed(
                f"with {VERSION_FLAG}={self.route.flag}, FA4's entry point fell back to Paddle's built-in"
            )

    def _judge_route(self) -> None:
        trial, flag, built_in = self.trial, self.route.flag, self.built_in
        self._judge_fallback()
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

    def _judge_repeats(self, results: Results) -> None:
        # Copies, since a kernel may hand out the same buffers again.
        first = {name: self.trial.bridge.array(tensor) for name, tensor in results.items()}
        for _ in range(REPEATS):
            again = self.forward()
            self.compare_bits({**again, **self.backward(again["out"])}, first)

    def _judge_frozen(self) -> None:
        run = self._without_gradients(self.case.frozen)
        with named(f"with {' and '.join(self.case.frozen)} frozen"):
            results = run.forward()
            run.compare({**results, **run.backward(results["out"])})

    def _judge_inference(self) -> None:
        run = self._without_gradients(TRAINED)
        run.trains, run.wants_lse = False, not self.case.lse
        with named("without gradients"):
            run.compare(run.forward())

    def _without_gradients(self, names: Sequence[str]) -> Run:
        tensors = {name: tensor.detach() if name in names else tensor for name, tensor in self.tensors.items()}
        return Run(self.trial, self.inputs, self.route, tensors)

    def _expected(self, exact: bool = False) -> Attention:
        return self.inputs.expected(self.case.alignment_matters and self.built_in[-1:] == ["FA2"], exact)

    def _read(self, name: str, tensor: Tensor) -> Array:
        """The part that the reference has. Of a sampled case's other rows, only what needs no reference is judged."""
        case, bridge, axes = self.case, self.trial.bridge, AXES[name]
        array = bridge.array(tensor, name)
        if name == "lse" and self.built_in and Version(bridge.module.__version__) < UNPADDED_SINCE:
            array = array[..., : case.queries]
        if not case.sampled or "query" not in axes:
            return array
        label, axis = f"{self.prefix}{name}", axes.index("query")
        self.trial.require(array.shape[axis : axis + 1] == (case.queries,), f"{label}: shape is {list(array.shape)}")
        others = np.delete(array, self.inputs.rows, axis)
        self.trial.require(not np.isnan(others).any(), f"{label} has NaN in a row outside the sample")
        self.trial.require(name != "dq" or not others.any(), f"{label} is not 0 in a row whose output gradient is 0")
        return array.take(self.inputs.rows, axis)

    def _axes(self, name: str) -> list[str]:
        return [f"sampled {axis}" if self.case.sampled and axis == "query" else axis for axis in AXES[name]]

    def _compare_lse(self, name: str, lse: Array, rows: Array) -> None:
        expected = self._expected()
        value, bound = expected.lse.value, expected.lse.bound
        if lse.shape == value.shape:
            # Kernels mark an empty row with either infinity. On any other row an infinity fails.
            value = np.where(expected.empty & np.isposinf(lse), np.inf, value)
        # With a sink, FA4 may leave an empty row's lse infinite.
        defined = rows & ~expected.empty if self.case.sink else rows
        self.trial.within(
            self.prefix + name, lse, value, bound, dtype=np.float32, axes=self._axes("lse"), where=defined
        )

    def _compare(self, name: str, array: Array) -> None:
        label, axes, (value, bound) = f"{self.prefix}{name}", self._axes(name), self._wanted(name)
        dtype = self.case.sink_dtype if name == "dsink" else self.case.dtype
        # Beside huge values in bfloat16, the gradient of a float16 sink overflows.
        fits = np.abs(value) + bound < np.finfo(np.float16).max if (name, dtype) == ("dsink", "float16") else True
        self.trial.within(label, array, value, bound, dtype=dtype, axes=axes, where=fits)
        if self.inputs.is_exact:
            # A correct kernel reaches this bound at every tie, so its margin would only hide the others.
            compare.within(label, array, *self._wanted(name, exact=True), axes=axes)

    def _compare_shared(self, dk: Array, dv: Array) -> None:
        """The one tensor gets the sum, and flashmask may give all of it as dk. That sum has twice the terms."""
        shapes = [dk.shape, dv.shape]
        self.trial.require(shapes == [self.inputs.k.shape, self.inputs.v.shape], f"dk and dv have the shapes {shapes}")
        total, value, bound = (
            of_k.astype(np.float64) + np.pad(of_v, [(0, 0)] * 3 + [(0, dk.shape[3] - dv.shape[3])])
            for of_k, of_v in zip((dk, *self._wanted("dk")), (dv, *self._wanted("dv")), strict=True)
        )
        self.trial.within(f"{self.prefix}dk + dv", total, value, 2 * bound, axes=BY_KEY)

    def _wanted(self, name: str, *, exact: bool = False) -> tuple[Array, Array]:
        subject, expected = self.trial.subject, self._expected(exact)
        wanted = expected.out if name == "out" else expected.gradients[name]
        on_cpu_paddle = (subject.backend, subject.device, subject.bridge.name) == ("impl", "cpu", "paddle")
        if on_cpu_paddle and self.case.dtype == "float16":
            return wanted.value, np.maximum(wanted.bound, PADDLE_CPU_CAST_ERROR * (wanted.bound > 0))
        return wanted.value, wanted.bound


def _sketch(returned: object) -> str:
    if isinstance(returned, list | tuple):
        return f"[{', '.join(type(item).__name__ for item in returned[:4])}]"
    return f"one {type(returned).__name__}"
