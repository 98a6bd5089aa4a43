"""What has nothing to do with the operators does not get in the way, and the operators still follow the cell."""

import importlib
import importlib.util
import sys
import textwrap

import pytest

import opmatrix
from opmatrix.errors import UsageError
from opmatrix.testing import inject, is_fake, provider_of


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        importlib.invalidate_caches()

    return write


@pytest.mark.opmatrix(cells=["old", "new", "both"])
def test_paddlefleets_python_half_is_stood_in_for(project):
    model = """
        import abc, dataclasses, enum
        import paddlefleet
        from paddlefleet import parallel_state
        from paddlefleet.transformer.config import Config, register

        @dataclasses.dataclass
        class Provider(Config, abc.ABC):
            width: int
            depth: int = 2

        class Derived(Provider):
            rules = {**Provider.rules, "mine": 1}

        class Single(type): pass
        class Lone(Config, metaclass=Single): pass
        class Mixed(Config, Lone): pass

        @register(Provider)
        class Registered: pass
    """
    project({"model.py": model})
    import model

    assert (model.Derived(3).depth, model.Derived.rules, model.Registered.__name__) == (2, {"mine": 1}, "Registered")
    assert not isinstance(model.Derived(3), model.paddlefleet.models.GPTModel)
    assert not hasattr(model.Derived, "anything")
    with pytest.raises(Exception, match=r"get_world_size\(\) was compared at .*would decide the result"):
        assert model.parallel_state.get_world_size() > 1


@pytest.mark.opmatrix(cells="new")
@pytest.mark.parametrize("name", ["ops", "extensions", "_extensions", "deep_ep", "is_deep_ep_available"])
def test_no_stand_in_lies_where_an_operator_is_or_was(name):
    import paddlefleet

    assert not hasattr(paddlefleet, name)
    assert importlib.util.find_spec(f"paddlefleet.{name}") is None


@pytest.mark.opmatrix(cells="neither")
def test_without_paddlefleet_there_is_no_python_half():
    with pytest.raises(ModuleNotFoundError, match="'paddlefleet'"):
        import paddlefleet.parallel_state  # noqa: F401


@pytest.mark.parametrize("top", ["", "src/"])
@pytest.mark.parametrize(("cell", "winner"), [("old", "old"), ("new", "new"), ("neither", None)])
def test_in_paddlefleets_checkout_only_the_operators_come_from_the_cell(project, top, cell, winner):
    files = {"__init__.py": "", "mine.py": "ANSWER = 42", "ops/__init__.py": "raise SystemExit('the real one')"}
    project({f"{top}paddlefleet/{name}": text for name, text in files.items()})
    with inject(cell):
        import paddlefleet.mine

        assert paddlefleet.mine.ANSWER == 42
        assert importlib.util.find_spec("paddlefleet.invented") is None
        assert provider_of(opmatrix.resolve("deep_ep").value) == winner
    assert "paddlefleet" not in sys.modules


@pytest.mark.parametrize(
    ("source", "stood_in"),
    [
        ("import absent.part", True),
        ("importlib.import_module('absent')", True),
        ("try: import absent\nexcept ValueError: pass", True),
        ("try: import absent\nexcept ImportError as error: raise RuntimeError('install it') from error", True),
        ("try: import absent\nexcept ImportError: sys.exit('install it')", True),
        ("try: import absent_too\nexcept ImportError: import absent", True),
        ("try:\n def get():\n  import absent\nexcept ImportError: pass\nget()", True),
        ("try: import absent\nexcept (OSError, ImportError): pass", False),
        ("try: import absent\nexcept: pass", False),
        ("with contextlib.suppress(ModuleNotFoundError): import absent", False),
        ("if importlib.util.find_spec('absent'): import absent", False),
        ("def get():\n import absent\ntry: get()\nexcept Exception: pass", False),
    ],
)
def test_only_an_import_that_would_stop_the_code_gets_an_inferred_stub(project, source, stood_in):
    project({"app.py": f"import contextlib, importlib.util, sys\n{source}"})
    with inject("new", infer_stubs=True):
        import app  # noqa: F401

        assert is_fake(sys.modules.get("absent")) == stood_in
    assert not {"app", "absent"} & set(sys.modules)


@pytest.mark.parametrize("name", ["paddlefleet", "paddlefleet_ops", "deep_ep", "app.mistyped", "paddle.absent"])
def test_a_provider_or_a_part_of_a_package_is_never_inferred(project, name):
    project({"app/__init__.py": f"import {name}"})
    with inject("neither", infer_stubs=True), pytest.raises(ModuleNotFoundError, match=name):
        import app  # noqa: F401


def test_a_named_stub_replaces_an_imported_module_for_the_cell_only():
    import yaml

    with inject("new", stub="yaml"):
        assert is_fake(importlib.import_module("yaml.loader"))
    assert sys.modules["yaml"] is yaml
    assert not is_fake(yaml.loader)
    with pytest.raises(UsageError, match="provides that module"):
        inject("new", stub="paddlefleet.ops")


@pytest.mark.parametrize("options", [{"stub": "absent_tool"}, {"infer_stubs": True}])
def test_a_stand_in_has_a_folder_as_every_package_does(project, options):
    project({"uses.py": "import absent_tool.parts\ncompiler = absent_tool.__path__[0] + '/__init__.py'"})
    with inject("new", **options):
        uses = importlib.import_module("uses")
        assert uses.compiler == uses.absent_tool.__file__
