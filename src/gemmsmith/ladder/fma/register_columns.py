"""Each thread takes a short column of C.

Bottleneck: each multiply-add needs two loads from shared memory, which serves a quarter as many threads a
cycle as the arithmetic does.
Change: a thread keeps 8 sums in registers, and uses each element of B for all of them.
Price: more registers for each thread.
"""

from dataclasses import dataclass

from gemmsmith.ladder.gemm import Gemm
from gemmsmith.ladder.tile import Tile, choice, require
from gemmsmith.lang import (
    F32,
    Registers,
    fma,
    loop,
    shared,
    sync_block,
    thread_index,
)


@dataclass(frozen=True, kw_only=True)
class Params(Tile):
    block_m: int = choice(64, 32, 128)
    block_n: int = choice(64, 32, 128)
    block_k: int = choice(8, 16)
    thread_m: int = choice(8, 4, 16)

    @property
    def threads(self) -> int:
        return self.block_m // self.thread_m * self.block_n


def kernel(p: Params, g: Gemm) -> None:
    (top, left), thread = g.corner(p), thread_index()
    row, col = thread // p.block_n * p.thread_m, thread % p.block_n
    a_size, b_size = p.block_m * p.block_k, p.block_k * p.block_n
    require(a_size % p.threads == b_size % p.threads == 0, "the threads must divide both tiles evenly")
    require(p.block_m % p.thread_m == 0, "a thread's tile must divide the block's")
    a_shared, b_shared = shared(a_size, F32), shared(b_size, F32)
    acc = Registers.filled(p.thread_m, 0.0)
    for depth in loop(0, g.k, p.block_k):
        for i in (thread + first for first in range(0, a_size, p.threads)):
            a_shared[i] = g.a[top + i // p.block_k, depth + i % p.block_k]
        for i in (thread + first for first in range(0, b_size, p.threads)):
            b_shared[i] = g.b[depth + i // p.block_n, left + i % p.block_n]
        sync_block()  # or a thread reads an element that another hasn't stored yet
        for k in range(p.block_k):
            a = [a_shared[(row + i) * p.block_k + k] for i in range(p.thread_m)]
            b = b_shared[k * p.block_n + col]
            for y in range(p.thread_m):
                acc[y] = fma(a[y], b, acc[y])
        sync_block()  # or a fast thread overwrites the tiles under a slow one
    for y in range(p.thread_m):
        g.update(top + row + y, left + col, [acc[y]])
