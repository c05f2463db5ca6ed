"""What the planner needs to know about a GPU."""

from __future__ import annotations

from dataclasses import dataclass, replace

from gemmsmith.backends.rates import Rates, rates_of

_GUESSED_BYTES_PER_S_PER_SM = 13.65e9  # Jetson Thor, which reports no memory clock, has 273 GB/s for 20 SMs


@dataclass(frozen=True)
class Device:
    name: str
    architecture: str  # such as "sm_90" or "gfx942"
    multiprocessors: int
    shared_bytes: int  # the most that one block can have
    l2_bytes: int
    memory_bytes_per_s: float  # the datasheet's peak, or a guess if the GPU reports 0
    # Entry i is how many clusters of i + 1 blocks run at once, with one block on each SM.
    clusters: tuple[int, ...]
    warp_size: int = 32  # AMD calls it the wavefront

    def __post_init__(self) -> None:
        if not self.memory_bytes_per_s:
            object.__setattr__(self, "memory_bytes_per_s", self.multiprocessors * _GUESSED_BYTES_PER_S_PER_SM)

    @property
    def rates(self) -> Rates:
        """What the cost models know about this card's speed."""
        return rates_of(self.name, self.architecture)

    @property
    def is_memory_rate_guessed(self) -> bool:
        return self.memory_bytes_per_s == self.multiprocessors * _GUESSED_BYTES_PER_S_PER_SM

    @property
    def shared_bytes_per_multiprocessor(self) -> int:
        reserves = self.architecture.startswith("sm_") and self.architecture != "sm_75"
        return self.shared_bytes + RESERVED_SHARED_BYTES * reserves

    def limited_to(self, multiprocessors: int | None) -> Device:
        if multiprocessors is None or multiprocessors >= self.multiprocessors:
            return self
        clusters = tuple(min(x, multiprocessors // size) for size, x in enumerate(self.clusters, start=1))
        return replace(self, multiprocessors=multiprocessors, clusters=clusters)


RESERVED_SHARED_BYTES = 1024  # NVIDIA's driver reserves this much for each block, from sm_80 on

H200 = Device(
    name="NVIDIA H200",
    architecture="sm_90",
    multiprocessors=132,
    shared_bytes=232_448,
    l2_bytes=60 * 2**20,
    memory_bytes_per_s=4.8e12,
    clusters=(132, 66, 39, 30, 22, 17, 15, 15),
)

# `gs.simulate` models these GPUs, and the planner uses them on a machine that has none.
MODELS = {
    device.architecture: device
    for device in (
        H200,
        Device("Tesla T4", "sm_75", 40, 65_536, 4 * 2**20, 0.32e12, (40,)),
        Device("NVIDIA A100", "sm_80", 108, 166_912, 40 * 2**20, 2.039e12, (108,)),
        Device("NVIDIA GeForce RTX 3090", "sm_86", 82, 101_376, 6 * 2**20, 0.936e12, (82,)),
        Device("NVIDIA GeForce RTX 4090", "sm_89", 128, 101_376, 72 * 2**20, 1.008e12, (128,)),
        Device("NVIDIA B200", "sm_100", 148, 232_448, 126 * 2**20, 7.7e12, (148,)),
        Device("NVIDIA GeForce RTX 5090", "sm_120", 170, 101_376, 96 * 2**20, 1.792e12, (170,)),
        Device("AMD Radeon RX 7900 XTX", "gfx1100", 48, 65_536, 6 * 2**20, 0.96e12, (48,)),
        Device("AMD Instinct MI300X", "gfx942", 304, 65_536, 4 * 2**20, 5.3e12, (304,), warp_size=64),
    )
}
