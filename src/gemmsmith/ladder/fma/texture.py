"""A side step: load through the texture units.

Bottleneck: every multiply-add waits for two loads.
Change: fetch through textures, which on old GPUs had a cache of their own.
Price: since Volta, textures and plain loads share one cache, and the texture path serves fewer threads a
cycle. A texture has a largest size, past which this step refuses. On AMD these are plain loads.
"""

from dataclasses import dataclass

from gemmsmith.ladder.gemm import Gemm
from gemmsmith.ladder.tile import Tile, choice
from gemmsmith.lang import (
    Var,
    fma,
    loop,
    thread_index,
)


@dataclass(frozen=True, kw_only=True)
class Params(Tile):
    block_m: int = choice(32, 8, 16)
    block_n: int = choice(32, 8, 16)
    blocks_per_multiprocessor: int = choice(2, 1)

    @property
    def threads(self) -> int:
        return self.block_m * self.block_n


def kernel(p: Params, g: Gemm) -> None:
    (top, left), thread = g.corner(p), thread_index()
    row, col = thread // p.block_n, thread % p.block_n
    a, b = g.a.texture(), g.b.texture()
    acc = Var(0.0)
    for k in loop(0, g.k):
        from_a = a.load(g.a.index(top + row, k), g.a.has(top + row, k))
        from_b = b.load(g.b.index(k, left + col), g.b.has(k, left + col))
        acc.set(fma(from_a, from_b, acc))
    g.update(top + row, left + col, [acc])
