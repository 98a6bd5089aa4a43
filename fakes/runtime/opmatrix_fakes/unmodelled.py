"""What the real packages have and the fakes do not compute. It imports, and one error says so when it is called."""

from collections.abc import Callable
from typing import Any, NoReturn

__opmatrix_fake__ = True

# Kept as well as raised, since the caller may catch anything. The probe reads it.
reached: list["NotModelled"] = []


class NotModelled(NotImplementedError):
    """A limit of opmatrix, and no fault of the calling code."""

    def __init__(self, what: str, advice: str = "Run this call on a GPU.") -> None:
        super().__init__(f"{what} exists on a real host, but opmatrix's fakes do not model it. {advice}")
        self.what = what
        reached.append(self)


def unmodelled(name: str) -> Callable[..., NoReturn]:
    """A function for the dotted `name`."""

    def function(*arguments: Any, **keywords: Any) -> NoReturn:
        raise NotModelled(name)

    function.__name__ = function.__qualname__ = name.rpartition(".")[2]
    return function
