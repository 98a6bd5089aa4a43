"""Stand-ins for code that has nothing to do with the operators: PaddleFleet's Python half, and a project's stubs."""

import builtins
import dis
import linecache
import os
import re
import sys
import traceback
from abc import ABCMeta
from collections.abc import Callable, Collection, Iterator
from importlib.machinery import ModuleSpec
from importlib.metadata import Distribution
from types import FrameType, ModuleType, resolve_bases
from typing import Any

__opmatrix_fake__ = True

# What stand-ins were asked and did not answer. Kept as well as raised, since the caller may catch anything.
refusals: list[str] = []
# What they answered with a guess, so that an import could go on.
guesses: list[str] = []
# The probe sets this to learn whether the guesses matter.
contrary = False

_NEVER_IN_PADDLEFLEET = re.compile(r"ops|extensions|deep_gemm|deep_ep|flash_?mask\w*|is_\w+_available")


class StubDecided(Exception):
    """A stand-in was asked for an answer."""


class Loader:
    """Makes packages in which every name exists. Those that may guess do so only while a module is imported."""

    def __init__(self, may_guess: bool) -> None:
        self._may_guess = may_guess

    def spec(self, name: str) -> ModuleSpec:
        spec = ModuleSpec(name, self, origin=f"<stub>/{name}/__init__.py")  # type: ignore[arg-type]
        # Code reads __file__ and __path__[0], and takes a package without a file for a leftover folder.
        spec.has_location, spec.submodule_search_locations = True, [f"<stub>/{name}"]
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return StubModule(spec.name, self._may_guess)

    def exec_module(self, module: ModuleType) -> None:
        """It has no code to run."""


class _PythonHalf:
    def __init__(self, package: str, lacks: Collection[str]) -> None:
        self._package, self._lacks = package, lacks

    def has(self, name: str) -> bool:
        return not (name.startswith("__") or name in self._lacks or _NEVER_IN_PADDLEFLEET.fullmatch(name))

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, *below = name.split(".")
        return Loader(True).spec(name) if package == self._package and below and self.has(below[0]) else None


def python_half(package: ModuleType, lacks: Collection[str] = ()) -> None:
    """Give a fake paddlefleet every name but those under which an operator is, or once was."""
    half = _PythonHalf(package.__name__, lacks)

    def __getattr__(name: str) -> Any:
        if not half.has(name):
            raise AttributeError(f"module {package.__name__!r} has no attribute {name!r}")
        return _member(package, package.__name__, name, True)

    vars(package)["__getattr__"] = __getattr__
    sys.meta_path.append(half)


def _member(owner: object, owner_name: str, name: str, may_guess: bool) -> Any:
    if name.startswith("__") and name != "__version__":
        raise AttributeError(name)
    member: Any = Stub(f"{owner_name}.{name}", may_guess)
    if name.endswith(("Error", "Exception", "Warning")):
        # An except clause takes real exception classes only.
        member = type(name, (Warning,), {"__opmatrix_fake__": True})
    elif name == "__version__" and may_guess:
        member = _version(owner_name)
    vars(owner)[name] = member
    return member


def _version(owner_name: str) -> str:
    """Version parsers take real text only."""
    guesses.append(f"the version of {owner_name} was read")
    return "0.0.0" if contrary else "999.0.0"


class StubDistribution(Distribution):
    def __init__(self, name: str) -> None:
        self._name = name

    def read_text(self, filename: str) -> str | None:
        return f"Name: {self._name}\nVersion: {_version(self._name)}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        raise FileNotFoundError(f"{self._name} is stood in for, and has no files. Install it.")


def _decides(verb: str, otherwise: Callable[..., Any], guess: Callable[[], Any]) -> Callable[..., Any]:
    def method(self: "Stub", *args: Any, caller: FrameType | None = None) -> Any:
        caller = caller or sys._getframe(1)
        # typing and dataclasses compare whatever they are given, and decide nothing by it.
        if caller.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names:
            return otherwise(self, *args)
        question = f"{self._stub_name} was {verb} at {os.path.relpath(caller.f_code.co_filename)}:{caller.f_lineno}"
        if self._may_guess and _is_importing(caller):
            guesses.append(question)
            return guess()
        remedy = "Leave its module out of --stub, and install it or stub what it imports."
        if self._may_guess:
            remedy = "Install its package, or in a test give this name a value of your own."
        refusals.append(f"The stub {question}, so it would decide the result. {remedy}")
        raise StubDecided(refusals[-1])

    return method


_iterate: Callable[..., Iterator["Stub"]] = _decides("iterated over", lambda self: iter(()), lambda: iter(()))


def _is_importing(frame: FrameType) -> bool:
    return any(outer.f_code.co_name == "_find_and_load" for outer, _ in traceback.walk_stack(frame))


def _line(frame: FrameType) -> str:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno)


def _inherited(owner: object, name: str) -> Any:
    caller, kind = sys._getframe(1), owner if isinstance(owner, type) else type(owner)
    # Not for dataclasses and others that look a name up by its text.
    if name.startswith("_") or name not in caller.f_code.co_names or not _is_importing(caller):
        raise AttributeError(f"{kind.__name__!r} has no attribute {name!r}")
    return Stub(f"{kind.__name__}.{name}", may_guess=True)


