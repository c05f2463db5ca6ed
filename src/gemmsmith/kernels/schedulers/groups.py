"""Find the tiles of a grouped product from its offsets. Each warp works that out for itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from gemmsmith import lang
from gemmsmith.backends.interface import Argument
from gemmsmith.core.problem import Matrix
from gemmsmith.kernels.division import divide
from gemmsmith.lang import I32, I64, U32, Arguments, DType, Index, Value, Var, loop, where

LANES = 32


def scan(
    x: Value, lane: Value, combine: Callable[[Value, Value], Value] = Value.__add__, lanes: int = LANES
) -> Value:
    """Combine `x` over this lane and those before it, within each 32 of a warp's `lanes`."""
    place = lane if lanes == LANES else lane % LANES
    for step in (1, 2, 4, 8, 16):
        x = where(place >= step, combine(x, lang.shuffle(x, (lane - step) % lanes)), x)
    return x


class GroupTile(NamedTuple):
    group: Value
    start: Value  # its first token
    stop: Value
    across: Value  # its number among the tiles that have those tokens


class Groups:
    """A tile has up to `height` tokens. A group is cut into the fewest, at even multiples of `grain`.

    Each lane holds one group of a window, which slides over the offsets. Lanes past 32 repeat the first.
    """

    def __init__(self, args: Arguments, dtype: DType, height: int, grain: int) -> None:
        self.height, self.grain = height, grain
        self.offsets, self.stride = args.pointer("offsets", dtype), args.scalar("offsets_stride", I64)
        self.count, self.tokens = args.scalar("groups", I32), args.scalar("tokens", I32)
        self.across, self.band = args.scalar("tiles_across", I32), args.scalar("band", I32)
        self.first_chosen, self._chosen = args.scalar("first_chosen", I32), args.scalar("chosen", U32)
        self.lane = lang.thread_index() % LANES
        self.end, self.tiles = Var(0), Var(0)  # of the groups so far

    @staticmethod
    def arguments(
        offsets: Matrix, tokens: int, across: int = 1, band: int = 1, chosen: range | None = None
    ) -> dict[str, Argument]:
        """`band` rows of tiles are visited together. If some groups are `chosen`, only those have tiles."""
        chosen = chosen or range(offsets.shape[0])
        return {
            "first_chosen": chosen.start,
            "chosen": len(chosen),
            "offsets": offsets.region,
            "offsets_stride": offsets.strides[0],
            "groups": offsets.shape[0],
            "tokens": tokens,
            "tiles_across": across,
            "band": min(band, (2**31 - 1) // across),
        }

    def windows(self) -> Iterator[Value]:
        """Loop over the windows, and yield the tiles before each. Inside, `end` and `tiles` include it."""
        # Otherwise the compiler finds this address before the warps take their roles, and spills it.
        coming = Var(self._load(lang.opaque(lang.lift(0))))
        for first in loop(0, self.count, LANES, unroll=1):
            clamped = lang.minimum(lang.maximum(coming, 0), self.tokens.to(coming.dtype)).to(I32)
            coming.set(self._load(first + LANES))
            self.first, before = first, self.tiles + 0
            self._stops = scan(lang.maximum(clamped, self.end), self.lane, lang.maximum)
            self._starts = where(self.lane == 0, self.end, lang.shuffle(self._stops, (self.lane - 1) % LANES))
            is_chosen = (first + self.lane - self.first_chosen).view(U32) < self._chosen
            own = where(is_chosen, self._pieces(self._stops - self._starts) * self.across, 0)
            through = before + scan(own, self.lane)
            self._first_tiles = through - own
            self.end.set(lang.shuffle(self._stops, LANES - 1))
            self.tiles.set(lang.shuffle(through, LANES - 1))
            yield before

    def add_up(self) -> None:
        for _ in self.windows():
            pass

    def find(self, tile: Value, *, is_uniform: bool = True) -> GroupTile:
        """Return one of this window's tiles. They are numbered down each column of a band.

        Unless it `is_uniform`, each lane can ask for another tile.
        """
        lane = lang.lift(0)
        for step in (16, 8, 4, 2, 1):  # the last that starts by this tile, which passes over empty groups
            lane = where(lang.shuffle(self._first_tiles, lane + step) <= tile, lane + step, lane)
        if is_uniform:
            lane = lang.shuffle(lane, 0)  # shows the compiler that it is the same across the warp
        start, stop, first_tile = (
            lang.shuffle(x, lane) for x in (self._starts, self._stops, self._first_tiles)
        )
        pieces = self._pieces(stop - start)
        band, in_band = divide(tile - first_tile, self.band * self.across)
        across, down = divide(in_band, lang.minimum(self.band, pieces - band * self.band))
        each: Index = self.height
        piece, longer = band * self.band + down, lang.lift(0)
        if self.grain < self.height:  # tiles of one size keep step, and so share their loads in the L2
            grains, longer = divide((stop - start - 1) // self.grain + 1, pieces)
            each = (grains + where(piece < longer, 1, 0)) * self.grain
        start += piece * each + where(piece < longer, 0, longer * self.grain)
        return GroupTile(self.first + lane, start, start + lang.minimum(stop - start, each), across)

    def _load(self, first: Index) -> Value:
        return self.offsets.load(self.stride * (first + self.lane), self.lane < self.count - first)

    def _pieces(self, size: Value) -> Value:
        return (size - 1) // self.height + 1


class GroupBounds:
    """The first token of a group and its end. One thread can move on to a later group by itself."""

    def __init__(self, args: Arguments, dtype: DType) -> None:
        self.offsets, self.stride = args.pointer("offsets", dtype), args.scalar("offsets_stride", I64)
        self.tokens = args.scalar("tokens", I32)
        self.seen, self.start, self.stop = Var(0), Var(0), Var(0)

    def move_to(self, group: Value) -> None:
        for i in loop(self.seen + 0, group + 1, unroll=4):
            offset = self.offsets[self.stride * i]
            clamped = lang.minimum(lang.maximum(offset, 0), self.tokens.to(offset.dtype)).to(I32)
            self.start.set(self.stop)
            self.stop.set(lang.maximum(self.stop, clamped))
        self.seen.set(group + 1)


def most_pieces(tokens: int, groups: int, height: int) -> int:
    """Return the most rows of tiles that any offsets make. A group's first may hold just one token."""
    used = min(groups, tokens)
    return used + (tokens - used) // height
