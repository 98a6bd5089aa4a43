"""Which kind of failure this is, and which exception of its chain explains it.

Each rule returns a diagnosis, or None for a failure that is not its kind.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

from opmatrix.doctor import native_errors, python_errors
from opmatrix.doctor.evidence import Failure, Link
from opmatrix.doctor.layout import PROVIDER_PACKAGES, ROOTS
from opmatrix.doctor.situation import Diagnosis, Situation

# A frame, not a path that merely holds the letters: "blocker.py" and "Sherlock/" are no locks.
_WAITS_FOR_LOCK = re.compile(
    r'file_baton|/filelock/|[/_]locks?\.py"| in (?:\w*_)?f?lock(?:_\w*)?$| in acquire$', re.MULTILINE
)

UNKNOWN = Diagnosis(
    "unknown",
    "This is not a kind of failure that the doctor knows.",
    "Start from the innermost frame below, and report it to that package with this output.",
    unsure=True,
)


def hang(failure: Failure, situation: Situation, operator: str) -> Diagnosis | None:
    if not failure.hung:
        return None
    if _WAITS_FOR_LOCK.search(failure.stack):
        return Diagnosis(
            "stale-lock",
            "The import waits for a lock. A just-in-time build that was killed leaves its lock file behind.",
            "If no compiler is running, delete the stale lock file in the build cache of the package in the stack "
            "below: `lock` under ~/.cache/torch_extensions, or *.lock under ~/.cache/tvm-ffi or ~/.cache/flashinfer.",
        )
    return Diagnosis(
        "hang",
        "The import did not finish in time. The stack below shows where it was.",
        "If it was busy (a first import compiles, and a network disk is slow), raise --timeout. "
        "If it was waiting, look for a stale lock file in that package's build cache.",
    )


def crash(failure: Failure, situation: Situation, operator: str) -> Diagnosis | None:
    if not failure.ending:
        return None
    if "SIGKILL" in failure.ending:
        meaning = "Something outside ended the import, most often the kernel when memory runs out."
        return Diagnosis("killed", meaning, "Check `dmesg` and the container's memory limit.")
    if "SIGILL" in failure.ending:
        meaning = "A native library uses an instruction that this CPU lacks, such as AVX."
        return Diagnosis("unsupported-cpu", meaning, "Use a host with a newer CPU, or build the library on this one.")
    return Diagnosis(
        "crash",
        "The import ended the whole process, so no `except` in an application can catch it.",
        "Reinstall the package in the stack below from a build for this Paddle and CUDA version: "
        "native libraries built against different versions are the usual cause.",
        unsure=True,
    )


# The first that answers wins. A crash comes late, since its last words often show another kind.
RULES: list[Callable[[Failure, Situation, str], Diagnosis | None]] = [
    hang,
    python_errors.bad_setting,
    native_errors.no_device,
    native_errors.registered_twice,
    native_errors.wrong_toolkit,
    native_errors.unsupported_gpu,
    native_errors.cuda_mismatch,
    native_errors.abi_mismatch,
    native_errors.undefined_symbol,
    native_errors.missing_library,
    native_errors.missing_toolkit,
    crash,
    python_errors.wrong_layout,
    python_errors.torch_proxy,
    python_errors.missing_part,
    python_errors.missing_dependency,
    python_errors.bare_folder,
    python_errors.dependency_version,
    python_errors.version_refused,
]


def diagnose(failure: Failure, situation: Situation, operator: str = "") -> Diagnosis:
    """`operator` is the one that was being loaded, if any."""
    return next(filter(None, (rule(failure, situation, operator) for rule in RULES)), UNKNOWN)


def blame(failure: Failure, situation: Situation) -> Failure:
    """Each attempt has one suspect: its oldest link of a known kind. The first of the gravest suspects is blamed."""
    if failure.blamed or not failure.links:
        return failure

    def is_known(link: Link) -> bool:
        return diagnose(replace(failure, blamed=link), situation) is not UNKNOWN

    suspects: list[tuple[int, Link]] = []
    attempt: list[Link] = []
    for link in reversed(failure.links):
        attempt.append(link)
        if link.given_up or link is failure.links[0]:
            suspect = next(filter(is_known, attempt), attempt[0])
            missing = suspect.type == "ModuleNotFoundError"
            # That a provider is absent says least, then an error that the code was written to get past.
            absent = missing and suspect.module in (*PROVIDER_PACKAGES, *ROOTS)
            expected = link.given_up and (missing or not is_known(suspect))
            suspects.append((2 if absent else int(expected), suspect))
            attempt = []
    return replace(failure, blamed=min(suspects, key=lambda entry: entry[0])[1])
