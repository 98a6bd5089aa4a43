"""A failed package, and what it requires, against their RECORD."""

import pytest

from opmatrix.doctor import files

FORCE = "pip install --force-reinstall --no-deps"
GEMM = "deep_gemm/__init__.py"
UNEXPLAINED = "RuntimeError: out of cheese"
KERNELS = {"dsl.pth": "dsl/packages", "dsl/packages/kernels/__init__.py": ""}


@pytest.fixture
def helper(site):
    """deep_gemm requires it at one remove."""
    site.install("deep-gemm", "2.5", {GEMM: "import kernels"}, "middle")
    site.distribution("middle", "1", "helper", "deep-gemm")
    return lambda contents: site.install("helper", "1.0", contents)


def test_a_lost_pth_file_is_traced_to_its_distribution(site, doctor, helper):
    """https://github.com/sgl-project/sglang/issues/21182"""
    helper(KERNELS)
    (site.folder / "dsl.pth").unlink()
    result = doctor()["deep_gemm/standalone"]
    assert (result.data["kind"], result.data["next_step"]) == ("incomplete-install", f"{FORCE} helper==1.0")
    assert "dsl.pth of helper 1.0 is missing" in result.detail


def test_a_pth_file_that_python_did_not_read(site, explain):
    site.install("kernels", "1", KERNELS)
    step = explain("ModuleNotFoundError: No module named 'kernels'").next_step
    assert f"Add {site.folder}/dsl/packages to PYTHONPATH" in step


def test_a_library_without_its_files_is_not_just_absent(site, doctor):
    site.install("deep-gemm", "2.5", {GEMM: ""})
    (site.folder / GEMM).unlink()
    assert doctor()["files/deep-gemm"].data["kind"] == "incomplete-install"


@pytest.mark.parametrize(
    ("lost", "error"),
    [
        ("aid/__init__.py", "ModuleNotFoundError: No module named 'aid'"),
        ("aid/_C.cpython-311-x86_64-linux-gnu.so", "ModuleNotFoundError: No module named 'aid._C'"),
        ("aid/jit.py", "ImportError: cannot import name 'jit' from 'aid' (unknown location)"),
        ("aid/lib/libaid.so.3", "OSError: libaid.so.3: cannot open shared object file"),
        ("aid/table.json", "FileNotFoundError: No such file or directory: '{site}/aid/table.json'"),
    ],
)
def test_a_missing_file_that_the_error_names(site, explain, helper, lost, error):
    helper({lost: "x"})
    (site.folder / lost).unlink()
    diagnosis = explain(error.format(site=site.folder), GEMM)
    assert diagnosis.meaning == f"The file {lost} of helper 1.0 is missing."
    assert (diagnosis.kind, diagnosis.next_step) == ("incomplete-install", f"{FORCE} helper==1.0")


@pytest.mark.parametrize("theirs", ["new = 1", "longer = 1"])
@pytest.mark.parametrize(
    ("error", "raised_in"), [("AttributeError: module 'aid' has no attribute 'old'", GEMM), (UNEXPLAINED, "aid.py")]
)
def test_both_owners_of_an_overwritten_file_are_named(site, explain, helper, theirs, error, raised_in):
    helper({"aid.py": "old = 1"})
    site.install("intruder", "2.0", {"aid.py": theirs})
    diagnosis = explain(error, raised_in)
    assert diagnosis.kind == "overwritten-file"
    assert diagnosis.meaning == "The file aid.py of helper 1.0 was overwritten by intruder 2.0."
    assert diagnosis.next_step.endswith(f"Uninstall intruder if you can, then: {FORCE} helper==1.0")


def test_damage_that_the_error_does_not_name_is_only_a_lead(site, explain, helper):
    helper({"lib/libnccl.so.2": "2.27"})
    site.install("intruder", "2.0", {"lib/libnccl.so.2": "2.18"})
    diagnosis = explain("ImportError: a.so: undefined symbol: ncclCommShrink", GEMM)
    assert diagnosis.kind == "cuda-mismatch"
    assert "overwritten by intruder 2.0, which may or may not be the cause" in diagnosis.meaning
    assert f"{FORCE} helper==1.0" in diagnosis.next_step


