"""Where each package comes from in a real run. Both indexes are local folders, and the default one holds decoys."""

import tarfile

import pytest

from opmatrix.doctor.indexes import install_advice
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
    "paddle-nvidia-nvshmem-cu13",
    "paddle-nvidia-nccl-cu14",
    "fastdeploy",
]
PUBLIC_NAMES = ["tilelang-paddle", "paddlecodec"]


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
    wheel(default, "helper", "1", [f"{name}>=1" for name in REAL_NAMES])
    for name in PUBLIC_NAMES:
        wheel(default, name, "1")
    url = as_simple_index(default)
    # Every way in which a user's settings can add an index.
    (tmp_path / "uv.toml").write_text(f'extra-index-url = ["{url}"]\n')
    settings = dict.fromkeys(["UV_DEFAULT_INDEX", "UV_INDEX", "UV_EXTRA_INDEX_URL"], url)
    settings.update(UV_FIND_LINKS=default, UV_CONFIG_FILE=tmp_path / "uv.toml", UV_INDEX_STRATEGY="unsafe-best-match")
    for name, value in {**settings, "UV_CACHE_DIR": tmp_path / "cache"}.items():
        monkeypatch.setenv(name, str(value))

    def install(cell, *, pins=(), wheels=(), location=None, fakes=False, nightly=False):
        wanted = wanted_packages(CHECKOUT, pins, wheels, fakes=fakes)
        origin = Source(str(location or source), nightly)
        recipe = Recipe(REAL_CELLS[cell], Environment(tmp_path / "cell"), origin, wanted, [])
        built = build(recipe, fakes=fakes, note=install.notes.append)
        return {name: str(package.version) for name, package in built.items()}

    install.notes = []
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


def test_a_source_distribution_is_not_built_with_a_real_name(install, source, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[build-system]\nrequires = ["deep-ep"]\nbuild-backend = "deep_ep"\n')
    with tarfile.open(tmp_path / "default" / "unbuilt-1.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "pyproject.toml", "unbuilt-1/pyproject.toml")
    wheel(source, "paddlepaddle-gpu", "3.5.0", ["unbuilt"])
    assert "deep-ep<0" in obstacle(install, "neither").detail


@pytest.mark.parametrize("name", [*REAL_NAMES, *PUBLIC_NAMES, "Paddle", "fastdeploy_gpu"])
def test_the_doctors_advice_follows_the_same_rule(name):
    assert (install_advice(name, (12, 9)) == f"pip install {name}") == (name in PUBLIC_NAMES)


@pytest.fixture
def releases(tmp_path):
    """As upstream publishes them. The newest Paddle is for another Python."""
    folder = tmp_path / "releases"
    for fleet, paddle in {
        "0.3.0": "3.3.1",
        "0.4.0.dev20260701+aa": "3.4.0.dev20260630+a1",
        "0.4.0.dev20260705+bb": "3.4.0.dev20260704+b1",
        "0.4.0.dev20260720+cc": "3.4.0.dev20260719+c1",
        "0.4.0": "3.4.0.post20260907+d1",
        "0.5.0": "3.5.0",
    }.items():
        wheel(folder, "paddlefleet", fleet, [f"paddlepaddle-gpu=={paddle}", *PUBLIC_NAMES], OLD_FILES[:1])
        wheel(folder, "paddlepaddle-gpu", paddle, tag="cp39-cp39-any" if paddle == "3.5.0" else "py3-none-any")
    for ops in ("0.3.0", "0.4.0.dev20260701+aa", "0.4.0.dev20260720+cc", "0.4.0", "0.5.0"):
        wheel(folder, "paddlefleet-ops", ops, files=OPS_FILES)
    return folder


def trio(built):
    return " ".join(built[name] for name in ("paddlefleet", "paddlefleet-ops", "paddlepaddle-gpu"))


@pytest.mark.parametrize("nightly", [pytest.param(False, marks=pytest.mark.soak), True])
def test_it_goes_back_to_the_newest_release_that_has_a_paddle(install, releases, nightly):
    built = install("new", location=as_simple_index(releases) if nightly else releases, nightly=nightly)
    assert trio(built) == "0.4.0 0.4.0 3.4.0.post20260907+d1"
    assert set(PUBLIC_NAMES) < set(built)
    (note,) = install.notes
    assert "paddlefleet==0.5.0" in note
    assert "paddlepaddle-gpu==3.5.0" in note


@pytest.mark.parametrize(
    ("pins", "chosen"),
    [
        ("ops=0.3.0", "0.3.0 0.3.0 3.3.1"),
        ("ops=0.4.0.dev20260701", "0.4.0.dev20260701+aa 0.4.0.dev20260701+aa 3.4.0.dev20260630+a1"),
        ("fleet=0.4.0.dev20260705", "0.4.0.dev20260705+bb 0.4.0.dev20260701+aa 3.4.0.dev20260704+b1"),
        ("ops=0.3.0 fleet=0.4.0", "0.4.0 0.3.0 3.4.0.post20260907+d1"),
        pytest.param("ops>=0.3", "0.4.0 0.4.0 3.4.0.post20260907+d1", marks=pytest.mark.soak),
        pytest.param("paddle=3.3.1", "0.3.0 0.3.0 3.3.1", marks=pytest.mark.soak),
    ],
)
def test_a_pin_brings_the_rest_of_its_release(install, releases, pins, chosen):
    assert trio(install("new", location=releases, pins=pins.split())) == chosen
    assert any("not from the same release" in note for note in install.notes) == (" " in pins)


@pytest.mark.parametrize(
    ("version", "fleet"),
    [("0.3.0+mine", "0.3.0"), ("0.4.0.dev20260703+mine", "0.4.0.dev20260705+bb"), ("0.4.1.dev20261001", "0.4.0")],
)
def test_a_wheel_gets_the_nearest_paddlefleet(install, releases, tmp_path, version, fleet):
    built = install("new", location=releases, wheels=[wheel(tmp_path, "paddlefleet-ops", version, files=OPS_FILES)])
    assert (built["paddlefleet"], built["paddlefleet-ops"]) == (fleet, version)


def test_a_pin_never_gets_another_releases_paddle(install, releases):
    assert "paddlepaddle-gpu==3.5.0" in obstacle(install, "new", location=releases, pins=["ops=0.5.0"]).summary
    next(releases.glob("paddlefleet-0.3.0-*")).unlink()
    assert "of one release" in obstacle(install, "new", location=releases, pins=["ops=0.3.0"]).summary


def test_the_old_api_goes_back_too_whatever_its_files_are_called(install, source):
    wheel(source, "paddlefleet", "0.2.1", files=OLD_FILES)
    newest = wheel(source, "paddlefleet", "0.2.2+inside", ["paddlepaddle-gpu==3.3.9"], OLD_FILES)
    newest.rename(source / newest.name.replace("+inside", ""))
    assert install("old")["paddlefleet"] == "0.2.1"


def test_a_rehearsal_refuses_real_wheels(install):
    assert obstacle(install, "neither", fakes=True).kind == "refused"


def test_a_damaged_wheel_is_a_failure_and_no_impossible_cell(install, source):
    next(source.glob("paddlepaddle_gpu-3.4.0-*")).write_bytes(b"cut short")
    assert not obstacle(install, "neither", pins=["paddle=3.4.0"]).impossible
