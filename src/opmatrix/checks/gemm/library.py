"""What a deep_gemm calls its functions, and what it can do on the GPU at hand."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from opmatrix.checks.failures import NotRun
from opmatrix.checks.gemm.cases import SETTINGS, Case
from opmatrix.checks.subject import Subject
from opmatrix.checks.target import Settings
from opmatrix.reference.quantise import BLOCK

Function = Callable[..., Any]

_DENSE = ["fp8_gemm_{form}", "fp8_fp4_gemm_{form}"]
_NAMES = {
    "dense": _DENSE,
    "accumulate": _DENSE,
    "contiguous": ["m_grouped_fp8_gemm_{form}_contiguous", "m_grouped_fp8_fp4_gemm_{form}_contiguous"],
    "masked": ["m_grouped_fp8_gemm_nt_masked", "m_grouped_fp8_fp4_gemm_nt_masked", "fp8_m_grouped_gemm_nt_masked"],
    "k-grouped": ["k_grouped_fp8_gemm_{along_k}_contiguous"],
}
# The first generation's names, from before July 2025. FastDeploy's bundled copy still has them.
OLD_NAMES = {
    "dense": "gemm_fp8_fp8_bf16_nt",
    "accumulate": "wgrad_gemm_fp8_fp8_fp32_nt",
    "contiguous": "m_grouped_gemm_fp8_fp8_bf16_nt_contiguous",
    "masked": "m_grouped_gemm_fp8_fp8_bf16_nt_masked",
    "k-grouped": "k_grouped_wgrad_gemm_fp8_fp8_fp32_nt",
}


@dataclass(frozen=True)
class Library:
    """Without a GPU, and on one older than Blackwell, the rules are Hopper's."""

    subject: Subject

    @property
    def blackwell(self) -> bool:
        return self.subject.capability is not None and self.subject.capability[0] >= 10

    @property
    def gpu(self) -> str:
        return "blackwell" if self.blackwell else "hopper"

    def settled(self, case: Case, name: str) -> Case:
        """The first generation has no packed scales."""
        return case.on(blackwell=self.blackwell and name not in OLD_NAMES.values())

    @property
    def recent(self) -> bool:
        """From 2026 on. Earlier releases refuse K = 0, and transposed scales for B on Hopper."""
        return self.has("fp8_fp4_gemm_nt")

    @contextlib.contextmanager
    def set_to(self, settings: Iterable[tuple[str, int]]) -> Iterator[None]:
        """Settings last as long as the process, so each is put back."""
        with contextlib.ExitStack() as stack:
            for name, value in settings:
                setter = self.subject.function(f"set_{name}")
                before = self.subject.function(f"get_{name}")() if self.has(f"get_{name}") else SETTINGS[name][0]
                stack.callback(setter, before)
                setter(value)
            yield

    def has(self, name: str) -> bool:
        return getattr(self.subject.value, name, None) is not None

    def names(self, task: str, form: str = "nt") -> list[str]:
        """Every name under which the library does this task, the usual one first. NotRun if there is none."""
        along_k = "tn" if self.blackwell else "nt"
        known = [name.format(form=form, along_k=along_k) for name in _NAMES[task]]
        old = [OLD_NAMES[task]] if form == "nt" else []
        if found := [name for name in [*known, *old] if self.has(name)]:
            return found
        raise NotRun(f"it has no {' or '.join([known[0], *old])}")

    def has_only_the_old_name(self, task: str) -> bool:
        return self.has(OLD_NAMES[task]) and self.names(task) == [OLD_NAMES[task]]

    @property
    def takes_gaps(self) -> bool:
        return not self.has_only_the_old_name("dense")

    def ignores_row_strides(self, case: Case) -> bool:
        """Hopper's kernel for weight gradients takes the rows of a and b to be K apart, and checks nothing."""
        return case.accumulates and self.subject.capability is not None and not self.blackwell

    def fitted(self, case: Case, name: str) -> Case:
        """Settled. NotRun if the function `name` cannot be given this case."""
        case = self.settled(case, name)
        if obstacle := self.obstacle(case, name):
            raise NotRun(obstacle)
        if self.subject.backend == "impl" and name not in OLD_NAMES.values():
            require_keywords(
                self.subject.function(name), name, {**case.keywords, **({"c": None} if case.accumulates else {})}
            )
        return case

    def obstacle(self, case: Case, name: str) -> str:
        if not self.blackwell:
            if "packed" in (case.scales, case.b_scales):
                return "packed UE8M0 scales are for Blackwell"
            if "transposed" in case.layouts or case.widths != (BLOCK, BLOCK):
                return "operands that are stored transposed, and scales for 32 columns, are for Blackwell"
            if case.add == "bias":
                return "a bias is for Blackwell"
            if case.output == "float32" and not case.accumulates:
                return "on Hopper a float32 output needs c"
        if missing := [setting for setting, _ in case.settings if not self.has(f"set_{setting}")]:
            return f"it has no set_{missing[0]}"
        if name in OLD_NAMES.values():
            return _old_obstacle(case)
        if case.add == "bias" and not names_keyword(getattr(self.subject.value, name), "bias"):
            return f"{name} takes no bias"
        if case.depth == 0 and not self.recent:
            return "only recent releases define K = 0"
        if (case.recipe == "split" or case.widths != (BLOCK, BLOCK) or case.order) and not self.recent:
            return "only recent releases take two recipes, scales for 32 columns, or another order of rows"
        by_column = self.blackwell and (case.form == "nn") != (case.b_layout == "transposed")
        if case.call == "contiguous" and by_column and case.n % 16:
            return "a b that is stored transposed needs n in steps of 16"
        if case.scales_of_b == "transposed-blocks" and self.subject.capability and not (self.recent or self.blackwell):
            return "on Hopper only recent releases take transposed scales for B"
        return ""

    def helper(self, *names: str) -> Function:
        """A helper from the top level, `utils` or `utils.math`. NotRun if there is none."""
        top = self.subject.value
        utils = getattr(top, "utils", None)
        for home in (top, utils, getattr(utils, "math", None)):
            for name in names:
                found: Function | None = getattr(home, name, None)
                if found is not None:
                    return found
        raise NotRun(f"it has no {' or '.join(names)}")


