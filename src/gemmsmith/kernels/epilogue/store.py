"""Store a warp's part of a tile on Hopper: from registers, through shared memory, in whole rows.

A thread holds only two neighbours of each row, so a store straight from registers would fill a small part of
each 32-byte sector. The warp writes a store subtile to shared memory instead. TMA then copies it out, or the
threads do where TMA can't reach the result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, TensorMapSpec
from gemmsmith.core.problem import VECTOR_BYTES, Matrix
from gemmsmith.kernels import batches
from gemmsmith.kernels.epilogue.output import Arrays, Cursor, Runs, out_name
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.kernels.wgmma import WarpTile
from gemmsmith.lang import (
    BOOL,
    U16,
    U32,
    Arguments,
    DType,
    Index,
    Registers,
    Shared,
    TensorMap,
    Value,
    loop,
    otherwise,
    when,
)

SUBTILE_ROWS = 16  # A warp holds this many rows of an MMA tile.
SUBTILE_ROW_BYTES = 128
SUBTILE_BYTES = SUBTILE_ROWS * SUBTILE_ROW_BYTES

# "transposed" is TMA too, for a column-major result. The subtile is transposed as it enters shared memory.
StoreMode: TypeAlias = Literal["threads", "tma", "transposed"]


def store_mode_for(outs: Sequence[Matrix]) -> StoreMode:
    if all(map(_tma_can_store, outs)):
        return "tma"
    can_transpose = all(x.dtype.itemsize <= 4 and _tma_can_store(x.transposed()) for x in outs)
    return "transposed" if can_transpose else "threads"


def _tma_can_store(out: Matrix) -> bool:
    # TMA clips a row only to 16 bytes, so it would overwrite what follows a ragged one.
    return batches.fits_tma(out) and out.cols * out.dtype.itemsize % VECTOR_BYTES == 0


def swizzled(box: Shared, width: int, row: Value, col: Value) -> Shared:
    """Return an element of a box that is swizzled by its own width. Rows of 16 bytes aren't swizzled."""
    row_bytes = width * box.dtype.itemsize
    offset = row * row_bytes + col * box.dtype.itemsize
    return Shared(box.address + (offset ^ (row * row_bytes >> 3) & (row_bytes - 16)), box.dtype)


class Subtile(NamedTuple):
    """A store subtile is 16 rows of one output, from the column `start` up to `stop`.

    It fills one slot of shared memory, as one or more of TMA's boxes. The fields are in the order that sorts
    subtiles by when they are complete.
    """

    mma_tile: int
    stop: int
    out: int
    start: int