def _unbound_names(frame: FrameType) -> list[str]:
    """What a module reads and never sets, and so must expect from its `import *`."""
    steps = list(dis.get_instructions(frame.f_code))
    read, bound = ({step.argval for step in steps if step.opname == name} for name in ("LOAD_NAME", "STORE_NAME"))
    return sorted(read - bound - {*vars(builtins), *frame.f_globals, "__annotations__"})


class _Inheriting(ABCMeta):
    """While a module is imported, a class with a stub among its bases has every public attribute."""

    __getattr__ = _inherited


class Stub:
    """Can be called, subscripted, subclassed and used as a decorator, but knows no answers."""

    __opmatrix_fake__ = True

    def __init__(self, name: str, may_guess: bool = False) -> None:
        self._stub_name, self._may_guess = name, may_guess

    def __repr__(self) -> str:
        return f"<stub {self._stub_name}>"

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__"):
            return self._stub_name.rpartition(".")[2]
        # copy and pickle ask an object that has no attributes yet.
        return _member(self, vars(self).get("_stub_name", ""), name, vars(self).get("_may_guess", False))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        decorates = len(args) == 1 and not kwargs and callable(args[0]) and not isinstance(args[0], Stub)
        # In `@register(Config)`, the first call only makes the decorator.
        if decorates and (self._stub_name.endswith("()") or not re.match(r"\s*@[\w.]+\(", _line(sys._getframe(1)))):
            return args[0]
        return Stub(f"{self._stub_name}()", self._may_guess)

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type, ...]:
        def accept(*args: Any, **kwargs: Any) -> None:
            """Whatever the real base class takes."""

        others = resolve_bases([base for base in bases if not isinstance(base, Stub)])
        # A metaclass of ours would clash with any other.
        is_plain = all(issubclass(_Inheriting, type(base)) for base in others)
        inherits = self._may_guess and is_plain and "metaclass=" not in _line(sys._getframe(1))

        def adopt(subclass: Any, /, **options: Any) -> None:
            # A base further on, such as Generic, must still hear of the subclass.
            super(base, subclass).__init_subclass__()

        members: dict[str, Any] = {"__init__": accept, "__init_subclass__": classmethod(adopt)}
        if inherits and not any(hasattr(other, "__getattr__") for other in others):
            members["__getattr__"] = _inherited
        base: Any = (_Inheriting if inherits else type)("StubBase", (), members)
        return (base,)

    def __iter__(self) -> Iterator["Stub"]:
        caller = sys._getframe(1)
        step, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        # `major, minor = stub()` decides nothing yet.
        return iter([self] * count) if dis.opname[step] == "UNPACK_SEQUENCE" else _iterate(self, caller=caller)

    def __instancecheck__(self, other: object) -> bool:
        """Nothing real is an instance of a class that does not exist."""
        return isinstance(other, Stub)

    def _derived(self, *args: Any) -> "Stub":
        return self

    def _ignored(self, *args: Any) -> None:
        """An assignment into a stub, or the end of a with block."""

    __getitem__ = __enter__ = __or__ = __ror__ = __add__ = __radd__ = __sub__ = __rsub__ = _derived
    __mul__ = __rmul__ = __truediv__ = __floordiv__ = __mod__ = __neg__ = _derived
    __setitem__ = __exit__ = _ignored

    # The guesses are those of a package that is present, new and empty.
    __bool__ = _decides("tested for truth", lambda self: True, lambda: not contrary)
    __eq__ = _decides("compared", lambda self, other: self is other, lambda: contrary)
    __ne__ = _decides("compared", lambda self, other: self is not other, lambda: not contrary)
    __gt__ = __ge__ = _decides("compared", lambda self, other: NotImplemented, lambda: not contrary)
    __lt__ = __le__ = _decides("compared", lambda self, other: NotImplemented, lambda: contrary)
    __contains__ = _decides("asked what belongs to it", lambda self, other: False, lambda: contrary)
    __len__ = _decides("used as a number", lambda self: 0, lambda: int(contrary))
    __int__ = __index__ = _decides("used as a number", lambda self: 0, lambda: 0 if contrary else 999)
    __float__ = _decides("used as a number", lambda self: 0.0, lambda: 0.0 if contrary else 999.0)
    __hash__ = object.__hash__


class StubModule(ModuleType):
    def __init__(self, name: str, may_guess: bool) -> None:
        super().__init__(name)
        vars(self).update(__opmatrix_fake__=True, __may_guess__=may_guess)

    def __getattr__(self, name: str) -> Any:
        caller = sys._getframe(1)
        if name == "__all__" and re.match(r"\s*from .* import \*", _line(caller)):
            return _unbound_names(caller)
        return _member(self, self.__name__, name, vars(self)["__may_guess__"])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """`from tqdm import tqdm` gives the submodule once someone has imported one of that name."""
        return Stub(self.__name__, vars(self)["__may_guess__"])(*args, **kwargs)
