import pytest

from opmatrix.child import process
from opmatrix.doctor.damage import with_damage
from opmatrix.doctor.diagnosis import diagnose
from opmatrix.doctor.evidence import Failure, Link
from opmatrix.doctor.examination import examine
from opmatrix.doctor.layout import Layout
from opmatrix.doctor.packages import by_name, installed
from opmatrix.doctor.situation import Situation
from opmatrix.matrix.inject.injection import prepare
from opmatrix.matrix.machine import Machine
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


@pytest.fixture
def explain(site):
    """The diagnosis of one error over the staged site alone. Nothing is imported, which makes it quick."""

    def explain(error, raised_in=None):
        frames = [f"{site.folder / raised_in}:1 in <module>: pass"] if raised_in else []
        failure = Failure([Link(*error.split(": ", 1), frames=frames)])
        layout = Layout.of_files([str(path.relative_to(site.folder)) for path in site.folder.rglob("*.py")])
        situation = Situation(Machine(driver_cuda=(12, 9)), by_name(installed([str(site.folder)])), layout)
        return with_damage(diagnose(failure, situation), failure, situation)

    return explain
