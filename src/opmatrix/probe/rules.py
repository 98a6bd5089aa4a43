"""From outcomes to findings. Each rule is as narrow as it is because a simpler one gave false alarms."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from opmatrix.loader.catalog import FLEET_ROOTS, LOADABLE, OPERATORS, RELEASES, ROOT
from opmatrix.loader.proxy import NEW_PROXY_NAMES, OLD_PROXY_NAMES
from opmatrix.matrix.cells import HOSTS
from opmatrix.matrix.scenarios import OLDEST_GPU, Scenario
from opmatrix.probe.outcome import Outcome, Place, Tried
from opmatrix.source import shown_path

# Each in the order of the report, worst first.
ERRORS = (
    "died",
    "escaped",
    "missed",
    "wrong-card",
    "two-providers",
    "hidden-cause",
    "swallowed-interrupt",
    "logging-handlers",
    "global-proxy",
)
WARNINGS = ("ungated", "refused-host", "dropped-cause", "retired-builtin", "broad-accept")
# What was not tested. These say nothing against the user's code.
GAPS = ("cannot-run", "not-modelled", "not-reached")
KINDS = (*ERRORS, *WARNINGS, *GAPS)
_OR_LOAD = "Or call opmatrix.load."
_WHEN_KILLED = "No `except` can catch this. Try the import in a child process first, as `opmatrix doctor` does."
_WHEN_SLOW = "The stack shows where it was; --json FILE keeps more of it. If the import is only slow, raise --timeout."


@dataclass(frozen=True)
class Finding:
    kind: str
    file: str
    line: int
    message: str
    fix: str
    operator: str | None = None
    # The error behind it, where the message does not quote it.
    cause: str | None = None


def by_what_is_returned(outcomes: Mapping[Scenario, Outcome]) -> dict[Scenario, Outcome]:
    """A callable that returns an operator anywhere is judged by what it returns everywhere, whatever globals hold."""
    returned = {operator for outcome in outcomes.values() for operator in outcome.returned}
    return {
        scenario: replace(outcome, held={name: outcome.held[name] for name in outcome.held.keys() - returned})
        for scenario, outcome in outcomes.items()
    }


def judged_operators(outcomes: Mapping[Scenario, Outcome], named: str | None) -> list[str]:
    """The operators that the target is about: the one named, else those it returns, else those it keeps or tries."""
    if named:
        return [named]
    returned = {operator for outcome in outcomes.values() for operator in outcome.returned}
    held = {operator for outcome in outcomes.values() for operator in outcome.held}
    found = returned or held | _tried_in_vain(outcomes)
    # The root package is often bound on the way to an operator, in some branches only.
    return [operator for operator in LOADABLE if operator in (found - {ROOT} or found)]


class Judge:
    """`outcomes` must hold every healthy cell on each host that is judged, since the rules compare with them."""

    def __init__(self, outcomes: Mapping[Scenario, Outcome], operators: list[str]) -> None:
        self._outcomes = outcomes
        self._operators = operators
        self._tried_in_vain = _tried_in_vain(outcomes)
        self._taken = {
            (scenario.host, operator, provider)
            for scenario, outcome in outcomes.items()
            for operator in operators
            if (provider := outcome.winner(operator))
        }
        # Also those that are not judged: the target may stop for want of any of them.
        self._wanted = {*operators, *(name for each in outcomes.values() for name in (*each.returned, *each.held))}

    def is_used_on(self, host: str, operator: str) -> bool:
        return bool(self._providers_taken(operator, host))

    def findings(self, scenario: Scenario) -> Iterator[Finding]:
        outcome = self._outcomes[scenario]
        if outcome.died:
            yield finding_at(
                "died",
                self._outcomes[scenario.healthy("neither")].defined_at,
                f"The process {outcome.died}.",
                _WHEN_SLOW if outcome.timed_out else _WHEN_KILLED,
            )
        elif outcome.limit:
            advice = "This is a limit of opmatrix, not a fault in your code. An accept entry lets the run pass."
            yield finding_at("not-modelled", outcome.limit_at, outcome.limit, advice)
        elif outcome.swallowed_at:
            yield swallowed(outcome)
        elif not outcome.interrupted:
            for operator in self._operators:
                yield from [*self._missed(scenario, outcome, operator)] or self._lost_on_the_host(scenario, operator)
                yield from self._wrong_card(scenario, outcome, operator)
                yield from _two_providers(outcome, operator)
                yield from self._lost_to_the_fault(scenario, outcome, operator)
            yield from self._escaped(scenario, outcome)
            yield from _hidden_cause(outcome)
            yield from _side_effects(outcome)

    def _missed(self, scenario: Scenario, outcome: Outcome, operator: str) -> Iterator[Finding]:
        provider, got = outcome.available[operator], outcome.winner(operator)
        if provider is None or got not in (None, "paddle") or got == provider:
            return
        if self._lacks_another(scenario.host, outcome) or not (
            self._does_better(scenario.host, operator, provider, got) or self._fumbled(outcome, operator, provider)
        ):
            return
        tries = _from_providers(outcome) or outcome.imports

        def relevance(entry: Tried) -> tuple[bool, ...]:
            return bool(entry.error and outcome.raised), _names(entry, operator), bool(entry.error)

        placed = [entry for entry in reversed(tries) if entry.stack]
        where = max(placed, key=relevance).stack[0] if placed else None
        advice = _how_to_reach(operator, provider, scenario, outcome, provider in self._providers_taken(operator))
        got_words = "only Paddle's built-in" if got else "none"
        yield finding_at(
            "missed",
            where or outcome.began_at or outcome.defined_at,
            f"The {provider} provider has a working {operator}, but your code got {got_words}.",
            f"{advice} {_OR_LOAD}",
            operator,
            outcome.root_cause if outcome.raised else None,
        )

    def _lost_on_the_host(self, scenario: Scenario, operator: str) -> Iterator[Finding]:
        """A host may be left out on purpose, but not by an error, and not apart from the rest of its family."""
        outcome, host = self._outcomes[scenario], HOSTS[scenario.host]
        provider, got = outcome.available[operator], outcome.winner(operator)
        is_taken_here = self._providers_taken(operator, host.name) - {"paddle"}
        if not provider or got not in (None, "paddle") or is_taken_here or not self._providers_taken(operator):
            return
        where, cause = outcome.began_at or outcome.defined_at, outcome.root_cause if outcome.cause else None
        gives_up = f"On {host.name}, where {operator} works, your code raises {outcome.raised}"
        if outcome.gave_up and outcome.by_accident and not scenario.departure.paddle_lacks:
            fix = f"Repair this line. The error does not come from {operator}."
            yield finding_at("escaped", where, gives_up, fix, operator, cause)
        elif scenario.fault:
            return
        elif sibling := self._sibling_that_gets(scenario, operator):
            message = f"{host.name} does not get the {operator} that {sibling} gets. Both use the same kernels."
            fix = f"Compare only the major number of the compute capability, as in `major == {host.major}`."
            yield finding_at("missed", where, message, fix, operator)
        elif outcome.gave_up and not self._has_an_excuse(outcome):
            fix = "To leave this host out on purpose, return None there, or add an accept entry."
            fix = fix if outcome.is_a_refusal else f"Check what this line asks for. {_OR_LOAD}"
            yield finding_at(
                "refused-host" if outcome.is_a_refusal else "missed", where, gives_up, fix, operator, cause
            )

    def _sibling_that_gets(self, scenario: Scenario, operator: str) -> str | None:
        family = (host.name for host in HOSTS.values() if host.major == HOSTS[scenario.host].major)
        winners = {name: self._outcomes.get(scenario.on(name), Outcome()).winner(operator) for name in family}
        return next((name for name, winner in winners.items() if winner not in (None, "paddle")), None)

    def _has_an_excuse(self, outcome: Outcome) -> bool:
        return not all(outcome.available[operator] for operator in self._wanted)

    def _wrong_card(self, scenario: Scenario, outcome: Outcome, operator: str) -> Iterator[Finding]:
        """An error if the target's own choice lets the card through. A warning if it only trusts the import."""
        host = HOSTS[scenario.host]
        if operator == ROOT or outcome.winner(operator) in (None, "paddle") or not host.capability:
            return
        kernels = OPERATORS[operator].kernels
        if host.major in kernels:
            return
        older = self._outcomes.get(scenario.on(OLDEST_GPU), outcome)
        is_gated = outcome.asked_for_the_card and (
            operator in outcome.returned or not any(_names(entry, operator) for entry in _from_providers(older))
        )
        has_a_fallback = host.major in OPERATORS[operator].builtin_kernels and any(
            at.host == host.name and other.returned.get(operator) == "paddle" for at, other in self._outcomes.items()
        )
        imports = (entry.stack[0] for entry in reversed(outcome.imports) if entry.stack and operator in entry.gave)
        yield finding_at(
            "wrong-card" if is_gated or has_a_fallback else "ungated",
            next(imports, outcome.defined_at),
            f"Your code loads {operator} on {host.name}, where it has no kernels. The first call will fail.",
            f"Load it only on compute capability {' or '.join(f'{major}.x' for major in kernels)}. {_OR_LOAD}",
            operator,
        )

    def _lost_to_the_fault(self, scenario: Scenario, outcome: Outcome, operator: str) -> Iterator[Finding]:
        """The warnings: the target has the operator without the fault, and lacks it now."""
        healthy, fault = self._outcomes[scenario.healthy()], scenario.departure
        had, got = healthy.winner(operator), outcome.winner(operator)
        if had is None or got == had or got not in (None, "paddle"):
            return
        if had == "paddle" and outcome.available[operator] and OPERATORS[operator].builtin in fault.paddle_lacks:
            asks = (entry for entry in outcome.imports if entry.module.startswith(OPERATORS[operator].builtin))
            elsewhere = outcome.began_at or outcome.defined_at
            yield finding_at(
                "retired-builtin",
                next((entry.stack[0] for entry in asks if entry.stack), elsewhere),
                f"Your code needs Paddle's built-in {operator}, which later versions of Paddle have removed.",
                f"Use PaddleFleet's {operator} when Paddle has none. Its names and arguments may differ.",
                operator,
            )
        elif fault.trouble and not outcome.raised:
            usual = [entry.error for entry in healthy.imports]
            failed = [entry for entry in outcome.imports if entry.error and entry.error not in usual]
            for entry in [entry for entry in failed if entry.dropped_at][:1]:
                yield finding_at(
                    "dropped-cause",
                    entry.dropped_at,
                    "An installed provider is broken, and your code ignores its error.",
                    "Log the exception here, or keep it for the error that the first use will raise.",
                    operator,
                    entry.error,
                )

    def _providers_taken(self, operator: str, host: str | None = None) -> set[str]:
        return {provider for on, name, provider in self._taken if name == operator and host in (None, on)}

    def _lacks_another(self, host: str, outcome: Outcome) -> bool:
        """Whether the target stopped for want of an operator that it never does without, and that nothing serves."""
        finished = [
            other for at, other in self._outcomes.items() if at.host == host and not (other.raised or other.died)
        ]
        return bool(outcome.raised and finished) and any(
            all(other.winner(operator) not in (None, "paddle") for other in finished)
            for operator in OPERATORS
            if not outcome.available[operator]
        )

    def _does_better(self, host: str, operator: str, provider: str, got: str | None) -> bool:
        """Whether the target takes such a provider in another cell on this host."""
        if provider == "standalone" and provider not in self._providers_taken(operator):
            return False
        # A target that asks for Paddle's built-in alone has chosen it.
        return bool(self._providers_taken(operator, host) - {"paddle", got})

    def _fumbled(self, outcome: Outcome, operator: str, provider: str) -> bool:
        """Whether the target's last import from a working provider failed: a wrong path, or no torch proxy."""
        never_taken = not self._providers_taken(operator) - {"paddle"}
        if never_taken and provider in FLEET_ROOTS and operator in self._tried_in_vain and _tries(outcome, operator):
            return True
        libraries = _libraries(operator)
        roots = tuple(f"{root}." for root in FLEET_ROOTS.get(provider, libraries))
        tries = [entry for entry in outcome.imports if f"{entry.module}.".startswith(roots)]
        if not tries or not tries[-1].error:
            return False
        # It may have been after something else, such as a library that this host gates.
        return any(library in tries[-1].module + tries[-1].error for library in libraries) or never_taken

    def _escaped(self, scenario: Scenario, outcome: Outcome) -> Iterator[Finding]:
        if outcome.raised is None or outcome.raised_import_error:
            return
        # A program may exit where it lacks an operator.
        if outcome.gave_up and not outcome.by_accident and self._has_an_excuse(outcome):
            return
        where = outcome.raised_at or outcome.defined_at
        if not outcome.raised_by_provider:
            fix = "Make this line safe where the operator or the GPU is missing, or raise ImportError from the cause."
            healthy = self._outcomes[scenario.healthy()]
            if (
                scenario.departure.paddle_lacks in (NEW_PROXY_NAMES, OLD_PROXY_NAMES)
                and healthy.raised != outcome.raised
                and outcome.raised.startswith(("AttributeError", "TypeError"))
            ):
                fix = f"Call {NEW_PROXY_NAMES[0]} if it is callable, or else {OLD_PROXY_NAMES[0]}. {_OR_LOAD}"
            yield finding_at("escaped", where, f"Your code raised {outcome.raised}", fix)
            return
        another_works = any(outcome.available[operator] for operator in self._operators)
        copes = self._outcomes[scenario.healthy("neither")].raised is None
        if another_works or copes:
            though = "another provider works" if another_works else "your code works with nothing installed"
            fix = f"Catch Exception here, not only ImportError. Keep the error, and try the next provider. {_OR_LOAD}"
            yield finding_at(
                "escaped", where, f"A provider's exception is not caught, although {though}.", fix, None, outcome.raised
            )


