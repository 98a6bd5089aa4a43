"""Give a fake the functions, classes and modules that it does not model, with no file for each."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from opmatrix_fakes.unmodelled import NotModelled

__opmatrix_fake__ = True

# A module's globals().
Namespace = dict[str, Any]


def declare(namespace: Namespace, names: str, owner: str = "") -> list[str]:
    """Add the names, which spaces separate. A capital makes a class. Errors name them under `owner`, or the module."""
    for name in names.split():
        make = _class if name[0].isupper() else _function
        namespace[name] = make(f"{owner or namespace['__name__']}.{name}", namespace)
    return names.split()


def declare_methods(kind: type, namespace: Namespace, names: str, owner: str) -> None:
    for name in names.split():
        setattr(kind, name, _function(f"{owner}.{kind.__name__}.{name}", namespace))


def submodule(parent: Namespace, name: str, names: str = "", *, exported: str = "", **modelled: object) -> Namespace:
    """A module that its parent imports at once. The parent has the `exported` names too."""
    module = _module(ModuleSpec(f"{parent['__name__']}.{name}", None, is_package=True), parent["__file__"])
    parent[name] = sys.modules[module.__name__] = module
    namespace = vars(module)
    namespace.update(modelled)
    declare(namespace, names)
    parent.update({each: namespace[each] for each in declare(namespace, exported)})
    return namespace


class OpenPackages:
    """Finds packages whose names are not known. Each has every submodule and every attribute."""

    def __init__(self) -> None:
        self._prefixes: tuple[str, ...] = ()
        # None holds a copy of these libraries, and a module of such a name would be taken for an operator.
        self.never: set[str] = set()

    def add(self, package: str) -> None:
        self._prefixes += (f"{package}.",)
        if self not in sys.meta_path:
            sys.meta_path.append(self)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        is_allowed = f"{name}." in self._prefixes or name.rpartition(".")[2] not in self.never
        if is_allowed and f"{name}.".startswith(self._prefixes):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _module(spec, __file__)

    def exec_module(self, module: ModuleType) -> None:
        namespace, owner = vars(module), module.__name__

        def __getattr__(name: str) -> type:
            if name.startswith("__"):
                raise AttributeError(f"module {owner!r} has no attribute {name!r}")
            # Only a class can be called, subclassed and written in an annotation.
            namespace[name] = found = _class(f"{owner}.{name}", namespace)
            return found

        namespace["__getattr__"] = __getattr__


open_packages = OpenPackages()


class _Unmodelled(type):
    """A class with every public attribute, such as a PyLayer's `apply` or the members of an enumeration."""

    _what: str

    def __getattr__(cls, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(f"type object {cls.__name__!r} has no attribute {name!r}")
        member = _class(f"{cls._what}.{name}", globals())
        setattr(cls, name, member)
        return member


def _class(what: str, namespace: Namespace) -> type:
    members = {"__init__": _function(what, namespace), "__module__": namespace["__name__"], "__opmatrix_fake__": True}
    return _Unmodelled(what.rpartition(".")[2], (), {**members, "_what": what})


def _function(what: str, namespace: Namespace) -> FunctionType:
    """Its globals are `namespace`, which is how opmatrix tells the library and the provider of a function."""
    error = NotModelled

    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise error(what)

    function = FunctionType(refuse.__code__, namespace, what.rpartition(".")[2], closure=refuse.__closure__)
    function.__qualname__ = function.__name__
    return function


def _module(spec: ModuleSpec, file: str) -> ModuleType:
    module = ModuleType(spec.name)
    vars(module).update(__spec__=spec, __path__=[], __file__=file, __opmatrix_fake__=True)
    return module
