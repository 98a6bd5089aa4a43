"""Who should win. Stated apart from the loader, and never read from it, so that a change there turns the matrix red."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from opmatrix.loader.proxy import NEW_PROXY_NAMES, OLD_PROXY_NAMES
from opmatrix.matrix.cells import WITH_FLASH_MASK
from opmatrix.matrix.faults import HEALTHY, Fault


class NotStated(LookupError):
    """A guess would make the matrix agree with whatever the loader does."""

    def __init__(self, what: str) -> None:
        super().__init__(f"No winner is stated for {what}. Enter it in opmatrix/matrix/expected.py.")


class _Api(NamedTuple):
    provider: str
    root: str
    # The compute capability majors on which attention both loads and has kernels.
    attention_on: tuple[int, ...]
    proxy_name: str = NEW_PROXY_NAMES[0]
    survives_broken_library: bool = False
    runs_nvcc_on_cpu: bool = False


# By the folder of the release's fake.
_APIS = {
    "paddlefleet-early": _Api("old", "paddlefleet.ops", (), OLD_PROXY_NAMES[0], True, True),
    "paddlefleet-old": _Api("old", "paddlefleet.ops", (10,)),
    "paddlefleet-ops-transitional": _Api("new", "paddlefleet_ops.ops", (10,), OLD_PROXY_NAMES[0], True),
    "paddlefleet-ops": _Api("new", "paddlefleet_ops", (10,)),
    "paddlefleet-ops-late": _Api("new", "paddlefleet_ops", (9, 10)),
    "paddlefleet-ops-flashmask": _Api("new", "paddlefleet_ops", (9, 10)),
}
# The operators that are a whole library: the folder of the standalone fake, and the majors that have kernels.
_LIBRARIES = {"deep_gemm": ("deep-gemm", (9, 10)), "deep_ep": ("deep-ep", (9, 10))}
_NEVER_WIN = ("runtime", "paddlefleet", "flash-mask", "flashmask")


def winner(operator: str, installed: Collection[str], major: int, fault: Fault = HEALTHY) -> str | None:
    """The provider that serves `operator` in the default order. `major` is the compute capability's; 0 on a CPU."""
    if operator not in ("ops", "flashmask_attention", *_LIBRARIES):
        raise NotStated(f"the operator {operator}")
    known = {*_APIS, *_NEVER_WIN, *(folder for folder, _ in _LIBRARIES.values())}
    if unknown := {name.removesuffix(WITH_FLASH_MASK) for name in installed} - known:
        raise NotStated(f"the fake {min(unknown)}")
    failing = {*fault.trouble, *fault.paddle_lacks}
    for folder, api in sorted(_APIS.items(), key=lambda item: item[1].provider != "old"):
        has_flash_mask = folder + WITH_FLASH_MASK in installed
        if (has_flash_mask or folder in installed) and _serves(api, operator, has_flash_mask, major, failing):
            return api.provider
    standalone, majors = _LIBRARIES.get(operator, (None, ()))
    if standalone in installed and major in majors and not failing & {"device", f"{operator}_cpp"}:
        return "standalone"
    return None


def attention_version(installed: Collection[str], major: int, fault: Fault = HEALTHY) -> int | None:
    if major == 0 or "device" in fault.trouble:
        return None
    if major >= 10 and winner("flashmask_attention", installed, major, fault):
        return 4
    return 3 if major == 9 else 2


def _serves(api: _Api, operator: str, has_flash_mask: bool, major: int, failing: set[str]) -> bool:
    def library_steps(library: str) -> set[str]:
        return {f"{library}_cpp", f"{api.root}.{library}"}

    steps = {"nvcc", api.proxy_name} if major or api.runs_nvcc_on_cpu else set()
    if major:
        steps.add("device")
    if major >= 9 and not api.survives_broken_library:
        steps = steps.union(*map(library_steps, _LIBRARIES))
    if steps & failing:
        return False
    if operator == "ops":
        return True
    if operator == "flashmask_attention":
        return has_flash_mask and major in api.attention_on and "cutlass" not in failing
    return major in _LIBRARIES[operator][1] and not library_steps(operator) & failing