def test_a_known_cause_outweighs_damage(site, explain, helper):
    helper({"aid.py": "1"})
    site.install("intruder", "2.0", {"aid.py": "2"})
    diagnosis = explain("RuntimeError: No CUDA GPUs are available", "aid.py")
    assert (diagnosis.kind, FORCE in diagnosis.next_step) == ("no-device", False)
    assert "aid.py of helper 1.0 was overwritten" in diagnosis.remarks


def test_an_edited_file_is_not_laid_at_another_owners_door(site, explain, helper):
    helper({"aid.py": "1"})
    site.install("intruder", "2.0", {"aid.py": "2"})
    site.write("aid.py", "3")
    diagnosis = explain(UNEXPLAINED, "aid.py")
    assert diagnosis.kind == "unknown"
    assert "of helper 1.0 was changed" in diagnosis.meaning


@pytest.mark.parametrize(
    "record",
    [
        b"aid/__pycache__/a.cpython-311.pyc,sha256=AAAA,1",
        b"../../../bin/aid,sha256=AAAA,1\nbin/aid,sha256=AAAA,1",
        b"helper-1.0.dist-info/INSTALLER,sha256=AAAA,1",
        b"aid/generated.py,,\naid.py,,",
        b"aid.py,nohash=AAAA,9",
        b"aid.py,shake_128=AAAA,1",
        b"aid.py,sha256=6b86b273ff34fce19d6b804eff5a3f5747ada4eaa22f1d49c01e52ddb7875b4b,1",
        b"not a record\ngone.py,of,sorts\n,,\n\0,sha256=AAAA,1",
        b"\xff\xfe",
        b"",
    ],
)
def test_what_is_no_damage(explain, helper, record):
    helper({"aid.py": "1"}).write_bytes(record)
    diagnosis = explain(UNEXPLAINED, "aid.py")
    assert (diagnosis.kind, diagnosis.remarks) == ("unknown", "")


def test_neither_a_bystander_nor_a_shared_file_nor_a_stripped_test_is_blamed(site, explain, helper):
    helper({"space/__init__.py": "", "aid/tests/test_a.py": ""})
    site.install("bystander", "1", {"space/__init__.py": "", "gone.py": ""})
    for lost in ("gone.py", "aid/tests/test_a.py"):
        (site.folder / lost).unlink()
    diagnosis = explain(UNEXPLAINED, GEMM)
    assert FORCE not in diagnosis.next_step
    assert diagnosis.remarks.splitlines()[1:] == ["  aid/tests/test_a.py of helper 1.0 is missing"]


def test_a_lost_submodule_is_not_taken_for_the_package_of_its_name(site, explain, helper):
    helper({"aid/__init__.py": "", "aid/triton.py": ""})
    (site.folder / "aid/triton.py").unlink()
    assert explain("ModuleNotFoundError: No module named 'triton'", GEMM).next_step == "pip install triton"


def test_a_huge_file_is_not_read_past_the_deadline(site, explain, helper, monkeypatch):
    helper({"aid.so": ""}).write_text(f"aid.so,sha256=AAAA,{2**31}")
    with (site.folder / "aid.so").open("wb") as sparse:
        sparse.truncate(2**31)
    monkeypatch.setattr(files, "SECONDS", 0.05)
    assert "ran out" in explain(f"ImportError: {site.folder}/aid.so: bad").remarks
    (site.folder / "aid.so").unlink()


def test_no_record_is_read_while_nothing_fails(site, doctor, monkeypatch):
    site.fakes("deep-gemm")
    monkeypatch.delattr(files.Files, "__iter__")
    assert doctor()["deep_gemm/standalone"].status == "passed"
