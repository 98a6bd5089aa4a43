"""Nothing is left behind: in any order, nested, and after an exception."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import logging
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from types import ModuleType
from unittest import mock

import paddle
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule
from paddle.compat import proxy

import opmatrix
from opmatrix.errors import UsageError
from opmatrix.loader import resolver
from opmatrix.loader.catalog import LOADABLE
from opmatrix.matrix.cells import CELLS, HOSTS
from opmatrix.matrix.faults import FAULTS
from opmatrix.matrix.inject import simulation
from opmatrix.testing import inject, installed, is_fake, provider_of

WATCHED = ("paddlefleet", "deep_", "flash_mask", "opmatrix_fakes", "torch", "paddle.distributed.communication.deep_ep")


def snapshot():
    finder = proxy.TORCH_PROXY_FINDER
    owners = (paddle, paddle.compat, paddle.cuda, paddle.device, paddle.version, paddle.distributed.communication)
    return {
        "modules": {name: id(module) for name, module in sys.modules.items() if name.startswith(WATCHED)},
        "attributes": [{name: id(value) for name, value in vars(owner).items()} for owner in owners],
        "meta_path": list(map(id, sys.meta_path)),
        "path": list(sys.path),
        "proxy": (set(finder._local_enabled_scope), finder._globally_enabled, dict(proxy.TORCH_MODULES_CACHE)),
        "environment": dict(os.environ),
        "handlers": (list(logging.root.handlers), list(logging.getLogger("myapp").handlers)),
        "cache": (id(resolver._cache), list(resolver._cache.resolutions)),
    }


class Cells(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.entered = []

    @precondition(lambda self: len(self.entered) < 3)
    @rule(
        cell=st.sampled_from(list(CELLS)),
        host=st.sampled_from(list(HOSTS)),
        fault=st.none() | st.sampled_from([name for name in FAULTS if name not in ("ctrl-c", "abort", "hang")]),
    )
    def enter(self, cell, host, fault):
        before, manager = snapshot(), inject(cell, host, fault)
        self.entered.append((manager, manager.__enter__(), before))

    @precondition(lambda self: self.entered)
    @rule(operator=st.sampled_from(LOADABLE))
    def load(self, operator):
        assert provider_of(opmatrix.resolve(operator).value) == self.entered[-1][1].expected(operator)

    @precondition(lambda self: self.entered)
    @rule(act=st.sampled_from(["environment", "handlers", "proxy", "builtin", "path"]))
    def misbehave(self, act):
        if act == "environment":
            os.environ["NVSHMEM_LEFT_BEHIND"] = str(len(self.entered))
            os.environ.pop("HOME", None)
        elif act == "handlers":
            logging.root.handlers.clear()
            logging.getLogger("myapp").addHandler(logging.NullHandler())
        elif act == "proxy":
            proxy.enable_torch_proxy(silent=True)
            importlib.import_module("torch")
        elif act == "builtin":
            opmatrix.resolve("deep_ep", "paddle")
        else:
            sys.path.append("/left/behind")

    @precondition(lambda self: self.entered)
    @rule(error=st.sampled_from([None, RuntimeError(), KeyboardInterrupt()]))
    def leave(self, error):
        manager, _, before = self.entered.pop()
        assert not manager.__exit__(error and type(error), error, None)
        assert snapshot() == before

    def teardown(self):
        while self.entered:
            self.leave(None)


TestCells = Cells.TestCase
TestCells.settings = settings(max_examples=40, stateful_step_count=14, derandomize=True, deadline=None, database=None)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes modules where they can be imported, and forgets them afterwards."""

    def write(files, folder=tmp_path):
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        monkeypatch.syspath_prepend(folder)

    yield write
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(vars(module).get("__file__") if module else ""):
            del sys.modules[name]


