"""The scan follows an operator through ordinary code, and stops where the code holds something else."""

import pytest

from opmatrix.cli import main

DEAD = "paddlefleet_ops.deep_gemm.gone"
FOUND = {
    "chain": "import paddlefleet_ops\npaddlefleet_ops.deep_gemm.gone()  # here",
    "alias": "import paddlefleet_ops.deep_gemm as dg\ndg.gone()  # here",
    "member": "from paddlefleet_ops.deep_gemm import (\n    fp8_gemm_nt,\n    gone,  # here\n)",
    "star": "from paddlefleet_ops.deep_gemm import *\nprint(len(fp8_gemm_nt))\ngone()  # here",
    "long after loading": """
        import paddlefleet_ops
        gemm = paddlefleet_ops.deep_gemm if paddlefleet_ops.is_deep_gemm_available() else None
        def product(a, b, out):
            gemm.gone(a, b, out)  # here
    """,
    "import_module": "import importlib\nimportlib.import_module('paddlefleet_ops.deep_gemm').gone  # here",
    "relative": "from importlib import import_module as i\ni('.deep_gemm', 'paddlefleet_ops').gone  # here",
    "f-string": "import importlib\nR = 'paddlefleet_ops'\nimportlib.import_module(f'{R}.deep_gemm').gone  # here",
    "sum": "import importlib\nR = 'paddlefleet_ops'\nimportlib.import_module(R + '.deep_gemm').gone  # here",
    "format": "import importlib\nimportlib.import_module('{}.deep_gemm'.format('paddlefleet_ops')).gone  # here",
    "percent": "import importlib\nimportlib.import_module('paddlefleet_ops.%s' % 'deep_gemm').gone  # here",
    "join": "import importlib\nimportlib.import_module('.'.join(['paddlefleet_ops', 'deep_gemm'])).gone  # here",
    "__import__": "__import__('paddlefleet_ops.deep_gemm').deep_gemm.gone  # here",
    "fromlist": "__import__('paddlefleet_ops.deep_gemm', fromlist=['x']).gone  # here",
    "resolve_name": "import pkgutil\npkgutil.resolve_name('paddlefleet_ops.deep_gemm:gone')  # here",
    "sys.modules": "import sys\nsys.modules['paddlefleet_ops.deep_gemm'].gone  # here",
    "try_import": "from utils import try_import\ntry_import(['paddlefleet_ops'], name='deep_gemm').gone  # here",
    "getattr": "from paddlefleet_ops import deep_gemm\ngetattr(deep_gemm, 'gone')()  # here",
    "each of a list": "from paddlefleet_ops import deep_gemm as g\n[getattr(g, n) for n in ('align', 'gone')]  # here",
    "a loop": "from paddlefleet_ops import deep_gemm as g\nfor n in 'align', 'gone':\n    getattr(g, n)  # here",
    "unpacked": "import paddlefleet_ops as p\na, b = p.deep_ep, p.deep_gemm\na.Buffer\nb.gone  # here",
    "dict": "import paddlefleet_ops as p\nd={1:p.deep_ep}\nd['b']=p.deep_gemm\nd[1].Buffer\nd.get('b').gone  # here",
    "a default in the environment": """
        import os, importlib as i
        i.import_module(os.environ.get('X', 'paddlefleet_ops')).deep_gemm.gone  # here
    """,
    "a table": """
        import importlib as i
        for _, v in {'a': 'paddlefleet_ops'}.items():
          i.import_module(v).deep_gemm.gone  # here
    """,
    "two lists": """
        import importlib as i
        for v in ['paddlefleet_ops'] + more:
          i.import_module(v).deep_gemm.gone  # here
    """,
    "a lazy module": """
        from utils import LazyLoader
        LazyLoader('g', globals(), 'paddlefleet_ops.deep_gemm').gone  # here
    """,
    "cast": "from paddlefleet_ops import deep_gemm\nimport typing\ntyping.cast(object, deep_gemm).gone  # here",
    "namespace": "import paddlefleet_ops as p, types\ntypes.SimpleNamespace(g=p.deep_gemm).g.gone  # here",
    "globals()": "import paddlefleet_ops as p\nglobals()['g'] = p.deep_gemm\ndef f(): g.gone  # here",
    "a field": "import paddlefleet_ops as p\nclass K:\n    a: int\n    g: object\nK(1, p.deep_gemm).g.gone  # here",
    "an unrelated name in the handler": """
        from paddlefleet_ops import deep_gemm
        try:
            deep_gemm.gone()  # here
        except Exception:
            print(deep_gemm.get_num_sms())
    """,
    "a stand-in of another package": """
        try:
            from paddlefleet_ops import deep_gemm
        except ImportError:
            from paddle.incubate.fp8 import deep_gemm
        deep_gemm.gone()  # here
    """,
    "given to a base class": """
        import paddlefleet_ops
        class Base:
            def __init__(self, library):
                self.library = library
            def forward(self):
                return self.library.gone()  # here
        class Layer(Base):
            def __init__(self):
                super().__init__(paddlefleet_ops.deep_gemm)
    """,
    "partial": "import paddlefleet_ops as p, functools\ndef f(g): g.gone  # here\nfunctools.partial(f, p.deep_gemm)",
    "a cache": """
        import importlib
        _cache = {}
        def get(name):
            if name not in _cache:
                _cache[name] = importlib.import_module("paddlefleet_ops." + name)
            return _cache[name]
        def use():
            get("deep_gemm").gone  # here
    """,
    "called before it is loaded": """
        gemm = None
        def use():
            gemm and gemm.gone  # here
        use()
        from paddlefleet_ops import deep_gemm as gemm
    """,
    "walrus": "import paddlefleet_ops as p\nif (g := p.deep_gemm) and g.gone:  # here\n    pass",
    "lambda": "from paddlefleet_ops import deep_gemm\nrun = lambda: deep_gemm.gone()  # here",
    "loader function": """
        def use():
            load().gone()  # here
        def load():
            from paddlefleet_ops import deep_gemm
            return deep_gemm
    """,
    "global": """
        _gemm = None
        def use():
            _gemm.gone()  # here
        def load():
            global _gemm
            if _gemm is None:
                from paddlefleet_ops import deep_gemm as _gemm
    """,
    "argument": """
        import paddlefleet_ops
        def use(x, *, library):
            library.gone()  # here
        async def main():
            use(1, library=paddlefleet_ops.deep_gemm)
    """,
    "helper that imports by name": """
        import importlib
        def get(name):
            return importlib.import_module(f"paddlefleet_ops.{name}")
        get("deep_ep").Buffer
        get("deep_gemm").gone  # here
    """,
    "attribute of a base class": """
        class Base:
            def __init__(self):
                import paddlefleet_ops
                self.gemm = paddlefleet_ops.deep_gemm
        class Layer(Base):
            def forward(self):
                return self.gemm.gone()  # here
    """,
    "property": """
        class Kernels:
            @property
            def gemm(self):
                from paddlefleet_ops import deep_gemm
                return deep_gemm
        def use():
            Kernels().gemm.gone()  # here
    """,
    "closure": """
        def make():
            from paddlefleet_ops import deep_gemm as g
            def run(mode):
                while mode:
                    match mode:
                        case 1:
                            with open(mode) as file:
                                g.gone(file)  # here
            return run
    """,
    "a fallback that is no operator": """
        try:
            from paddlefleet_ops.deep_gemm import gone  # here
        except ImportError:
            gone = None
    """,
}


