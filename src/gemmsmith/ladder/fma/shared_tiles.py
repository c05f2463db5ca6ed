"""A block shares tiles of A and B.

Bottleneck: the threads of a block load the same elements from global memory 32 times over.
Change: they load a tile of each operand once, together, into shared memory, and multiply from there.
Price: two barriers for each step along K.
"""

from dataclasses import dataclass

from gemmsmith.ladder.gemm import Cursor, Gemm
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
    blocks_per_multiprocessor: int = choice(2, 1)

    @property
    def threads(self) -> int:
        return self.block_m * self.block_n


def kernel(p: Params, g: Gemm) -> None:
    (top, left), thread = g.corner(p), thread_index()
    row, col = thread // p.block_n, thread % p.block_n
    # The threads load each tile in passes of whole rows.
    a_row, a_col, a_pass = thread // p.block_k, thread % p.block_k, p.threads // p.block_k
    b_row, b_col, b_pass = thread // p.block_n, thread % p.block_n, p.threads // p.block_n
    require(a_pass * p.block_k == b_pass * p.block_n == p.threads, "the threads must make whole rows")
    require(p.block_m % a_pass == p.block_k % b_pass == 0, "the passes must make whole tiles")
    a_size, b_size = p.block_m * p.block_k, p.block_k * p.block_n
    a_shared, b_shared = shared(a_size, F32), shared(b_size, F32)
    from_a, from_b = Cursor(g.a, top + a_row, a_col), Cursor(g.b, b_row, left + b_col)
    acc = Var(0.0)
    for _ in loop(0, g.k, p.block_k):
        for down in range(0, p.block_m, a_pass):
            (a_shared[(a_row + down) * p.block_k + a_col],) = from_a.run(down, 1)
        for down in range(0, p.block_k, b_pass):
            (b_shared[(b_row + down) * p.block_n + b_col],) = from_b.run(down, 1)
        from_a.move(0, p.block_k)
        from_b.move(p.block_k, 0)
        sync_block()  # or a thread reads an element that another hasn't stored yet
        for k in range(p.block_k):
            acc.set(fma(a_shared[row * p.block_k + k], b_shared[k * p.block_n + col], acc))
        sync_block()  # or a fast thread overwrites the tiles under a slow one
    g.update(top + row, left + col, [acc])