def test_a_real_paddlefleet_is_hidden_and_then_put_back(project, monkeypatch):
    blocker = "import sys\nclass Blocker:\n def find_spec(self, name, *a):\n  assert 'deep_ep' not in name\n"
    project(
        {
            "paddlefleet_ops/__init__.py": blocker + "sys.meta_path.insert(0, Blocker())",
            "deep_gemm.py": "",
            "paddlefleet_ops-9.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: paddlefleet-ops\nVersion: 9.0\n",
        }
    )
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    real = importlib.import_module("paddlefleet_ops")
    before = snapshot()
    with inject("old"):
        assert importlib.util.find_spec("paddlefleet_ops") is None
        assert importlib.util.find_spec("deep_gemm") is None
        with pytest.raises(importlib.metadata.PackageNotFoundError):
            importlib.metadata.version("paddlefleet-ops")
        assert opmatrix.resolve("deep_ep").provider == "old"
    with inject("new"):
        assert is_fake(importlib.import_module("paddlefleet_ops"))
    assert snapshot() == before
    assert sys.modules["paddlefleet_ops"] is real
    assert importlib.metadata.version("paddlefleet-ops") == "9.0"


def test_reload_takes_prefixes_and_restores_the_parents_attributes(project):
    project(
        {
            "myapp/__init__.py": "",
            "myapp/gpu/__init__.py": "",
            "myapp/gpu/sm.py": "import paddle\nCUDA = paddle.is_compiled_with_cuda()",
            "myapp/gpu/moe.py": "import opmatrix\nfrom .sm import CUDA\nep = opmatrix.resolve('deep_ep').provider",
        }
    )
    original = importlib.import_module("myapp.gpu.moe")
    for cell in ("old", "new"):
        with inject(cell, reload="myapp.gpu"):
            from myapp import gpu
            from myapp.gpu import moe

            assert (moe.ep, moe.CUDA, gpu.moe) == (cell, True, moe)
    assert sys.modules["myapp"].gpu.moe is original is sys.modules["myapp.gpu.moe"]


def test_modules_first_imported_in_a_cell_go_with_it_unless_they_are_innocent_libraries(project, tmp_path):
    project({"own_code.py": "answer = None"})
    finder = "import sys\nclass F:\n def find_spec(self, *a): pass\nsys.meta_path.append(F())"
    project({"holder.py": "from paddlefleet_ops import deep_ep", "innocent.py": finder}, tmp_path / "site-packages")
    with inject("new"):
        for name in ("own_code", "holder", "innocent"):
            importlib.import_module(name)
    assert type(sys.meta_path.pop()).__module__ == "innocent"
    assert {"own_code", "holder", "innocent"} & set(sys.modules) == {"innocent"}


def test_a_native_module_is_never_evicted_and_its_fresh_package_has_it(project, tmp_path):
    project({"fastapp/__init__.py": ""})
    original = importlib.import_module("fastapp")
    native = original.kernels = sys.modules["fastapp.kernels"] = ModuleType("fastapp.kernels")
    native.__file__ = str(tmp_path / "fastapp" / f"kernels{EXTENSION_SUFFIXES[0]}")
    with inject("new", reload=["fastapp"]):
        import fastapp.kernels

        assert fastapp is not original
        assert fastapp.kernels is native
    assert sys.modules["fastapp.kernels"] is native


@pytest.mark.parametrize("imported_inside", [False, True])
def test_a_real_torch_that_the_proxy_parked_comes_back(project, imported_inside):
    project({"torch/__init__.py": ""})
    torch = None if imported_inside else importlib.import_module("torch")
    with inject("new"):
        torch = torch or importlib.import_module("torch")
        opmatrix.load("deep_ep")
        assert sys.modules.get("torch") is not torch or proxy.TORCH_MODULES_CACHE["torch"] is torch
    assert sys.modules["torch"] is torch
    assert "torch" not in proxy.TORCH_MODULES_CACHE


def test_an_order_set_for_the_real_machine_does_not_reach_into_the_cell(monkeypatch):
    monkeypatch.setenv("OPMATRIX_DEEP_EP", "new")
    with inject("both") as scenario:
        assert opmatrix.resolve("deep_ep").provider == scenario.expected("deep_ep") == "old"
    assert os.environ["OPMATRIX_DEEP_EP"] == "new"