@pytest.mark.parametrize("text", FOUND.values(), ids=FOUND)
def test_a_dead_name_is_found_on_its_line(scan, text):
    line = next(number for number, line in enumerate(text.lstrip("\n").splitlines(), 1) if "# here" in line)
    result = scan(text)
    assert (result.status, result.fatal) == (1, [(line, DEAD)])
    assert f"project/app.py:{line}: no-such-name" in result.text


NOT_FOUND = {
    "a parameter": "def use(deep_gemm):\n    deep_gemm.gone()",
    "a local": "def use():\n    deep_gemm = other()\n    deep_gemm.gone()",
    "rebound": "deep_gemm = other()\ndeep_gemm.gone()",
    "a lambda's parameter": "use = lambda deep_gemm: deep_gemm.gone()",
    "a comprehension's": "[deep_gemm.gone for deep_gemm in others]",
    "a list of them": "libraries = [deep_gemm]\nlibraries.append(1)",
    "a result": "deep_gemm.fp8_gemm_nt(a).gone",
    "another object's member": "config.deep_gemm.gone",
    "text": "print('paddlefleet_ops.deep_gemm.gone')  # deep_gemm.gone",
    "what the project adds": "deep_gemm.gone = 1\nprint(deep_gemm.gone)",
    "what every module has": "deep_gemm.__file__.split(), deep_gemm.__version__.split()",
    "the Python half": "import paddlefleet\npaddlefleet.transformer.gone",
    "FastDeploy's own copy": "from fastdeploy.ops.gpu import deep_gemm\ndeep_gemm.gone",
    "a name from another star": "from paddlefleet_ops.deep_ep import *\nfrom math import *\nsqrt(2)",
    "a newer name first": "(getattr(deep_gemm, 'fp8_gemm_nt', None) or deep_gemm.gone)()",
    "an older name first": "run = deep_gemm.gemm_nt if hasattr(deep_gemm, 'gemm_nt') else deep_gemm.fp8_gemm_nt",
    "setattr": "setattr(deep_gemm, 'gone', 1)\ndeep_gemm.gone",
    "a capture": "match 1:\n    case [deep_gemm] if deep_gemm.gone:\n        pass",
    "another item": "def load(): return deep_gemm, 'fleet'\nload()[1].upper()",
    "a default that is there": "getattr(deep_gemm, 'gemm_fp8_fp8_bf16_nt', deep_gemm.fp8_gemm_nt)",
    "recursion": "def a(x):\n    return b(deep_gemm)\ndef b(x):\n    return a(x.fp8_gemm_nt and x)",
}


