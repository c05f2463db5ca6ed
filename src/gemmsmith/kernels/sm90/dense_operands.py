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
    """Return whether B's last box has a tensor map of its own, which ends where the tile does."""
    is_uneven = bool(tiling.widths or tiling.columns % WIDEST_BOX)
    return is_uneven and not (tiling.b_k_major or tiling.codes)


def _by_tma(tiling: Tiling) -> list[str]:
    """Return the operands that TMA loads. A gathered one has a loader of its own."""
    return [x for x in tiling.operand_names if not tiling.gather or (x == "a") != tiling.gather.is_a]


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
        if name not in _by_tma(tiling):
            found |= gather.arguments(x)
            continue
        is_largest = x.shape[-2] >= other and problem.k > _TIMES_THE_RESULT * other
        is_broadcast = matrices > 1 and x.distinct_matrices().batches < matrices
        found[f"{name}_streams"] = int(readers <= _FEW_READERS and is_largest and not is_broadcast)
        if _shrinks(tile):  # since TMA makes a row of zeros more slowly than it fetches one
            rows = found[f"{name}_box_rows"] = ceil_div(min(x.shape[-2], used), tile.multicast_size)
            found |= tile.arguments(name, x, rows, fetched_bytes)
        else:
            found |= tile.arguments(name, x)
            if tiling.widths:
                found[f"{name}_box_rows"] = tile.box_rows
    if _has_edge(tiling) and isinstance(whole := found["b"], TensorMapSpec):
        found["b_edge"] = whole._replace(box=(*whole.box[:-1], (tiling.width - 1) % WIDEST_BOX + 1))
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


class _Operand:
    """An operand that TMA loads, inside the kernel."""

    def __init__(self, name: str, block: Block, args: Arguments, batch: Batches) -> None:
        t, self.is_a = block.tiling, name == "a"
        self.tile, dtype = (t.left, t.left_dtype) if self.is_a else (t.b, t.types.b)
        self.multicast_size = block.multicast.across if self.is_a else block.multicast.down
        self.map, self.batch_strides = args.tensor_map(name, dtype), batch.strides(name)
        self.streams = args.scalar(f"{name}_streams", I32)
        self.box_rows = args.scalar(f"{name}_box_rows", I32) if _shrinks(self.tile) or t.widths else None
        self.edge: TensorMap | None = None
        self.filled_bytes: Index = self.tile.stage_bytes
        if _shrinks(self.tile) and self.box_rows is not None:
            self.filled_bytes = self.box_rows * (self.multicast_size * self.tile.layers * ROW_BYTES)
        elif _has_edge(t) and not self.is_a:
            self.edge, self.filled_bytes = args.tensor_map("b_edge", dtype), block.columns * ROW_BYTES

    def load(self, block: Block, corner: Place, layer: Value | None = None) -> Load:
        """Return the load of a tile's first K tile. By default its layer is that of the tile's matrix."""
        (share, receivers), start = block.shares()[not self.is_a], corner.row if self.is_a else corner.col
        layer = batches.offset(corner.batch, self.batch_strides) if layer is None else layer
        load = Load(self.tile, self.map, layer, start, 0, self.filled_bytes, share, receivers)
        return load._replace(rows=self.box_rows, policy=lang.cache_policy(self.streams != 0), edge=self.edge)


class DenseOperands:
    def __init__(self, block: Block, args: Arguments, batch: Batches) -> None:
        self.block, self.prefetched_k_tiles = block, args.scalar("prefetched_k_tiles", I32)
        self.operands = [_Operand(name, block, args, batch) for name in _by_tma(block.tiling)]

    def set_up(self, releasers: int, first_work: Work | None = None) -> None:
        """Set up the block, and prefetch for `first_work` if that is known."""
        self.block.set_up([y for x in self.operands for y in (x.map, x.edge) if y], releasers)
        if first_work:
            self._prefetch(first_work)
        self._clear_unfilled_rows()

    def loads(
        self, corner: Place, first: Index, k_tiles: Value, layer: Value | None = None, k_shift: Index = 0
    ) -> Iterator[list[Load]]:
        """Loop over a tile's stages, for `k_tiles` K tiles from `first` on."""
        loads = [x.load(self.block, corner, layer)._replace(k_shift=k_shift) for x in self.operands]
        for are_shared in _which_are_shared([x.multicast_size for x in self.operands]):
            for k_tile in loop(first, first + k_tiles, unroll=1):
                yield [x._replace(k_tile=k_tile, is_shared=y) for x, y in zip(loads, are_shared, strict=True)]

    def _prefetch(self, work: Work) -> None:
        """Of the blocks that read the same rows of an operand, each brings another K tile into the L2."""
        block, t = self.block, self.block.tiling
        with when((block.warp == _PREFETCHER) & (self.prefetched_k_tiles > 0)), when(lang.elect_one()):
            corner = work.corner()
            for x in self.operands:
                place, side = (corner.col, block.columns) if x.is_a else (corner.row, t.block_m)
                load, k_tile = x.load(block, corner), place // (side * x.multicast_size)
                with when(k_tile < lang.minimum(work.k_tiles, self.prefetched_k_tiles)):
                    k = (work.first_k_tile + k_tile) * t.block_k
                    for _, row, col in x.tile.boxes(load.share, load.start, k, load.rows):
                        lang.tma_prefetch(x.map, (load.layer, row, col))

    def _clear_unfilled_rows(self) -> None:
        """Write zeros, in every stage, to the rows that a shrunken box never fills."""
        block, start = self.block, 0 if self.operands[0].is_a else self.block.tiling.a.stage_bytes
        for x in self.operands:
            if _shrinks(tile := x.tile):
                starts = range(start, start + tile.stage_bytes, tile.layer_bytes)
                size = tile.stage_bytes if x.is_a else block.columns * ROW_BYTES
                block.clear_unfilled(starts, x.filled_bytes // tile.layers, size)
            start += tile.stage_bytes
