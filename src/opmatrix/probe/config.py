"""Targets, options and accepted findings under [tool.opmatrix] in pyproject.toml."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from opmatrix.errors import UsageError, choose
from opmatrix.loader.catalog import LOADABLE, RELEASES
from opmatrix.matrix.cells import CELLS, HOSTS
from opmatrix.matrix.distributions import read_toml
from opmatrix.matrix.faults import FAULTS
from opmatrix.matrix.scenarios import NO_FAULT, Scenario, supported
from opmatrix.probe.rules import KINDS, Finding
from opmatrix.source import function_at

_NAMES = {"finding": KINDS, "operator": LOADABLE, "cell": CELLS, "host": HOSTS, "fault": [NO_FAULT, *FAULTS]}
_PLACE = {"file": (str, "a path in quotes"), "function": (str, "a name in quotes"), "line": (int, "a whole number")}


@dataclass(frozen=True)
class Acceptance:
    """Covers the findings of one kind that match whichever of the other fields are given."""

    finding: str
    reason: str
    operator: str | None = None
    cell: str | None = None
    host: str | None = None
    fault: str | None = None
    # From `folder`, which holds pyproject.toml.
    file: str | None = None
    function: str | None = None
    line: int | None = None
    folder: Path = field(default_factory=Path, repr=False)

    def covers(self, finding: Finding, scenario: Scenario | None) -> bool:
        pairs = (
            (self.finding, finding.kind),
            (self.operator, finding.operator),
            (self.cell, scenario and scenario.cell),
            (self.host, scenario and scenario.host),
            (self.fault, scenario and (scenario.fault or "none")),
            (self.file and (self.folder / self.file).resolve(), Path(finding.file).resolve()),
            (self.line, finding.line),
        )
        return all(wanted in (None, actual) for wanted, actual in pairs) and (
            self.function is None or self.function == function_at(finding.file, finding.line)
        )

    def __str__(self) -> str:
        given = {key: value for key, value in vars(self).items() if value and key not in ("reason", "folder")}
        return ", ".join(f"{key} = {value!r}" for key, value in given.items())


@dataclass(frozen=True)
class Options:
    """Named as the command's flags are."""

    operator: str | None = None
    cell: list[str] = field(default_factory=list)
    host: list[str] = field(default_factory=list)
    fault: list[str] = field(default_factory=list)
    all: bool | None = None
    env: dict[str, str] = field(default_factory=dict)
    stub: list[str] = field(default_factory=list)
    skip_init: list[str] = field(default_factory=list)
    timeout: float | None = None
    infer_stubs: bool | None = None
    strict: bool | None = None
    supports: list[str] = field(default_factory=list)

    def then(self, closer: Options) -> Options:
        """`closer` adds to env, stub and skip-init, and replaces the rest."""
        merged = {**vars(self), **{name: value for name, value in vars(closer).items() if value not in (None, [])}}
        merged["env"] = {**self.env, **closer.env}
        merged["stub"] = list(dict.fromkeys([*self.stub, *closer.stub]))
        merged["skip_init"] = list(dict.fromkeys([*self.skip_init, *closer.skip_init]))
        return Options(**merged)


@dataclass(frozen=True)
class Entry:
    spec: str
    options: Options
    accept: list[Acceptance] = field(default_factory=list)


@dataclass(frozen=True)
class Config:
    folder: Path
    options: Options = field(default_factory=Options)
    entries: list[Entry] = field(default_factory=list)
    # For every target.
    accept: list[Acceptance] = field(default_factory=list)
    file: Path | None = None


def find_config(start: Path) -> Config:
    """From the nearest pyproject.toml at or above `start`."""
    path = next((file for folder in (start, *start.parents) if (file := folder / "pyproject.toml").is_file()), None)
    if path is None:
        return Config(start)
    try:
        tools = _typed(read_toml(path).get("tool", {}), dict, "tool", "a table")
        if "opmatrix" not in tools:
            return Config(start)
        table = dict(_typed(tools["opmatrix"], dict, "tool.opmatrix", "a table"))
        targets = _listed(table.pop("targets", []))
        accept = [_acceptance(entry, path.parent) for entry in _listed(table.pop("accept", []))]
        options = _options(table, extra_keys=["targets", "accept"])
        return Config(path.parent, options, [_entry(target, options, path.parent) for target in targets], accept, path)
    except UsageError as error:
        raise UsageError(f"{path}, [tool.opmatrix]: {error}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text, which TOML must be. Save it as UTF-8.") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {error}. Repair the file and run again.") from None


def config_for(path: Path | None) -> Config:
    """A folder that is a project of its own brings its own."""
    own = find_config(path.resolve()) if path else None
    return own if own and own.file else find_config(Path.cwd())


def _entry(written: object, shared: Options, folder: Path) -> Entry:
    table = (
        {"target": written} if isinstance(written, str) else dict(_typed(written, dict, "targets", "text or tables"))
    )
    spec = table.pop("target", None)
    accept = [_acceptance(entry, folder) for entry in _listed(table.pop("accept", []))]
    options = shared.then(_options(table, extra_keys=["target", "accept"]))
    return Entry(_typed(spec, str, "target", 'text such as "myapp.moe:load"'), options, accept)


def _options(table: dict[str, Any], extra_keys: list[str]) -> Options:
    keys = [option.name.replace("_", "-") for option in fields(Options)] + extra_keys
    values: dict[str, Any] = {}
    for written, value in table.items():
        key = choose("key", written.replace("_", "-"), keys)
        if key in extra_keys:
            raise UsageError(f"Write {written} in lower case.")
        values[key.replace("-", "_")] = _value(key, value)
    return Options(**values)


def _value(key: str, value: Any) -> Any:
    if key == "operator":
        return choose(key, value, LOADABLE)
    if key in ("all", "infer-stubs", "strict"):
        return _typed(value, bool, key, "true or false")
    if key == "timeout":
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise UsageError(f"timeout must be a number of seconds above 0, not {value!r}.")
        return float(value)
    if key == "env":
        variables = _typed(value, dict, key, 'a table such as { FD_USE_PFCC_DEEP_EP = "1" }')
        # Not true or false: programs disagree on how those are spelled.
        return {
            name: str(text) if type(text) is int else _typed(text, str, f"env.{name}", "text in quotes")
            for name, text in variables.items()
        }
    names = [_typed(name, str, key, "a list of names in quotes").strip() for name in _listed(value)]
    if key == "supports" and not supported(names):
        raise UsageError(f"supports names no release. Leave it out for all, or choose from: {', '.join(RELEASES)}.")
    return [choose(key, name, _NAMES[key]) for name in names] if key in _NAMES else names


def _acceptance(written: object, folder: Path) -> Acceptance:
    table = _typed(written, dict, "accept", "a list of tables, each with finding and reason")
    values = {choose("key in accept:", key, ["reason", *_NAMES, *_PLACE]): value for key, value in table.items()}
    reason = values.pop("reason", None)
    if "finding" not in values or not isinstance(reason, str) or not reason.strip():
        raise UsageError(f"Each accept entry needs a finding and a reason, and {table!r} lacks one.")
    place = {key: _typed(values.pop(key), kind, key, words) for key, (kind, words) in _PLACE.items() if key in values}
    names: dict[str, Any] = {key: choose(key, value, _NAMES[key]) for key, value in values.items()}
    return Acceptance(reason=reason, folder=folder, **names, **place)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _typed(value: Any, kind: type, key: str, wanted: str) -> Any:
    if not isinstance(value, kind):
        raise UsageError(f"{key} must be {wanted}, not {value!r}.")
    return value
