"""What a check's body works with: the subject, seeded randomness, and comparisons that keep their margins."""

from __future__ import annotations

import contextlib
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypedDict, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from opmatrix.checks import compare, memory, timing
from opmatrix.checks.bridge import Array, Tensor
from opmatrix.checks.failures import CheckFailed, Kind, NotRun, failure_from
from opmatrix.checks.guards import Guards
from opmatrix.checks.subject import Subject
from opmatrix.checks.target import Settings
from opmatrix.errors import headline

__all__ = ["Trial"]

T = TypeVar("T")


class Failure(TypedDict):
    summary: str
    detail: str
    kind: Kind
    data: dict[str, Any]


class _Ending(TypedDict, total=False):
    not_run: str
    failure: Failure


class Report(_Ending):
    """All that happened in one trial, as JSON values."""

    comparisons: int
    judged: int
    margins: dict[str, float]
    notes: dict[str, list[str]]
    left_out: dict[str, str]
    model: list[int]
    times: timing.Times


class Trial:
    """One run of one case. A body returns nothing: it calls the subject through `call`, and compares.

    `rng` depends on the seed and on `case` alone, so a replay, and every rank, draws the same numbers.
    `shared` is what the suite's `start` gave. A comparison takes a tensor or an array as `actual`.
    """

    def __init__(self, subject: Subject, settings: Settings, case: str, shared: Any = None) -> None:
        self.subject = subject
        self.bridge = subject.bridge
        self.settings = settings
        self.case = case
        self.shared = shared
        self.rng = np.random.default_rng([settings.seed, zlib.crc32(case.encode())])
        self.comparisons = 0
        # The comparisons that had something to compare.
        self.judged = 0
        self.margins: dict[str, float] = {}
        self.notes: dict[str, list[str]] = {}
        self.left_out: dict[str, str] = {}
        # The outputs that equal the hardware model's, and those that were compared with it.
        self.model = [0, 0]
        self.times: timing.Times = {}
        # Which pairs of a contract's classes ran.
        self.coverage: dict[str, Any] = {}
        self._guards = Guards()

    def call(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> T:
        """Call the subject's code, backward too, and wait for the device. What it raises is its failure, not ours."""
        try:
            returned = function(*arguments, **keywords)
            self.bridge.synchronize()
        except (NotRun, CheckFailed):
            raise
        except (Exception, SystemExit) as error:
            if isinstance(error, NotImplementedError) and self.subject.backend == "impl":
                raise NotRun(f"it raised {headline(error)}") from None
            raise failure_from(error, f"{getattr(function, '__name__', 'the call')} raised", "raised") from None
        self._guards.examine()
        return returned

    def time(
        self, label: str, run: Callable[..., object], *, before: Callable[[], Any] | None = None, together: bool = False
    ) -> None:
        """With --benchmark, time `run()`, or `run(before())` without `before`. Only a label's first call counts.

        Call it after judging, since `run` is repeated. Ranks that call `together` all repeat it equally often.
        """
        if not self.settings.benchmark or label in self.times.get(self.case, {}):
            return

        def once() -> float:
            arguments = [before()] if before else []
            self.bridge.synchronize()
            start = time.perf_counter()
            run(*arguments)
            self.bridge.synchronize()
            return time.perf_counter() - start

        once.__name__ = label
        fixed = timing.CALLS_OF_A_FAKE if self.subject.backend == "fake" else timing.CALLS_TOGETHER * together
        timing.merge(self.times, {self.case: {label: timing.measure(lambda: self.call(once), fixed_calls=fixed)}})

    def need_memory(self, *, host: float, device: float = 0) -> None:
        """NotRun unless that many bytes are free. On a CPU, the device's share is the host's too."""
        memory.require(self.bridge, host, device)

    def within(
        self,
        name: str,
        actual: Tensor,
        expected: ArrayLike,
        bound: ArrayLike,
        *,
        dtype: Any = None,
        axes: Sequence[str] = (),
        where: ArrayLike = True,
        uncalibrated: bool = False,
    ) -> None:
        """See `compare.within`. The margin is recorded under `name`; `dtype` is the type that `actual` must have."""
        array = self._array(name, actual, dtype)
        margin = compare.within(name, array, expected, bound, axes=axes, where=where, uncalibrated=uncalibrated)
        self._keep_margin(name, margin)
        self._count(array, where)

    def exact(
        self,
        name: str,
        actual: Tensor,
        expected: ArrayLike,
        *,
        bits: bool = False,
        dtype: Any = None,
        axes: Sequence[str] = (),
        where: ArrayLike = True,
    ) -> None:
        """See `compare.exact`."""
        compare.exact(name, array := self._array(name, actual, dtype), expected, bits=bits, axes=axes, where=where)
        self._count(array, where)

    def beside_the_model(self, actual: Array, modelled: Array) -> None:
        """Count the float32 outputs with the hardware model's very bits. It is reported, and decides nothing."""
        self._count_model(int((actual.view(np.int32) == modelled.view(np.int32)).sum()), modelled.size)

    def require(self, holds: object, otherwise: str) -> None:
        """A claim about the subject that is not about elements; `otherwise` says what was found instead."""
        if not holds:
            raise CheckFailed(otherwise)
        self._count()

    @contextlib.contextmanager
    def unchanged(self, **tensors: Tensor) -> Iterator[None]:
        """Require that the block leaves every bit of these tensors alone. None is passed over."""
        before = {name: self.bridge.array(tensor) for name, tensor in tensors.items() if tensor is not None}
        yield
        for name, array in before.items():
            compare.exact(f"input {name} after the call", self.bridge.array(tensors[name]), array, bits=True)

    @contextlib.contextmanager
    def refuses(self, what: str, *errors: type[Exception], match: str = "") -> Iterator[None]:
        """Require that the block raises one of `errors`, with `match` in its text. Not judged for an `impl`.

        Call the subject directly in the block, not through `call`.
        """
        if self.subject.backend == "impl":
            raise NotRun("invalid arguments are not tested on your own implementation")
        wanted = " or ".join(error.__name__ for error in errors) + (f" about {match!r}" if match else "")
        try:
            yield
        except (NotRun, CheckFailed):
            raise
        except Exception as error:
            refused = isinstance(error, errors) and match in str(error)
            self.require(refused, f"{what}: expected {wanted}, got {headline(error)}")
        else:
            raise CheckFailed(f"{what} was accepted; expected {wanted}")

    def note(self, **facts: object) -> None:
        """Facts for the result's line and the record, such as `kernel="FA4"`."""
        for key, value in facts.items():
            self.notes[key] = sorted({*self.notes.get(key, []), str(value)})

    def leave_out(self, part: str, reason: str) -> None:
        """List one part as not run, and go on with the rest. Raise NotRun where nothing can run."""
        self.left_out[part] = reason

    def report(self, body: Callable[[Trial], object]) -> Report:
        """Run `body` on this trial. The report is for `absorb`, perhaps in another process."""
        ending: _Ending = {}
        try:
            with self.bridge.guarding() as self._guards:
                body(self)
            self._guards.examine(in_use_too=True)
            if self._guards.breach:
                raise self._guards.breach
        except NotRun as reason:
            ending = {"not_run": str(reason)}
        except Exception as error:
            failure = error if isinstance(error, CheckFailed) else failure_from(error, "the check raised", "error")
            ending = {
                "failure": Failure(summary=failure.summary, detail=failure.detail, kind=failure.kind, data=failure.data)
            }
        return Report(
            comparisons=self.comparisons,
            judged=self.judged,
            margins=self.margins,
            notes=self.notes,
            left_out=self.left_out,
            model=self.model,
            times=self.times,
            **ending,
        )

    def absorb(self, report: Report, origin: str = "") -> None:
        """Take over another trial's report, raising its NotRun or CheckFailed. `origin` is such as "rank 1"."""
        self.comparisons += report["comparisons"]
        self.judged += report.get("judged", report["comparisons"])
        self.left_out.update(report["left_out"])
        self._count_model(*report.get("model", (0, 0)))
        timing.merge(self.times, report.get("times", {}))
        for name, margin in report["margins"].items():
            self._keep_margin(name, margin)
        for key, values in report["notes"].items():
            self.notes[key] = sorted({*self.notes.get(key, []), *values})
        if failure := report.get("failure"):
            summary = f"{origin}: {failure['summary']}" if origin else failure["summary"]
            raise CheckFailed(summary, failure["detail"], kind=failure["kind"], data=failure["data"])
        if "not_run" in report:
            raise NotRun(report["not_run"])

    def _count(self, elements: ArrayLike = 1, where: ArrayLike = True) -> None:
        self.comparisons += 1
        self.judged += bool(np.size(elements) and np.any(where))

    def _count_model(self, equal: int, compared: int) -> None:
        self.model = [self.model[0] + equal, self.model[1] + compared]

    def _keep_margin(self, name: str, margin: float) -> None:
        self.margins[name] = max(margin, self.margins.get(name, 0.0))

    def _array(self, name: str, actual: Tensor, dtype: Any) -> Array:
        at_hand = isinstance(actual, np.ndarray | np.generic | int | float) or (
            isinstance(actual, list | tuple) and all(isinstance(item, np.generic | int | float) for item in actual)
        )
        array = np.asarray(actual) if at_hand else self.bridge.array(actual, name)
        if dtype is not None:
            compare.same_dtype(name, array, dtype)
        return array
