"""Read one byte for each weight.

Bottleneck: the time is that of reading the weights, at two bytes each.
Change: B is a `gs.Codebook`. Each weight is an 8-bit code, which is looked up in a table and multiplied by
its row's scale. Each lane has a copy of the table in its own bank, so lookups never conflict.
Price: a lookup for each weight, 32 KiB of shared memory, and weights that are rounded to 256 values.
"""

from dataclasses import dataclass

from gemmsmith import lang
from gemmsmith.ladder.gemm import Gemm
from gemmsmith.ladder.tile import Tile, choice, require
from gemmsmith.ladder.weight_formats import CODED
from gemmsmith.lang import F16, F32, I32, U32, Registers, Value, loop, when

FORMAT = CODED


@dataclass(frozen=True, kw_only=True)
class Params(Tile):
    block_m: int = 16
    block_n: int = 32
    warps: int = choice(8, 4)
    blocks_per_multiprocessor: int = 2

    @property
    def threads(self) -> int:
        return 32 * self.warps


def kernel(p: Params, g: Gemm) -> None:
    require((p.block_m, p.block_n) == (16, 32), "the tile must be 16 x 32")
    require(p.warps >= 4, "it takes 4 warps to store the tile")
    (top, left), thread = g.corner(p), lang.thread_index()
    lane, warp = thread % 32, thread // 32
    row, along = lane // 4, lane % 4 * 8  # A lane loads 8 neighbours along K, from one row in every 8.
    acc = {x: Registers.filled(4, 0.0) for x in range(0, p.block_n, 8)}

    def pairs(values: list[Value]) -> list[Value]:
        return [lang.pack_pair(*values[i : i + 2]) for i in range(0, 8, 2)]

    def multiply(k: Value, weights: dict[int, list[Value]]) -> None:
        # The MMAs take these 8 as if they lay elsewhere in K. That is harmless, since A and B agree.
        upper, lower = (pairs(g.a.run(top + row + y, k + along, 8)) for y in (0, 8))
        for x, b in weights.items():
            for i in (0, 2):
                lang.mma(acc[x], [upper[i], lower[i], upper[i + 1], lower[i + 1]], b[i : i + 2], F16)

    codes, entries, scales = g.array("codes", U32), g.array("table", F16), g.array("scales", F16)
    table = lang.shared(256 * 32, U32)
    for i in loop(thread, 256 * 8, p.threads):
        table.store_vector(4 * i, [lang.pack_pair(entries[i // 8], entries[i // 8])] * 4)
    lang.sync_block()
    rows = {x: lang.minimum(left + row + x, g.n - 1) for x in acc}
    factors = {x: lang.pack_pair(scales[rows[x]], scales[rows[x]]) for x in acc}

    def decoded(x: int, words: list[Value]) -> list[Value]:
        found = [table[(word >> 8 * i & 255).to(I32) * 32 + lane] for word in words for i in range(4)]
        halves = (lang.permute_bytes(found[i], found[i + 1], 0x5410) for i in range(0, 8, 2))
        return [lang.multiply_pairs(pair, factors[x], F16) for pair in halves]

    for k in loop(64 * warp, g.k, 64 * p.warps, unroll=2):  # so that a lane still loads 16 bytes
        mine = k + 2 * along
        loaded = {x: [*codes.load_vector(g.b.index(rows[x], mine) // 4, 4, mine < g.k)] for x in acc}
        for j in (0, 2):
            multiply(k + along + 4 * j, {x: decoded(x, loaded[x][j : j + 2]) for x in acc})

    partial_sums = lang.shared(p.warps * 512, F32)
    for x, sums in acc.items():
        partial_sums.store_vector(warp * 512 + x * 16 + lane * 4, [*sums])
    lang.sync_block()
    with when(warp < 4):  # which adds up 8 columns, in the order of the warps
        parts = [partial_sums.load_vector(i * 512 + thread * 4, 4) for i in range(p.warps)]
        totals = [sum(rest, first) for first, *rest in zip(*parts, strict=True)]
        for half in range(2):
            g.update(top + row + 8 * half, left + 8 * warp + lane % 4 * 2, totals[2 * half : 2 * half + 2])
