"""The operators, and the releases of PaddleFleet. Each is one entry here, and all the rest reads it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from opmatrix.loader import names
from opmatrix.loader.names import Names

ROOT = "ops"
# PaddleFleet's Python half. The old releases keep the operators inside it.
PACKAGE = "paddlefleet"
# Where the custom ops lay before the first of the releases.
FORMER_ROOT = "paddlefleet.extensions"

# Compute capability majors.
ANY_GPU, FROM_AMPERE, FROM_HOPPER, FROM_BLACKWELL = range(1, 100), range(8, 100), range(9, 100), range(10, 100)
SM90, SM100, SM90_AND_SM100 = range(9, 10), range(10, 11), range(9, 11)


@dataclass(frozen=True)
class Operator:
    name: str
    proxy_scope: str  # the module that imports torch and must get Paddle
    default_order: tuple[str, ...] = ("old", "new", "standalone")
    # The GPUs for which its libraries have kernels. Their flags also say yes on later ones.
    kernels: range = SM90_AND_SM100
    # Paddle's own module, if it has one.
    builtin: str = ""
    builtin_kernels: range = SM90_AND_SM100
    # Empty if the operator is the library itself.
    function: str = ""

    @property
    def libraries(self) -> dict[str, Library]:
        """Under each name that its library has had, the newest first."""
        found: dict[str, Library] = {}
        for release in reversed(RELEASES.values()):
            if library := release.library_of(self.name):
                found.setdefault(library.name, library)
        return found

    @property
    def library(self) -> str:
        """The first name that its library had."""
        return list(self.libraries)[-1]

    def scope_for(self, library: Library) -> str:
        return library.name if library.proxy_scope else self.proxy_scope


@dataclass(frozen=True)
class Library:
    """A package under a release's root. The root's function `flag` says whether this host passes its gates."""

    name: str
    flag: str
    gpus: range = ANY_GPU
    cuda: tuple[int, int] = (0, 0)
    python: tuple[int, int] = (0, 0)
    # Where the root turns Paddle's torch proxy on, and leaves it on.
    proxy_scope: tuple[str, ...] = ()
    # The operator that it holds, if that has another name, and the submodule with the operator's function.
    serves: str = ""
    submodule: str = ""
    # Whether it hands the calls that its own kernels lack to Paddle's built-in.
    falls_back: bool = False
    names: Names = field(default_factory=lambda: {"": "*"})
    # The known upstream defects that its fake has too.
    defects: str = ""

    @property
    def operator(self) -> str | None:
        name = self.serves or self.name
        return name if name in OPERATORS else None


@dataclass(frozen=True)
class Release:
    """One layout of PaddleFleet."""

    name: str
    provider: str
    root: str
    # The first one holds the root. `version` and `pins` are its own.
    distributions: tuple[str, ...]
    version: str
    pins: tuple[str, ...]
    libraries: tuple[Library, ...]
    custom_ops: str
    # The repository and commit of the root's __init__.py.
    upstream: str
    # What the root has beside its libraries, their flags, the custom ops and what every root has.
    names: Names = field(default_factory=dict)
    # An earlier root that may lead here, which depends on the other distributions.
    shim: str = ""

    @property
    def distribution(self) -> str:
        return self.distributions[0]

    @property
    def package(self) -> str:
        return self.root.partition(".")[0]

    def library_of(self, operator: str) -> Library | None:
        return next((library for library in self.libraries if library.operator == operator), None)


OPERATORS = {
    operator.name: operator
    for operator in (
        Operator(
            "flashmask_attention",
            proxy_scope="cutlass",
            default_order=("old", "new"),
            builtin="paddle.nn.functional",
            builtin_kernels=FROM_AMPERE,
            function="flashmask_attention",
        ),
        Operator("deep_gemm", proxy_scope="deep_gemm", builtin="paddle.incubate.fp8.deep_gemm"),
        Operator("deep_ep", proxy_scope="deep_ep", builtin="paddle.distributed.communication.deep_ep"),
    )
}
LOADABLE = (*OPERATORS, ROOT)

_DEEP_GEMM = Library(
    "deep_gemm",
    "is_deep_gemm_available",
    FROM_HOPPER,
    proxy_scope=("deep_gemm", "triton"),
    names=names.DEEP_GEMM,
    defects="small-m-with-c short-strided-storage race-between-k-groups",
)
_DEEP_EP = Library("deep_ep", "is_deep_ep_available", FROM_HOPPER, proxy_scope=("deep_ep",), names=names.DEEP_EP)
_FLASH_MASK = Library(
    "flash_mask",
    "is_flash_mask_available",
    SM100,
    serves="flashmask_attention",
    submodule=".cute.interface",
    falls_back=True,
    names=names.FLASH_MASK,
)
_SONICMOE = Library(
    "sonicmoe", "is_sonic_moe_available", FROM_HOPPER, (12, 9), (3, 12), ("sonicmoe", "quack", "triton")
)
_HYBRID_EP = Library("hybrid_ep", "is_hybrid_ep_available", FROM_HOPPER, (12, 9), proxy_scope=("hybrid_ep",))
_CUDNN = Library("cudnn", "is_cudnn_frontend_available", python=(3, 12), proxy_scope=("cudnn",))
_FLASH_MLA = Library("flash_mla", "is_flash_mla_available", FROM_HOPPER, proxy_scope=("flash_mla",))
_HADAMARD = Library("fast_hadamard_transform", "is_fast_hadamard_transform_available")
_DEEP_SELECT = Library("deep_select", "is_deep_select_available", FROM_BLACKWELL, (12, 9))

_PINS = ("filelock", "nvidia-nvshmem-cu12>=3.3.9,<3.5")
_OPS_PINS = (*_PINS, "apache-tvm-ffi>=0.1.3", "nvidia-cutlass-dsl==4.4.1", "triton")

# The oldest first.
RELEASES = {
    release.name: release
    for release in (
        Release(
            "early",
            provider="old",
            root="paddlefleet.ops",
            distributions=("paddlefleet",),
            version="0.1.0",
            pins=(*_PINS, "colorlog>=6.10.1", "nvidia-cutlass-dsl==4.2.1", "triton"),
            libraries=(
                replace(
                    _DEEP_GEMM,
                    names=names.DEEP_GEMM_EARLY,
                    defects="float32-arange short-strided-storage race-between-k-groups",
                ),
                _DEEP_EP,
                replace(_SONICMOE, gpus=SM90),
            ),
            custom_ops=f"{names.CUSTOM_OPS} fused_swiglu_bwd",
            names={"": "is_deep_gemm_or_deep_ep_available?"},
            upstream="PaddlePaddle/PaddleFleet@070cfc1",
        ),
        Release(
            "old",
            provider="old",
            root="paddlefleet.ops",
            distributions=("paddlefleet",),
            version="0.3.0.dev20260425",
            pins=(*_PINS, "colorlog>=6.10.1", "nvidia-cutlass-dsl==4.4.1", "triton"),
            libraries=(_DEEP_GEMM, _DEEP_EP, _FLASH_MASK, _SONICMOE),
            custom_ops=f"{names.CUSTOM_OPS} fused_swiglu_bwd",
            names={"": "triton_ops/ flash_mask_facade/? fused_swiglu_probs_bwd?"},
            upstream="A-nnonymous/PaddleFleet@3097be9",
        ),
        Release(
            "transitional",
            provider="new",
            root="paddlefleet_ops.ops",
            shim="paddlefleet.ops",
            distributions=("paddlefleet-ops", "paddlefleet"),
            version="0.3.0.dev1",
            pins=_OPS_PINS,
            libraries=(_DEEP_GEMM, _DEEP_EP, _FLASH_MASK, replace(_SONICMOE, gpus=SM90)),
            custom_ops=f"{names.CUSTOM_OPS} fused_swiglu_bwd",
            names={"": "triton_ops/"},
            upstream="PaddlePaddle/PaddleFleet@0d412ca",
        ),
        Release(
            "new",
            provider="new",
            root="paddlefleet_ops",
            distributions=("paddlefleet-ops", "paddlefleet"),
            version="0.3.0",
            pins=_OPS_PINS,
            libraries=(
                _DEEP_GEMM,
                _DEEP_EP,
                replace(_FLASH_MASK, gpus=FROM_BLACKWELL),
                _HYBRID_EP,
                replace(_SONICMOE, gpus=FROM_BLACKWELL),
                _CUDNN,
            ),
            custom_ops=f"{names.CUSTOM_OPS} {names.CLAMPED_OPS} fused_swiglu_bwd?",
            names=names.FACADE,
            upstream="PaddlePaddle/PaddleFleet@ff450ad",
        ),
        Release(
            "late",
            provider="new",
            root="paddlefleet_ops",
            distributions=("paddlefleet-ops", "paddlefleet"),
            version="0.4.0",
            pins=_OPS_PINS,
            libraries=(
                replace(_DEEP_GEMM, names=names.DEEP_GEMM_LATE, defects="small-m-with-c race-between-k-groups"),
                _DEEP_EP,
                replace(_FLASH_MASK, gpus=FROM_HOPPER, names=names.FLASH_MASK_LATE),
                _HYBRID_EP,
                replace(_SONICMOE, gpus=FROM_BLACKWELL, proxy_scope=()),
                _FLASH_MLA,
                _HADAMARD,
                _DEEP_SELECT,
                _CUDNN,
            ),
            custom_ops=f"{names.CUSTOM_OPS} {names.CLAMPED_OPS} {names.W4A8_OPS}",
            names=names.merged(names.FACADE_LATE, {"": "fla/? is_fla_available?"}),
            upstream="Enigmatisms/PaddleFleet@6532e7d",
        ),
        Release(
            "flashmask",
            provider="new",
            root="paddlefleet_ops",
            distributions=("paddlefleet-ops", "paddlefleet"),
            # No wheel has been seen, so this number only puts it after the others.
            version="0.5.0.dev0",
            pins=(*_PINS, "apache-tvm-ffi>=0.1.3,<0.1.12", "einops", "nvidia-cutlass-dsl==4.8.1", "triton<3.9"),
            libraries=(
                replace(_DEEP_GEMM, names=names.DEEP_GEMM_LATEST, defects="small-m-with-c"),
                _DEEP_EP,
                replace(_FLASH_MASK, name="flashmask", gpus=FROM_HOPPER, falls_back=False, names=names.FLASHMASK),
                _HYBRID_EP,
                replace(_SONICMOE, proxy_scope=()),
                _FLASH_MLA,
                _HADAMARD,
                replace(_DEEP_SELECT, gpus=FROM_HOPPER),
                _CUDNN,
                Library("fla", "is_fla_available"),
            ),
            custom_ops=f"{names.CUSTOM_OPS} {names.CLAMPED_OPS} {names.W4A8_OPS}",
            names=names.merged(
                names.FACADE_LATEST,
                names.perhaps({"": "moonep/ deep_ep_v2/ flashtopk/"}),
                names.perhaps({"": "is_moonep_available is_deep_ep_v2_available is_flashtopk_available"}),
            ),
            upstream="ZhouYuxuanYX/PaddleFleet@3377850",
        ),
    )
}
NEWEST = list(RELEASES.values())[-1]
DISTRIBUTIONS = tuple(dict.fromkeys(name for release in RELEASES.values() for name in release.distributions))

# The operators' libraries, under every name that they have had.
LIBRARIES = {name: library for operator in OPERATORS.values() for name, library in operator.libraries.items()}


def holders(provider: str) -> tuple[str, ...]:
    """The distributions that may hold the provider's root."""
    return tuple(dict.fromkeys(release.distribution for release in RELEASES.values() if release.provider == provider))


def _roots(provider: str) -> tuple[str, ...]:
    """The newest package first, and in it a root before one that it lies in."""
    newest_first = [release for release in reversed(RELEASES.values()) if release.provider == provider]
    packages = [release.package for release in newest_first]
    newest_first.sort(key=lambda release: (packages.index(release.package), -len(release.root)))
    return tuple(dict.fromkeys(release.root for release in newest_first))


# PaddleFleet's root package under each of its names. The first name that exists is used.
FLEET_ROOTS = {provider: _roots(provider) for provider in ("old", "new")}
PROVIDERS = (*FLEET_ROOTS, "standalone", "paddle")