def _libraries(operator: str) -> list[str]:
    return list(OPERATORS[operator].libraries) if operator in OPERATORS else [operator]


def _from_providers(outcome: Outcome) -> list[Tried]:
    return [entry for entry in outcome.imports if not entry.module.startswith("paddle.")]


def _names(entry: Tried, operator: str) -> bool:
    return any(library in name for library in _libraries(operator) for name in (entry.module, *entry.members))


def _tries(outcome: Outcome, operator: str) -> list[Tried]:
    """The target's imports from the operator's library, other than Paddle's built-in."""
    paths = [(entry, entry.module.split(".")) for entry in outcome.imports]
    return [entry for entry, parts in paths if OPERATORS[operator].libraries.keys() & parts and parts[0] != "paddle"]


def _tried_in_vain(outcomes: Mapping[Scenario, Outcome]) -> set[str]:
    """The operators whose import ends in failure wherever the target tries it."""
    last_errors = {
        operator: [tries[-1].error for outcome in outcomes.values() if (tries := _tries(outcome, operator))]
        for operator in OPERATORS
    }
    return {operator for operator, errors in last_errors.items() if errors and all(errors)}


def swallowed(outcome: Outcome) -> Finding:
    message = "Your code catches Ctrl-C while it imports a provider, so the program does not stop."
    return finding_at("swallowed-interrupt", outcome.swallowed_at, message, "Write `except Exception:`.")


