"""What to check and how: enough for another process to do the same, or for a user to replay it."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from typing import Any, Literal

from opmatrix.matrix.cells import DEFAULT_HOST
from opmatrix.report.model import Backend

__all__ = ["DEFAULT_TIMEOUTS", "Profile", "Settings", "Target", "replay_line"]

Profile = Literal["quick", "full"]
# Seconds for one case. Generous, because real kernels are compiled on first use of each shape.
DEFAULT_TIMEOUTS: dict[Profile, float] = {"quick": 1800.0, "full": 7200.0}


@dataclass(frozen=True)
class Target:
    """Names a subject without loading it. `open_subject` loads it."""

    operator: str
    backend: Backend = "real"
    # None is whichever provider opmatrix.load would choose.
    provider: str | None = None
    # Backend "impl": MODULE[:ATTR] or FILE.py[:ATTR], and where its tensors live.
    impl: str | None = None
    device: Literal["cpu", "gpu"] = "gpu"
    framework: str = "paddle"
    # Backend "fake": the simulated host, and whether the fakes are installed here or are to be injected.
    host: str = DEFAULT_HOST
    installed: bool = False
    # Of injected fakes. None is the provider's usual one.
    release: str | None = None

    @property
    def on_cpu(self) -> bool:
        """Whether CUDA stays out of it, which is when a process may be forked."""
        return self.backend == "fake" or (self.backend == "impl" and self.device == "cpu")


@dataclass(frozen=True)
class Settings:
    profile: Profile = "quick"
    seed: int = 0
    # The longest that a check may wait for other processes, in seconds.
    timeout: float = 600.0
    # Replaces the profile's number of cases in every generated check.
    examples: int | None = None
    shrink: bool = True
    # Whether a known upstream defect fails the run.
    strict: bool = False
    # What a failure in an earlier process of this run left under "remember" in its data.
    remembered: Any = None
    # Whether the kernels' calls are timed too.
    benchmark: bool = False

    @classmethod
    def under_deadline(cls, profile: Profile, seed: int, deadline: float, strict: bool = False) -> Settings:
        """Ranks get half the time, so that a stalled one is named before the deadline ends them all."""
        return cls(profile, seed, timeout=deadline / 2, strict=strict)


def replay_line(target: Target, settings: Settings, case: str) -> str:
    words = ["opmatrix", "check", target.operator]
    if target.backend == "impl":
        words += ["--impl", target.impl or "MODULE", "--device", target.device]
    if target.backend == "fake":
        words += ["--backend", "fake", "--host", target.host]
    if target.release:
        words += ["--release", target.release]
    if target.provider:
        words += ["--provider", target.provider]
    if target.framework != "paddle":
        words += ["--framework", target.framework]
    if settings.profile != "quick":
        words += ["--profile", settings.profile]
    if settings.strict:
        words.append("--strict")
    return shlex.join([*words, "--seed", str(settings.seed), "--case", case])
