"""How a bug is declared and planted. The fakes carry no hooks for it: their source is edited as it is imported."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any
from unittest import mock

from opmatrix.checks.subject import Subject, open_subject
from opmatrix.checks.target import Target

FAKES = Path(__file__).resolve().parents[2] / "fakes"


@dataclass(frozen=True)
class Bug:
    """One mistake that a kernel's author could make. Give `file`, `old` and `new`, or `wrap`, or both.

    file   the end of a path under fakes/, such as "opmatrix_fakes/gemm/kernel.py"; `old` must occur in it once
    wrap   takes the honest function or module, and returns the faulty one
    first  a check id, group or glob to try before the rest of the quick profile; it only saves time
    large  only `first`, a check of the full profile, can catch it; the test needs many GiB, and is marked `soak`

    A bug counts as caught only by a wrong answer (kind "mismatch"): one that makes the fake raise proves nothing.
    Ranks get the bug by being forked.
    """

    name: str
    file: str = ""
    old: str = ""
    new: str = ""
    wrap: Callable[[Any], Any] | None = None
    host: str = "sm100"
    provider: str = "new"
    first: str = ""
    large: bool = False


@contextlib.contextmanager
def planted(operator: str, bug: Bug) -> Iterator[Subject]:
    """The operator's fake with the change in it. Also good for a correct variant, such as another tile size."""
    target = Target(operator, "fake", bug.provider, host=bug.host)
    with _edited(bug) if bug.file else contextlib.nullcontext(), open_subject(target) as subject:
        yield replace(subject, value=bug.wrap(subject.value)) if bug.wrap else subject


def _edited(bug: Bug) -> contextlib.AbstractContextManager[Any]:
    paths = {path.resolve() for path in FAKES.rglob(Path(bug.file).name) if path.as_posix().endswith(f"/{bug.file}")}
    assert len(paths) == 1, f"{bug.name}: {len(paths)} files under fakes/ end in {bug.file}"
    path = paths.pop()
    source = path.read_text(encoding="utf-8")
    assert source.count(bug.old) == 1, f"{bug.name}: {bug.old!r} occurs {source.count(bug.old)} times in {bug.file}"
    code = compile(source.replace(bug.old, bug.new), str(path), "exec", dont_inherit=True)
    honest = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> Any:
        return code if Path(loader.path).resolve() == path else honest(loader, name)

    return mock.patch.object(SourceFileLoader, "get_code", get_code)
