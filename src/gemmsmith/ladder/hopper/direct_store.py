"""A side step: the persistent kernel, storing straight from registers.

Bottleneck: none. This takes the staged store out again, to show what it buys.
Change: each thread stores its own pairs of neighbours as soon as a tile is finished. That needs no shared
memory, no fence, and no registers for a waiting tile.
Price: a warp's store fills half of each of 8 sectors, and the tensor cores idle until the last has gone.
"""

from dataclasses import dataclass

from gemmsmith import lang
from gemmsmith.backends.device import Device
from gemmsmith.kernels import ceil_div
from gemmsmith.ladder.gemm import Gemm
from gemmsmith.ladder.tile import Tile, choice, require
from gemmsmith.lang import F16, F32, U32, U64, Index, Registers, Value, Var, loop, otherwise, when


@dataclass(frozen=True, kw_only=True)
class Params(Tile):
    block_m: int = choice(128, 256)
    block_n: int = choice(256, 128, 192, 224)
    block_k: int = 64
    warpgroups: int = 2  # that multiply
    stages: int = choice(4, 3, 5)
    group: int = choice(8, 16)  # rows of tiles in a band
    sum_bits: int = 32  # 16 adds in fp16, in half the registers, and overflows past 65,504

    @property
    def threads(self) -> int:
        return 128 * (self.warpgroups + 1)

    @property
    def registers(self) -> int:
        """The most registers that a consumer thread can have, once the producers have kept 32 each."""
        at_launch = 65536 // self.threads // 8 * 8
        return (at_launch * (self.warpgroups + 1) - 32) // self.warpgroups // 8 * 8

    def grid(self, m: int, n: int, device: Device) -> tuple[int, int]:
        """Launch the fewest blocks that need no extra wave. Idle SMs leave their power to the rest."""
        count = ceil_div(m, self.block_m) * ceil_div(n, self.block_n)
        return ceil_div(count, ceil_div(count, device.multiprocessors)), 1


