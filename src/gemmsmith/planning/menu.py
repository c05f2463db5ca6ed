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
    blocks: int = 1  # that fit on a multiprocessor at once

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n * self.split


MENU = (
    Design("persistent", 128, 256, cluster_m=2),
    Design("persistent", 128, 192, cluster_m=2),
    Design("persistent", 128, 128),
    Design("persistent", 64, 64),
    Design("split_k", 64, 16, split=2, blocks=2),
    Design("split_k", 64, 64, split=2),
)
