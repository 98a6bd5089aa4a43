"""Clashing requirements, among installed distributions and for a wheel that is not installed yet."""

from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.requirements import Requirement
from packaging.version import Version

from opmatrix import cli
from opmatrix.doctor.packages import Package, by_name, clashes, installed
from staged import Site, wheel

CUTLASS = "nvidia-cutlass-dsl"
CLAUSES = [
    *map("".join, product(["==", "!=", "<", "<=", ">", ">=", "~="], ["1.0", "1.0.1", "1.1", "1.1.1", "2.0"])),
    *map("".join, product(["==", "!="], ["1.*", "1.0.*", "1.1.*"])),
]


def clashes_among(*pins):
    owners = [Package(f"p{n}", Version("1"), None, [Requirement(f"x{pin}")]) for n, pin in enumerate(pins)]
    return clashes(by_name(owners))


@pytest.mark.parametrize("cutlass", [None, "4.4.1", "4.4.2"])
def test_flash_mask_against_flashinfer(site, doctor, cutlass):
    site.distribution("flash_mask", "4.0.0", f"{CUTLASS}==4.4.1")
    site.distribution("flashinfer-python", "0.6.8", "NVIDIA_cutlass.dsl[cu13]>=4.4.2")
    site.distribution("bystander", "1", f"{CUTLASS}>=4")
    if cutlass:
        site.distribution(CUTLASS, cutlass)
    result = doctor()[f"requirements/{CUTLASS}"]
    assert result.data["kind"] == "pin-clash"
    assert f"flash-mask 4.0.0 requires {CUTLASS}==4.4.1; flashinfer-python 0.6.8 requires" in result.summary
    assert "bystander" not in result.summary


@pytest.mark.parametrize(
    ("pins", "clash"),
    [
        (["==4.4.2", ">=4.4.2"], False),
        ([">=4.4.1,<=4.4.2", ">=4.4.2"], False),
        ([">4.4.1", "<4.4.2"], False),
        (["~=4.4", "!=4.4.*"], False),
        ([">=4.6.2a0", "<4.7"], False),
        ([">4.6a1", "<4.6a3"], False),
        (["==4.0", "==4.0+g1234"], False),
        (["==4.5.2", ">=4.6.2a0"], True),
        (["~=4.4.0", ">=4.5"], True),
        ([">=1", "<=1", "!=1"], True),
    ],
)
def test_pins_clash_only_if_no_version_meets_them(pins, clash):
    assert bool(clashes_among(*pins)) is clash


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(CLAUSES), min_size=2, max_size=3))
def test_the_search_agrees_with_trying_every_version(pins):
    every = (".".join(map(str, parts)) for parts in product(range(4), range(3), range(3), range(2)))
    allowed = Requirement("x" + ",".join(pins)).specifier
    assert bool(clashes_among(*pins)) is not any(map(allowed.contains, every))


def test_only_the_markers_and_extras_in_force_count(tmp_path):
    site = Site(tmp_path)
    site.distribution("a", "1", "x==1", "x==2; python_version < '3'", "x==3; extra == 'cu13'")
    assert clashes(by_name(installed([str(tmp_path)]))) == []
    site.distribution("b", "1", "a[cu13]")
    (clash,) = clashes(by_name(installed([str(tmp_path)])))
    assert clash.summary == "no version meets every pin: a 1 requires x==1; a 1 requires x==3"


def test_a_version_that_another_would_mend(site, doctor):
    site.distribution("flash_mask", "4.0.0", f"{CUTLASS}>=4.4.1,<=4.4.2")
    site.distribution(CUTLASS, "4.5.0")
    result = doctor()[f"requirements/{CUTLASS}"]
    assert result.data["kind"] == "dependency-too-new"
    assert result.data["next_step"] == f"pip install '{CUTLASS}<=4.4.2,>=4.4.1'"


@pytest.fixture
def ask(site, capsys):
    def ask(*wheels):
        status = cli.main(["doctor", "--wheel", *map(str, wheels)])
        return status, "".join(capsys.readouterr())

    return ask


def test_a_wheel_that_would_clash(site, ask, tmp_path):
    site.distribution("flashinfer-python", "0.6.8", f"{CUTLASS}>=4.4.2")
    status, output = ask(wheel(tmp_path, "paddlefleet-ops", "0.3.0", [f"{CUTLASS}==4.4.1"]))
    assert status == 1
    assert f"paddlefleet-ops 0.3.0 requires {CUTLASS}==4.4.1" in output


def test_a_wheel_replaces_the_package_that_clashes_today(site, ask, tmp_path):
    site.distribution("flashinfer-python", "0.6.8", f"{CUTLASS}>=4.4.2")
    site.distribution("flash_mask", "4.0.0", f"{CUTLASS}==4.4.1")
    site.distribution(CUTLASS, "4.4.1")
    site.distribution("unrelated", "1", "numpy<1")
    status, output = ask(wheel(tmp_path, "flash_mask", "4.0.1", [f"{CUTLASS}==4.5.2"], ["flash_mask/__init__.py"]))
    assert status == 0
    assert f"Installing replaces {CUTLASS} 4.4.1" in output


def test_a_wheel_that_an_installed_package_excludes(site, ask, tmp_path):
    site.distribution("engine", "1", "paddlefleet<0.3")
    status, output = ask(wheel(tmp_path, "paddlefleet", "0.3.0"))
    assert status == 1
    assert "paddlefleet 0.3.0 is too new: engine 1 requires paddlefleet<0.3" in output


def test_the_version_that_a_wheel_should_not_replace_is_kept(site, ask, tmp_path):
    site.distribution("engine", "1", "paddlefleet<0.3")
    site.distribution("paddlefleet", "0.2.0")
    assert "Next step: Keep paddlefleet 0.2.0" in ask(wheel(tmp_path, "paddlefleet", "0.3.0"))[1]


def test_a_wheels_layout_comes_from_its_files(ask, tmp_path):
    files = ["paddlefleet/__init__.py", "paddlefleet/ops/__init__.py", "paddlefleet/ops/deep_ep/__init__.py"]
    assert "old API at paddlefleet.ops (deep_ep)" in ask(wheel(tmp_path, "paddlefleet", "0.3.0.dev9", files=files))[1]


@pytest.mark.parametrize(
    ("name", "fields", "words"),
    [
        ("flash_mask", {"tag": "cp27-cp27m-win32"}, "is built for cp27-cp27m-win32"),
        ("flash_mask", {"Requires_Python": "<3"}, "requires Python <3"),
        ("flash_mask", {"requires": ["a b c"]}, "invalid requirement"),
        ("paddlepaddle-gpu", {}, "would be installed over paddlepaddle"),
    ],
)
def test_a_wheel_that_does_not_fit(ask, tmp_path, name, fields, words):
    status, output = ask(wheel(tmp_path, name, "4.0", **fields))
    assert status == 1
    assert words in output


def test_files_that_are_no_wheels_are_a_wrong_call(ask, tmp_path):
    whole = wheel(tmp_path, "a", "1")
    (tmp_path / "b-1-py3-none-any.whl").write_bytes(whole.read_bytes()[:100])
    (tmp_path / "renamed.whl").write_bytes(whole.read_bytes())
    calls = {
        "cut short": [tmp_path / "b-1-py3-none-any.whl"],
        "original name": [tmp_path / "renamed.whl"],
        "Cannot read": [tmp_path / "absent.whl"],
        "the same package": [whole, wheel(tmp_path, "a", "2")],
    }
    for words, files in calls.items():
        status, output = ask(*files)
        assert (status, words in output) == (2, True), output
