"""Tensor cores, fed straight from global memory.

Bottleneck: a multiply-add for each thread and cycle is all that the plain arithmetic units can do.
Change: `mma`, in which a warp multiplies 16 x 16 of A by 16 x 8 of B. Each thread loads its own part of
both: pairs along K, in the row `lane // 4`.
Price: 16-bit inputs, and a fixed layout of registers. Every warp loads its operands for itself, and uses
half of each sector that it asks for.
"""

from dataclasses import dataclass

from gemmsmith import lang
from gemmsmith.ladder.gemm import Gemm, Matrix
from gemmsmith.ladder.tile import Tile, choice, require
from gemmsmith.lang import F16, Registers, Value, loop


@dataclass(frozen=True, kw_only=True)
class Params(Tile):
    block_m: int = choice(128, 64, 256)
    block_n: int = choice(128, 64, 256)
    warp_m: int = choice(64, 32)
    warp_n: int = choice(64, 32)

    @property
    def threads(self) -> int:
        return 32 * (self.block_m // self.warp_m) * (self.block_n // self.warp_n)


def kernel(p: Params, g: Gemm) -> None:
    require(p.warp_m % 16 == p.warp_n % 16 == 0, "a warp's tile must be made of 16 x 16 parts")
    require(p.block_m % p.warp_m == p.block_n % p.warp_n == 0, "a warp's tile must divide the block's")
    require(p.warp_m * p.warp_n <= 192 * 32, "a warp's tile needs too many registers")
    (top, left), thread = g.corner(p), lang.thread_index()
    lane, warp, across = thread % 32, thread // 32, p.block_n // p.warp_n
    row, col = warp // across * p.warp_m, warp % across * p.warp_n
    rows, cols = range(0, p.warp_m, 16), range(0, p.warp_n, 8)
    # They snake, so that each MMA shares an operand with the one before.
    acc = {(y, x): Registers.filled(4, 0.0) for x in cols for y in rows[:: -1 if x % 16 else 1]}

    def pair(matrix: Matrix, first: Value, k: Value) -> Value:
        return lang.pack_pair(*matrix.run(first + lane // 4, k + lane % 4 * 2, 2))

    for k_start in loop(0, g.k, 16):
        a = [pair(g.a, top + row + y + i, k_start + k) for y in rows for k in (0, 8) for i in (0, 8)]
        b = [pair(g.b, left + col + x, k_start + k) for x in cols for k in (0, 8)]
        for y, x in acc:
            lang.mma(acc[y, x], a[y // 4 : y // 4 + 4], b[x // 4 : x // 4 + 2], F16)

    for (y, x), sums in acc.items():
        for half in range(2):
            place = top + row + y + 8 * half + lane // 4, left + col + x + lane % 4 * 2
            g.update(*place, [sums[2 * half], sums[2 * half + 1]])
