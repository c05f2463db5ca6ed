"""Read only the blocks that aren't zero.

Bottleneck: the time is that of reading the weights, even if most of them are zero.
Change: B is a `gs.BlockSparse`, with a list of 32 x 32 blocks for each 32 of its columns. The warps share out
that list instead of K.
Price: a block's place in K must be loaded before its part of A can be, and long lists finish last.
"""

from dataclasses import dataclass

from gemmsmith import lang
from gemmsmith.ladder.gemm import Gemm
from gemmsmith.ladder.tile import Tile, choice, require
from gemmsmith.ladder.weight_formats import SPARSE
from gemmsmith.lang import F16, F32, I32, I64, Registers, Value, loop, when

FORMAT = SPARSE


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

    values = g.array("values", F16)
    starts, k_blocks, places = (g.array(name, I32) for name in ("starts", "k_blocks", "places"))
    for entry in loop(starts[left // 32] + warp, starts[left // 32 + 1], p.warps, unroll=2):
        block = places[entry].to(I64) * 1024 + row * 32 + along
        multiply(32 * k_blocks[entry], {x: pairs([*values.load_vector(block + x * 32, 8)]) for x in acc})

    partial_sums = lang.shared(p.warps * 512, F32)
    for x, sums in acc.items():
        partial_sums.store_vector(warp * 512 + x * 16 + lane * 4, [*sums])
    lang.sync_block()
    with when(warp < 4):  # which adds up 8 columns, in the order of the warps
        parts = [partial_sums.load_vector(i * 512 + thread * 4, 4) for i in range(p.warps)]
        totals = [sum(rest, first) for first, *rest in zip(*parts, strict=True)]
        for half in range(2):
            g.update(top + row + 8 * half, left + 8 * warp + lane % 4 * 2, totals[2 * half : 2 * half + 2])
