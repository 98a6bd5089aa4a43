"""Where each package comes from in a real run. Both indexes are local folders, and the default one holds decoys."""

import pytest

from opmatrix.matrix.cells import REAL_CELLS
from opmatrix.matrix.distributions import CHECKOUT
from opmatrix.matrix.install.environments import Environment
from opmatrix.qualify.installing import NotBuilt, build
from opmatrix.qualify.recipe import Recipe, Source, wanted_packages
from staged import wheel

CUTLASS = "nvidia-cutlass-dsl"
OLD_FILES = ["paddlefleet/__init__.py", "paddlefleet/ops/__init__.py"]
OPS_FILES = ["paddlefleet_ops/__init__.py"]
REAL_NAMES = [
    "paddlefleet",
    "paddlefleet-ops",
    "paddlepaddle-gpu",
    "flash-mask",
    "deep-ep",
    "paddle-nvidia-nvshmem-cu12",
]


def as_simple_index(folder):
    """The layout that an index URL has."""
    for file in list(folder.glob("*.whl")):
        project = folder / file.name.partition("-")[0].replace("_", "-")
        project.mkdir(exist_ok=True)
        with (project / "index.html").open("a") as page:
            page.write(f'<a href="../{file.name}">{file.name}</a>\n')
    return folder.as_uri()


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    wheel(folder, "paddlepaddle-gpu", "3.3.1", ["helper"])
    wheel(folder, "paddlepaddle-gpu", "3.4.0")
    wheel(folder, "paddlefleet", "0.2.0", [f"{CUTLASS}==4.2.1"], OLD_FILES)
    wheel(folder, "paddlefleet", "0.3.0", files=OLD_FILES[:1])
    needs = [f"{CUTLASS}[cu13]==4.4.1", "paddlepaddle-gpu<3.4", "paddle-nvidia-nvshmem-cu12; python_version > '3'"]
    wheel(folder, "paddlefleet-ops", "0.3.0", needs, OPS_FILES)
    wheel(folder, "paddle-nvidia-nvshmem-cu12", "3.4.5")
    return folder


@pytest.fixture
def install(tmp_path, source, monkeypatch):
    default = tmp_path / "default"
    for name in REAL_NAMES:
        wheel(default, name, "99")
    wheel(default, CUTLASS, "4.4.1")
    wheel(default, "helper", "1", ["deep-ep", "paddlefleet>=1"])
    url = as_simple_index(default)
    # Every way in which a user's settings can add an index.
    (tmp_path / "uv.toml").write_text(f'extra-index-url = ["{url}"]\n')
    settings = dict.fromkeys(["UV_DEFAULT_INDEX", "UV_INDEX", "UV_EXTRA_INDEX_URL"], url)
    settings.update(UV_FIND_LINKS=default, UV_CONFIG_FILE=tmp_path / "uv.toml", UV_INDEX_STRATEGY="unsafe-best-match")
    for name, value in {**settings, "UV_CACHE_DIR": tmp_path / "cache"}.items():
        monkeypatch.setenv(name, str(value))

    def install(cell, *, pins=(), wheels=(), location=None, fakes=False):
        wanted = wanted_packages(CHECKOUT, pins, wheels, fakes=fakes)
        recipe = Recipe(REAL_CELLS[cell], Environment(tmp_path / "cell"), Source(location or str(source)), wanted, [])
        return {name: str(package.version) for name, package in build(recipe, fakes=fakes).items()}

    return install


def obstacle(install, cell, **options):
    with pytest.raises(NotBuilt) as raised:
        install(cell, **options)
    return raised.value


@pytest.mark.parametrize("by_url", [False, True])
def test_real_names_come_from_the_source_and_the_rest_from_the_default_index(install, source, by_url):
    assert install("new", location=as_simple_index(source) if by_url else None) == {
        "paddlefleet": "0.3.0",
        "paddlefleet-ops": "0.3.0",
        "paddlepaddle-gpu": "3.3.1",
        "paddle-nvidia-nvshmem-cu12": "3.4.5",
        CUTLASS: "4.4.1",
        "helper": "1",
    }


@pytest.mark.parametrize("by_url", [False, True])
def test_a_name_that_the_source_lacks_is_not_taken_from_the_default_index(install, source, by_url):
    found = obstacle(install, "neither+flash_mask", location=as_simple_index(source) if by_url else None)
    assert (found.kind, found.impossible) == ("cannot-exist", True)
    assert "--wheel" in found.summary


def test_clashing_pins_are_found_before_paddle_is_fetched(install, tmp_path):
    found = obstacle(install, "both")
    assert found.kind == "pin-clash"
    assert (
        f"paddlefleet 0.2.0 requires {CUTLASS}==4.2.1; paddlefleet-ops 0.3.0 requires {CUTLASS}==4.4.1" in found.summary
    )
    assert not list((tmp_path / "cell").rglob("paddlepaddle*"))


def test_a_requirement_that_the_default_index_cannot_meet(install):
    found = obstacle(install, "old")
    assert found.kind == "pin-clash"
    assert f"{CUTLASS}==4.2.1" in found.summary


def test_wheels_and_pins_take_the_place_of_the_newest(install, tmp_path):
    flash_mask = wheel(tmp_path, "flash_mask", "4.0.post1", files=["flash_mask/__init__.py"])
    built = install("neither+flash_mask", wheels=[flash_mask], pins=["paddle=3.3.1"])
    assert (built["flash-mask"], built["paddlepaddle-gpu"]) == ("4.0.post1", "3.3.1")
    # The same folder again: nothing of the last cell is left.
    assert install("neither") == {"paddlepaddle-gpu": "3.4.0"}


def test_a_paddle_wheel_that_the_operators_exclude(install, source):
    found = obstacle(install, "new", wheels=list(source.glob("paddlepaddle_gpu-3.4.0-*")))
    assert found.summary == "paddlepaddle-gpu 3.4.0 is too new: paddlefleet-ops 0.3.0 requires paddlepaddle-gpu<3.4"


def test_the_files_decide_the_layout_and_not_the_version(install):
    found = obstacle(install, "old", pins=["old=0.3.0"])
    assert (found.kind, found.impossible) == ("wrong-layout", False)


def test_a_rehearsal_refuses_real_wheels(install):
    assert obstacle(install, "neither", fakes=True).kind == "refused"


def test_a_damaged_wheel_is_a_failure_and_no_impossible_cell(install, source):
    next(source.glob("paddlepaddle_gpu-3.4.0-*")).write_bytes(b"cut short")
    assert not obstacle(install, "neither", pins=["paddle=3.4.0"]).impossible
