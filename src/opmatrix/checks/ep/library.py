"""How a check reaches deep_ep: ranks that start once and serve many cases, and each rank's buffers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import inspect
import math
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from opmatrix.checks.bridge import Array, Tensor
from opmatrix.checks.ep.cases import LOW_LATENCY_HIDDEN, LowLatency
from opmatrix.checks.failures import CheckFailed, NotRun
from opmatrix.checks.subject import Subject, open_subject
from opmatrix.checks.target import Settings, Target
from opmatrix.checks.trial import Report, Trial
from opmatrix.child.rank_worker import LeftEarly
from opmatrix.child.ranks import JoinedRanks, RankError, Ranks, RanksBeside, launched_ranks

# A real buffer is slow to make, so each rank keeps one of each kind, with room for the largest usual case.
USUAL_ROW_BYTES = 2 * 8192
_USUAL_LOW_LATENCY_ELEMENTS = 2**25
# Below this, ranks do not ask each other whether they have the memory.
_LITTLE_MEMORY = 2**30
# Every version of Paddle's built-in has a low-latency kernel for this size, and few have one for 2048.
BUILT_IN_HIDDEN = 7168
RANKS_ON_A_NODE = 8
_QUEUE_PAIRS_ACROSS_NODES = 24
_buffers: dict[str, tuple[Any, Any]] = {}

# The ranks give up first, so that the result names the one that stalled.
_SHARE_OF_TIMEOUT = 0.8
# Holds the subject of a fresh interpreter for as long as that lives.
_opened = contextlib.ExitStack()


def forget_buffers(*kinds: str) -> None:
    """A real buffer's destructor is collective, so it must run now, and not whenever a rank's collector does."""
    forgotten = [weakref.ref(_buffers.pop(kind)[1]) for kind in kinds or list(_buffers) if kind in _buffers]
    if any(buffer() is not None for buffer in forgotten):
        gc.collect()


def is_built_in(subject: Subject) -> bool:
    """Whether the Buffer has the signatures of Paddle's own, and not the fork's."""
    method = getattr(subject.function("Buffer"), "low_latency_dispatch", None)
    return method is not None and "expertwise_scale" in inspect.signature(method).parameters


class Rank:
    def __init__(self, trial: Trial, group: Any) -> None:
        self.trial = trial
        self.group = group
        self.index: int = group.rank
        self.count: int = group.world_size
        self.mismatch: CheckFailed | None = None
        self.stages_passed = 0
        self._inputs: list[tuple[str, Tensor, Array]] = []
        self._results: list[tuple[str, Tensor, Array]] = []

    @contextlib.contextmanager
    def judging(self) -> Iterator[None]:
        """Keep the block's mismatch for the end. The other ranks are waiting for this one in the next collective."""
        try:
            yield
        except CheckFailed as failure:
            if failure.kind != "mismatch":
                raise
            self.mismatch = self.mismatch or failure
        self.stages_passed += self.mismatch is None

    def tensor(
        self, name: str, array: Array, *, offset: bool = False, strides: Sequence[int] = (), is_input: bool = True
    ) -> Tensor:
        """An input is held. An offset is the least that a kernel allows: 16 bytes for rows, else one element."""
        strides = strides or [math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
        start = offset * (16 // array.itemsize if name in ("x", "bias", "out") else 1)
        tensor = self.trial.bridge.strided(array, strides, start=start, name=name)
        if is_input:
            self._inputs.append((f"input {name} after the call", tensor, array))
        return tensor

    def hold(self, name: str, result: Tensor) -> Array:
        """The result's bits, which later calls must leave alone."""
        array = self.trial.bridge.array(result, name)
        self._results.append((f"{name} after later calls", result, array))
        return array

    def release(self, *, results_only: bool = False) -> None:
        """Require that all that is held still has its bits."""
        held, self._results = self._results, []
        if not results_only:
            held, self._inputs = [*self._inputs, *held], []
        with self.judging():
            for name, tensor, array in held:
                self.trial.exact(name, tensor, array, bits=True)

    def need_memory(self, *, host: float, device: float) -> None:
        """`host` is for all ranks together, and `device` for each GPU. All ranks decide alike, or some would wait."""
        import paddle.distributed

        if max(host, device) < _LITTLE_MEMORY:
            return
        reasons: list[str] = []
        mine = ""
        try:
            self.trial.need_memory(
                host=host / math.ceil(self.count / RANKS_ON_A_NODE),
                device=device * (self.trial.subject.device == "gpu"),
            )
        except NotRun as reason:
            mine = str(reason)
        paddle.distributed.all_gather_object(reasons, mine, self.group)
        if any(reasons):
            raise NotRun(max(reasons))

    def call(self, owner: Any, name: str, *arguments: Any, results: int = 0, **options: Any) -> Any:
        """Call a method, which must give a tuple of `results` if that is not 0."""
        returned = self.trial.call(self.method(owner, name), *arguments, **options)
        if results and not (isinstance(returned, tuple | list) and len(returned) == results):
            found = f"{len(returned)} results" if isinstance(returned, tuple | list) else type(returned).__name__
            raise CheckFailed(f"{name} returned {found}, expected {results} results")
        return returned

    def method(self, owner: Any, name: str) -> Any:
        if not hasattr(owner, name):
            raise NotRun(f"it has no {name}")
        return getattr(owner, name)

    def takes(self, method: str, option: str) -> bool:
        return option in inspect.signature(self.method(self.buffer_class, method)).parameters

    def need(self, method: str, **options: Any) -> dict[str, Any]:
        """These options, which only some flavours of Buffer have. NotRun if this one lacks any."""
        for option in options:
            if not self.takes(method, option):
                raise NotRun(f"its {method} has no {option}")
        return options

    @property
    def buffer_class(self) -> Any:
        return self.trial.subject.function("Buffer")

    @property
    def is_built_in(self) -> bool:
        return is_built_in(self.trial.subject)

    def fitted(self, case: Any) -> Any:
        """The case, with a hidden size that this build compiles in place of the default one."""
        is_default = isinstance(case, LowLatency) and case.hidden == LowLatency.hidden
        if is_default and self.trial.subject.backend != "fake" and self.is_built_in:
            case = dataclasses.replace(case, hidden=BUILT_IN_HIDDEN)
            self.trial.note(hidden=case.hidden)
        return case

    def nvl_bytes(self) -> int:
        return self._size_hint("get_nvl_buffer_size_hint")

    def rdma_bytes(self) -> int:
        """One node needs none, and a build without NVSHMEM raises when it is asked."""
        return self._size_hint("get_rdma_buffer_size_hint") if self.count > RANKS_ON_A_NODE else 0

    def normal_buffer(self) -> Any:
        """Without low-latency mode, so that a host without NVSHMEM can still pass the normal checks."""
        if "normal" not in _buffers:
            if self.rdma_bytes():
                forget_buffers()
            _buffers["normal"] = (
                None,
                self.trial.call(self.buffer_class, self.group, self.nvl_bytes(), self.rdma_bytes()),
            )
        return _buffers["normal"][1]

    def own_buffer(self, configs: Sequence[Any], row_bytes: int) -> Any:
        """A new buffer for normal mode, as small as the size hints allow."""
        forget_buffers(*([] if self.count > RANKS_ON_A_NODE else ["own"]))
        nvl = self._size_hint("get_nvl_buffer_size_hint", configs, row_bytes)
        rdma = self.rdma_bytes() and self._size_hint("get_rdma_buffer_size_hint", configs, row_bytes)
        _buffers["own"] = None, self.trial.call(self.buffer_class, self.group, nvl, rdma)
        return _buffers["own"][1]

    def configs(self) -> list[Any]:
        """The defaults of dispatch and of combine."""
        names = ("get_dispatch_config", "get_combine_config")
        return [self.call(self.buffer_class, name, self.count) for name in names]

    @contextlib.contextmanager
    def using_sms(self, count: int) -> Iterator[None]:
        """The setting belongs to the class, so it would outlive the case."""
        if not count:
            yield
            return
        before = self.method(self.buffer_class, "num_sms")
        self.call(self.buffer_class, "set_num_sms", count)
        try:
            yield
        finally:
            self.buffer_class.set_num_sms(before)

    def low_latency_buffer(self, max_tokens: int, hidden: int, experts: int, *, mixed: bool = False) -> Any:
        """A clean buffer. A `mixed` one serves normal mode too, as FastDeploy's does."""
        self.method(self.buffer_class, "low_latency_dispatch")
        # Some builds want exactly one queue pair for each local expert.
        queue_pairs, widest = experts // self.count, max(LOW_LATENCY_HIDDEN)
        usual = min(512 if self.count <= RANKS_ON_A_NODE else 256, _USUAL_LOW_LATENCY_ELEMENTS // queue_pairs // widest)
        shapes = [(max_tokens, hidden), (usual, widest)]
        if mixed and self.count > RANKS_ON_A_NODE:
            # Across nodes, normal mode refuses 2 GiB of RDMA buffer, and traps without a queue pair for each SM.
            shapes, queue_pairs = shapes[:1], max(queue_pairs, _QUEUE_PAIRS_ACROSS_NODES)
        size = max(
            self.rdma_bytes(),
            *(
                self.call(self.buffer_class, "get_low_latency_rdma_size_hint", *shape, self.count, experts)
                for shape in shapes
            ),
        )
        key = size, queue_pairs
        if _buffers.get("low-latency", (None,))[0] != key:
            # NVSHMEM serves one buffer at a time, and across nodes the normal one uses it too.
            if "low-latency" in _buffers or self.rdma_bytes():
                forget_buffers()
            options = {"low_latency_mode": True, "num_qps_per_rank": queue_pairs, **self._choose_nvlink()}
            made = self.trial.call(self.buffer_class, self.group, self.nvl_bytes(), size, **options)
            _buffers["low-latency"] = key, made
        buffer = _buffers["low-latency"][1]
        self.call(buffer, "clean_low_latency_buffer", max_tokens, hidden, experts)
        return buffer

    def _choose_nvlink(self) -> dict[str, bool]:
        """One node needs no RDMA card if NVLink may be used. The built-in forbids that unless the variable is set."""
        if self.count <= RANKS_ON_A_NODE:
            os.environ.setdefault("NVSHMEM_DISABLE_P2P", "0")
        # The fork overwrites the variable from this option.
        option = "allow_nvlink_for_low_latency_mode"
        is_forbidden = os.environ.get("NVSHMEM_DISABLE_P2P", "")[:1].lower() not in ("", "0", "n", "f")
        return {option: False} if is_forbidden and self.takes("__init__", option) else {}

    def _size_hint(self, hint: str, configs: Sequence[Any] = (), row_bytes: int = USUAL_ROW_BYTES) -> int:
        return int(max(self.call(config, hint, row_bytes, self.count) for config in configs or self.configs()))


Body = Callable[[Rank, Any], object]


class _Heard(NamedTuple):
    """From one rank. It is `unfinished` if it failed before the end of the body."""

    report: Report
    stages_passed: int
    unfinished: bool = False


AnyRanks = Ranks[_Heard] | JoinedRanks[_Heard]


class Pool(contextlib.ExitStack):
    """One set of ranks at a time, since on GPUs each holds the first devices."""

    def __init__(self, subject: Subject, settings: Settings) -> None:
        super().__init__()
        self.subject = subject
        self.settings = settings
        self.timeout = settings.timeout * _SHARE_OF_TIMEOUT
        self._ranks: AnyRanks | None = None

    def run(self, trial: Trial, count: int, body: Body, case: Any) -> None:
        self.call(self._ranks_of(count), trial, body, case)

    def call(self, ranks: AnyRanks, trial: Trial, body: Body, case: Any, timeout: float | None = None) -> None:
        try:
            answers = ranks.call(self.subject.target, self.settings, trial.case, body, case, timeout=timeout)
        except RankError as error:
            raise CheckFailed(error.summary, error.output, kind="hang" if error.stalled else "crash") from None
        heard = [(rank, answer) for rank, answer in enumerate(answers) if answer is not None]
        if self.subject.device == "gpu" and ranks is self._ranks and any(answer.unfinished for _, answer in heard):
            self.stop_ranks()
        for rank, answer in sorted(heard, key=lambda each: _precedence(each[1])):
            trial.absorb(answer.report, f"rank {rank}")

    def expendable_ranks(self, count: int) -> contextlib.AbstractContextManager[AnyRanks]:
        """Ranks that may die or hang, and leave later checks unharmed. Launched ones cannot be replaced."""
        target = self.subject.target
        # Another process cannot load an implementation that was handed over as a value.
        if launched_ranks() and (target.impl or target.backend != "impl"):
            return RanksBeside(_serve_fresh, self.subject.device, self.timeout)
        return contextlib.nullcontext(self._ranks_of(count))

    def require_gpus(self, count: int) -> None:
        subject = self.subject
        if subject.device == "gpu" and not launched_ranks() and (gpus := len(subject.bridge.gpus())) < count:
            raise NotRun(f"needs {count} GPUs, one for each rank; this process sees {gpus}")

    def stop_ranks(self) -> None:
        self.close()
        self._ranks = None

    def _ranks_of(self, count: int) -> AnyRanks:
        if self._ranks is not None and self._ranks.count == count:
            return self._ranks
        self.require_gpus(count)
        self.close()
        subject = self.subject
        if launched_ranks():
            self._ranks = JoinedRanks(functools.partial(_serve, subject), subject.device, self.timeout)
            self.callback(forget_buffers)
        elif subject.can_fork:
            self._ranks = Ranks(functools.partial(_serve, subject), count, "cpu", self.timeout, fresh=False)
        else:
            self._ranks = Ranks(_serve_fresh, count, subject.device, self.timeout, fresh=True)
        self.push(self._ranks)
        return self._ranks


def on_ranks(count: int, body: Body) -> Callable[[Trial, Any], None]:
    """A check's body that runs `body(rank, case)` on each of `count` ranks."""
    return lambda trial, case: trial.shared.run(trial, count, body, case)


def _serve(subject: Subject, group: Any, target: Target, settings: Settings, id: str, body: Body, case: Any) -> _Heard:
    rank = Rank(Trial(subject, settings, id), group)
    reached_the_end = False

    def run(trial: Trial) -> None:
        nonlocal reached_the_end
        try:
            body(rank, rank.fitted(case))
            reached_the_end = True
        finally:
            # Whatever else went wrong, it went wrong after this.
            if rank.mismatch:
                raise rank.mismatch

    report = rank.trial.report(run)
    if reached_the_end:
        return _Heard(report, rank.stages_passed)
    if "failure" not in report:
        raise LeftEarly(_Heard(report, rank.stages_passed))
    # A real buffer's destructor waits for the other ranks, so GPU ranks are restarted instead.
    if subject.device == "cpu":
        forget_buffers()
    raise LeftEarly(_Heard(report, rank.stages_passed, unfinished=True), failure=report["failure"]["summary"])


def _serve_fresh(group: Any, target: Target, *arguments: Any) -> _Heard:
    return _serve(_subject_for(target), group, target, *arguments)


@functools.cache
def _subject_for(target: Target) -> Subject:
    return _opened.enter_context(open_subject(target))


def _precedence(heard: _Heard) -> tuple[bool, bool, int]:
    """The earliest wrong answer goes first: it often makes the other ranks raise, or go wrong later."""
    kind = heard.report["failure"]["kind"] if "failure" in heard.report else None
    return kind != "mismatch", kind is None, heard.stages_passed
