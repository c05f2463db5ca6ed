"""One thread for each element of C.

Bottleneck: none yet. This is the definition of the product, and the mark to beat.
Change: a thread walks a row of A and a column of B, with its sum in a register.
Price: neighbouring threads take different rows, so each of a warp's loads of A touches 32 sectors of
memory and uses 4 of the 32 bytes in each.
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
    row, col = thread % p.block_m, thread // p.block_m
    acc = Var(0.0)
    for k in loop(0, g.k):
        acc.set(fma(g.a[top + row, k], g.b[k, left + col], acc))
    g.update(top + row, left + col, [acc])
