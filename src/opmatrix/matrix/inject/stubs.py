"""Stand in for a project's unrelated dependencies: those that it names, and those that are missing."""

from __future__ import annotations

import importlib
import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from importlib.metadata import Distribution, PackageNotFoundError
from itertools import takewhile
from types import FrameType, ModuleType
from typing import Any

from opmatrix import source
from opmatrix.errors import UsageError
from opmatrix.matrix.distributions import distribution_names, normalised, top_level_names
from opmatrix.matrix.inject.own_fleet import is_python_half
from opmatrix.matrix.marks import MARK, own_attributes

_BUILT = re.compile(r"_?version|_C|\w+_(ops|cpp|cuda|ext|pb2)")
_IMPORT_MACHINERY = re.compile(
    r"importlib(\.[\w.]+)?|paddle\.compat\.proxy|opmatrix\.(child\.imports|probe\.(watch|sharing))"
)


def is_unrelated(module: str) -> bool:
    """Whether the module, or the distribution, has nothing to do with the cell."""
    ours = {"paddle", "opmatrix", *top_level_names(), *distribution_names()}
    return is_python_half(module) or module.partition(".")[0].replace("-", "_") not in ours


def checked(option: str, names: str | Iterable[str]) -> list[str]:
    listed = [names] if isinstance(names, str) else list(names)
    for name in listed:
        if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
            raise UsageError(f"{option} takes one dotted module name, such as myapp.ops, not {name!r}.")
        if not is_unrelated(name):
            raise UsageError(
                f"{option} {name}: opmatrix provides that module. Choose its behaviour with --cell and --fault."
            )
    return listed


def runtime() -> Any:
    """The stand-ins themselves belong to the cell's fakes, and leave with them."""
    return importlib.import_module("opmatrix_fakes.stand_ins")


def install(names: Sequence[str], infer: bool, needed: Sequence[str] = ()) -> InferredStubs | None:
    """The caller restores sys.meta_path."""
    if names:
        sys.meta_path.insert(0, NamedStubs(names))
    if not infer:
        return None
    if needed:
        sys.meta_path.insert(0, NamedStubs(needed, may_guess=True))
    sys.meta_path.append(inferred := InferredStubs(needed))
    return inferred


class NamedStubs:
    """Goes first on sys.meta_path, since a named module is replaced even if it is installed."""

    def __init__(self, names: Sequence[str], may_guess: bool = False) -> None:
        self._prefixes = tuple(f"{name}." for name in names)
        self._loader = runtime().Loader(may_guess)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return self._loader.spec(name) if f"{name}.".startswith(self._prefixes) else None


class InferredStubs:
    """Goes last on sys.meta_path, and serves an import that nobody else can serve and that nobody guards.

    `needed` names what is known to stop the import, although it looks guarded or present.
    """

    def __init__(self, needed: Sequence[str] = ()) -> None:
        self.names = list(needed)
        # The missing modules that the code seemed able to do without, and the modules that were imported without one.
        self.optional: list[str] = []
        self.incomplete: set[str] = set()
        self._loader = runtime().Loader(may_guess=True)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not any(name.startswith(f"{stubbed}.") for stubbed in self.names):
            if not self._would_stop(name, sys._getframe(1)):
                return None
            self.names.append(name)
        spec: ModuleSpec = self._loader.spec(name)
        return spec

    def _would_stop(self, name: str, asker: FrameType) -> bool:
        frames = _asking_frames(asker) if is_unrelated(name) else []
        self.incomplete.update(
            [str(frame.f_globals.get("__name__")) for frame in frames if frame.f_code.co_name == "<module>"][:1]
        )
        if not (frames and is_dependency(name)):
            return False
        # Not importlib.util.find_spec, which is how code asks for an optional module.
        imports = asker.f_back is not None and asker.f_back.f_code.co_name == "_find_and_load_unlocked"
        if imports and _escapes(ModuleNotFoundError, frames):
            return True
        self.optional.append(name)
        return False

    def find_distributions(self, context: Any) -> Iterator[Distribution]:
        """For a version check. Lazy, so it runs only if no finder before it had the distribution."""
        name, asker = context.name, sys._getframe(1)
        needs_one = any(frame.f_code.co_name == "from_name" for frame, _ in traceback.walk_stack(asker))
        if not (name and needs_one) or normalised(name) in distribution_names():
            return
        if name in self.names or _escapes(PackageNotFoundError, _asking_frames(asker)):
            self.names.append(name)
            yield runtime().StubDistribution(name)


def is_dependency(missing: str) -> bool:
    """A missing part of a package that is there is a mistake, unless a build or another distribution brings it."""
    parent, _, last = missing.rpartition(".")
    if not is_unrelated(missing) or missing.partition(".")[0] in sys.stdlib_module_names:
        return False
    package = own_attributes(sys.modules.get(parent))
    shared = not package.get("__file__") and any("site-packages" in folder for folder in package.get("__path__", ()))
    # The fake paddlefleet has already said which of its names are absent.
    return not parent or shared or (_BUILT.fullmatch(last) is not None and MARK not in package)


def _escapes(error: type[Exception], frames: Sequence[FrameType]) -> bool:
    return bool(frames) and not any(source.handler_for(error, at.f_code.co_filename, at.f_lineno) for at in frames)


def _is_machinery(entry: tuple[str, FrameType]) -> bool:
    return _IMPORT_MACHINERY.fullmatch(entry[0]) is not None


def _asking_frames(asker: FrameType) -> list[FrameType]:
    """The user's frames on the stack; none if Python, Paddle or a provider is asking."""
    stack = [(str(frame.f_globals.get("__name__")), frame) for frame, _ in traceback.walk_stack(asker)]
    # A native module has no frame of its own, and its guards cannot be read.
    if any(frame.f_code.co_name == "_load_unlocked" for _, frame in takewhile(_is_machinery, stack)):
        return []
    callers = (entry for entry in stack if not _is_machinery(entry))
    users = list(takewhile(lambda entry: is_unrelated(entry[0]) and not entry[0].startswith("_pytest"), callers))
    if not users or users[0][0].partition(".")[0] in sys.stdlib_module_names:
        return []
    return [frame for _, frame in users]


class InitSkipper:
    def __init__(self, packages: Sequence[str]) -> None:
        self._packages = packages

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name in self._packages:
            specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
            if spec := next(filter(None, specs), None):
                spec.loader = self  # type: ignore[assignment]
                return spec
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """The usual module will do."""

    def exec_module(self, module: ModuleType) -> None:
        """This is what is skipped."""
