"""Who should win. Stated apart from the loader, and never read from it, so that a change there turns the matrix red."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from opmatrix.loader.proxy import NEW_PROXY_NAMES, OLD_PROXY_NAMES
from opmatrix.matrix.cells import WITH_FLASH_MASK
from opmatrix.matrix.faults import HEALTHY, Fault


class _Api(NamedTuple):
    provider: str
    root: str
    flash_mask_on: range
    proxy_name: str = NEW_PROXY_NAMES[0]
    survives_broken_library: bool = False
    runs_nvcc_on_cpu: bool = False


# The old API comes before the new.
_APIS = {
    "paddlefleet-old": _Api("old", "paddlefleet.ops", range(10, 11)),
    "paddlefleet-early": _Api("old", "paddlefleet.ops", range(0), OLD_PROXY_NAMES[0], True, True),
    "paddlefleet-ops": _Api("new", "paddlefleet_ops", range(10, 100)),
    "paddlefleet-ops-late": _Api("new", "paddlefleet_ops", range(9, 100)),
    "paddlefleet-ops-transitional": _Api("new", "paddlefleet_ops.ops", range(10, 11), OLD_PROXY_NAMES[0], True),
}
_STANDALONE = {"deep_gemm": "deep-gemm", "deep_ep": "deep-ep"}


def winner(operator: str, installed: Collection[str], major: int, fault: Fault = HEALTHY) -> str | None:
    """The provider that serves `operator` in the default order. `major` is the compute capability's; 0 on a CPU."""
    failing = {*fault.trouble, *fault.paddle_lacks}
    for folder, api in _APIS.items():
        has_flash_mask = folder + WITH_FLASH_MASK in installed
        if (has_flash_mask or folder in installed) and _serves(api, operator, has_flash_mask, major, failing):
            return api.provider
    if _STANDALONE.get(operator) in installed and major >= 9 and not failing & {"device", f"{operator}_cpp"}:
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
        steps |= library_steps("deep_gemm") | library_steps("deep_ep")
    if steps & failing:
        return False
    if operator == "ops":
        return True
    if operator == "flashmask_attention":
        return has_flash_mask and major in api.flash_mask_on and "cutlass" not in failing
    return major >= 9 and not library_steps(operator) & failing
