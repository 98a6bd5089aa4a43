"""DeepEP's limits, tuning, size hints and native state. Sizes are only numbers here: the fake allocates no buffer."""

from typing import Any, NamedTuple

Tensor = Any

RANKS_PER_NODE = 8
ALIGNMENT = 128
INT_MAX = 2**31 - 1
# What a size hint sets aside beside each token: its source, and 128 each of indices, weights and scales.
_BYTES_BESIDE_A_TOKEN = 8 + 128 * (8 + 4 + 4)

Chunks = tuple[int, int, int, int]


def require(condition: object, rule: str) -> None:
    """A check that the real library makes on the host. It reaches Python as a RuntimeError."""
    if not condition:
        raise RuntimeError(f"Failed: Assertion error in fake deep_ep: '{rule}'")


def survive(condition: object, rule: str) -> None:
    """A rule that the real library does not check on the host: breaking it traps, hangs or corrupts a device."""
    if not condition:
        raise RuntimeError(f"A real deep_ep kernel would trap, hang or return garbage here: {rule}")


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


class Config:
    """Like the native class, it shows no attributes."""

    def __init__(
        self,
        num_sms: int = 20,
        num_max_nvl_chunked_send_tokens: int = 6,
        num_max_nvl_chunked_recv_tokens: int = 256,
        num_max_rdma_chunked_send_tokens: int = 6,
        num_max_rdma_chunked_recv_tokens: int = 256,
    ) -> None:
        require(num_sms >= 0, "num_sms >= 0")
        require(
            0 < num_max_nvl_chunked_send_tokens < num_max_nvl_chunked_recv_tokens,
            "0 < NVLink send tokens < NVLink receive tokens",
        )
        require(
            0 < 2 * num_max_rdma_chunked_send_tokens <= num_max_rdma_chunked_recv_tokens,
            "0 < RDMA send tokens <= RDMA receive tokens / 2",
        )
        self._sms = num_sms
        self._nvl_slots = num_max_nvl_chunked_recv_tokens
        self._rdma_slots = round_up(num_max_rdma_chunked_recv_tokens, num_max_rdma_chunked_send_tokens)

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        require_whole_nodes(num_ranks)
        queues = self._sms // 2 * min(num_ranks, RANKS_PER_NODE)
        counters = 4 * (2 * max(num_ranks // RANKS_PER_NODE, 1) + 3)
        return round_up(queues * (counters + self._nvl_slots * (hidden_bytes + _BYTES_BESIDE_A_TOKEN)), ALIGNMENT)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        if num_ranks <= RANKS_PER_NODE:
            return 0
        require_whole_nodes(num_ranks)
        queues = 2 * (self._sms // 2) * (num_ranks // RANKS_PER_NODE)
        counters = 4 * (2 * RANKS_PER_NODE + 2)
        return round_up(queues * (counters + self._rdma_slots * (hidden_bytes + _BYTES_BESIDE_A_TOKEN + 16)), ALIGNMENT)


def count_channels(config: Config) -> int:
    if not isinstance(config, Config):
        raise TypeError(f"config must be a deep_ep.Config, not {type(config).__name__}")
    require(config._sms % 2 == 0, "config.num_sms is even")
    return config._sms // 2


def queue_bytes(config: Config, ranks: int, token_bytes: int) -> int:
    """The NVLink bytes that a normal-mode call needs, if a token with its indices and scales takes `token_bytes`."""
    return count_channels(config) * min(ranks, RANKS_PER_NODE) * (16 + config._nvl_slots * (token_bytes + 4))


def low_latency_bytes(max_tokens: int, hidden: int, experts: int) -> int:
    """Two alternating halves, each with room to send and to receive a full load for every expert, and flags."""
    dispatched, combined = 16 + 2 * hidden, 4 * (hidden // 128) + 2 * hidden
    send = max_tokens * max(dispatched, experts * combined)
    receive = experts * max_tokens * max(dispatched, combined)
    return 2 * (send + receive + round_up(4 * experts, ALIGNMENT))


def require_whole_nodes(ranks: int) -> None:
    require(ranks < RANKS_PER_NODE or ranks % RANKS_PER_NODE == 0, "fewer than 8 ranks, or a multiple of 8")


class Flavour(NamedTuple):
    """Where Paddle's fork of DeepEP and Paddle's built-in copy differ, apart from their signatures."""

    dispatch_chunks: dict[int, Chunks]
    combine_chunks: dict[int, Chunks]
    low_latency_hidden: tuple[int, ...]
    low_latency_top_k: int
    combine_types: tuple[str, ...]
    # The fork takes int32 or strided scales, and copies rows with TMA, which limits their size.
    any_scales: bool
    copies_with_tma: bool
    # Across nodes, whether normal mode takes any number of queue pairs from one for each channel upward.
    spare_queue_pairs: bool
    # Whether a Buffer's events are Paddle's own, for which a group's streams can wait.
    paddle_events: bool


_ONE_NODE_DISPATCH = {2: (16, 256, 6, 128), 4: (16, 256, 6, 128), 8: (6, 256, 6, 128)}
_ONE_NODE_COMBINE = dict.fromkeys((2, 4, 8), (6, 256, 6, 128))

FORK = Flavour(
    dispatch_chunks={
        **_ONE_NODE_DISPATCH,
        16: (36, 288, 20, 128),
        **dict.fromkeys((24, 32, 48, 64), (32, 288, 8, 128)),
        96: (20, 480, 12, 128),
        128: (20, 560, 12, 128),
        144: (32, 720, 12, 128),
        160: (28, 720, 12, 128),
    },
    combine_chunks={
        **_ONE_NODE_COMBINE,
        16: (4, 288, 12, 128),
        **dict.fromkeys((24, 32, 48, 64), (1, 288, 8, 128)),
        96: (1, 480, 8, 128),
        128: (1, 560, 8, 128),
        **dict.fromkeys((144, 160), (2, 720, 8, 128)),
    },
    low_latency_hidden=(1536, 2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192),
    low_latency_top_k=11,
    combine_types=("bfloat16",),
    any_scales=True,
    copies_with_tma=True,
    spare_queue_pairs=False,
    paddle_events=False,
)

BUILT_IN = Flavour(
    dispatch_chunks={
        **_ONE_NODE_DISPATCH,
        16: (16, 288, 20, 128),
        **dict.fromkeys((24, 32), (8, 288, 32, 128)),
        64: (20, 288, 28, 128),
        128: (20, 560, 32, 128),
        144: (32, 720, 12, 128),
        160: (28, 720, 12, 128),
    },
    combine_chunks={
        **_ONE_NODE_COMBINE,
        16: (2, 288, 28, 128),
        **dict.fromkeys((24, 32, 64), (1, 288, 20, 128)),
        128: (1, 560, 12, 128),
        **dict.fromkeys((144, 160), (2, 720, 8, 128)),
    },
    low_latency_hidden=(1536, 2048, 4096, 5120, 6144, 7168, 8192),
    low_latency_top_k=16,
    combine_types=("bfloat16", "float32"),
    any_scales=False,
    copies_with_tma=False,
    spare_queue_pairs=True,
    paddle_events=True,
)


class Runtime:
    """The state that the real library keeps in its native object."""

    def __init__(self, group: Any, flavour: Flavour, nvl_bytes: int, rdma_bytes: int, low_latency: bool, qps: int):
        self.group = group
        self.rank: int = group.rank
        self.ranks: int = group.world_size
        self.flavour = flavour
        self.nvl_bytes = nvl_bytes
        self.rdma_bytes = rdma_bytes
        self.low_latency = low_latency
        self.queue_pairs = qps
        # Normal-mode traffic overwrites the flags that the low-latency kernels expect to be zero.
        self.dirty = False
        self.low_latency_calls = 0
        self.combine_buffer: Tensor | None = None
