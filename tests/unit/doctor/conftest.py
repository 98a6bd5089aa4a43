import pytest

from opmatrix.child import process
from opmatrix.doctor.examination import examine
from opmatrix.matrix.inject.injection import prepare
from staged import Site


@pytest.fixture
def site(tmp_path, monkeypatch):
    """An empty folder at the head of sys.path."""
    site = Site(tmp_path / "site")
    monkeypatch.syspath_prepend(site.folder)
    return site


@pytest.fixture(scope="session")
def paddle_imported():
    prepare([])


@pytest.fixture
def doctor(site, paddle_imported):
    """Examines the staged site on a simulated host, and returns the results by name. Forks spare Paddle's import."""
    site.fakes("runtime")

    def doctor(*modules, host="sm100", timeout=60):
        record = examine(timeout, [names.split(",") for names in modules], host, process.fork)
        return {result.name: result for result in record.results}

    return doctor