@pytest.mark.parametrize("text", NOT_FOUND.values(), ids=NOT_FOUND)
def test_correct_code_passes(scan, text):
    result = scan(f"from paddlefleet_ops import deep_gemm\n{text}")
    assert (result.status, result.findings) == (0, [])


@pytest.mark.parametrize(
    "user",
    [
        "from app.kernels.load import gemm\ngemm.gone()",
        "from .kernels import gemm as g\ng.gone()",
        "import app.kernels.load\napp.kernels.load.gemm.gone()",
        "from . import kernels\ndef f(): kernels.get().gone()",
        "def f():\n    from .kernels.load import get; get().gone()",
        "from .kernels.load import *\ngemm.gone()",
        "import app\napp.kernels.load.gemm.gone()",
    ],
)
def test_an_operator_is_followed_into_files_that_never_spell_it(scan, user):
    files = {
        "src/app/__init__.py": "",
        "src/app/names.py": "ROOT = 'paddlefleet_ops'",
        "src/app/tools.py": "import importlib\ndef need(name):\n    return importlib.import_module(name)",
        "src/app/kernels/__init__.py": "from .load import *",
        "src/app/kernels/load.py": "from ..names import ROOT\nfrom ..tools import need\n"
        "gemm = need(ROOT + '.deep_' + 'gemm')\ndef get():\n    return gemm",
        "src/app/user.py": user,
    }
    result = scan(files)
    assert [(each["file"], each["line"], each["name"]) for each in result.findings] == [
        ("project/src/app/user.py", 2, DEAD)
    ]


def test_a_star_import_counts_for_a_function_that_ran_before_it(scan):
    files = {
        "app/__init__.py": "",
        "app/load.py": "from paddlefleet_ops import deep_gemm as gemm",
        "app/user.py": "def use(ready):\n    ready and gemm.gone\nuse(False)\nfrom .load import *",
    }
    assert scan(files).fatal == [(2, DEAD)]


@pytest.mark.parametrize(
    ("caller", "callee"),
    [
        ("k.run(deep_gemm)", "def run(m):\n    m.gone()"),
        ("k.L(deep_gemm)", "class L:\n    def f(self): self.m.gone()\n    def __init__(self, m): self.m = m"),
        ("class S(k.L):\n    def __init__(self): self.m = deep_gemm", "class L:\n    def f(self): self.m.gone()"),
    ],
)
def test_an_operator_is_followed_into_a_file_that_is_handed_one(scan, caller, callee):
    result = scan({"m.py": f"import k\nfrom paddlefleet_ops import deep_gemm\n{caller}", "k.py": callee})
    assert [(each["file"], each["line"], each["name"]) for each in result.findings] == [("project/k.py", 2, DEAD)]


