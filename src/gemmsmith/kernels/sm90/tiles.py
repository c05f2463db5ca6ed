"""How the Hopper kernel cuts a product into tiles, and its operands into stages."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from gemmsmith.backends.interface import Argument
from gemmsmith.core.problem import Problem, Triangle
from gemmsmith.kernels import ceil_div, round_up
from gemmsmith.kernels.epilogue.output import Output
from gemmsmith.kernels.operands import block_scales
from gemmsmith.kernels.operands.gather import Gather
from gemmsmith.kernels.operands.lookup import Codes
from gemmsmith.kernels.operands.tma import WIDEST_BOX, CodeTile, SmemTile
from gemmsmith.kernels.schedulers.tile_order import Tiles
from gemmsmith.kernels.sm90.multicast import Multicast
from gemmsmith.kernels.sm90.scale_table import ScaleTable, TileScales
from gemmsmith.kernels.sm90.warps import Warps
from gemmsmith.kernels.wgmma import MMA_M, ROW_BYTES, Types
from gemmsmith.lang import U8, DType

_FRAGMENT_REGISTERS = 24  # four fragments of A, and the values on their way into one
_WIDTHS_REGISTERS = 16  # more, for the addresses of several main loops that decode
_WIDEST_PROMOTED = 192  # columns. The accumulators of a wider wgmma leave no registers for their totals.
_LOADER_REGISTERS = 56  # of a warp that copies scales
_GATHER_REGISTERS = 40  # of a warp that gathers, beside two for each of a thread's rows
GATHER_WARPS = 2
GATHERED_AT_ONCE = 8  # rows that those warps copy together, which is one period of the swizzle
_ROW_GRAIN = 8  # a tile starts at a multiple of this
_STAGE_ALIGNMENT = 8 * ROW_BYTES  # the widest swizzle repeats after 8 rows


class Transform(NamedTuple):
    """A user's transform of A, which is applied on A's way through registers."""

    output: Output
    masks_k: bool  # true if a K tile may pass the end of K


@dataclass(frozen=True)
class Tiling:
    """A stage holds a tile of each left operand, and then a tile of each right operand."""

    types: Types
    a_k_major: bool
    b_k_major: bool
    block_m: int
    block_n: int
    cluster_m: int
    cluster_n: int
    stages: int
    b_count: int = 1  # right operands, which lie side by side and share `block_n`
    ping_pong: bool = False  # true if two consumer warpgroups each have a tile of their own
    transform: Transform | None = None
    codes: Codes | None = None
    layers: int = 1  # codes are so short that a K tile takes several rows of B's to match a line of them
    trimmed: int | None = None  # the rows that a tile uses, if the kernel takes that as an argument
    a_count: int = 1  # left operands, each with all of `block_m` and accumulators of its own
    k_bytes: int = ROW_BYTES  # of a K tile in one layer. Only a small sparse block has fewer.
    narrow_boxes: bool = False  # true if a tile of B that isn't K-major isn't padded to the widest box
    a_box_width: int = WIDEST_BOX  # is less if only A's first rows are loaded, and A isn't K-major
    gather: Gather | None = None
    prefetches_scales: bool = False  # true if a warp brings each tile's scales to the L2 ahead of the codes
    triangle: Triangle | None = None  # the only part of the result that the tiles cover
    # With these, one kernel serves every tile of those widths, and takes its multicast as arguments too.
    widths: tuple[int, ...] = ()  # the last is `block_n`
    narrowed: int | None = None  # the one that the tiles have

    @cached_property
    def is_plain(self) -> bool:
        return self.types.is_plain and not (self.transform or self.codes)

    @cached_property
    def block_k(self) -> int:
        """The values of K in a stage."""
        return self.k_bytes // self.types.a.itemsize * self.layers

    @cached_property
    def rows(self) -> int:
        """The rows of the result in a tile."""
        return self.trimmed or self.block_m

    @cached_property
    def columns(self) -> int:
        """The most columns of the result that a tile can have."""
        return self.block_n // self.b_count

    @cached_property
    def width(self) -> int:
        """The columns of the result in a tile."""
        return self.narrowed or self.columns

    @cached_property
    def a(self) -> SmemTile:
        return SmemTile(self.block_m, self.a_k_major, self.cluster_n, 1, self.k_bytes, self.a_box_width)

    @cached_property
    def b(self) -> SmemTile:
        width = min(self.columns, WIDEST_BOX) if self.narrow_boxes else WIDEST_BOX
        return SmemTile(self.columns, self.b_k_major, self.cluster_m, self.layers, self.k_bytes, width)

    @cached_property
    def left(self) -> SmemTile | CodeTile:
        """What a stage holds of A: its values, or its codes."""
        return CodeTile(self.block_m, self.block_k, self.codes, self.cluster_n) if self.codes else self.a

    @property
    def left_dtype(self) -> DType:
        return U8 if self.codes else self.types.a

    @cached_property
    def multicast_size(self) -> int:
        return self.cluster_m * self.cluster_n

    @cached_property
    def mma_tiles(self) -> int:
        """The MMA tiles that one consumer warpgroup has of each left operand."""
        return self.block_m // MMA_M if self.ping_pong else 2 if self.block_m == 256 else 1

    @cached_property
    def partners(self) -> int:
        """The number of warpgroups that share a tile."""
        return self.block_m // (MMA_M * self.mma_tiles)

    @cached_property
    def consumers(self) -> int:
        return 2 if self.ping_pong else self.partners

    @cached_property
    def scales(self) -> ScaleTable | None:
        of_a, of_b = self.types.scale_rows
        a = TileScales.of(of_a, self.block_m, self.a_count, _ROW_GRAIN if self.trimmed else self.block_m)
        b = TileScales.of(of_b, self.columns, self.b_count, self.columns)
        return ScaleTable(a, b) if a or b else None

    @property
    def loader_warps(self) -> int:
        """The warps that follow the consumers' tiles, and run `Mainloop.load_for`."""
        return int(bool(self.scales) or self.prefetches_scales)

    @property
    def pieces(self) -> int:
        """The wgmmas of fp8 that share out an MMA tile's columns, and are added up in turn."""
        return 2 if self.types.is_fp8 and self.block_n > _WIDEST_PROMOTED and self.block_n % 16 == 0 else 1

    @property
    def gathered(self) -> SmemTile:
        assert self.gather
        return self.a if self.gather.is_a else self.b

    @property
    def gather_warps(self) -> int:
        """The warps after those, which fill a gathered operand's part of each stage."""
        return GATHER_WARPS if self.gather else 0

    @cached_property
    def registers(self) -> int:
        """The registers that a thread's main loop needs for accumulators, fragments and scales."""
        accumulators = self.a_count * self.mma_tiles * self.types.registers(self.block_n)
        if self.types.promotes:  # these hold a K tile's sums
            accumulators += self.types.registers(self.block_n // self.pieces)
        fragments = _FRAGMENT_REGISTERS if self.transform or self.codes else 0
        fragments += self.codes.registers + _WIDTHS_REGISTERS * bool(self.widths) if self.codes else 0
        scales = self.scales.registers(self.block_n // self.pieces) if self.scales else 0
        return accumulators + fragments + scales

    def warps(self, more_registers: int) -> Warps:
        warps = Warps(self.consumers, self.registers + more_registers - 8 * bool(self.scales))
        if self.gather:
            rows = round_up(self.gathered.size // GATHERED_AT_ONCE, 4)
            return warps._replace(producer_registers=_GATHER_REGISTERS + 2 * rows)
        if self.scales:
            return warps._replace(producer_registers=_LOADER_REGISTERS)
        is_tight = (self.types.promotes or self.codes) and not warps.fit
        return warps._replace(producer_registers=24) if is_tight else warps

    @cached_property
    def stage_bytes(self) -> int:
        return self.a_count * self.left.stage_bytes + self.b_count * self.b.stage_bytes

    @property
    def b_lies_apart(self) -> bool:
        """Whether B's tile would spoil the next stage's alignment, so that B's tiles follow all of A's."""
        return self.stage_bytes % _STAGE_ALIGNMENT != 0

    @cached_property
    def pipeline_bytes(self) -> int:
        return round_up(self.stages * self.stage_bytes, _STAGE_ALIGNMENT)

    @property
    def table_bytes(self) -> int:
        """The shared memory for the tables of scales, or for a codebook's table with room to align it."""
        if self.scales:
            return self.scales.shared_bytes
        size = self.a_count * self.codes.table_bytes + self.factor_bytes if self.codes else 0
        return size + 128 if size else 0

    @property
    def factor_bytes(self) -> int:
        """The shared memory in which warps exchange the scales and zero points of transposed codes."""
        if not (self.codes and self.codes.is_transposed):
            return 0
        rows = max(MMA_M * 4, self.block_k * MMA_M // self.codes.span)  # for each warpgroup
        return self.consumers * rows * 2 * (1 + self.codes.has_zero_points)

    @cached_property
    def name(self) -> str:
        a_k_major = self.a_k_major and not (self.codes and self.codes.is_transposed)
        majors = ("k" if a_k_major else "m") + ("k" if self.b_k_major else "n")
        majors += f"_{self.codes.name}" if self.codes else ""
        majors += "_gathered" if self.gather else ""
        return f"{self.types.name}_{majors}_{self.block_m}x{self.block_n}"

    @cached_property
    def operand_names(self) -> list[str]:
        return [
            f"{x}{i or ''}" for x, count in (("a", self.a_count), ("b", self.b_count)) for i in range(count)
        ]

    def as_compiled(self) -> Tiling:
        tiling = replace(self, narrowed=None, cluster_m=1, cluster_n=1) if self.widths else self
        return replace(tiling, trimmed=self.block_m) if self.trimmed else tiling

    def tiles(self, problem: Problem) -> tuple[int, int]:
        """Return the rows and columns of tiles in one matrix. A tile here is a whole cluster's."""
        return self.computed_tiles(problem)._replace(triangle=None).shape

    def computed_tiles(self, problem: Problem) -> Tiles:
        height, width = self.rows * self.cluster_m, self.width * self.cluster_n
        return Tiles(problem.m, problem.n, height, width, self.triangle)

    def tile_count(self, problem: Problem) -> int:
        return self.computed_tiles(problem).count * problem.a.batches

    def k_tiles(self, problem: Problem, split: int = 1) -> int:
        """Return the number of K tiles in each of `split` parts of K."""
        return ceil_div(problem.k, self.block_k * split)

    def arguments(self, problem: Problem, split: int = 1) -> dict[str, Argument]:
        """Return the tiles' bounds, and what the main loop reads beside the stages."""
        # TMA takes about three times as long to make a row of zeros as to fetch one. So a tile that would
        # hang over the edge moves back, and stores some of its neighbour's elements again. That is harmless
        # unless the epilogue reads them.
        moves = not problem.result.only_once
        down, across = (max(_ROW_GRAIN, x.run if x else 0) for x in self.scales or (None, None))
        if self.codes and self.codes.is_transposed:  # a warpgroup's columns share their scales
            down = MMA_M
        found: dict[str, Argument] = {
            "k_tiles": self.k_tiles(problem, split),
            "tile_rows": self.rows,
            "last_row": round_up(max(0, problem.m - self.rows), down) if moves else 2**31 - 1,
            "last_col": round_up(max(0, problem.n - self.width), across) if moves else 2**31 - 1,
        }
        if self.widths:
            found |= {"tile_columns": self.width, **Multicast.of(self.cluster_m, self.cluster_n).arguments()}
        if transform := problem.transforms[0]:
            found |= Output.arguments(transform, "a_")
        if self.types.in_halves:  # a quarter of K at a time keeps the error bound, and 256 costs no speed
            found["k_tiles_per_sum"] = min(max(problem.k // (4 * self.block_k), 1), 8)
        if any(problem.scales):
            found |= block_scales.arguments(problem)
        return found
