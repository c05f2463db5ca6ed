"""Which tile a block of the portable sparse kernel has, and how it reads the K tiles that its line lists."""

from __future__ import annotations

from typing import NamedTuple

from gemmsmith import lang
from gemmsmith.backends.interface import Argument
from gemmsmith.core.problem import Matrix
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.division import Divisor
from gemmsmith.kernels.epilogue.output import Arrays
from gemmsmith.kernels.operands.strided import Window
from gemmsmith.kernels.schedulers.block_sparse import INDICES, format_of, lists_of
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.kernels.simt.operands import THREADS, Loader
from gemmsmith.lang import I32, Arguments, Index, Shared, Value, Var, when, where

_SECTOR = 8  # indices
_ROW_THREADS = 8  # that copy neighbouring runs, and so one line of the cache


class LineOrder(NamedTuple):
    """A strip is a column of tiles in one batch. Each `group` of them go through the lines together."""

    rows: int  # of tiles
    cols: int
    batches: int
    group: int
    # These blocks take their tiles backwards, so that a long one shares its SM with short ones.
    folded: range = range(0)

    @property
    def blocks(self) -> int:
        return ceil_div(self.cols * self.batches, self.group) * self.group * self.rows


class Line:
    """This block's tile, from `corner`, and its `entries`. The last panel may have tiles that don't exist."""

    def __init__(self, args: Arguments, arrays: Arrays, height: int, block_m: int, block_n: int) -> None:
        starts, self.k_blocks, self.places, order = (args.pointer(name, I32) for name in INDICES)
        per_panel, group, cols = (Divisor.declare(args, x) for x in ("per_panel", "group", "tiles_across"))
        strips, low, high, span, part_step = (
            args.scalar(name, I32) for name in ("strips", "fold_start", "fold_stop", "span", "part_step")
        )
        block, per_line = lang.block_index(), height // block_m
        panel, in_panel = per_panel.divide(
            where((block >= low) & (block < high), low + high - 1 - block, block)
        )
        rank, across = group.divide(in_panel)
        strip = panel * group.value + across
        batch, col = cols.divide(lang.minimum(strip, strips - 1))
        self.arrays, self.exists, self.top = arrays, strip < strips, rank % per_line * block_m
        indices = arrays.batch.indices(batch)
        lang.wait_for_previous_kernel()
        lang.allow_next_kernel()
        line = order[rank // per_line]
        # Each list leads to the next. Asked for together, they come from memory in the time of one.
        with when(block < args.scalar("prefetchers", I32)):
            own = (block * THREADS + lang.thread_index()) * _SECTOR
            lang.prefetch(starts, own, own < args.scalar("lines", I32))
            is_listed = own < args.scalar("listed", I32)
            for entries in self.k_blocks, self.places:
                lang.prefetch(entries, own, is_listed)
        self.corner = Place(indices, line * height + self.top, col * block_n)
        self.first = starts[line] + indices[0] * part_step
        self.entries = where(self.exists, lang.minimum(starts[line + 1] - self.first, span), 0)

    @staticmethod
    def arguments(a: Matrix, span: int, order: LineOrder) -> dict[str, Argument]:
        lines, listed = lists_of(a).order.shape[0], format_of(a).count
        return {
            "lines": lines,
            "listed": listed,
            "prefetchers": ceil_div(max(lines, listed), THREADS * _SECTOR),
            **lists_of(a).arguments(),
            **Divisor.arguments("per_panel", order.group * order.rows),
            **Divisor.arguments("group", order.group),
            **Divisor.arguments("tiles_across", order.cols),
            "strips": order.cols * order.batches,
            "fold_start": order.folded.start,
            "fold_stop": order.folded.stop,
            "span": span,
            "part_step": span if span < format_of(a).longest else 0,
        }

    def window(self, height: int, n: Value, block_k: int) -> Window:
        """Return a window on the first K tile of one block of the matrix."""
        corner = self.corner._replace(row=self.top)
        return Window(self.arrays, corner, lang.lift(height), n, lang.lift(0), lang.lift(block_k))

    def entry(self, i: Index) -> tuple[Value, Value]:
        """Return a block's number along K and its place among the values."""
        inside = self.entries > i
        return self.k_blocks.load(self.first + i, inside), self.places.load(self.first + i, inside)


class SeekingLoader(Loader):
    """A loader for K tiles that lie anywhere. Values are widened only when put, so nothing waits early."""

    @property
    def _threads(self) -> int:
        """The number of threads that have a run."""
        return min(THREADS, self.size * self.kernel.block_k // self.kernel.run)

    def registers(self) -> list[list[Var]]:
        return [[Var(0, self.side.dtype) for _ in range(self.kernel.run)] for _ in self.passes]

    def seek_into(
        self, runs: list[list[Var]], k_start: Value, *, skip: Index = 0, stop: Value | None = None
    ) -> None:
        """Load the K tile at `k_start`, of a matrix `skip` elements further on. From `stop` it is zero."""
        side = self.side
        # Indices that only move stay in registers. The compiler would work fixed ones out for each K tile.
        distance = self.source.along * (k_start - self.k_start) + skip
        self.k_start.set(k_start)
        for moved in self.indices if side.runs_along_k else self.indices[:1]:
            moved.set(moved + distance)
        has_run = lang.lift(True) if self._threads == THREADS else lang.thread_index() < self._threads
        for which, (registers, row, (_, deeper)) in enumerate(zip(runs, self.tops, self.passes, strict=True)):
            masks = [has_run] * len(registers)
            if stop is not None:
                left = stop - k_start - self.k
                masks = [mask & (left > deeper + i * side.runs_along_k) for i, mask in enumerate(masks)]
            if not (side.by_vector or side.runs_along_k):
                masks = [mask & (row + i < self.rows) for i, mask in enumerate(masks)]
            index = self.indices[which] if side.runs_along_k else self.indices[0] + self.source.along * deeper
            for register, value in zip(registers, self._read(index, masks), strict=True):
                register.set(value)

    def put_widened(self, own: Shared, runs: list[list[Var]]) -> None:
        widened = [[[x.to(self.kernel.dtype) for x in run]] for run in runs]
        if self._threads == THREADS:
            self.put(own, widened)
            return
        with when(lang.thread_index() < self._threads):
            self.put(own, widened)


class Copier:
    """This copies B straight into shared memory. A thread's runs in a row are at constant distances."""

    def __init__(self, b: Loader) -> None:
        self.b, self.k = b, lang.thread_index() // _ROW_THREADS
        col = lang.thread_index() % _ROW_THREADS * b.kernel.run
        self.place, self.col = b.at(self.k, col), b.window.corner.col + col
        self.index = b.source.index(self.col, self.k)

    def start(self, own: Shared, k_start: Value, stop: Value | None) -> None:
        """Start to copy the K tile at `k_start`. With a `stop`, what lies past either edge is zero."""
        b = self.b
        for deeper in range(0, b.kernel.block_k, THREADS // _ROW_THREADS):
            row = self.index + b.source.along * k_start + b.source.along * deeper
            for across in range(0, b.size, _ROW_THREADS * b.kernel.run):
                count: Index = 16
                if stop is not None:
                    count = where((stop - k_start - self.k > deeper) & (b.rows - self.col > across), 16, 0)
                lang.copy_async(own + b.at(deeper, across), b.source.data, row + across, count)
        lang.copy_async_commit()
