"""Load the next operands while multiplying these.

Bottleneck: at each step along K the whole block waits for global memory, and after each barrier for shared.
Change: two of everything. The next tiles travel to registers and then to a second buffer, and the next
fragments to a second set of registers, all under the multiply-adds. One barrier a step is then enough.
Price: twice the shared memory, and nearly every register.
"""

from dataclasses import dataclass

from gemmsmith.ladder.gemm import Gemm
from gemmsmith.ladder.tile import Tile, choice, require
from gemmsmith.lang import (
    F32,
    Index,
    Registers,
    Value,
    Var,
    fma,
    loop,
    shared,
    sync_block,
    thread_index,
)


@dataclass(frozen=True, kw_only=True)
class Params(Tile):
    block_m: int = choice(128, 64, 256)
    block_n: int = choice(128, 64, 256)
    block_k: int = choice(8, 16)
    thread_m: int = choice(16, 8)
    thread_n: int = choice(8, 16)
    lanes_n: int = choice(8, 4)
    blocks_per_multiprocessor: int = choice(2, 1)

    @property
    def threads(self) -> int:
        return self.block_m // self.thread_m * (self.block_n // self.thread_n)


def kernel(p: Params, g: Gemm) -> None:
    (top, left), thread = g.corner(p), thread_index()
    lane, warp = thread % g.warp_size, thread // g.warp_size
    lanes_m = g.warp_size // p.lanes_n
    warp_m, warp_n = lanes_m * p.thread_m, p.lanes_n * p.thread_n
    require(p.lanes_n in (2, 4, 8, 16), "lanes_n must be 2, 4, 8 or 16")
    require(p.block_m % warp_m == p.block_n % warp_n == 0, "a warp's tile must divide the block's")
    # In this zigzag, four lanes read two addresses of A and two of B, so their loads can merge.
    row = warp // (p.block_n // warp_n) * warp_m + (lane // (2 * p.lanes_n) * 2 + lane % 2) * 4
    col = warp % (p.block_n // warp_n) * warp_n + lane // 2 % p.lanes_n * 4
    a_size, b_size = p.block_m * p.block_k, p.block_k * p.block_n
    require(
        a_size % (4 * p.threads) == b_size % (4 * p.threads) == 0, "the threads must divide both tiles evenly"
    )
    require(p.thread_m % 4 == p.thread_n % 4 == p.block_k % 4 == 0, "sizes must be whole vectors of 4")
    require(p.block_k in (8, 16, 32) and p.block_m % 32 == p.block_n % 32 == 0, "rows must span the banks")
    shift = 32 // (p.block_k // 4)  # a warp stores this many rows of A, for each 4 of K
    a_shared, b_shared = shared(2 * a_size, F32), shared(2 * b_size, F32)

    def a_at(k: Index, m: Index) -> Index:
        return k * p.block_m + (m ^ k // 4 * shift)

    def b_at(k: Index, n: Index) -> Index:
        return k * p.block_n + n

    a_runs = [4 * (thread + first) for first in range(0, a_size // 4, p.threads)]
    b_runs = [4 * (thread + first) for first in range(0, b_size // 4, p.threads)]

    def fetch(depth: Index) -> tuple[list[list[Value]], list[list[Value]]]:
        return (
            [g.a.run(top + i // p.block_k, depth + i % p.block_k, 4) for i in a_runs],
            [g.b.run(depth + i // p.block_n, left + i % p.block_n, 4) for i in b_runs],
        )

    def put(side: Value, from_a: list[list[Value]], from_b: list[list[Value]]) -> None:
        for i, values in zip(a_runs, from_a, strict=True):
            for j, value in enumerate(values):
                a_shared[side * a_size + a_at(i % p.block_k + j, i // p.block_k)] = value
        for i, values in zip(b_runs, from_b, strict=True):
            b_shared.store_vector(side * b_size + b_at(i // p.block_n, i % p.block_n), values)
        sync_block()  # it also shows that every thread has left the other side, which is filled next

    def fragments(side: Value, k: int) -> list[Value]:
        a_tile, b_tile = a_shared + side * a_size, b_shared + side * b_size
        a = [v for i in range(0, warp_m, 4 * lanes_m) for v in a_tile.load_vector(a_at(k, row + i), 4)]
        b = [v for i in range(0, warp_n, 4 * p.lanes_n) for v in b_tile.load_vector(b_at(k, col + i), 4)]
        return a + b

    acc = [Registers.filled(p.thread_n, 0.0) for _ in range(p.thread_m)]
    side = Var(0)
    put(side, *fetch(0))
    ready = [Var(value) for value in fragments(side, 0)]
    for depth in loop(0, g.k, p.block_k, unroll=1):
        fetched = fetch(depth + p.block_k)  # zeros, after the last step
        for k in range(p.block_k):
            if k == p.block_k - 1:
                side.set(side ^ 1)
                put(side, *fetched)
            coming = fragments(side, (k + 1) % p.block_k)
            a, b = ready[: p.thread_m], ready[p.thread_m :]
            for y in range(p.thread_m):
                for x in range(p.thread_n):
                    acc[y][x] = fma(a[y], b[x], acc[y][x])
            for register, value in zip(ready, coming, strict=True):
                register.set(value)
    for y in range(p.thread_m):
        for x in range(0, p.thread_n, 4):
            g.update(
                top + row + y // 4 * 4 * lanes_m + y % 4,
                left + col + x * p.lanes_n,
                [acc[y][x + i] for i in range(4)],
            )
