"""Every kernel that the planner can choose unasked. Each one costs a compile when it is first chosen."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from gemmsmith.kernels import round_up
from gemmsmith.kernels.wgmma import MMA_M, Types


class TileConfig(NamedTuple):
    kernel: str
    block_m: int
    block_n: int
    cluster_m: int = 1
    cluster_n: int = 1
    split: int = 1
    blocks: int = 1  # that the stages should leave room for on an SM

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n * self.split


# For fp16 and bf16, summed in float32. A plain product has ANY_WIDTH and ONE_WIDTH instead.
MENU = (
    # Large products. The odd sizes are there to fill the last wave.
    *(TileConfig("persistent", 128, n, cluster_m=2) for n in (256, 240, 224, 192, 160, 144)),
    TileConfig("persistent", 256, 160, cluster_n=2),
    *(TileConfig("persistent", 192, n, cluster_n=2) for n in (192, 176, 160, 144, 112, 96)),
    # The same with a long K, where Stream-K fills the last wave
    TileConfig("stream_k", 128, 256, cluster_m=2),
    # About one wave
    *(TileConfig("persistent", m, n) for m, n in ((256, 144), (64, 112))),
    *(TileConfig("persistent", 192, n) for n in (192, 160, 128, 96, 80)),
    *(TileConfig("persistent", 128, n) for n in (256, 224, 176, 144, 112, 96, 80)),
    TileConfig("persistent", 64, 96, cluster_m=2),
    TileConfig("persistent", 64, 128, cluster_n=2),
    # A short K, where a tile takes about as long to store as to multiply
    *(TileConfig("ping_pong", 128, n) for n in (192, 160, 128, 64)),
    *(TileConfig("ping_pong", 64, n) for n in (256, 224, 192, 160, 128, 96, 80, 64, 48)),
    *(TileConfig("ping_pong", m, n, cluster_n=2) for m, n in ((128, 192), (128, 160), (64, 96))),
    *(TileConfig("ping_pong", m, n, cluster_m=2) for m, n in ((128, 192), (128, 176), (64, 192))),
    # With room for two blocks, the next kernel's can set itself up while this one runs.
    *(TileConfig("persistent", m, n, blocks=2) for m, n in ((128, 64), (64, 96), (64, 64), (64, 32))),
    # Few tiles and a long K
    *(TileConfig("split_k", 192, n, split=2) for n in (192, 160, 144, 96)),
    *(TileConfig("split_k", 128, n, split=2) for n in (256, 192, 128)),
    *(TileConfig("split_k", 128, n, split=3) for n in (192, 128, 64)),
    *(TileConfig("split_k", 128, n, split=4) for n in (192, 128)),
    TileConfig("split_k", 192, 96, split=4),
    *(TileConfig("split_k", 64, n, split=4) for n in (128, 96, 64)),
    *(TileConfig("split_k", 64, n, split=8) for n in (96, 64, 32)),
    # The same with multicast, since blocks that split K have no loads in common
    *(TileConfig("split_k", 128, n, cluster_m=2, split=2) for n in (192, 160)),
    *(TileConfig("split_k", 128, n, cluster_n=2, split=2) for n in (192, 160, 128, 96)),
    *(TileConfig("split_k", m, n, cluster_n=2, split=2) for m, n in ((192, 144), (64, 112))),
    *(TileConfig("split_k", 128, n, cluster_n=4, split=2) for n in (128, 64)),
    *(TileConfig("split_k", m, n, cluster_n=4, split=2) for m, n in ((192, 96), (64, 128), (64, 112))),
    # A short M or N
    *(TileConfig("split_k", 64, 48, split=split, blocks=2) for split in (2, 4)),
    *(TileConfig("split_k", 64, 32, split=split, blocks=2) for split in (1, 2, 4, 8)),
    *(TileConfig("split_k", 64, 24, split=split, blocks=2) for split in (1, 4)),
    *(TileConfig("split_k", 64, 16, split=split, blocks=2) for split in (2, 4, 8)),
    *(TileConfig("split_k", 64, 8, split=split, blocks=2) for split in (1, 3, 4, 8)),
    TileConfig("split_k", 128, 8, blocks=2),
    # The same with large weights. Smaller blocks could start in pairs, and leave SMs idle.
    *(TileConfig("split_k", 192, n, split=2) for n in (32, 16)),
    *(TileConfig("split_k", 128, n, split=split) for n, split in ((32, 4), (16, 3))),
    *(TileConfig("split_k", 64, n, split=2) for n in (128, 112, 64, 32, 16)),
    *(TileConfig("split_k", m, n) for m, n in ((192, 16), (128, 16), (64, 16), (64, 64))),
)

# A plain product's kernel takes the width of its tiles as an argument, along with its multicast. It has a
# main loop for every width above one of these numbers, up to the next. Each number is about the widest that
# still gets some number of stages or of threads.
_WIDEST = {
    64: (32, 64, 128, 192, 256),
    128: (32, 64, 112, 144, 208, 256),
    192: (64, 112, 160, 192),
    256: (64, 128, 160, 192),
}
_WIDEST_PING_PONG = 32, 64, 112, 144, 192  # with 128 rows
_WIDEST_IN_BOXES = 32, 64, 128, 192, 256  # if B isn't K-major, since its tile then has boxes of 64 columns
# A main loop that decodes is long, so a kernel holds only four.
_WIDEST_DECODING = {64: (64, 96, 128, 160, 192), 128: tuple(range(64, 257, 32)), 192: (64, 96, 128, 160)}

_PAIRS = (1, 1), (2, 1), (1, 2)
_FOURS = (4, 1), (2, 2), (1, 4)


def _each(
    kernel: str, block_m: int, widest: Sequence[int], multicasts: Sequence[tuple[int, int]], split: int = 1
) -> list[TileConfig]:
    return [TileConfig(kernel, block_m, n, *x, split) for n in widest for x in multicasts]


# The menu of such a product. These kernels can also swap the operands and transpose each tile on its way out,
# so that either M or N comes in fine steps. A small tile waits for the L2, so more blocks share its loads.
ANY_WIDTH = (
    *_each("persistent", 128, (256, 208), _PAIRS),
    *_each("persistent", 128, (112,), (*_PAIRS, (4, 2))),
    *_each("persistent", 192, (192, 160), _PAIRS),
    *_each("persistent", 192, (112,), _PAIRS + _FOURS),
    *_each("persistent", 256, (160, 128), _PAIRS),
    *_each("ping_pong", 128, (192, 144), _PAIRS),
    *_each("ping_pong", 64, (256,), ((1, 1), (1, 2))),
    *_each("ping_pong", 64, (192, 128, 64), (*_PAIRS, (4, 1), (1, 4))),
    # Few tiles and a long K. These split it through scratch memory,
    *_each("split_k", 192, (192, 160), ((1, 1), (1, 2))),
    *_each("split_k", 128, (208, 144), (*_PAIRS, (2, 2))),
    *_each("split_k", 128, (112,), ((1, 2), (1, 4))),
    *_each("split_k", 64, (128, 64), ((1, 1), (1, 2), (1, 4), (2, 2), (2, 4))),
    # and these within a cluster too.
    *_each("split_k", 192, (160, 112), ((1, 1), (1, 2), (2, 2), (1, 4)), split=2),
    *_each("split_k", 128, (208, 144, 112), ((1, 2), *_FOURS), split=2),
    *_each("split_k", 128, (64,), ((2, 2), (1, 4)), split=2),
    *_each("split_k", 64, (128, 64), ((1, 2), (2, 1), *_FOURS), split=2),
    *_each("split_k", 128, (112,), _PAIRS[1:], split=4),
    *_each("split_k", 64, (128, 64), _PAIRS, split=4),
)
# And these, which are compiled for one width, since they then start sooner
ONE_WIDTH = (
    *(x for x in MENU if x.block_n <= 64 and x.cluster_m * x.cluster_n == 1),
    *(x for x in MENU if x.block_n > 64 and (x.blocks > 1 or x.kernel == "stream_k")),
    *(TileConfig("ping_pong", m, n) for m, n in ((128, 128), (64, 128), (64, 96))),
    TileConfig("persistent", 192, 96),
)


def widths_around(config: TileConfig, *, b_k_major: bool, decodes: bool = False) -> tuple[int, ...]:
    """Return all the widths of the kernel that has this tile, or none if its width can't be an argument."""
    widest = _WIDEST.get(round_up(config.block_m, MMA_M), ()) if b_k_major else _WIDEST_IN_BOXES
    if b_k_major and (config.kernel, config.block_m) == ("ping_pong", 128):
        widest = _WIDEST_PING_PONG
    if decodes:
        widest = _WIDEST_DECODING.get(config.block_m, ())
    if config.kernel == "stream_k" or (decodes and (config.kernel == "ping_pong" or not b_k_major)):
        return ()
    step = 8 if b_k_major else 16  # or a tile would start in the middle of a sector
    ranges = (range(low + step, high + 1, step) for low, high in pairwise(widest))
    return tuple(next((x for x in ranges if config.block_n in x), ()))


