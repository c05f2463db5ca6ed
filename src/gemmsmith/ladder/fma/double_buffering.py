"""Load the next operands while multiplying these.

Bottleneck: at each step along K the whole block waits for global memory, and after each barrier for shared.
Change: two of everything. The next tiles travel to registers and then to a second buffer, and the next
fragments to a second set of registers, all under the multiply-adds. One barrier a step is then enough.
Price: twice the shared memory for a given block_k, and nearly every register. With its waits hidden, a block
needs fewer warps and no deep steps, so the defaults change to 8 x 16 accumulators a thread and a block_k of
8.
"""

from dataclasses import dataclass

from gemmsmith.ladder.gemm import Cursor, Gemm
from gemmsmith.ladder.tile import Tile, choice, require
from gemmsmith.lang import (
    F32,
    Index,
    Registers,
    Shared,
    Value,
    Var,
    fma,
    loop,
    shared,
    sync_block,
    thread_index,
    where,
)


@dataclass(frozen=True, kw_only=True)
class Params(Tile):
    block_m: int = choice(128, 64)
    block_n: int = choice(128, 64, 256)
    block_k: int = choice(8, 16)
    thread_m: int = choice(8, 16)
    thread_n: int = choice(16, 8)
    lanes_n: int = choice(4, 8)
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
    # The threads load each tile in passes of whole rows.
    a_row, a_col, a_pass = 4 * thread // p.block_k, 4 * thread % p.block_k, 4 * p.threads // p.block_k
    b_row, b_col, b_pass = 4 * thread // p.block_n, 4 * thread % p.block_n, 4 * p.threads // p.block_n
    require(p.thread_m % 4 == p.thread_n % 4 == p.block_k % 4 == 0, "sizes must be whole vectors of 4")
    require(a_pass * p.block_k == b_pass * p.block_n == 4 * p.threads, "the threads must make whole rows")
    require(p.block_m % a_pass == p.block_k % b_pass == 0, "the passes must make whole tiles")
    require(p.thread_m * p.thread_n + 48 <= p.most_registers, "the accumulators need too many registers")
    a_size, b_size = p.block_m * p.block_k, p.block_k * p.block_n
    require(p.block_k in (8, 16, 32) and p.block_m % 32 == p.block_n % 32 == 0, "rows must span the banks")
    shift = 32 // (p.block_k // 4)  # a warp stores this many rows of A, for each 4 of K
    side_size = a_size + 32 + b_size
    a_shared = shared(2 * side_size, F32)
    b_shared = a_shared + (a_size + 32)
    from_a, from_b = Cursor(g.a, top + a_row, a_col), Cursor(g.b, b_row, left + b_col)

    def a_at(k: Index, m: Index) -> Index:
        return k * p.block_m + m + k // 4 * shift

    def b_at(k: Index, n: Index) -> Index:
        return k * p.block_n + n

    a_downs, b_downs = range(0, p.block_m, a_pass), range(0, p.block_k, b_pass)
    places = a_shared + a_at(a_col, a_row), b_shared + b_at(b_row, b_col), a_shared + row, b_shared + col
    addresses, to_other_side = [Var(place.address) for place in places], Var(4 * side_size)
    a_in, b_in, a_out, b_out = (Shared(address, F32) for address in addresses)

    def fetch() -> tuple[list[list[Value]], list[list[Value]]]:
        return [from_a.run(down, 4) for down in a_downs], [from_b.run(down, 4) for down in b_downs]

    def put_on_other_side(a_runs: list[list[Value]], b_runs: list[list[Value]]) -> None:
        for address in addresses:
            address.set(address + to_other_side)
        to_other_side.set(-to_other_side)
        for down, run in zip(a_downs, a_runs, strict=True):
            for i, value in enumerate(run):
                a_in[a_at(i, down)] = value
        for down, run in zip(b_downs, b_runs, strict=True):
            b_in.store_vector(b_at(down, 0), run)
        sync_block()  # it also shows that every thread has left the side that is filled next

    def fragments(k: int) -> list[Value]:
        b = [v for i in range(0, warp_n, 4 * p.lanes_n) for v in b_out.load_vector(b_at(k, i), 4)]
        a = [v for i in range(0, warp_m, 4 * lanes_m) for v in a_out.load_vector(a_at(k, i), 4)]
        return a + b

    acc = [Registers.filled(p.thread_n, 0.0) for _ in range(p.thread_m)]
    put_on_other_side(*fetch())
    ready = [Var(value) for value in fragments(0)]
    for k_start in loop(0, g.k, p.block_k, unroll=1):
        onward = where(k_start + p.block_k < g.k, p.block_k, 0)  # the last step fetches its own tiles again
        from_a.move(0, onward)
        from_b.move(onward, 0)
        fetched = fetch()
        for k in range(p.block_k):
            if k == p.block_k - 1:
                put_on_other_side(*fetched)
            coming = fragments((k + 1) % p.block_k)
            a, b = ready[: p.thread_m], ready[p.thread_m :]
            for x in range(p.thread_n):  # in a snake, each reuses an operand and reads only two registers
                for y in range(p.thread_m)[:: 1 if x % 2 else -1]:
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