def _two_providers(outcome: Outcome, operator: str) -> Iterator[Finding]:
    providers = [provider for name, provider in outcome.copies if name == operator]
    if len(providers) > 1:
        imports = (
            entry.stack[0] for entry in outcome.imports if entry.stack and entry.gave.get(operator) == providers[1]
        )
        yield finding_at(
            "two-providers",
            next(imports, outcome.defined_at),
            f"One process loads {operator} from two providers: {' and '.join(providers[:2])}. "
            "Each copy has its own settings and layouts.",
            f"Load it in one place, stop at the first provider that works, and use that copy everywhere. {_OR_LOAD}",
            operator,
        )


def _hidden_cause(outcome: Outcome) -> Iterator[Finding]:
    if outcome.hidden_cause:
        yield finding_at(
            "hidden-cause",
            outcome.raised_at or outcome.defined_at,
            f"The error hides why an installed provider failed. It says only {outcome.raised}",
            "Keep each provider's exception. Put them all in your error's message, or raise it `from` the cause.",
            cause=outcome.hidden_cause,
        )


def _side_effects(outcome: Outcome) -> Iterator[Finding]:
    if outcome.handlers_removed_at:
        yield finding_at(
            "logging-handlers",
            outcome.handlers_removed_at,
            "Your code removes the application's root logging handlers.",
            "Save the handlers before the import, and remove only those that it added.",
        )
    if outcome.proxy_left_global_at:
        yield finding_at(
            "global-proxy",
            outcome.proxy_left_global_at,
            "The torch proxy is left on without a scope, so every later `import torch` gets Paddle.",
            'Pass a scope, as in paddle.enable_compat(scope={"deep_ep"}).',
        )