_SMALL_RESULTS = (
    TileConfig("persistent", 128, 128, cluster_m=2),
    TileConfig("persistent", 128, 128),
    TileConfig("persistent", 128, 64, cluster_m=2),
    TileConfig("split_k", 128, 128, split=2),
    *(TileConfig("split_k", 64, n, split=split, blocks=2) for n in (16, 32) for split in (1, 2, 4)),
    TileConfig("split_k", 64, 16, split=8, blocks=2),
)
_TWO_BLOCKS = (TileConfig("persistent", 64, 64, blocks=2), TileConfig("split_k", 64, 64, split=2, blocks=2))
# For tf32, 8-bit integers, and fp16 summed in fp16
_DIRECT = (
    TileConfig("persistent", 128, 256, cluster_m=2),
    TileConfig("stream_k", 128, 256, cluster_m=2),
    TileConfig("persistent", 128, 192),
    TileConfig("persistent", 64, 128),
    *_TWO_BLOCKS,
    *_SMALL_RESULTS,
)
# These need a second set of sums, and more than one warpgroup on an SM to take turns.
_FP8 = (
    TileConfig("persistent", 128, 256, cluster_m=2),
    TileConfig("persistent", 128, 192, cluster_m=2),
    TileConfig("persistent", 64, 192),  # for a short M, where memory is the limit
    *_TWO_BLOCKS,
    *_SMALL_RESULTS,
)
_HALVES = (
    *(TileConfig("persistent", 128, n, cluster_m=2) for n in (192, 176, 160)),
    *_TWO_BLOCKS,
    *_SMALL_RESULTS,
)


