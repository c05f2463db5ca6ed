"""The settings of a kernel."""

from __future__ import annotations

from dataclasses import dataclass

KERNELS = (
    "persistent",
    "ping_pong",
    "split_k",
    "stream_k",
    "mma",
    "mma_f64",
    "portable",
    "streaming",
    "thin",
    "small",
    "short_k",
)


@dataclass(frozen=True, kw_only=True)
class Params:
    """Kernel settings that override the planner's. It chooses every field that is None."""

    kernel: str | None = None  # one of KERNELS
    swap: bool | None = None  # compute (B.T @ A.T).T, so that `block_m` runs along N and `block_n` along M
    block_m: int | None = None  # a block's tile of the result, or a thread's in thin, small and short_k
    block_n: int | None = None
    stages: int | None = None  # pipeline stages: the K tiles that shared memory holds
    cluster_m: int | None = None  # neighbouring tiles that share their loads by multicast
    cluster_n: int | None = None
    split: int | None = None  # split-K: the blocks that share a tile, each with a part of K
    cluster_k: int | None = None  # of those, the ones in a cluster. Clusters' sums meet in scratch memory.
    lanes: int | None = None  # threads that share a tile's K in the thin kernel, or a row in short_k
    pack: bool | None = None  # apply transforms and layouts in a copy, not as the product reads
    group: int | None = None  # rows of tiles that are visited together, to share B in L2

    def __post_init__(self) -> None:
        for name, value in self.pinned().items():
            kind = {"kernel": str, "swap": bool, "pack": bool}.get(name, int)
            if type(value) is not kind:
                raise TypeError(f"params: {name} must be {kind.__name__}, not {value!r}")
            if isinstance(value, int) and kind is int and not 1 <= value < 2**15:
                raise ValueError(f"params: {name} must be from 1 to 32,767, not {value:,}")
        if self.kernel not in (None, *KERNELS):
            raise ValueError(f"params: kernel must be one of {', '.join(KERNELS)}, not {self.kernel!r}")

    @property
    def has_clusters(self) -> bool:
        return max(self.cluster_m or 1, self.cluster_n or 1, self.cluster_k or 1) > 1

    @property
    def splits_k(self) -> bool:
        return max(self.split or 1, self.cluster_k or 1) > 1

    def pinned(self) -> dict[str, str | int]:
        return {name: x for name in self.__dataclass_fields__ if (x := getattr(self, name)) is not None}

    def __repr__(self) -> str:
        return f"Params({', '.join(f'{name}={value!r}' for name, value in self.pinned().items())})"
