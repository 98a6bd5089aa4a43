"""Which checks run on which providers. The controller surveys the host once, and hands the plan to xdist's workers."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, replace

from opmatrix.checks import subject, worker
from opmatrix.checks.model import Check
from opmatrix.checks.suites import SUITES, select, suite_for
from opmatrix.checks.target import Settings, Target
from opmatrix.errors import UsageError, choose
from opmatrix.loader.catalog import PROVIDERS
from opmatrix.matrix.cells import HOSTS
from opmatrix.report.model import Result

# The fakes of old, new and standalone are the same files, so one of the three shows all that a rehearsal can.
REHEARSED_PROVIDERS = ("new", "paddle")


@dataclass(frozen=True)
class Job:
    """A check to run on a target, or the reason why the target has none."""

    target: Target
    check: Check | None = None
    obstacle: Result | None = None

    @property
    def subject_name(self) -> str:
        return f"{self.target.operator}[{self.target.provider}]"

    @property
    def name(self) -> str:
        return f"{self.subject_name}/{self.check.id}" if self.check else self.subject_name


class Plan:
    def __init__(self, options) -> None:
        if options.installed_fakes and not options.rehearse:
            raise UsageError("--installed-fakes needs a host to simulate. Add --rehearse sm100.")
        if options.check_seed < 0 or (options.first is not None and options.first < 1):
            raise UsageError("--check-seed must be 0 or more, and --first 1 or more.")
        if not 0 < options.check_timeout < math.inf:
            raise UsageError("--check-timeout must be a positive number of seconds.")
        self.timeout = options.check_timeout
        self.settings = Settings.under_deadline(options.check_profile, options.check_seed, self.timeout)
        self.required = [choose("operator", name, SUITES) for name in options.require]
        chosen = select([suite_for(operator) for operator in SUITES], options.check_profile, options.case)
        self.checks = {operator: checks[: options.first] for operator, checks in chosen.items()}

        base, providers = Target(""), PROVIDERS
        if options.rehearse:
            base = Target("", "fake", host=choose("host", options.rehearse, HOSTS), installed=options.installed_fakes)
            providers = PROVIDERS if options.installed_fakes else REHEARSED_PROVIDERS
        providers = dict.fromkeys(choose("provider", name, PROVIDERS) for name in options.provider or providers)
        self.targets = [replace(base, operator=name, provider=provider) for name in chosen for provider in providers]

    def survey(self) -> dict | Result:
        """What the host offers, as JSON values; or the reason why it allows no run at all."""
        gpus = 0
        if self.targets[0].on_cpu:
            # Imports Paddle once for every fork, and makes missing fakes one error and not one for each target.
            with subject.simulated(self.targets[0]):
                pass
        elif isinstance(gpus := worker.count_gpus(self.timeout), Result):
            return gpus
        found = worker.obstacles(self.targets, self.timeout)
        return {
            "gpus": gpus,
            "obstacles": [vars(found[target]) if target in found else None for target in self.targets],
        }

    def jobs(self, surveyed: dict) -> list[Job]:
        jobs = []
        for target, obstacle in zip(self.targets, surveyed["obstacles"], strict=True):
            if obstacle:
                jobs.append(Job(target, obstacle=Result(**obstacle)))
            else:
                jobs += [Job(target, check) for check in self.checks[target.operator]]
        return jobs


def environment_of_worker(number: int, gpus: int) -> dict[str, str]:
    """Each xdist worker gets another GPU as its first. The rest stay visible, because deep_ep needs them all."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    # CUDA stops reading at the first entry that names no device, so only the first `gpus` entries count.
    devices = [entry.strip() for entry in listed.split(",")][:gpus] if listed else [str(index) for index in range(gpus)]
    first = number % len(devices)
    return {**os.environ, "CUDA_VISIBLE_DEVICES": ",".join(devices[first:] + devices[:first])}