def test_one_file_is_scanned_with_what_its_package_passes_on(write, capsys):
    loader, user = "from paddlefleet_ops import deep_gemm as g\ng.lost", "from app.load import g\ng.gone"
    write({"app/__init__.py": "", "app/load.py": loader, "app/layers/__init__.py": "", "app/layers/use.py": user})
    assert main(["scan", "app/layers/use.py"]) == 1
    output = capsys.readouterr().out
    assert ("app/layers/use.py:2: no-such-name" in output, "lost" in output) == (True, False)


@pytest.mark.parametrize(
    "other", ["deep_gemm.gone = 1", "deep_gemm.gone if hasattr(deep_gemm, 'gone') else deep_gemm.gon"]
)
def test_what_another_file_does_excuses_nothing(scan, other):
    start = "from paddlefleet_ops import deep_gemm\n"
    result = scan({"a.py": start + other, "layers/deep_gemm/__init__.py": f"{start}getattr(deep_gemm, 'gone', None)"})
    assert "layers/deep_gemm/__init__.py:2: no-such-name" in result.text


def test_a_name_that_may_be_the_projects_own_copys_is_a_warning(scan):
    result = scan("""
        if BLACKWELL:
            from paddlefleet_ops import deep_gemm
        else:
            from fastdeploy.ops.gpu import deep_gemm
        deep_gemm.fp8_gemm_nt() if BLACKWELL else deep_gemm.gemm_fp8_fp8_bf16_nt()
    """)
    assert (result.status, [finding["is_fatal"] for finding in result.findings]) == (0, [False])


def test_a_module_of_the_project_is_not_the_library_of_its_name(scan):
    files = {"deep_ep.py": "mine = 1", "app.py": "import deep_ep, paddlefleet_ops\ndeep_ep.mine"}
    assert list(scan(files).names) == ["paddlefleet_ops"]


def test_in_paddlefleets_own_checkout_a_relative_import_reaches_the_old_root(scan):
    files = {
        "src/paddlefleet/__init__.py": "",
        "src/paddlefleet/ops/__init__.py": "import deep_gemm",
        "src/paddlefleet/moe.py": "from .ops import deep_gemm\ndeep_gemm.gone()",
    }
    assert scan(files).fatal == [(2, "paddlefleet.ops.deep_gemm.gone")]


def test_a_buffers_methods_are_names_too(scan):
    result = scan("""
        from paddlefleet_ops import deep_ep
        def send(buffer: deep_ep.Buffer):
            buffer.low_latency_dispatch_two_stage()
        deep_ep.Buffer(None).dispatch()
    """)
    assert result.fatal == [(3, "paddlefleet_ops.deep_ep.Buffer.low_latency_dispatch_two_stage")]
    assert result.names["paddlefleet_ops.deep_ep.Buffer.dispatch"]["releases"]["new"] == "there"


@pytest.mark.parametrize("call", ["load('deep_gemm')", "resolve('deep_gemm').value"])
def test_what_our_loader_gives_is_judged_under_every_root(scan, call):
    result = scan(f"import opmatrix\ngemm = opmatrix.{call}\ngemm.fp8_gemm_nt\ngemm.gone")
    assert [line for line, _ in result.fatal] == [4]
    assert [set(data["releases"].values()) for data in result.names.values()] == [{"there"}, {"missing"}]


def test_a_missing_import_is_one_finding_and_its_uses_are_listed(scan):
    result = scan("from paddlefleet.extensions import ops\nops.tokens_zip_prob()")
    assert result.fatal == [(1, "paddlefleet.extensions.ops")]
    assert "project/app.py:2: paddlefleet.extensions.ops.tokens_zip_prob" in result.text


def test_code_that_is_nested_too_deeply_is_not_a_pass(scan):
    result = scan("import paddlefleet_ops\nx = " + "+".join(["1"] * 1500))
    assert result.status == 1
    assert "project/app.py:1: not-read" in result.text
