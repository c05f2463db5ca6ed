"""How a warp of the streaming kernel gets its codes and its part of B: through a pipeline of its own.

A stage is cut into pieces of rows, which are waited for and refilled one by one. The first brings B too.
"""

from __future__ import annotations

from dataclasses import dataclass

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Region, TensorMapSpec
from gemmsmith.core.problem import VECTOR_BYTES, Matrix
from gemmsmith.kernels import batches
from gemmsmith.kernels.epilogue.store import swizzled
from gemmsmith.lang import (
    I32,
    I64,
    U8,
    U32,
    U64,
    Arguments,
    DType,
    Index,
    Registers,
    Shared,
    Value,
    Var,
    when,
    where,
)

_LINE_BYTES = 4 * VECTOR_BYTES  # of each row's codes, in a step
_BOX_DEPTH = 64  # of B


@dataclass(frozen=True)
class Shape:
    dtype: DType
    bits: int
    block_m: int  # rows of the codes, in sixteens
    block_n: int  # 8 or 16
    stages: int
    piece: int  # rows, in sixteens
    neighbours: bool = False  # true if a lane's two rows of each 16 are neighbours, and not 8 apart

    @property
    def span(self) -> int:
        """The values of K that a lane takes in a step. Four lanes lie side by side."""
        return 8 * VECTOR_BYTES // self.bits

    def row_of(self, line: Index, down: int) -> Index:
        """Return the row that lies `down + line` into a stage. `down` is a multiple of 8."""
        return 2 * line + (down - down % 16 + down % 16 // 8) if self.neighbours else line + down

    @property
    def b_bytes(self) -> int:
        return self.block_n * 4 * self.span * self.dtype.itemsize

    @property
    def stage_bytes(self) -> int:
        return self.b_bytes + self.block_m * _LINE_BYTES

    @property
    def pieces(self) -> list[range]:
        return [range(x, min(x + self.piece, self.block_m), 16) for x in range(0, self.block_m, self.piece)]


class Stream:
    """A warp's pipeline of codes and of B, which its threads fill by asynchronous copies."""

    def __init__(self, shape: Shape, args: Arguments, memory: Shared, warps: int, top: Value) -> None:
        self.shape, self.lane, self.k = shape, lang.thread_index() % 32, args.scalar("k", I32)
        self.line, self.quad, self.top = self.lane // 4, self.lane % 4, top
        self.memory, self.stage = memory + lang.warp_index() * (shape.stages * shape.stage_bytes), Var(0)
        self._declare(args, warps)

    @staticmethod
    def arguments(shape: Shape, codes: Matrix, b: Matrix) -> dict[str, Argument]:
        """Both have K as their last axis."""
        sizes = {"code_rows": codes.rows, "row_bytes": codes.cols, "b_rows": b.rows, "k": b.cols}
        return {
            "codes": codes.region,
            "b": b.region,
            "pitch": codes.strides[-2],
            "b_pitch": b.strides[-2],
            **sizes,
        }

    def _declare(self, args: Arguments, warps: int) -> None:
        self.codes, self.b = args.pointer("codes", U8), args.pointer("b", self.shape.dtype)
        self.pitch, self.b_pitch = args.scalar("pitch", I64), args.scalar("b_pitch", I64)
        self.rows_left = args.scalar("code_rows", I32) - self.top
        self.row_bytes, self.cols_left = args.scalar("row_bytes", I32), args.scalar("b_rows", I32) - self.line

    def _codes_at(self, down: int) -> Shared:
        return self.memory + self.stage * self.shape.stage_bytes + (self.shape.b_bytes + down * _LINE_BYTES)

    def _b_at(self, row: Value, k: Value) -> Shared:
        """Return an element of B's stage, which lies in boxes, as TMA lays them out."""
        stage = (self.memory + self.stage * self.shape.stage_bytes).view(self.shape.dtype)
        return swizzled(stage, _BOX_DEPTH, k // _BOX_DEPTH * self.shape.block_n + row, k % _BOX_DEPTH)

    def prefetch(self, k: Value) -> None:
        """Bring the first piece to the L2. Only on GPUs with TMA can a kernel start early enough to gain."""

    def fetch(self, number: int, k: Value) -> None:
        """Refill a piece of this stage, from `k` on."""
        shape = self.shape
        for first in range(0, 4 * shape.span, 32) if number == 0 else ():
            deeper = first + self.quad * 8
            size = _clipped(self.k - k - deeper, 8) * shape.dtype.itemsize
            for across in range(0, shape.block_n, 8):
                to, index = (
                    self._b_at(self.line + across, deeper),
                    self.b_pitch * (self.line + across) + (k + deeper),
                )
                lang.copy_async(to, self.b, index, where(self.cols_left > across, size, 0))
        byte = k // (8 // shape.bits) + self.quad * VECTOR_BYTES
        for down in range(shape.pieces[number].start, shape.pieces[number][-1] + 16, 8):
            row = shape.row_of(self.line, down)
            size = where(self.rows_left > row, _clipped(self.row_bytes - byte, VECTOR_BYTES), 0)
            index = self.pitch * (self.top + row) + byte
            lang.copy_async(self._codes_at(down) + self.lane * VECTOR_BYTES, self.codes, index, size)
        lang.copy_async_commit()

    def wait(self, number: int) -> None:
        lang.copy_async_wait(self.shape.stages * len(self.shape.pieces) - 1)
        lang.sync_warp()  # a lane's wait covers only its own copies

    def advance(self) -> None:
        self.stage.set(where(self.stage == self.shape.stages - 1, 0, self.stage + 1))

    def drain(self) -> None:
        lang.copy_async_wait(0)

    def read_codes(self, down: int) -> Registers:
        return self._codes_at(down).view(U32).load_vector(self.lane * 4, 4)

    def read_b(self, across: int) -> list[Value]:
        span = self.shape.span
        places = (self._b_at(self.line + across, self.quad * span + i) for i in range(0, span, 8))
        return [x for place in places for x in place.view(U32).load_vector(0, 4)]


class BoxStream(Stream):
    """A stream that TMA fills. Threads' own copies hold up their loads from shared memory."""

    @staticmethod
    def arguments(shape: Shape, codes: Matrix, b: Matrix) -> dict[str, Argument]:
        layers, pitch = 1 + shape.neighbours, codes.strides[-2]  # with two, the odd rows are the second
        rows = Region(codes.slot, U8, (layers, codes.rows // layers, codes.cols), (pitch, layers * pitch, 1))
        found: dict[str, Argument] = {
            "codes": TensorMapSpec(rows, (layers, 16 // layers, _LINE_BYTES), 0, False, 128)
        }
        return found | batches.tensor_map_arguments("b", b, (shape.block_n, _BOX_DEPTH)) | {"k": b.cols}

    def _declare(self, args: Arguments, warps: int) -> None:
        self.maps = args.tensor_map("codes", U8), args.tensor_map("b", self.shape.dtype)
        count, self.turns = self.shape.stages * len(self.shape.pieces), Var(1)  # the first fill is a turn
        self.filled = lang.shared(warps * count, U64, align=8) + lang.warp_index() * count
        with when(lang.elect_one()):
            for tensor_map in self.maps:
                lang.prefetch_tensor_map(tensor_map)
            for i in range(count):
                lang.barrier_init(self.filled + i, 1)
            lang.fence_barrier_init()
        lang.sync_warp()

    def _corner(self, down: int, k: Value) -> tuple[Index, Index, Index]:
        return 0, (self.top + down) // (1 + self.shape.neighbours), k // (8 // self.shape.bits)

    def prefetch(self, k: Value) -> None:
        with when(k < self.k), when(lang.elect_one()):
            for down in self.shape.pieces[0]:
                lang.tma_prefetch(self.maps[0], self._corner(down, k))

    def _barrier(self, number: int) -> Shared:
        return self.filled + (self.stage * len(self.shape.pieces) + number)

    def fetch(self, number: int, k: Value) -> None:
        shape, done, downs = self.shape, self._barrier(number), self.shape.pieces[number]
        policy = lang.cache_policy(lang.lift(True))  # codes are read once, so they leave the L2 first
        with when(k < self.k):
            with when(lang.elect_one()):
                lang.barrier_arrive_expect(
                    done, len(downs) * 16 * _LINE_BYTES + shape.b_bytes * (number == 0)
                )
                for down in downs:
                    lang.tma_load(
                        self._codes_at(down), self.maps[0], self._corner(down, k), done, policy=policy
                    )
                for deeper in range(0, 4 * shape.span, _BOX_DEPTH) if number == 0 else ():
                    to = (
                        self.memory
                        + self.stage * shape.stage_bytes
                        + deeper * shape.block_n * shape.dtype.itemsize
                    )
                    lang.tma_load(to, self.maps[1], (0, 0, k + deeper), done)

    def wait(self, number: int) -> None:
        lang.barrier_wait(self._barrier(number), self.turns & 1)

    def advance(self) -> None:
        super().advance()
        self.turns.set(where(self.stage == 0, self.turns + 1, self.turns))

    def drain(self) -> None:
        """Nothing is fetched past the end of K."""


def _clipped(count: Value, most: int) -> Value:
    return lang.maximum(lang.minimum(count, most), 0)
