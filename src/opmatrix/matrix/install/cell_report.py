"""Inside an installed cell: a pytest plugin that tells the matrix what ran and who won."""

from __future__ import annotations

import gc
import json
from collections import Counter
from collections.abc import Generator
from pathlib import Path

import pytest

import opmatrix
from opmatrix.loader.catalog import OPERATORS
from opmatrix.matrix.cells import DEFAULT_HOST
from opmatrix.matrix.inject.injection import installed
from opmatrix.matrix.tally import Tally


class CellReport(Tally):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        # Paddle's import makes a great many objects, which all stay; the collector need never look at them.
        gc.disable()
        try:
            return (yield)
        finally:
            gc.freeze()
            gc.enable()

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        with installed(DEFAULT_HOST):
            winners = {operator: opmatrix.resolve(operator).provider for operator in OPERATORS}
            version = opmatrix.flash_attention_version()
        tests = self.outcomes + Counter(unfinished=self.unfinished(session))
        self._path.write_text(json.dumps({"tests": tests, "winners": winners, "attention_version": version}))
