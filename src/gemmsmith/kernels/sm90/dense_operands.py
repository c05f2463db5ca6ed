"""The loads of a dense product's operands: multicast, cache policies, and a prefetch into the L2."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, TensorMapSpec
from gemmsmith.core.problem import Problem
from gemmsmith.kernels import batches, ceil_div
from gemmsmith.kernels.batches import Batches
from gemmsmith.kernels.operands import gather
from gemmsmith.kernels.operands.tma import WIDEST_BOX, CodeTile, Load, SmemTile
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.kernels.sm90.block import Block
from gemmsmith.kernels.sm90.parts import Work
from gemmsmith.kernels.sm90.tiles import Tiling
from gemmsmith.kernels.wgmma import ROW_BYTES
from gemmsmith.lang import I32, Arguments, Index, TensorMap, Value, loop, otherwise, when

_PREFETCHER = 3  # a consumer warp, so as not to hold up the first copy
# An operand with few readers streams through the L2, and its lines are evicted first. Unless it is several
# times the size of the result, that loses up to 25%.
_FEW_READERS, _TIMES_THE_RESULT = 2, 4
# A longer product gains nothing by a prefetch, and the kernel before it may evict the lines again.
_MOST_PREFETCHED_BYTES, _PREFETCHED_K_TILES = 12 * 2**20, 4
# Further K tiles would delay the first one, unless the operands are this small.
_SMALL_BYTES, _SMALL_PREFETCHED_K_TILES = 2 * 2**20, 16


def _shrinks(tile: SmemTile | CodeTile) -> TypeGuard[SmemTile]:
    return isinstance(tile, SmemTile) and tile.k_major


def _has_edge(tiling: Tiling) -> bool:
    """Return whether B's last box has a tensor map of its own, which ends where a narrowed tile does."""
    return bool(tiling.widths) and tiling.is_plain and not tiling.b_k_major


def _by_tma(tiling: Tiling) -> slice:
    """Return which of A and the Bs TMA loads. A gathered operand has a loader of its own."""
    return slice(None) if tiling.gather is None else slice(1, None) if tiling.gather.is_a else slice(1)


def box_rows(tile: SmemTile, rows: int) -> int:
    """TMA makes a row of zeros more slowly than it fetches one, so a short operand's box shrinks."""
    count = tile.multicast_size
    return min(tile.box_rows, ceil_div(rows, count))


def prefetched_k_tiles(operand_bytes: Any) -> Any:
    """Return the most K tiles that are brought into the L2 before the previous kernel ends.

    The cost model passes an array of sizes.
    """
    more = (_SMALL_PREFETCHED_K_TILES - _PREFETCHED_K_TILES) * (operand_bytes <= _SMALL_BYTES)
    return _PREFETCHED_K_TILES * (operand_bytes <= _MOST_PREFETCHED_BYTES) + more


def arguments(tiling: Tiling, problem: Problem, parts: int = 1) -> dict[str, Argument]:
    """Return the operands' tensor maps and cache policies. `parts` of the batches are parts of K."""
    a, down, across = problem.a, *tiling.tiles(problem)
    operands, total_bytes = [(tiling.left, a, across, problem.n, tiling.rows)], a.distinct_bytes
    for b in problem.bs:
        operands.append((tiling.b, b.transposed(), down, problem.m, tiling.width))
        total_bytes += b.distinct_bytes
    if tiling.codes:  # decoding leaves the memory idle enough for a prefetch at any size
        total_bytes = min(total_bytes, _MOST_PREFETCHED_BYTES)
    prefetched, matrices = prefetched_k_tiles(total_bytes), a.batches // parts
    # Where many tiles share each line, a miss brings in the next K tile's too.
    fetched_bytes = 2 * ROW_BYTES if min(down, across) > _FEW_READERS and not prefetched else ROW_BYTES
    found: dict[str, Argument] = {"prefetched_k_tiles": prefetched}
    for name, (tile, x, readers, other, used) in zip(tiling.operand_names, operands, strict=False):
        if name not in tiling.operand_names[_by_tma(tiling)]:
            found |= gather.arguments(x)
            continue
        is_largest = x.shape[-2] >= other and problem.k > _TIMES_THE_RESULT * other
        is_broadcast = matrices > 1 and x.distinct_matrices().batches < matrices
        found[f"{name}_streams"] = int(readers <= _FEW_READERS and is_largest and not is_broadcast)
        if _shrinks(tile):
            rows = found[f"{name}_box_rows"] = box_rows(tile, min(x.shape[-2], used))
            found |= tile.arguments(name, x, rows, fetched_bytes)
        else:
            found |= tile.arguments(name, x)
            if tiling.widths:
                found[f"{name}_box_rows"] = tile.box_rows
    if _has_edge(tiling) and isinstance(whole := found["b"], TensorMapSpec):
        found["b_edge"] = whole._replace(box=(*whole.box[:-1], (tiling.width - 1) % WIDEST_BOX + 1))
        found["b_bytes"] = tiling.width * ROW_BYTES
    return found


def _which_are_shared(counts: Sequence[Index]) -> Iterator[tuple[bool, ...]]:
    """Yield which operands have more than one block to fetch them, inside the branch where that is so.

    A branch for each copy would slow the producer, which has no time to spare with a small tile.
    """
    if not counts:
        yield ()
        return
    for others in _which_are_shared(counts[1:]):
        if isinstance(counts[0], int):
            yield counts[0] > 1, *others
            continue
        with when(counts[0] == 1):
            yield False, *others
        with otherwise():
            yield True, *others


