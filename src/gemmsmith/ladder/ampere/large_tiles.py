"""Load less for each multiply-add.

Bottleneck: with the waits hidden, the copies themselves count. A tile of 128 x 128 loads a byte for 64 FLOP.
Change: a tile of 128 x 256 loads a byte for 85. The blocks also go in bands, so that those which run together
read the same rows, and find them in L2.
Price: shared memory and registers for one block, where there was room for two.
"""

from dataclasses import dataclass

from gemmsmith import lang
from gemmsmith.ladder.gemm import Cursor, Gemm
from gemmsmith.ladder.tile import Tile, choice, require
from gemmsmith.lang import F16, Index, Registers, Shared, Value, Var, loop, where


@dataclass(frozen=True, kw_only=True)
class Params(Tile):
    block_m: int = choice(128, 160, 256)
    block_n: int = choice(256, 128)
    block_k: int = choice(64, 32)
    warp_m: int = choice(64, 80, 32)
    warp_n: int = choice(64, 32)
    stages: int = choice(3, 4, 2)
    group: int = 16

    @property
    def threads(self) -> int:
        return 32 * (self.block_m // self.warp_m) * (self.block_n // self.warp_n)


def kernel(p: Params, g: Gemm) -> None:
    require(p.warp_m % 16 == p.warp_n % 16 == 0, "a warp's tile must be made of 16 x 16 parts")
    require(p.block_m % p.warp_m == p.block_n % p.warp_n == 0, "a warp's tile must divide the block's")
    require(p.warp_m * p.warp_n <= 192 * 32, "a warp's tile needs too many registers")
    (top, left), thread = g.corner(p, p.group), lang.thread_index()
    lane, warp, across = thread % 32, thread // 32, p.block_n // p.warp_n
    row, col = warp // across * p.warp_m, warp % across * p.warp_n
    rows, cols = range(0, p.warp_m, 16), range(0, p.warp_n, 8)
    # They snake, so that each MMA shares an operand with the one before.
    acc = {(y, x): Registers.filled(4, 0.0) for x in cols for y in rows[:: -1 if x % 16 else 1]}

    require(p.stages >= 2, "a pipeline needs two stages or more")
    require(p.block_k in (32, 64), "block_k must be 32 or 64")
    apart = 8 * p.threads // p.block_k  # rows that the block copies at once
    require(
        p.block_m % apart == p.block_n % apart == apart % 8 == 0, "the threads must divide both tiles evenly"
    )
    stage_size = (p.block_m + p.block_n) * p.block_k  # A's rows, then B's
    tiles = lang.shared(p.stages * stage_size, F16, align=128)

    def at(row: Index, k: Index) -> Index:
        return row * p.block_k + (k ^ row * p.block_k // 64 * 8 % p.block_k)

    copy_row, copy_k = thread * 8 // p.block_k, thread * 8 % p.block_k
    from_a, from_b = Cursor(g.a, top + copy_row, copy_k), Cursor(g.b, left + copy_row, copy_k)

    def fetch(stage: Shared) -> None:
        for first in range(0, p.block_m + p.block_n, apart):
            source, down = (from_a, first) if first < p.block_m else (from_b, first - p.block_m)
            source.copy_async(stage + at(copy_row, copy_k) + first * p.block_k, down)
        lang.copy_async_commit()
        from_a.move(0, p.block_k)
        from_b.move(0, p.block_k)

    def fragments(stage: Shared, k: int) -> list[Value]:
        from_a = stage + at(row + lane % 16, lane // 16 * 8 + k)
        from_b = stage + at(p.block_m + col + lane // 16 * 8 + lane % 8, lane // 8 % 2 * 8 + k)
        starts = [from_a + y * p.block_k for y in rows] + [from_b + x * p.block_k for x in cols[::2]]
        return [pair for start in starts for pair in lang.load_matrices(start)]

    def wait_for_next_stage() -> None:
        lang.copy_async_wait(p.stages - 2)
        lang.sync_block()  # a thread's wait covers only its own copies. It also frees the stage just read.

    for i in range(p.stages - 1):
        fetch(tiles + i * stage_size)
    wait_for_next_stage()
    reading, filling = Var(0), Var((p.stages - 1) * stage_size)
    ready = [Var(pair) for pair in fragments(tiles, 0)]
    for _ in loop(0, g.k, p.block_k, unroll=1):
        for k in range(0, p.block_k, 16):
            if k == p.block_k - 16:
                wait_for_next_stage()
                filling.set(reading)
                reading.set(where(reading == (p.stages - 1) * stage_size, 0, reading + stage_size))
            coming = fragments(tiles + reading, (k + 16) % p.block_k)
            if k == 0:
                fetch(tiles + filling)  # past the end of K, these are zeros
            a, b = ready[: p.warp_m // 4], ready[p.warp_m // 4 :]
            for y, x in acc:
                lang.mma(acc[y, x], a[y // 4 : y // 4 + 4], b[x // 4 : x // 4 + 2], F16)
            for register, pair in zip(ready, coming, strict=True):
                register.set(pair)
    lang.copy_async_wait(0)  # or they land in memory that is put to another use

    for (y, x), sums in acc.items():
        for half in range(2):
            place = top + row + y + 8 * half + lane // 4, left + col + x + lane % 4 * 2
            g.update(*place, [sums[2 * half], sums[2 * half + 1]])
