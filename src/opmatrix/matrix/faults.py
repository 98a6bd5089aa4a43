"""The faults: named departures from a healthy cell, each taken from the real packages."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from opmatrix.loader.catalog import FLEET_ROOTS, OPERATORS, PACKAGE, RELEASES, Release
from opmatrix.loader.proxy import NEW_PROXY_NAMES, OLD_PROXY_NAMES
from opmatrix.matrix.cells import RUNTIME, WITH_FLASH_MASK, fake_of, release_of, whole_build

Trouble = Callable[[], None]
BUILTIN_DEEP_EP = OPERATORS["deep_ep"].builtin
BUILTIN_DEEP_GEMM = OPERATORS["deep_gemm"].builtin


@dataclass(frozen=True)
class Fault:
    name: str
    description: str
    # Where it matters, as "cell@host". The probe tries these by default.
    matters: tuple[str, ...] = ()
    # What happens at a step that the fakes reach (opmatrix_fakes.machine), or at the "device" query.
    trouble: Mapping[str, Trouble] = field(default_factory=dict)
    # From the cell's fakes to those installed instead.
    reinstall: Callable[[tuple[str, ...]], tuple[str, ...]] | None = None
    empty_folders: tuple[str, ...] = ()
    paddle_lacks: tuple[str, ...] = ()
    # It ends or stalls the process, so it runs only when named.
    fatal: bool = False
    # The release that it installs, if nothing else is different.
    release: str | None = None

    @property
    def changes_the_install(self) -> bool:
        return bool(self.reinstall or self.empty_folders)


def _raises(kind: type[BaseException], *message: str, **details: str) -> Trouble:
    def trouble() -> None:
        raise kind(*message, **details)

    return trouble


def press_ctrl_c() -> None:
    """It reaches the main thread only."""
    if threading.current_thread() is threading.main_thread():
        raise KeyboardInterrupt


def _hang() -> None:
    while True:
        time.sleep(60)


def with_release(installed: tuple[str, ...], release: Release) -> tuple[str, ...]:
    """The release in place of any other of its provider."""

    def replaced(name: str) -> str:
        if (present := release_of(name)) is None or present.provider != release.provider:
            return name
        return whole_build(release) if name.endswith(WITH_FLASH_MASK) else fake_of(release)

    return tuple(map(replaced, installed))


def _another_release(release: Release) -> Fault:
    """Every release that no healthy cell holds is a fault."""
    libraries = ", ".join(library.name for library in release.libraries if library.operator)
    cell = release.provider + WITH_FLASH_MASK * whole_build(release).endswith(WITH_FLASH_MASK)
    places = [f"{cell}@{host}" for host in ("sm90", "sm100")]
    return Fault(
        _RELEASE_FAULTS.get(release.name, release.name),
        f"The {release.provider} API is the release {release.name}: {release.root}, with {libraries}.",
        # The old API is asked first, so what it lacks may hide the new.
        (*places, *["both+flash_mask@sm100"] * (release.provider == "old")),
        reinstall=partial(with_release, release=release),
        release=release.name,
    )


def _without_attention_in_the_old(installed: tuple[str, ...]) -> tuple[str, ...]:
    usual = fake_of(RELEASES["old"])
    return tuple(usual if name == usual + WITH_FLASH_MASK else name for name in installed)


def _in_every_provider(trouble: Trouble) -> dict[str, Trouble]:
    return dict.fromkeys(("nvcc", "deep_gemm_cpp", "deep_ep_cpp", "cutlass"), trouble)


# The others bear the name of their release.
_RELEASE_FAULTS = {"early": "early-old-api", "transitional": "transitional-layout", "late": "late-new-api"}
_STANDALONE = ("deep-gemm", "deep-ep", "flash-mask")
_EACH_API = ("old+flash_mask@sm100", "new+flash_mask@sm100")
_UNDEFINED_SYMBOL = _raises(ImportError, "deep_gemm_cpp.so: undefined symbol: _ZN3c104cuda20getCurrentCUDAStreamEa")

HEALTHY = Fault("", "nothing is wrong")
FAULTS = {
    fault.name: fault
    for fault in (
        Fault(
            "no-nvcc",
            "There is no CUDA toolkit. Both APIs raise FileNotFoundError.",
            (*_EACH_API, "old@sm90"),
            trouble={"nvcc": _raises(FileNotFoundError, "nvcc was not found on PATH. Install the CUDA toolkit.")},
        ),
        Fault(
            "no-device",
            "A GPU build of Paddle sees no GPU: the capability query raises OSError.",
            _EACH_API,
            trouble={"device": _raises(OSError, "(External) CUDA error(100), no CUDA-capable device is detected.")},
        ),
        Fault(
            "missing-library",
            "deep_ep cannot find libnvshmem, so the whole API fails to import.",
            _EACH_API,
            trouble={
                "deep_ep_cpp": _raises(
                    ImportError, "libnvshmem_host.so.3: cannot open shared object file: No such file or directory"
                )
            },
        ),
        Fault(
            "undefined-symbol",
            "deep_gemm was built against another framework, so the whole API fails to import.",
            _EACH_API,
            trouble={"deep_gemm_cpp": _UNDEFINED_SYMBOL},
        ),
        Fault(
            "stale-old-api",
            "The old API has an undefined symbol, but the new API works.",
            ("both+flash_mask@sm100",),
            trouble={f"{RELEASES['old'].root}.deep_gemm": _UNDEFINED_SYMBOL},
        ),
        Fault(
            "no-cutlass",
            "cutlass is missing. is_flash_mask_available() is True, but importing the kernel fails.",
            _EACH_API,
            trouble={"cutlass": _raises(ModuleNotFoundError, "No module named 'cutlass'", name="cutlass")},
        ),
        Fault(
            "cutlass-too-new",
            "cutlass has removed a name. is_flash_mask_available() is True, but the import fails.",
            _EACH_API,
            trouble={"cutlass": _raises(ImportError, "cannot import name 'ThrMma' from 'cutlass.cute.core'")},
        ),
        *(_another_release(release) for release in RELEASES.values() if release.name != release.provider),
        Fault(
            "old-without-flash-mask",
            "The old API has no usable flash_mask, but the new API has one.",
            ("both+flash_mask@sm100",),
            reinstall=_without_attention_in_the_old,
        ),
        Fault(
            "no-ops-wheel",
            "The current paddlefleet is installed alone. It has no operators, and does not bring their wheel.",
            ("new@sm90", "new@sm100"),
            reinstall=lambda installed: (RUNTIME, PACKAGE),
        ),
        Fault(
            "leftover-folder",
            "An uninstall left empty folders, which import as namespace packages.",
            ("new+flash_mask@sm100", "neither@sm100"),
            empty_folders=(*(RELEASES[name].root.replace(".", "/") for name in FLEET_ROOTS), "deep_gemm", "deep_ep"),
        ),
        Fault(
            "standalone-beside",
            "Standalone deep_gemm, deep_ep and flash_mask are installed too.",
            (*_EACH_API, "old@sm80"),
            reinstall=lambda installed: tuple(dict.fromkeys((*installed, *_STANDALONE))),
        ),
        Fault(
            "standalone-only",
            "The standalone libraries are installed in place of PaddleFleet.",
            ("neither@sm100", "neither@sm90"),
            reinstall=lambda installed: (RUNTIME, *_STANDALONE),
        ),
        Fault(
            "old-proxy-name-only",
            "Paddle has compat.enable_torch_proxy but no enable_compat, which both APIs call.",
            ("old+flash_mask@sm100",),
            paddle_lacks=NEW_PROXY_NAMES,
        ),
        Fault(
            "new-proxy-name-only",
            "Paddle has enable_compat but no compat.enable_torch_proxy.",
            ("new+flash_mask@sm100",),
            paddle_lacks=OLD_PROXY_NAMES,
        ),
        Fault(
            "no-builtin-deep-ep",
            "Paddle has removed its built-in deep_ep.",
            ("new@sm100", "neither@sm100"),
            paddle_lacks=(BUILTIN_DEEP_EP,),
        ),
        Fault(
            "no-builtin-deep-gemm",
            "Paddle has removed its built-in deep_gemm.",
            ("new@sm100", "neither@sm100"),
            paddle_lacks=(BUILTIN_DEEP_GEMM,),
        ),
        Fault(
            "ctrl-c",
            "Ctrl-C arrives while a provider is being imported.",
            _EACH_API,
            trouble=_in_every_provider(press_ctrl_c),
        ),
        Fault(
            "abort",
            "Native code aborts the process during the import.",
            _EACH_API[1:],
            trouble=_in_every_provider(os.abort),
            fatal=True,
        ),
        Fault(
            "hang",
            "The import waits forever, as on a stale lock file.",
            _EACH_API[1:],
            trouble=_in_every_provider(_hang),
            fatal=True,
        ),
    )
}
