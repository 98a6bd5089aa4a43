"""The ways into a subject: which value of FLAGS_flash_attn_version, and what the kernel behind it supports."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

from opmatrix.checks.attention.cases import Case
from opmatrix.checks.failures import CheckFailed, NotRun
from opmatrix.checks.subject import Subject
from opmatrix.loader.catalog import LIBRARIES

VERSION_FLAG = "FLAGS_flash_attn_version"
DETERMINISTIC_FLAG = "FLAGS_cudnn_deterministic"
# Paddle's C++ operators. A call that reaches none of them ran the subject's own kernel.
BUILT_IN_KERNELS = {"flash_attn": "FA2", "flashmask_attention": "FA2", "flashmask_attention_v2": "FA3"}


@dataclass(frozen=True)
class Route:
    """`kernel` is the one that this route is meant to reach. With `flag` None, no flag is touched."""

    kernel: str
    flag: int | None
    # Compute capability 8.6 to 8.9 has less shared memory than 8.0.
    small_memory: bool = False
    # False for a library that reads no flag, and refuses what its own kernels lack.
    has_fallback: bool = True

    def lacks(self, case: Case) -> str | None:
        """What the case needs and this route does not support."""
        missing = [need for need, needed in _GAPS[self.kernel](case, self).items() if needed]
        return f"{self.kernel} has no {missing[0]}" if missing else None

    def falls_back(self, case: Case) -> bool:
        """Whether flash_mask hands this case to Paddle's built-in."""
        four_columns = self.flag == 4 and case.family.columns == 4
        return self.has_fallback and (four_columns or not self.has_kernel_for(case))

    def must_serve(self, case: Case) -> bool:
        """Whether every release of flash_mask with kernels for this GPU serves the case itself."""
        # The first release for Blackwell had two head dimensions. The first for Hopper had all of today's.
        always = self.flag == 3 or case.dims in [(64, 64), (128, 128)]
        return self.kernel == "FA4" and always and not self.falls_back(case)

    def has_kernel_for(self, case: Case) -> bool:
        large = [(512, 512), (576, 512)] if self.flag == 4 or not self.has_fallback else []
        return max(case.dims) <= 128 or case.dims in [(192, 128), (256, 256), *large]


def routes(subject: Subject) -> list[Route]:
    if subject.capability is None or subject.bridge.name != "paddle":
        return [Route("the FA3 contract", None)]
    major, minor = subject.capability
    fa2 = Route("FA2", 2, small_memory=major == 8 and minor > 0)
    if subject.provider == "paddle":
        has_fa3 = subject.capability == (9, 0) and 90 in subject.bridge.module.version.cuda_archs()
        return [fa2, *([Route("FA3", 3)] if has_fa3 else [])]
    if major == 9 and _predates_hopper(subject):
        raise NotRun(
            "this flash_mask has no kernels for Hopper, and hands every call to Paddle's built-in. "
            "Upgrade it, or check the built-in with --provider paddle"
        )
    if major in (9, 10):
        return [Route("FA4", 4 if major == 10 else 3, has_fallback=has_fallback(subject))]
    if subject.backend == "impl":
        return [fa2]
    raise NotRun(f"flash_mask has kernels for compute capability 9 and 10, not {major}")


def _predates_hopper(subject: Subject) -> bool:
    """PaddleFleet offers flash_mask only where it has kernels. A standalone one has no gate, and no telling version."""
    if (subject.backend, subject.provider) != ("real", "standalone"):
        return False
    library = subject.value.__module__.partition(".")[0]
    return library == "flash_mask" and importlib.util.find_spec(f"{library}.cute.flash_fwd_sm90") is None


def has_fallback(subject: Subject) -> bool:
    """By the library that defines the function, which keeps its own name wherever it is vendored."""
    packages = str(getattr(subject.value, "__module__", "")).split(".")
    return all(LIBRARIES[name].falls_back for name in packages if name in LIBRARIES)


