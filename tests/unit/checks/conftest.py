from functools import partial
from unittest import mock

import pytest

import toy
from opmatrix.checks.suites import SUITES
from toy.running import run_on_host


@pytest.fixture
def toy_suites():
    with mock.patch.dict(SUITES):
        toy.register(SUITES)
        yield


@pytest.fixture
def on_host(tmp_path):
    return partial(run_on_host, tmp_path / "record.json")