def _how_to_reach(operator: str, provider: str, scenario: Scenario, outcome: Outcome, is_tried: bool) -> str:
    """`is_tried` says whether the target takes this provider in another cell."""
    if provider not in FLEET_ROOTS:
        return f"After any Exception, try the {provider} provider. Turn the torch proxy on for it."
    release = next(RELEASES[name] for name in scenario.releases if RELEASES[name].provider == provider)
    root, library = release.root, release.library_of(operator)
    asked = {part for entry in outcome.imports for part in (*entry.module.split("."), *entry.members)}
    if library and library.name not in asked and not asked.isdisjoint(_libraries(operator)):
        return f"The release {release.name} has it as {root}.{library.name}{library.submodule}. Try that name too."
    if any(entry.module.startswith(root) for entry in outcome.imports):
        return f"Check the import path under {root}. Keep its result even if another import fails."
    worked = {entry.module for entry in outcome.imports if not entry.error}
    for other, roots in FLEET_ROOTS.items():
        shadow = next((name for name in roots if any(module.startswith(name) for module in worked)), None)
        if other != provider and is_tried and shadow:
            return (
                f"The {other} API hides the {provider} one: {shadow} imports, so {root} is never tried. "
                "Also try it when the first API does not have the operator."
            )
    return f"Also try {root}, when the imports before it do not give the operator."


def finding_at(
    kind: str, where: Place | None, message: str, fix: str, operator: str | None = None, cause: str | None = None
) -> Finding:
    file, line = where or ("the target", 1)
    return Finding(kind, shown_path(file), line, message, fix, operator, cause)
