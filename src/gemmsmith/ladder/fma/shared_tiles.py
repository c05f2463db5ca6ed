"""A block shares tiles of A and B.

Bottleneck: the threads of a block load the same elements from global memory 32 times over.
Change: they load a tile of each operand once, together, into shared memory, and multiply from there.
Price: two barriers for each step along K.
"""

from dataclasses import dataclass

from gemmsmith.ladder.gemm import Gemm
from gemmsmith.ladder.tile import Tile, choice, require
from gemmsmith.lang import (
    F32,
    Var,
    fma,
    loop,
    shared,
    sync_block,
    thread_index,
)


@dataclass(frozen=True, kw_only=True)
class Params(Tile):
    block_m: int = choice(32, 8, 16)
    block_n: int = choice(32, 8, 16)
    block_k: int = choice(32, 16, 64)

    @property
    def threads(self) -> int:
        return self.block_m * self.block_n


def kernel(p: Params, g: Gemm) -> None:
    (top, left), thread = g.corner(p), thread_index()
    row, col = thread // p.block_n, thread % p.block_n
    a_size, b_size = p.block_m * p.block_k, p.block_k * p.block_n
    require(a_size % p.threads == b_size % p.threads == 0, "the threads must divide both tiles evenly")
    a_shared, b_shared = shared(a_size, F32), shared(b_size, F32)
    acc = Var(0.0)
    for depth in loop(0, g.k, p.block_k):
        for i in (thread + first for first in range(0, a_size, p.threads)):
            a_shared[i] = g.a[top + i // p.block_k, depth + i % p.block_k]
        for i in (thread + first for first in range(0, b_size, p.threads)):
            b_shared[i] = g.b[depth + i // p.block_n, left + i % p.block_n]
        sync_block()  # or a thread reads an element that another hasn't stored yet
        for k in range(p.block_k):
            acc.set(fma(a_shared[row * p.block_k + k], b_shared[k * p.block_n + col], acc))
        sync_block()  # or a fast thread overwrites the tiles under a slow one
    g.update(top + row, left + col, [acc])
