"""An operand's tile in shared memory, and the TMA copies that fill it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from gemmsmith import lang
from gemmsmith.backends.interface import Argument
from gemmsmith.core.problem import VECTOR_BYTES, Matrix
from gemmsmith.kernels import batches, round_up
from gemmsmith.kernels.operands import lookup
from gemmsmith.kernels.operands.lookup import Codes
from gemmsmith.kernels.wgmma import MMA_K_BYTES, MMA_M, ROW_BYTES
from gemmsmith.lang import F32, U64, Index, Shared, TensorMap, Value

Box = tuple[Index, Index, Index]  # its byte offset in the tile, and its row and column in the operand
WIDEST_BOX = ROW_BYTES // 2  # in 16-bit values


class SmemTile(NamedTuple):
    """One operand's part of a stage: `size` rows of A or columns of B, by one K tile."""

    size: int
    k_major: bool  # only 16-bit values may be otherwise
    multicast_size: int  # how many blocks need this same tile. Each fetches a share of it for all.
    layers: int = 1  # of `k_bytes` each, one after the other
    k_bytes: int = ROW_BYTES
    box_width: int = WIDEST_BOX  # in values, if the tile isn't K-major

    @property
    def row_bytes(self) -> int:
        """The length of a row in shared memory, which is also the width of its swizzle."""
        return self.k_bytes if self.k_major else 2 * self.box_width

    @property
    def layer_bytes(self) -> int:
        return (self.size if self.k_major else round_up(self.size, self.box_width)) * self.k_bytes

    @property
    def stage_bytes(self) -> int:
        return self.layers * self.layer_bytes

    @property
    def box_rows(self) -> int:
        return (self.size if self.k_major else self.k_bytes // 2) // self.multicast_size

    def boxes(self, share: Index, start: Index, k: Index, rows: Index | None = None) -> Iterator[Box]:
        """Yield the boxes of one block's share. They may have fewer `rows` than `box_rows`."""
        skipped = share * (self.box_rows if rows is None else rows)
        for layer in range(self.layers):
            offset, along = skipped * self.row_bytes + layer * self.layer_bytes, k + self.k_bytes // 2 * layer
            if self.k_major:
                yield offset, start + skipped, along
            else:
                for first in range(0, self.size, self.box_width):
                    yield offset + first * self.k_bytes, along + skipped, start + first

    def descriptors(self, start: Shared) -> list[Value]:
        """Return a matrix descriptor for each wgmma along K."""
        row = self.row_bytes
        first = lang.matrix_descriptor(start, leading=self.k_bytes // 2 * row, stride=8 * row, swizzle=row)
        step_bytes, count = MMA_K_BYTES if self.k_major else 16 * row, self.k_bytes // MMA_K_BYTES
        offsets = (
            layer * self.layer_bytes + i * step_bytes for layer in range(self.layers) for i in range(count)
        )
        return [first + lang.lift(offset // 16, U64) for offset in offsets]

    def arguments(
        self, name: str, x: Matrix, rows: int | None = None, fetched_bytes: int = ROW_BYTES
    ) -> dict[str, Argument]:
        """Return the tensor map of `x`, which has K as its last axis."""
        box = rows or self.box_rows, self.row_bytes // x.dtype.itemsize
        # wgmma would cut float32 short, so TMA rounds it.
        return batches.tensor_map_arguments(
            name, x if self.k_major else x.transposed(), box, tf32=x.dtype == F32, fetched_bytes=fetched_bytes
        )


class CodeTile(NamedTuple):
    """A coded operand's part of a stage: `size` rows of A, by one K tile.

    If the codes are transposed, its rows run down K, and each MMA tile has a box of its own.
    """

    size: int
    block_k: int
    codes: Codes
    multicast_size: int

    @property
    def row_bytes(self) -> int:
        return (MMA_M if self.codes.is_transposed else self.block_k) * self.codes.bits // 8

    @property
    def stage_bytes(self) -> int:
        return self.size * self.block_k * self.codes.bits // 8

    @property
    def box_rows(self) -> int:
        return (self.block_k if self.codes.is_transposed else self.size) // self.multicast_size

    def boxes(self, share: Index, start: Index, k: Index, rows: Index | None = None) -> Iterator[Box]:
        skipped, each = share * (self.box_rows if rows is None else rows), 8 // self.codes.bits
        if not self.codes.is_transposed:
            yield skipped * self.row_bytes, start + skipped, k // each
            return
        for first in range(0, self.size, MMA_M):
            yield (
                skipped * self.row_bytes + first * self.block_k // each,
                k + skipped,
                (start + first) // each,
            )

    def arguments(self, name: str, x: Matrix) -> dict[str, Argument]:
        x, box = x.transposed() if self.codes.is_transposed else x, (self.box_rows, self.row_bytes)
        codes = batches.tensor_map_arguments(name, lookup.codes_of(x), box, swizzled=box[1] > VECTOR_BYTES)
        return codes | lookup.arguments(name, x)


class Load(NamedTuple):
    """One operand's copies for one K tile."""

    tile: SmemTile | CodeTile
    source: TensorMap
    layer: Index  # of the tensor map
    start: Index  # the first row of A or column of B
    k_tile: Index
    filled_bytes: Index  # that arrive in this block, from all that fetch a share
    share: Index = 0  # which of them this block fetches
    receivers: Index = 0  # a mask of the ranks that get it
    k_shift: Index = 0
    rows: Index | None = None  # of a box, if it has fewer than the tile's
    policy: Value | None = None  # for the L2
    is_shared: bool = False  # true if it is multicast, where the kernel takes that as an argument
    edge: TensorMap | None = None  # for the last box, if that may be narrower than the others

    @classmethod
    def whole(
        cls,
        tile: SmemTile | CodeTile,
        source: TensorMap,
        layer: Index,
        start: Index,
        k_tile: Index,
        rank: Value,
    ) -> Load:
        """Return the load of a whole tile, which is either this block's alone or all its cluster's."""
        count = tile.multicast_size
        return cls(
            tile, source, layer, start, k_tile, tile.stage_bytes, rank if count > 1 else 0, 2**count - 1
        )

    def first_rows(self, count: int) -> Load:
        """Return the load of only the first `count` rows of a K-major tile."""
        size = self.tile.stage_bytes // self.tile.size * count
        return self._replace(filled_bytes=size, rows=count // self.tile.multicast_size)

    def issue(self, to: Shared, filled: Shared, block_k: int) -> None:
        boxes = list(self.tile.boxes(self.share, self.start, self.k_tile * block_k + self.k_shift, self.rows))
        sources = [self.source] * (len(boxes) - 1) + [self.edge or self.source]
        for (offset, row, col), source in zip(boxes, sources, strict=True):
            box, at = to + offset, (self.layer, row, col)
            if self.is_shared or self.tile.multicast_size > 1:
                lang.tma_multicast(box, source, at, filled, self.receivers, policy=self.policy)
            else:
                lang.tma_load(box, source, at, filled, policy=self.policy)
