"""TMA fetches the tiles, and the tensor cores read them where they land.

Bottleneck: with `cp.async` and `mma`, threads compute every address, and every operand passes through their
registers.
Change: one thread asks TMA for whole boxes, which it swizzles and pads with zeros, and an mbarrier counts
their bytes. Four warps, a warpgroup, then multiply 64 rows of A by all of B's tile with `wgmma`, straight
from shared memory.
Price: Hopper only. A block either loads or multiplies, so two must share an SM to do both at once.
"""

from dataclasses import dataclass

from gemmsmith import lang
from gemmsmith.ladder.gemm import Gemm
from gemmsmith.ladder.tile import Tile, choice, require
from gemmsmith.lang import F16, F32, U32, U64, Index, Registers, Value, loop, when


@dataclass(frozen=True, kw_only=True)
class Params(Tile):
    block_m: int = choice(128, 64)
    block_n: int = choice(224, 128, 192, 256)
    block_k: int = choice(128, 64)
    warpgroups: int = choice(1, 2)  # that multiply
    blocks_per_multiprocessor: int = choice(2, 3)
    sum_bits: int = 32  # 16 adds in fp16, in half the registers, and overflows past 65,504

    @property
    def threads(self) -> int:
        return 128 * self.warpgroups

    @property
    def registers(self) -> int:
        """The most registers that a thread can have."""
        return min(255, 65536 // (self.threads * self.blocks_per_multiprocessor) // 8 * 8)


def kernel(p: Params, g: Gemm) -> None:
    require(p.sum_bits in (16, 32), "sum_bits must be 16 or 32")
    require(max(p.block_m, p.block_n) <= 256, "block_m and block_n must be at most 256, a box's longest side")
    require(p.block_m % (64 * p.warpgroups) == 0, "block_m must be a multiple of 64 for each warpgroup")
    require(p.block_n % 32 == p.block_k % 64 == 0, "block_n must be a multiple of 32, and block_k of 64")
    mma_tiles, words = range(0, p.block_m // p.warpgroups, 64), p.block_n * p.sum_bits // 64
    needed = len(mma_tiles) * words + 30  # the accumulators, and addresses and counters
    require(needed <= p.registers, f"a thread needs {needed} registers for this tile, and has {p.registers}")
    thread, warp = lang.thread_index(), lang.warp_index()
    lane, row = thread % 32, warp // 4 * (64 * len(mma_tiles))  # the warpgroup's first
    top, left = g.corner(p)
    steps = (g.k - 1) // p.block_k + 1

    a_map, b_map = g.a.tensor_map(p.block_m, 64), g.b.tensor_map(p.block_n, 64)
    stage_size = (p.block_m + p.block_n) * p.block_k
    tiles = lang.shared(stage_size, F16, align=1024)  # the swizzle repeats every 1,024 bytes
    filled = lang.shared(1, U64)
    with when(thread == 0):
        lang.barrier_init(filled, 1)
        lang.fence_barrier_init()  # or TMA may count on a barrier that isn't set up
    lang.sync_block()  # and so may the other threads

    def at(row: Index, k: int) -> Index:
        """A swizzled row has 64 values. For each 64 of K, a stage has A's rows and then B's."""
        return (k // 64 * (p.block_m + p.block_n) + row) * 64 + k % 64

    def fetch(top: Value, left: Value, k_start: Value) -> None:
        stage, done = tiles, filled
        lang.barrier_arrive_expect(done, 2 * stage_size)
        for k in range(0, p.block_k, 64):
            lang.tma_load(stage + at(0, k), a_map, (top, k_start + k), done)
            lang.tma_load(stage + at(p.block_m, k), b_map, (left, k_start + k), done)

    def accumulators() -> dict[int, Registers]:
        return {y: Registers.filled(words, 0, F32 if p.sum_bits == 32 else U32) for y in mma_tiles}

    def multiply(acc: dict[int, Registers], turn: Value) -> None:
        stage = tiles
        a, b = (
            lang.matrix_descriptor(stage + at(first, 0), leading=0, stride=1024, swizzle=128)
            for first in (row, p.block_m)
        )
        lang.barrier_wait(filled, turn % 2)  # or the MMAs read a half-filled stage
        lang.wgmma_fence()  # or they may overtake this thread's own use of the accumulators
        for k in range(0, p.block_k, 16):
            for y in mma_tiles:  # a descriptor counts in 16 bytes, which is 8 values
                lang.wgmma(acc[y], a + at(y, k) // 8, b + at(0, k) // 8, F16)
        lang.wgmma_commit()

    def pair(sums: Registers, x: int, half: int) -> list[Value]:
        """Return this thread's pair among the 8 columns from x, in one half of its warp's 16 rows."""
        i = x // 4 + half
        return [sums[2 * i], sums[2 * i + 1]] if p.sum_bits == 32 else [*lang.unpack_pair(sums[i], F16)]

    def store(acc: dict[int, Registers], top: Value, left: Value) -> None:
        down, along = top + row + warp % 4 * 16 + lane // 4, left + lane % 4 * 2
        for y in mma_tiles:
            for x in range(0, p.block_n, 8):
                for half in range(2):
                    g.update(down + (y + 8 * half), along + x, pair(acc[y], x, half))

    acc = accumulators()
    for step in loop(0, steps, unroll=1):
        with when(warp == 0), when(lang.elect_one()):
            fetch(top, left, step * p.block_k)
        multiply(acc, step)
        lang.wgmma_wait(
            0, *acc.values()
        )  # until here the MMAs are reading the stage and writing the accumulators
        lang.sync_block()  # or the next copies land under a slower warpgroup
    store(acc, top, left)
