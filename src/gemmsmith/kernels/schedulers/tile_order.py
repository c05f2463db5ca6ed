"""Which tile comes next. Tiles that run at the same time should read the same rows and columns."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.backends.interface import Argument
from gemmsmith.core.problem import Triangle
from gemmsmith.kernels.batches import Batches
from gemmsmith.kernels.division import Divisor
from gemmsmith.lang import I32, Arguments, Index, Value, block_index, minimum, where


class Place(NamedTuple):
    """An element of the result."""

    batch: list[Value]  # its index along each batch axis
    row: Value
    col: Value


def row_by_row(down: int, across: int) -> dict[str, Argument]:
    """Return the arguments of `place_row_by_row`, for a kernel whose blocks share nothing."""
    return Divisor.arguments("blocks_across", across) | Divisor.arguments("blocks_down", down)


def place_row_by_row(args: Arguments) -> tuple[Value, Value, Value]:
    """Return this block's matrix, and its row and column of blocks."""
    band, across = Divisor.declare(args, "blocks_across").divide(block_index())
    return *Divisor.declare(args, "blocks_down").divide(band), across


class Tiles(NamedTuple):
    """The tiles that cover one matrix of the result, or only one triangle of it. The sizes may be arrays.

    A triangle is numbered as a rectangle: each of its short rows of tiles lies beside a long one.

        0 . . .
        1 1 . .   ->   3 3 3 3 0
        2 2 2 .        2 2 2 1 1
        3 3 3 3

    Where the rows don't pair up exactly, some tiles lie outside the triangle, or come twice.
    """

    rows: Any
    cols: Any
    height: Any
    width: Any
    triangle: Triangle | None = None

    def _as_lower(self) -> Tiles:
        return (
            Tiles(self.cols, self.rows, self.width, self.height, "lower")
            if self.triangle == "upper"
            else self
        )

    def _slope(self) -> tuple[Any, Any]:
        """The diagonal passes `rise / run` columns of tiles in each row of them.

        A matrix of complex numbers may be stored with two real ones for each, across or down.
        """
        rise = self.height * (1 + (2 * self.cols > 3 * self.rows))
        return rise, self.width * (1 + (2 * self.rows > 3 * self.cols))

    @property
    def shape(self) -> tuple[Any, Any]:
        """The rows and the columns of the rectangle."""
        x = self._as_lower()
        down, across = -(-x.rows // x.height), -(-x.cols // x.width)
        if not x.triangle:
            return down, across
        rise, run = x._slope()
        grain = np.gcd(np.int64(rise), np.int64(run))
        return -(-down // 2), ((down + 1) * rise + 2 * (run - grain)) // run

    @property
    def count(self) -> int:  # type: ignore[override]
        return int(math.prod(self.shape))

    def arguments(self, group: int) -> Mapping[str, Argument]:
        """Return the arguments of a RasterOrder."""
        arguments = RasterOrder.arguments(*map(int, self.shape), group)
        if not self.triangle:
            return arguments
        x = self._as_lower()
        rise, run = x._slope()
        last_row, last_col = (x.rows - 1) // x.height, (x.cols - 1) // x.width
        return {
            **arguments,
            "rise": rise,
            "run": run,
            "triangle_last_row": last_row,
            "triangle_last_col": last_col,
        }


class RasterOrder:
    """The dense tile scheduler's rasterisation: down each column of a band of `group` rows of tiles."""

    def __init__(
        self, args: Arguments, batches: Batches, height: Index, width: Index, triangle: Triangle | None = None
    ) -> None:
        self.batches, self.height, self.width, self.triangle = batches, height, width, triangle
        names = ("rise", "run", "triangle_last_row", "triangle_last_col") if triangle else ()
        self.fold = [args.scalar(name, I32) for name in names]
        self.per_matrix, self.per_band, self.group, self.last_group = (
            Divisor.declare(args, name)
            for name in ("tiles_per_matrix", "tiles_per_band", "group", "last_group")
        )
        self.last_band, self.last_col = args.scalar("last_band", I32), args.scalar("last_tile_col", I32)

    @staticmethod
    @lru_cache(maxsize=1024)
    def arguments(rows: int, cols: int, group: int) -> Mapping[str, Argument]:
        group = min(group, rows)
        return {
            **Divisor.arguments("tiles_per_matrix", rows * cols),
            **Divisor.arguments("tiles_per_band", group * cols),
            **Divisor.arguments("group", group),
            **Divisor.arguments("last_group", (rows - 1) % group + 1),
            "last_band": (rows - 1) // group,
            "last_tile_col": cols - 1,
        }

    def corner(self, tile: Value) -> Place:
        batch, row, col = self._in_rectangle(tile)
        if self.triangle:
            _, _, last_row, last_col = self.fold
            is_long = self._is_in_long_row(row, col)
            row, col = (
                where(is_long, last_row - row, row),
                minimum(where(is_long, col, self.last_col - col), last_col),
            )
            row, col = (col, row) if self.triangle == "upper" else (row, col)
        return Place(self.batches.indices(batch), row * self.height, col * self.width)

    def is_repeat(self, tile: Value) -> Value:
        """Return whether a triangle's square tile has another number too."""
        _, row, col = self._in_rectangle(tile)
        return (2 * row == self.fold[2]) & ~self._is_in_long_row(row, col)

    def _is_in_long_row(self, row: Value, col: Value) -> Value:
        rise, run, last_row, _ = self.fold
        return col * run < (last_row + 1 - row) * rise

    def _in_rectangle(self, tile: Value) -> tuple[Value, Value, Value]:
        """Return a tile's matrix, and its row and column of tiles."""
        batch, in_matrix = self.per_matrix.divide(tile)
        band, in_band = self.per_band.divide(in_matrix)
        is_last = band == self.last_band
        group = Divisor(*(where(is_last, x, y) for x, y in zip(self.last_group, self.group, strict=True)))
        across, down = group.divide(in_band)
        return batch, band * self.group.value + down, where(band % 2 == 1, self.last_col - across, across)
