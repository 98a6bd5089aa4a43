"""A stray write changes a guard band, and a stray read finds poison. Pointers stand in for a kernel."""

import ctypes

import ml_dtypes
import numpy as np
import pytest

from opmatrix.checks import memory
from opmatrix.checks.guards import BAND_BYTES, Placed
from opmatrix.checks.model import Suite, fixed
from opmatrix.checks.session import Session
from opmatrix.checks.subject import implementation

FLOATS = [ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16, np.float16, np.float32]
VALUES = np.arange(12).reshape(3, 4)


@pytest.fixture(params=["paddle", pytest.param("torch", marks=pytest.mark.torch)])
def run(request):
    def run(body):
        def compared(trial, case):
            body(trial)
            trial.require(True, "")

        check = fixed("body", compared, None)
        with Session(Suite("toy", [check]), implementation("toy", None, framework=request.param)) as session:
            return session.run(check)

    return run


def at(tensor, element, dtype, count=1):
    size = np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_uint8 * (size * count)).from_address(tensor.data_ptr() + element * size), dtype)


@pytest.mark.parametrize("dtype", [*FLOATS, np.int32, np.int64])
@pytest.mark.parametrize("element", [-1, 12, 0, 11])
def test_a_write_fails_only_outside_the_tensor(run, dtype, element):
    result = run(lambda trial: at(trial.bridge.tensor(VALUES.astype(dtype), name="x"), element, dtype).fill(0))

    assert result.status == ("passed" if 0 <= element < 12 else "failed"), result.detail
    assert result.status == "passed" or f"1 element of the memory around x ({np.dtype(dtype)} [3, 4])" in result.summary


@pytest.mark.parametrize(("element", "status"), [(3, "passed"), (4, "failed"), (6, "passed"), (-2, "failed")])
def test_the_gaps_of_a_view_are_watched(run, element, status):
    def body(trial):
        at(trial.bridge.strided(VALUES.astype(np.float32), (6, 1), start=2), element, np.float32).fill(0)

    assert run(body).status == status


def test_a_tensor_stays_watched_while_it_is_in_use_and_its_breach_outlives_it(run):
    def body(trial):
        tensor = trial.bridge.tensor(VALUES.astype(np.float32))
        trial.call(print)
        at(tensor, 12 + BAND_BYTES // 4 - 1, np.float32).fill(0)
        del tensor
        trial.call(print)

    assert run(body).data["kind"] == "mismatch"


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_read_finds_nan_and_copying_it_over_other_poison_shows(run, dtype):
    def body(trial):
        source, target = (trial.bridge.tensor(VALUES.astype(dtype)) for _ in range(2))
        assert np.isnan(at(source, 12, dtype, 16).astype(float)).all() and np.isnan(at(source, -1, dtype).astype(float))
        at(target, 12, dtype, 16)[:] = at(source, 12, dtype, 16)

    assert "a stray write" in run(body).summary


def test_fused_views_share_memory_and_take_gradients_apart(run):
    def body(trial):
        parts = [Placed(VALUES.astype(np.float32) + start, (8, 1), start) for start in (0, 4)]
        q, k = trial.bridge.together(parts, grad=True)
        assert k.data_ptr() - q.data_ptr() == 16
        dq, dk = trial.bridge.gradients(q * k, [q, k], np.ones((3, 4), np.float32))
        trial.exact("dq", dq, VALUES + 4)
        trial.exact("dk", dk, VALUES)

    assert run(body).status == "passed"


def test_a_guarded_tensor_can_be_viewed_as_bytes(run):
    def body(trial):
        values = VALUES.astype(np.float32)
        trial.exact("bytes", trial.bridge.tensor(values).view(trial.bridge.dtype(np.uint8)), values.view(np.uint8))

    assert run(body).status == "passed"


@pytest.mark.parametrize("dtype", FLOATS)
def test_overwriting_keeps_the_address_and_the_strides(run, dtype):
    def body(trial):
        old, new = (trial.bridge.strided((VALUES + shift).astype(dtype), (1, 5), start=2) for shift in (0, 1))
        place = old.data_ptr(), trial.bridge.strides(old)
        trial.bridge.overwrite(old, new)
        assert (old.data_ptr(), trial.bridge.strides(old)) == place
        trial.exact("values", old, VALUES + 1)

    result = run(body)
    assert result.status == "passed", result.detail


def test_a_case_that_does_not_fit_is_not_run(run, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(f"{3 * 2**29}\n")
    monkeypatch.setattr(memory, "_LIMITS", [tmp_path / "memory.max", tmp_path / "absent"])

    assert run(lambda trial: trial.need_memory(host=2**20)).status == "passed"
    result = run(lambda trial: trial.need_memory(host=2**30, device=2**30))
    assert (result.status, result.summary) == ("not run", "needs 2.0 GiB of memory; 1.5 GiB is free")