# Also these, for epilogues that take long enough to be worth hiding
PING_PONG = (
    TileConfig("ping_pong", 128, 192, cluster_m=2),
    TileConfig("ping_pong", 128, 128, cluster_m=2),
    TileConfig("ping_pong", 64, 256, cluster_m=2),
)

# Also these, for reductions. The first leaves registers to find an index, and the others suit small products.
REDUCING = (
    TileConfig("ping_pong", 128, 160, cluster_m=2),
    TileConfig("ping_pong", 64, 128, cluster_m=4),
    *(TileConfig("ping_pong", 128, n) for n in (32, 16)),
)


# For codes as A. The columns are tokens, and a tile decodes each of its weights once for all of them.
CODED = (
    # A few tokens, where the streaming kernel can't run
    *(TileConfig("split_k", 128, 16, split=split, blocks=2) for split in (1, 2, 4, 8)),
    # Too few tiles to fill the GPU
    *(TileConfig("split_k", 64, n, split=split) for n in (32, 48, 64, 96, 128) for split in (2, 4)),
    *(TileConfig("split_k", 128, n, split=2) for n in (48, *range(32, 257, 32))),
    *(TileConfig("split_k", 128, n, split=3) for n in range(32, 193, 32)),
    *(TileConfig("split_k", 128, n, split=4) for n in (48, *range(32, 161, 32))),
    TileConfig("split_k", 128, 32, split=8, blocks=2),
    *(TileConfig("split_k", 192, n, split=2) for n in (96, 128, 160)),
    # Widths in fine steps fill the last wave.
    *(TileConfig("persistent", 64, n) for n in (48, *range(32, 193, 32))),
    *(TileConfig("persistent", 128, n) for n in range(32, 257, 16)),
    *(TileConfig("persistent", 128, n, cluster_m=2) for n in range(128, 257, 32)),
    *(TileConfig("persistent", 192, n) for n in range(64, 161, 16)),
    # Many waves, or a format that is slow to decode
    *(TileConfig("persistent", 128, n, cluster_m=2) for n in range(272, 385, 16)),
    *(TileConfig("stream_k", 128, n, cluster_m=2) for n in (192, 256, 352)),
    *(TileConfig("stream_k", 128, n) for n in (128, 160, 224)),
)

# With batch_invariant=True. Where K can't be split, few blocks must draw all the bandwidth, by many stages.
UNSPLIT = tuple(TileConfig("split_k", 64, n) for n in (8, 16, 32, 64))

# With max_sms, for a short M or N and more tiles than blocks
NARROW = (TileConfig("persistent", 128, 16), TileConfig("persistent", 128, 64))


def menu_for(types: Types, *, ping_pong: bool = False, transforms: bool = False) -> tuple[TileConfig, ...]:
    more = PING_PONG if ping_pong and not types.promotes else ()
    if types.is_plain and transforms and not ping_pong:  # one warpgroup transforms while another multiplies
        return tuple(x._replace(kernel="persistent") if x.kernel == "ping_pong" else x for x in MENU)
    if types.is_plain:
        return MENU + more
    if types.promotes:
        return _HALVES if types.in_halves else _FP8
    return _DIRECT + more
