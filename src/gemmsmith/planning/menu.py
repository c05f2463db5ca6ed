"""Every kernel that the planner can choose unasked. It is short, since each one costs a compile."""

from __future__ import annotations

from typing import NamedTuple


class Design(NamedTuple):
    kernel: str
    block_m: int
    block_n: int
    cluster_m: int = 1
    cluster_n: int = 1
    split: int = 1
    blocks: int = 1  # that the stages should leave room for on a multiprocessor

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n * self.split


MENU = (
    # Large products. The odd sizes are there to fill the last wave.
    Design("persistent", 128, 256, cluster_m=2),
    Design("persistent", 256, 192, cluster_n=2),
    Design("persistent", 256, 160, cluster_n=2),
    Design("persistent", 192, 192, cluster_n=2),
    Design("persistent", 192, 160, cluster_n=2),
    Design("persistent", 192, 128, cluster_n=2),
    Design("persistent", 128, 224, cluster_m=2),
    Design("persistent", 128, 224, cluster_n=2),
    Design("persistent", 128, 192),
    Design("persistent", 128, 160, cluster_m=2),
    # About one wave
    Design("persistent", 192, 96),
    Design("persistent", 128, 128),
    Design("persistent", 128, 96),
    Design("persistent", 128, 96, cluster_m=2),
    Design("persistent", 128, 96, cluster_n=2),
    Design("persistent", 128, 64, cluster_m=2),
    Design("persistent", 64, 128),
    Design("persistent", 64, 128, cluster_n=2),
    Design("persistent", 64, 96, cluster_m=2),
    Design("persistent", 64, 96, blocks=2),
    Design("persistent", 64, 64, cluster_n=2),
    Design("persistent", 64, 64, blocks=2),
    # Few tiles and a long K
    Design("split_k", 192, 192, split=2),
    Design("split_k", 192, 128, split=2),
    Design("split_k", 128, 128, split=2),
    Design("split_k", 64, 128, split=2),
    # A short M or N. With room for two blocks, the next kernel's can set itself up while this one runs.
    *(Design("split_k", 64, 64, split=split, blocks=2) for split in (2, 4)),
    Design("split_k", 64, 48, split=2, blocks=2),
    *(Design("split_k", 64, n, split=split, blocks=2) for n in (8, 32) for split in (1, 2, 4, 8)),
    *(Design("split_k", 64, 16, split=split, blocks=2) for split in (1, 2, 4)),
    *(Design("split_k", 128, n, blocks=2) for n in (8, 16, 32)),
)