@pytest.mark.parametrize(
    ("manager", "message"),
    [
        (lambda: inject("old+flashmask"), r"Did you mean 'old\+flash_mask'"),
        (lambda: inject("old", host="h100"), "cpu, sm80, sm90"),
        (lambda: inject("old", fault="nonvcc"), "Did you mean 'no-nvcc'"),
        (lambda: inject("old", reload=[os]), "dotted package names"),
        (lambda: inject("old", reload="paddle.nn"), "cannot be imported twice"),
        (lambda: installed(), "No fakes are installed"),
        (lambda: installed(fault="early-old-api"), "changes what is installed"),
    ],
)
def test_a_wrong_call_says_what_to_do_and_changes_nothing(manager, message):
    before = snapshot()
    with pytest.raises(UsageError, match=message), contextlib.ExitStack() as stack:
        stack.enter_context(manager())
    assert snapshot() == before


def test_without_paddle_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle.compat.proxy", None)
    with pytest.raises(UsageError, match='"cpu" extra'), inject("old"):
        pass


@pytest.mark.parametrize(
    "name", ["paddle.enable_compat", "paddle.is_compiled_with_cuda", "paddle.device.is_compiled_with_cuda"]
)
def test_a_mock_around_the_first_cell_does_not_outlast_it(name, monkeypatch):
    monkeypatch.setattr(simulation, "_table", {})
    with mock.patch(name), inject("neither"):
        pass
    with inject("new"):
        assert paddle.device.is_compiled_with_cuda() is True
        assert opmatrix.resolve("deep_ep").provider == "new"
    assert not simulation._table_saw_a_mock


def test_inject_decorates_a_function_and_refuses_a_class():
    winner = inject("old")(lambda: opmatrix.resolve("deep_ep").provider)
    assert [winner(), winner()] == ["old", "old"]
    with pytest.raises(UsageError, match="cannot decorate a class"):
        inject("old")(type("TestIt", (), {}))


def test_inject_refuses_a_function_whose_body_would_run_outside_the_cell():
    async def coroutine():
        pass

    def generator():
        yield

    for function in (coroutine, generator):
        with pytest.raises(UsageError, match=f"{function.__name__} would run after the cell was left"):
            inject("old")(function)


def test_leaving_does_not_wake_a_lazy_module(project):
    project({"sleeper.py": "raise RuntimeError('woken')"})
    before = snapshot()
    with inject("new"):
        spec = importlib.util.find_spec("sleeper")
        spec.loader = importlib.util.LazyLoader(spec.loader)
        spec.loader.exec_module(sys.modules.setdefault("sleeper", importlib.util.module_from_spec(spec)))
    assert "sleeper" not in sys.modules
    assert snapshot() == before


def test_what_a_test_puts_into_sys_modules_by_hand_is_undone():
    logging_module = sys.modules["logging"]
    with inject("new"):
        sys.modules.update({"cutlass": ModuleType("cutlass"), "cutlass.cute": ModuleType("cute")})
        sys.modules.update({"triton": mock.MagicMock(), "blocked": None, "logging": None})
    assert not {"cutlass", "cutlass.cute", "triton", "blocked"} & set(sys.modules)
    assert sys.modules["logging"] is logging_module


def test_a_nested_cell_does_not_see_what_the_outer_one_imported(project):
    project({"own_moe.py": "import opmatrix\nwinner = opmatrix.resolve('deep_ep').provider"})
    with inject("new"):
        outer = importlib.import_module("own_moe")
        with inject("old"):
            assert importlib.import_module("own_moe").winner == "old"
        assert importlib.import_module("own_moe") is outer


def test_the_proxys_test_of_a_name_gives_the_same_answers_in_a_cell_and_is_put_back():
    proxy = sys.modules["paddle.compat.proxy"]
    paddles, names = proxy._is_torch_module, ["torch", "torch.nn", "torchvision", "my.torch", ""]
    with inject("new"):
        assert proxy._is_torch_module is not paddles
        assert list(map(proxy._is_torch_module, names * 2)) == list(map(paddles, names * 2))
    assert proxy._is_torch_module is paddles