def _fa2_gaps(case: Case, route: Route) -> dict[str, bool]:
    return {
        "softmax_scale": case.softmax_scale is not None,
        "block_mask": case.block_mask,
        "learnable_sink": case.sink,
        "such head dimensions": case.dims[1] != case.dim or case.dim > 256,
        "backward above 192 dimensions on this GPU": route.small_memory and case.backward and case.dim > 192,
    }


def _fa3_gaps(case: Case, route: Route) -> dict[str, bool]:
    # FA3's interface allows this pair, but Paddle builds its masked kernels for equal dimensions only.
    unequal = [(192, 128)] if route.flag is None else []
    return {
        "learnable_sink": case.sink,
        "softmax_scale without a mask": case.softmax_scale is not None and not case.masked,
        "such head dimensions": case.dim > 256 or case.dims not in [(case.dim, case.dim), *unequal],
        # Paddle sends these to another operator, which picks its kernel where Python cannot see.
        "unmasked form": route.flag is not None and not case.masked,
        "deterministic mode above 128 dimensions": case.deterministic and case.dim > 128,
    }


def _fa4_gaps(case: Case, route: Route) -> dict[str, bool]:
    gaps = {
        "window_size": case.window_size is not None,
        "block_mask": case.block_mask,
        "masks by query head": case.masked and case.mask_heads not in (1, case.kv_heads),
        "deterministic mode above 256 dimensions": case.deterministic and case.dim > 256,
        "such head dimensions": not (route.has_fallback or route.has_kernel_for(case)),
        "sink in this type": case.sink and case.sink_dtype != "bfloat16" and route.has_fallback,
    }
    if not route.falls_back(case):
        gaps["mask with a strided last axis"] = case.masked and case.mask_layout in ("last-axis-strided", "one-number")
        # flash_mask's backward returns every gradient, and Paddle refuses one for a frozen input.
        gaps["backward with frozen inputs"] = route.has_fallback and bool(case.frozen)
    if route.falls_back(case):
        behind = _fa3_gaps(case, route) if route.flag == 3 else _fa2_gaps(case, route)
        behind["causality for unequal lengths"] = route.flag == 4 and case.alignment_matters
        gaps |= {f"{need} where it falls back": needed for need, needed in behind.items()}
    return gaps


_GAPS = {"FA2": _fa2_gaps, "FA3": _fa3_gaps, "the FA3 contract": _fa3_gaps, "FA4": _fa4_gaps}


def accepts(function: Callable[..., Any], keyword: str) -> bool:
    try:
        inspect.signature(function).bind_partial(**{keyword: None})
    except TypeError:
        return False
    except ValueError:
        pass  # A native function has no signature to ask.
    return True


@contextlib.contextmanager
def taking(route: Route, subject: Subject, deterministic: bool = False) -> Iterator[list[str]]:
    """Set the route's flags, and restore them whatever happens. Gives a list that fills with built-in kernels run."""
    reached: list[str] = []
    if route.flag is None:
        is_torch = subject.bridge.name == "torch"
        with _torch_deterministic(subject.bridge.module) if deterministic and is_torch else contextlib.nullcontext():
            yield reached
        return
    paddle = subject.bridge.module

    def watched(operator: Callable[..., Any], kernel: str) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            reached.append(kernel)
            return operator(*arguments, **keywords)

        return call

    with contextlib.ExitStack() as restore:
        restore.callback(paddle.set_flags, paddle.get_flags([VERSION_FLAG, DETERMINISTIC_FLAG]))
        paddle.set_flags({VERSION_FLAG: route.flag, DETERMINISTIC_FLAG: deterministic})
        for name, kernel in BUILT_IN_KERNELS.items():
            if operator := getattr(paddle._C_ops, name, None):
                restore.enter_context(mock.patch.object(paddle._C_ops, name, watched(operator, kernel)))
        yield reached


@contextlib.contextmanager
def _torch_deterministic(torch: Any) -> Iterator[None]:
    """Not `warn_only`, under which PyTorch's own attention warns and stays as it is."""
    was_on, warned = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    except CheckFailed as failure:
        if failure.kind == "raised" and "use_deterministic_algorithms" in failure.detail:
            raise NotRun(f"PyTorch has no deterministic mode for it: {failure.summary}") from None
        raise
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=warned)