@contextlib.contextmanager
def on_a_known_gpu(subject: Subject, settings: Settings) -> Iterator[None]:
    """PaddleFleet loads deep_gemm on any GPU from Hopper on, but it has kernels for two generations only."""
    if subject.backend != "impl" and subject.capability and (major := subject.capability[0]) not in (9, 10):
        raise NotRun(f"deep_gemm has kernels for compute capability 9 and 10, not {major}")
    if subject.provider == "paddle" and subject.capability and subject.capability[0] != 9:
        raise NotRun("Paddle's own deep_gemm has kernels for compute capability 9 only")
    yield


def names_keyword(function: Function, keyword: str) -> bool:
    """A native function has no signature, but pybind11 spells one in its docstring."""
    try:
        return keyword in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return f"{keyword}:" in (function.__doc__ or "")


def require_keywords(function: Function, name: str, keywords: dict[str, Any]) -> None:
    """NotRun for a function that lacks an optional part of the interface."""
    try:
        inspect.signature(function).bind_partial(**keywords)
    except ValueError:
        # pybind11 spells the signature in the docstring.
        spelled = function.__doc__ or ""
        if not spelled.startswith(f"{getattr(function, '__name__', '')}(") or "**" in spelled:
            return
        lacking = [keyword for keyword in keywords if f"{keyword}:" not in spelled]
    except TypeError:
        parameters = inspect.signature(function).parameters
        lacking = [keyword for keyword in keywords if keyword not in parameters]
    else:
        return
    if lacking:
        raise NotRun(f"{name} does not take {' and '.join(sorted(lacking))}")


def _old_obstacle(case: Case) -> str:
    """FastDeploy's copy has its own argument checks taken out, so breaking a rule would reach the device."""
    if case.n % 64 or case.depth % BLOCK or case.depth == 0:
        return "the first generation needs N in steps of 64 and K in steps of 128"
    is_plain = case.scales not in ("transposed", "packed") and case.scales_of_b in ("rows", "blocks")
    if case.strided or "gaps" in case.layouts or not is_plain or (case.call == "contiguous" and (case.m or case.cut)):
        return "the first generation does not take this layout"
    if case.call in ("masked", "k-grouped") and case.m % BLOCK:
        return "the first generation needs whole tiles in each group"
    if case.recipe or case.compiled_dims is not None or case.no_cast or case.order == "ends":
        return "the first generation has no keywords"
    if case.add != ("in-place" if case.output == "float32" else ""):
        return "the first generation adds only in place, to a float32 output"
    if case.task == "accumulate" and (case.m == 0 or case.k // BLOCK in (case.m, case.n)):
        return "the first generation refuses M = 0 here, and takes square scales for transposed ones"
    return ""