class DenseOperands:
    """Each list here has an entry for A, and then one for each B, apart from any that is gathered."""

    def __init__(self, block: Block, args: Arguments, batch: Batches) -> None:
        t, self.block, self.own = block.tiling, block, _by_tma(block.tiling)
        names, self.tiles = t.operand_names[self.own], [t.left, *[t.b] * t.b_count][self.own]
        dtypes = [t.left_dtype, *[t.types.b] * t.b_count][self.own]
        self.maps = [args.tensor_map(*x) for x in zip(names, dtypes, strict=True)]
        self.batch_strides = [batch.strides(name) for name in names]

    def set_up(self, args: Arguments, releasers: int, first_work: Work | None) -> None:
        """Set up the block, and prefetch for `first_work` if that is known."""
        block, t = self.block, self.block.tiling
        names = t.operand_names[self.own]
        self.counts = [block.multicast.across, *[block.multicast.down] * t.b_count][
            self.own
        ]  # that fetch a share
        self.prefetched_k_tiles = args.scalar("prefetched_k_tiles", I32)
        self.streams = [args.scalar(f"{name}_streams", I32) for name in names]
        self.box_rows = [
            args.scalar(f"{name}_box_rows", I32) if _shrinks(tile) or t.widths else None
            for name, tile in zip(names, self.tiles, strict=True)
        ]
        self.filled_bytes = [
            rows * (count * tile.layers * ROW_BYTES)
            if rows is not None and _shrinks(tile)
            else tile.stage_bytes
            for tile, rows, count in zip(self.tiles, self.box_rows, self.counts, strict=True)
        ]
        self.edges: list[TensorMap | None] = [None] * len(self.maps)
        if _has_edge(t):
            self.edges[-1] = args.tensor_map("b_edge", t.types.b)
            self.filled_bytes[-1] = args.scalar("b_bytes", I32)
        self.block.set_up([*self.maps, *filter(None, self.edges)], releasers)
        if first_work:
            self._prefetch(first_work)
        self._clear_unfilled_rows()

    def layers(self, corner: Place) -> list[Value]:
        """Return the layer of each tensor map that holds a tile's matrix."""
        return [batches.offset(corner.batch, strides) for strides in self.batch_strides]

    def loads(
        self, corner: Place, layers: Sequence[Value], first: Index, k_tiles: Value, k_shift: Index = 0
    ) -> Iterator[list[Load]]:
        """Loop over a tile's stages, for `k_tiles` K tiles from `first` on."""
        policies = [lang.cache_policy(x != 0) for x in self.streams]
        shares = self._shares(corner)
        operands = self.tiles, self.maps, layers, self.filled_bytes, shares, self.box_rows, policies
        for are_shared in _which_are_shared(self.counts):
            for k_tile in loop(first, first + k_tiles, unroll=1):
                yield [
                    Load(tile, source, layer, start, k_tile, size, share, receivers, k_shift, *others)
                    for tile, source, layer, size, (share, start, receivers), *others in zip(
                        *operands, are_shared, self.edges, strict=True
                    )
                ]

    def _shares(self, corner: Place) -> list[tuple[Value, Value, Value]]:
        """Return this block's share of each operand's tile, the tile's start, and the ranks that get it."""
        (of_a, same_rows), (of_b, same_cols) = self.block.shares()
        of_bs = [(of_b, corner.col, same_cols)] * self.block.tiling.b_count
        return [(of_a, corner.row, same_rows), *of_bs][self.own]

    def _prefetch(self, work: Work) -> None:
        """Of the blocks that read the same rows of an operand, each brings another K tile into the L2."""
        block, t = self.block, self.block.tiling
        with when((self.block.warp == _PREFETCHER) & (self.prefetched_k_tiles > 0)), when(lang.elect_one()):
            corner = work.corner()
            k_tile_of_a = corner.col // (block.columns * block.multicast.across)
            k_tiles = [k_tile_of_a, *[corner.row // (t.block_m * block.multicast.down)] * t.b_count][self.own]
            layers = self.layers(corner)
            operands = zip(
                self.tiles, self.box_rows, self._shares(corner), self.maps, layers, k_tiles, strict=True
            )
            for tile, rows, (share, start, _), source, layer, k_tile in operands:
                with when(k_tile < lang.minimum(work.k_tiles, self.prefetched_k_tiles)):
                    k = (work.first_k_tile + k_tile) * t.block_k
                    for _, row, col in tile.boxes(share, start, k, rows):
                        lang.tma_prefetch(source, (layer, row, col))

    def _clear_unfilled_rows(self) -> None:
        """Write zeros, in every stage, to the rows that a shrunken box never fills."""
        t = self.block.tiling
        start = t.a.stage_bytes if self.own.start else 0
        sizes = [t.left.stage_bytes, *[self.block.columns * ROW_BYTES] * t.b_count][self.own]
        for tile, filled, size in zip(self.tiles, self.filled_bytes, sizes, strict=True):
            if _shrinks(tile):
                starts = range(start, start + tile.stage_bytes, tile.layer_bytes)
                self.block.clear_unfilled(starts, filled // tile.layers, size)
            start += tile.stage_bytes
