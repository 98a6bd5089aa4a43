"""Load PaddleFleet's GPU operators from whichever package has them."""

import sys

__version__ = "0.1.0"
__all__ = ["Attempt", "Resolution", "Unavailable", "flash_attention_version", "load", "resolve"]

# Not typing.TYPE_CHECKING: pytest imports this module in every project, and typing is slow to import.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

    from opmatrix.loader import Attempt, Resolution, Unavailable, flash_attention_version, load, resolve
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'opmatrix' has no attribute {name!r}")
        from opmatrix import loader

        # Kept, since no import works at exit, where a __del__ may ask.
        globals().update({each: getattr(loader, each) for each in __all__})
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})


class _OldPaths:
    """Last on sys.meta_path, so that only an import which would fail reads the table of aliases."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if not name.startswith("opmatrix."):
            return None
        from opmatrix.aliases import spec_for

        return spec_for(name)


sys.meta_path.append(_OldPaths)