@dataclass(frozen=True)
class Subtiles:
    """The store subtiles that cover a warp's rows of every output."""

    dtypes: tuple[DType, ...]
    columns: int
    mma_tiles: int
    store_mode: StoreMode
    narrowest: int | None = None  # the fewest columns that a tile uses, if their number is an argument
    by_warpgroup: bool = False  # see `sm90/warpgroup_store.py`

    def _width(self, out: int) -> int:
        """Transposed subtiles all have one width, since the grouped store sends every output's together."""
        widest = max(2, *(x.itemsize for x in self.dtypes))
        return SUBTILE_ROW_BYTES // (widest if self.store_mode == "transposed" else self.dtypes[out].itemsize)

    def box_width(self, out: int) -> int:
        return self._width(out) if self.narrowest else math.gcd(self.columns, self._width(out))

    @cached_property
    def in_order(self) -> list[Subtile]:
        """The subtiles, in the order in which the epilogue completes them."""
        return sorted(
            Subtile(mma_tile, min(start + self._width(out), self.columns), out, start)
            for out in range(len(self.dtypes))
            for mma_tile in range(self.mma_tiles)
            for start in range(0, self.columns, self._width(out))
        )

    def registers(self, first: int) -> int:
        """Return how many registers a thread needs to hold the subtiles from `first` on."""
        return sum((x.stop - x.start) * self.dtypes[x.out].itemsize for x in self.in_order[first:]) // 8

    def arguments(self, outs: Sequence[Matrix], used: int = 0) -> dict[str, Argument]:
        """If a tile has only `used` columns, its last subtile has a tensor map with a narrower box."""
        found: dict[str, Argument] = {}
        for i, out in enumerate(() if self.store_mode == "threads" else outs):
            name, width, stored = f"{out_name(i)}_map", self.box_width(i), out
            box, edge = (SUBTILE_ROWS, width), (SUBTILE_ROWS, (used - 1) % width + 1)
            if self.by_warpgroup:  # widths come in steps of half a box
                stored, edge = out.transposed(), (SUBTILE_ROWS // 2, width)
            elif self.store_mode == "transposed":
                stored, box, edge = out.transposed(), box[::-1], edge[::-1]
            is_swizzled = box[1] * out.dtype.itemsize > VECTOR_BYTES
            found |= batches.tensor_map_arguments(name, stored, box, swizzled=is_swizzled)
            if self.narrowest and isinstance(whole := found[name], TensorMapSpec):
                found[f"{name}_edge"] = whole._replace(box=(1, *edge))  # its rows keep the swizzle's pitch
        return found


class _WideValues:
    """One output's rounded values for an MMA tile, in a thread's registers. These have 32 bits or more."""

    def __init__(self, dtype: DType, columns: int) -> None:
        self.dtype, self.columns = dtype, columns
        self.registers = Registers.filled(columns * dtype.itemsize // 8, 0, dtype)

    def hold(self, i: int, low: Value, high: Value) -> None:
        self.registers[i], self.registers[i + 1] = low.to(self.dtype), high.to(self.dtype)

    def write(self, box: Shared, first: int, width: int, lane: Value, *, transposed: bool) -> None:
        """Write `width` columns, from `first` on, into a box."""
        for i in range(0, min(width, self.columns - first) // 2, 2):
            (down, across), pair = WarpTile.offset(i), [self.registers[first // 2 + i + x] for x in range(2)]
            row, col = WarpTile.lane_row(lane) + down, WarpTile.lane_col(lane)
            if not transposed:
                swizzled(box, width, row, col + across).store_vector(0, pair)
                continue
            for x, value in enumerate(pair):  # the swizzle repeats after 8 columns
                swizzled(box, SUBTILE_ROWS, col + x, row)[across * SUBTILE_ROWS] = value


class _HalfValues:
    """One output's 16-bit values. A register holds two neighbours, as stmatrix takes them."""

    def __init__(self, dtype: DType, columns: int) -> None:
        self.dtype, self.columns, self.registers = dtype, columns, Registers.filled(columns // 4, 0, U32)

    def hold(self, i: int, low: Value, high: Value) -> None:
        self.registers[i // 2] = lang.round_pair(low, high, self.dtype)

    def write(self, box: Shared, first: int, width: int, lane: Value, *, transposed: bool) -> None:
        for col in range(0, min(width, self.columns - first), 16):
            pairs = [self.registers[(first + col) // 4 + i] for i in range(4)]
            if transposed:
                to = swizzled(box, SUBTILE_ROWS, lane // 16 * 8 + lane % 8 + col, lane & 8)
            else:
                to = swizzled(box, width, lane % 16, lane // 16 * 8 + col)
            lang.store_matrices(to, pairs, transposed=transposed)


class _ByteValues:
    """One output's one-byte values. A register holds two neighbours, and the two that lie 8 rows below.

    Hopper's stmatrix moves only 16-bit values, so plain stores write these. They have no bank conflicts.
    """

    def __init__(self, dtype: DType, columns: int) -> None:
        self.dtype, self.registers = dtype, Registers.filled(columns // 8, 0, U32)

    def hold(self, i: int, low: Value, high: Value) -> None:
        """The upper pair of a register must come before the pair below it."""
        pair = self._pair(low, high)
        self.registers[i // 4] = lang.permute_bytes(self.registers[i // 4], pair, 0x5410) if i % 4 else pair

    def _pair(self, low: Value, high: Value) -> Value:
        """Return a U32 whose two low bytes are the values. An integer wraps to a narrower one."""
        if self.dtype == BOOL:
            low, high = low.to(BOOL), high.to(BOOL)
        elif self.dtype.kind not in "iu" or low.dtype.kind not in "biu":
            return lang.saturate_pair(low, high, self.dtype)
        return lang.permute_bytes(low.to(U32), high.to(U32), 0x0040)

    def write(self, box: Shared, first: int, width: int, lane: Value, *, transposed: bool) -> None:
        words = [self.registers[i] for i in range(first // 8, (first + width) // 8)]
        if transposed:
            self._write_columns(box, words, lane)
            return
        for i in range(0, len(words), 2):
            # The swizzle moves whole chunks of 16 bytes, and treats rows that are 8 apart alike.
            to = swizzled(box, width, WarpTile.lane_row(lane), WarpTile.lane_col(lane) + 8 * i).view(U16)
            for at, word in ((0, words[i]), (4, words[i + 1])):
                to[at], to[at + 4 * width] = word.to(U16), (word >> 16).to(U16)

    @staticmethod
    def _write_columns(box: Shared, words: Sequence[Value], lane: Value) -> None:
        """Lanes in neighbouring rows trade halves, so that each has two neighbours in each of its columns.

        Stores of single bytes would need no shuffle, but the compiler would extract all the bytes ahead of
        the main loop, and spill them.
        """
        row, col = WarpTile.lane_row(lane), WarpTile.lane_col(lane)
        selector = lang.where(row % 2 == 0, lang.lift(0x5140, U32), lang.lift(0x3726, U32))
        row += row % 2 * 7  # the lane of an odd row takes the pair that lies 8 rows below
        to = (box + (col * SUBTILE_ROWS + row)).view(U16)
        for i, word in enumerate(words):
            pairs, at = lang.permute_bytes(word, lang.shuffle(word, lane ^ 4), selector), 4 * i * SUBTILE_ROWS
            to[at], to[at + SUBTILE_ROWS // 2] = pairs.to(U16), (pairs >> 16).to(U16)


def _values_for(dtype: DType, columns: int) -> _ByteValues | _HalfValues | _WideValues:
    if dtype.itemsize == 1:
        return _ByteValues(dtype, columns)
    return _HalfValues(dtype, columns) if dtype.itemsize == 2 else _WideValues(dtype, columns)


class SpareSlots(NamedTuple):
    """Shared memory that the main loop no longer needs, so that a block's last subtiles wait for no slot."""

    slots: dict[int, Shared]  # by the subtile's number
    are_free: Value
    claim: Callable[[], None]  # must run before the first is written


class OutputStore:
    """One warp's store. `hold` rounds the epilogue's values into registers, and `send` stores a subtile.

    The warp has `slots` subtiles' worth of shared memory, so that it can fill one while TMA reads another.
    """

    slot_pitch = SUBTILE_BYTES

    def __init__(
        self,
        subtiles: Subtiles,
        args: Arguments,
        arrays: Arrays,
        tile: WarpTile,
        memory: Shared,
        slots: int,
        columns: Index = 0,
    ) -> None:
        """A tile uses only its first `columns`, if the subtiles have a `narrowest`."""
        self.subtiles, self.arrays, self.tile, self.slots = subtiles, arrays, tile, slots
        self.lane = tile.thread % 32
        self.memory = memory + tile.warp * (slots * SUBTILE_BYTES)
        self.by_tma = subtiles.store_mode != "threads"
        self.is_transposed = subtiles.store_mode == "transposed"
        self.held = {
            (out, mma_tile): _values_for(dtype, subtiles.columns)
            for out, dtype in enumerate(subtiles.dtypes)
            for mma_tile in range(subtiles.mma_tiles)
        }
        names = {f"{out_name(i)}_map": x for i, x in enumerate(subtiles.dtypes) if self.by_tma}
        self.maps = [(args.tensor_map(name, x), arrays.batch.strides(name)) for name, x in names.items()]
        self.edge_maps = [
            args.tensor_map(f"{name}_edge", x) for name, x in names.items() if subtiles.narrowest
        ]
        self.columns = lang.lift(columns) if subtiles.narrowest else None
        for out_map in [x for x, _ in self.maps] + self.edge_maps:
            with when(tile.thread == 0):
                lang.prefetch_tensor_map(out_map)

    def hold(self, mma_tile: int, i: int, pairs: Runs) -> None:
        """Round and keep each output's values for the accumulators `i` and `i + 1`, with `i` rising."""
        for out, (low, high) in enumerate(pairs):
            self.held[out, mma_tile].hold(i, low, high)

    def send(self, number: int, corner: Place, spare: SpareSlots | None = None) -> None:
        """Store the subtile with this number, of the tile at `corner`. Subtiles must be sent in order."""
        subtiles, subtile = self.subtiles, self.subtiles.in_order[number]
        slot = self._free_slot(number, spare).view(subtiles.dtypes[subtile.out])
        boxes = {
            col: slot + (col - subtile.start) * SUBTILE_ROWS
            for col in range(subtile.start, subtile.stop, subtiles.box_width(subtile.out))
        }
        with self._if_used(subtile), self._filling_slot():
            for col, box in boxes.items():
                self._write(subtile, col, box)
        row = corner.row + self.tile.first_row(subtile.mma_tile)
        if not self.by_tma:
            for col, box in boxes.items():
                self._copy_out(subtile.out, box, Place(corner.batch, row, corner.col + col))
            return
        _, strides = self.maps[subtile.out]
        with when(lang.elect_one()):
            layer = batches.offset(corner.batch, strides)
            for col, box in boxes.items():
                place = (corner.col + col, row) if self.is_transposed else (row, corner.col + col)
                for out_map in self._map_for(subtile):
                    lang.tma_store(out_map, (layer, *place), box)
            lang.tma_commit()

    def _free_slot(self, number: int, spare: SpareSlots | None) -> Shared:
        """Return where a subtile goes, once TMA has read what that slot held last."""
        place, count = number % self.slots, len(self.subtiles.in_order)
        own = self.memory + place * self.slot_pitch
        pending = number - 1 - max(i for i in range(place - count, number) if i % count % self.slots == place)
        if spare is None or number not in spare.slots:
            if self.by_tma:
                lang.tma_wait_read(pending)
            return own
        if number == min(spare.slots):
            with when(spare.are_free):
                spare.claim()
        with when(~spare.are_free):
            lang.tma_wait_read(pending)
        return Shared(lang.where(spare.are_free, spare.slots[number].address, own.address), own.dtype)

    def _if_used(self, subtile: Subtile) -> AbstractContextManager[None]:
        """Return a context that a tile skips if it ends before the subtile."""
        if self.columns is None or subtile.start < (self.subtiles.narrowest or 0):
            return nullcontext()
        return when(self.columns > subtile.start)

    def _map_for(self, subtile: Subtile) -> Iterator[TensorMap]:
        """Yield each tensor map that may store a subtile, inside the branch where it does."""
        whole, end = self.maps[subtile.out][0], subtile.start + self.subtiles.box_width(subtile.out)
        if self.columns is None or end <= (self.subtiles.narrowest or 0):
            yield whole
            return
        with when(self.columns >= end):
            yield whole
        with otherwise(), self._if_used(subtile):
            yield self.edge_maps[subtile.out]

    def drain(self) -> None:
        """Wait until TMA has read every subtile, since shared memory is freed when the block ends."""
        if self.by_tma:
            lang.tma_wait_read(0)

    @contextmanager
    def _filling_slot(self) -> Iterator[None]:
        """Order the writes inside after the warp's earlier reads of the slot, and before its next ones."""
        lang.sync_warp()
        yield
        if self.by_tma:
            lang.fence_async_proxy()  # or TMA reads stale bytes
        lang.sync_warp()

    def _write(self, subtile: Subtile, first: int, box: Shared) -> None:
        values, width = self.held[subtile.out, subtile.mma_tile], self.subtiles.box_width(subtile.out)
        values.write(box, first, width, self.lane, transposed=self.is_transposed)

    def _copy_out(self, out: int, box: Shared, corner: Place) -> None:
        """Copy a box to the result with the warp's own stores."""
        run, width = self.arrays.outs[out].access.vector, self.subtiles.box_width(out)
        row_lanes = min(32, width // run)
        row, col = self.lane // row_lanes, self.lane % row_lanes * run
        cursor = Cursor(self.arrays, Place(corner.batch, corner.row + row, corner.col + col))
        for down in loop(0, SUBTILE_ROWS, 32 // row_lanes, unroll=4):
            for across in range(0, width, row_lanes * run):
                source = swizzled(box, width, row + down, col + across)
                cursor.store([*source.load_vector(0, run)] if run > 1 else [source[0]], down, across, out)
