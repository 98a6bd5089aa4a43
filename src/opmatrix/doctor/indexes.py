"""Paddle's wheel indexes: the only published source of the real packages."""

from __future__ import annotations

import contextlib
import re
import shlex

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from opmatrix.doctor.packages import OURS, Package
from opmatrix.matrix.machine import Release

_URL = "https://www.paddlepaddle.org.cn/packages/{channel}/cu{cuda}/"
_STABLE = [(12, 6), (12, 9), (13, 0)]
_NIGHTLY = [*_STABLE, (13, 2)]
OLDEST_CUDA = _STABLE[0]
_BLACKWELL_CUDA = (12, 9)
# Without it, pip does nothing for a requirement that is met.
_FORCE = "pip install --force-reinstall --no-deps"

# Not every name with "paddle" in it: PaddleFleet itself takes tilelang-paddle and paddlecodec from the default index.
_ON_PADDLES_INDEX = re.compile(r"(paddlepaddle|paddlefleet|paddle-nvidia)(-.+)?|fastdeploy-.+")
# The guarded names that are known, for an installer, which takes no patterns.
GUARDED = (*OURS, "paddle", "paddle-nvidia-nvshmem-cu12", "paddle-nvidia-nvshmem-cu13", "fastdeploy", "fastdeploy-gpu")


def index_for(cuda: Release | None, capability: Release | None = None, *, nightly: bool = False) -> str | None:
    """The index with the newest builds that this CUDA version runs."""
    builds = [build for build in (_NIGHTLY if nightly else _STABLE) if cuda and build <= cuda]
    if not builds:
        return None
    # Builds for 12.6 hold no Blackwell kernels, and any 12.x driver that knows Blackwell runs those for 12.9.
    major, minor = max(builds[-1], _BLACKWELL_CUDA) if capability and capability >= (10, 0) else builds[-1]
    return _URL.format(channel="nightly" if nightly else "stable", cuda=f"{major}{minor}")


def is_guarded(name: str) -> bool:
    """Whether a name must never reach the default index, where it is unclaimed, outdated or someone else's."""
    return canonicalize_name(name) in GUARDED or bool(_ON_PADDLES_INDEX.fullmatch(canonicalize_name(name)))


def install_advice(
    requirement: str, cuda: Release | None, capability: Release | None = None, *, force: bool = False
) -> str:
    """The command that installs it, which for a guarded name is never the bare name."""
    name, quoted = canonicalize_name(Requirement(requirement).name), shlex.quote(requirement)
    command, nightly = _FORCE if force else "pip install", bool(re.search(r"==[\d.]+\.dev", requirement))
    # Paddle's CPU build is the one such package that the default index has from its makers.
    if not is_guarded(name) or name == "paddlepaddle":
        return f"{command} {quoted}"
    if not _ON_PADDLES_INDEX.fullmatch(name):
        source = "from its makers' own wheel or source, never by name from the default index"
        return f"Reinstall {name} {source}: {_FORCE} FILE" if force else f"Install {quoted} {source}."
    if index := index_for(cuda, capability, nightly=nightly):
        return f"{command} --index-url {index} {quoted}"
    placeholder = _URL.format(channel="nightly" if nightly else "stable", cuda="NNN")
    return f"{command} --index-url {placeholder} {quoted} (NNN is 126, 129 or 130, by the host's CUDA version)"


def reinstall_advice(package: Package, cuda: Release | None, capability: Release | None = None) -> str:
    """No index has a local build, and there the name of one that came from a file or a checkout may be anyone's."""
    direct = package.metadata and (package.metadata / "direct_url.json").exists()
    if package.version and not package.version.local and not direct:
        with contextlib.suppress(InvalidRequirement):
            return install_advice(f"{package.name}=={package.version}", cuda, capability, force=True)
    return f"Reinstall {package.name} from where it came, not by name from the default index: {_FORCE} SOURCE"