def kernel(p: Params, g: Gemm) -> None:
    require(p.blocks_per_multiprocessor == 1, "blocks_per_multiprocessor must be 1, to trade registers")
    require(p.warpgroups >= 2, "warpgroups must be 2 or more, to use the producers' registers")
    require(p.stages >= 2, "a pipeline needs two stages or more")
    require(p.sum_bits in (16, 32), "sum_bits must be 16 or 32")
    require(max(p.block_m, p.block_n) <= 256, "block_m and block_n must be at most 256, a box's longest side")
    require(p.block_m % (64 * p.warpgroups) == 0, "block_m must be a multiple of 64 for each warpgroup")
    require(p.block_n % 32 == p.block_k % 64 == 0, "block_n must be a multiple of 32, and block_k of 64")
    mma_tiles, words = range(0, p.block_m // p.warpgroups, 64), p.block_n * p.sum_bits // 64
    needed = len(mma_tiles) * words + 30  # the accumulators, and addresses and counters
    require(needed <= p.registers, f"a thread needs {needed} registers for this tile, and has {p.registers}")
    thread, warp = lang.thread_index(), lang.warp_index()
    lane, row = thread % 32, warp // 4 * (64 * len(mma_tiles))  # the warpgroup's first
    rows, cols = (g.m - 1) // p.block_m + 1, (g.n - 1) // p.block_n + 1  # of tiles
    own_tiles = lang.block_index(), rows * cols, lang.block_count()
    # The mask shows the compiler that there is a step. If it sees a way round the loop, it serialises wgmma.
    steps = ((g.k - 1) // p.block_k & 2**30 - 1) + 1

    a_map, b_map = g.a.tensor_map(p.block_m, 64), g.b.tensor_map(p.block_n, 64)
    stage_size = (p.block_m + p.block_n) * p.block_k
    tiles = lang.shared(p.stages * stage_size, F16, align=1024)  # the swizzle repeats every 1,024 bytes
    filled, drained = lang.shared(p.stages, U64), lang.shared(p.stages, U64)
    with when(thread < p.stages):
        lang.barrier_init(filled + thread, 1)
        lang.barrier_init(drained + thread, p.warpgroups)
        lang.fence_barrier_init()  # or TMA may count on a barrier that isn't set up
    lang.sync_block()  # and so may the other threads
    lang.wait_for_previous_kernel()  # which may still be writing the operands: the set-up above overlaps it
    lang.allow_next_kernel()

    def corner(tile: Value) -> tuple[Value, Value]:
        band = tile // cols // p.group * p.group  # its first row
        inside, height = tile - band * cols, lang.minimum(p.group, rows - band)
        across = inside // height
        return (band + inside - across * height) * p.block_m, across * p.block_n

    def at(row: Index, k: int) -> Index:
        """A swizzled row has 64 values. For each 64 of K, a stage has A's rows and then B's."""
        return (k // 64 * (p.block_m + p.block_n) + row) * 64 + k % 64

    def advance(turn: Var) -> None:
        turn.set((turn + 1) % (2 * p.stages))  # a barrier tells only odd laps from even ones

    def wait_for_room(turn: Value) -> None:
        """Wait until the consumers have drained this turn's stage. On the first lap this passes at once."""
        lang.barrier_wait(drained + turn % p.stages, turn // p.stages % 2 ^ 1)

    def release(turn: Value) -> None:
        with when(thread % 128 == 0):
            lang.barrier_arrive(drained + turn % p.stages)

    def fetch(top: Value, left: Value, k_start: Value, turn: Value) -> None:
        stage, done = tiles + turn % p.stages * stage_size, filled + turn % p.stages
        wait_for_room(turn)  # or the copies land under MMAs that still read the stage
        lang.barrier_arrive_expect(done, 2 * stage_size)
        for k in range(0, p.block_k, 64):
            lang.tma_load(stage + at(0, k), a_map, (top, k_start + k), done)
            lang.tma_load(stage + at(p.block_m, k), b_map, (left, k_start + k), done)

    def accumulators() -> dict[int, Registers]:
        return {y: Registers.filled(words, 0, F32 if p.sum_bits == 32 else U32) for y in mma_tiles}

    def multiply(acc: dict[int, Registers], turn: Value, step: Value) -> None:
        stage = tiles + turn % p.stages * stage_size
        a, b = (
            lang.matrix_descriptor(stage + at(first, 0), leading=0, stride=1024, swizzle=128)
            for first in (row, p.block_m)
        )
        lang.barrier_wait(filled + turn % p.stages, turn // p.stages % 2)  # or the MMAs read stale bytes
        lang.wgmma_fence()  # or they may overtake this thread's own use of the accumulators
        for k in range(0, p.block_k, 16):
            for y in mma_tiles:  # a descriptor counts in 16 bytes, which is 8 values
                lang.wgmma(acc[y], a + at(y, k) // 8, b + at(0, k) // 8, F16, accumulate=k > 0 or step > 0)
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

    def produce() -> None:
        turn = Var(0)
        for tile in loop(*own_tiles, unroll=1):
            top, left = corner(tile)
            for step in loop(0, steps, unroll=1):
                fetch(top, left, step * p.block_k, turn)
                advance(turn)

    def consume() -> None:
        acc, turn = accumulators(), Var(0)
        for tile in loop(*own_tiles, unroll=1):
            for step in loop(0, steps, unroll=1):
                multiply(acc, turn, step)
                lang.wgmma_wait(1)  # until here the step before is reading its stage
                with when(step > 0):
                    release(turn - 1)
                advance(turn)
            top, left = corner(tile)
            lang.wgmma_wait(0, *acc.values())  # until here the MMAs are writing the accumulators
            release(turn - 1)
            store(acc, top, left)
            if g.reads_c:  # shows the compiler that it can load C into these registers
                for sums in acc.values():
                    sums.fill(0)

    with when(warp < 4 * p.warpgroups):
        lang.claim_registers(p.registers)
        consume()
    with otherwise():
        lang.release_registers(32)
        with when(warp == 4 * p.warpgroups), when(lang.elect_one()):
            produce()
