"""Copy an array of any rank from one set of strides to another.

The axes are sorted into two groups, each counted as one index: `across` has those that are nearest in the
target, and `down` those that are nearest in the source. So short axes fill a block as well as long ones do.
A thread moves cells. Where the contiguous axis changes, a cell is a square that is read in vectors along
one side and written in vectors along the other. It is transposed in registers, so nothing waits at a barrier.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Launch, Region
from gemmsmith.core.problem import VECTOR_BYTES
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.division import Divisor
from gemmsmith.kernels.runs import load_run, store_run
from gemmsmith.lang import I32, I64, U8, U16, U32, U64, Arguments, DType, Value, when
from gemmsmith.lang.deferred import program_of

_THREAD_BITS = 8
_LONGEST_SIDE = 8  # of a square, or one of bytes would fill the registers
_LOADS = 4  # that a thread has in flight, at least
_FEWEST_AXES = 3  # in a group. Fewer are padded, so that most copies share a kernel.
_MOST_CELLS = 2**31 - 2**12  # in a group
_CARRIERS = {x.itemsize: x for x in (U8, U16, U32, U64)}


class Axis(NamedTuple):
    size: int
    source: int  # strides, in elements
    target: int


class _Form(NamedTuple):
    dtype: DType
    reads: int  # elements in a load
    writes: int
    transposes: bool
    axes: tuple[int, int]  # across and down

    @property
    def cells(self) -> int:
        """The number of cells that a thread moves."""
        return ceil_div(_LOADS, self.writes if self.transposes else 1)


def launch(axes: Sequence[Axis], itemsize: int, alignments: tuple[int, int]) -> Launch:
    """Copy from slot 0 to slot 1, whose addresses are multiples of `alignments`. No axis is empty."""
    dtype = _CARRIERS[min(itemsize, U64.itemsize, *alignments)]
    parts = itemsize // dtype.itemsize
    axes = _merged([Axis(parts, 1, 1), *(Axis(x.size, x.source * parts, x.target * parts) for x in axes)])
    sizes, sources, targets = zip(*axes, strict=True)
    arguments: dict[str, Argument] = {
        "source": Region(0, dtype, sizes, sources),
        "target": Region(1, dtype, sizes, targets),
    }
    near = min(range(len(axes)), key=lambda i: abs(sources[i]) or math.inf)  # the target's is the first
    reads = _vector(sizes, sources, near, alignments[0] // dtype.itemsize, dtype)
    writes = _vector(sizes, targets, 0, alignments[1] // dtype.itemsize, dtype)
    if near:
        reads, writes = min(reads, _LONGEST_SIDE), min(writes, _LONGEST_SIDE)
        arguments |= {f"read_{i}": i * sources[0] for i in range(1, writes)}
        arguments |= {f"write_{i}": i * targets[near] for i in range(1, reads)}
    else:
        reads = writes = min(reads, writes)
    for i, run in {near: reads, 0: writes}.items():
        axes[i] = Axis(sizes[i] // run, sources[i] * run, targets[i] * run)
    across, down = _grouped(axes, near)
    form = _Form(dtype, reads, writes, near > 0, (len(across), len(down)))
    width, height = _cells(across), _cells(down)
    if max(width, height) > _MOST_CELLS:
        raise ValueError(f"an axis can have up to {_MOST_CELLS:,} elements on a GPU. Work on it in parts.")

    # Eight lanes store a line together, and the four such rows of a warp load two sectors together.
    is_straight = not near and sizes[0] * dtype.itemsize >= 128
    lane_bits = min(5 if is_straight else 3, (width - 1).bit_length())
    down_bits = min(_THREAD_BITS - max(lane_bits, 4 if width > 8 else 0), (height - 1).bit_length())
    blocks_across = ceil_div(width, form.cells << _THREAD_BITS - down_bits)
    arguments |= {"lane_bits": lane_bits, "down_bits": down_bits}
    arguments |= Divisor.arguments("blocks_across", blocks_across)
    arguments |= _Group.arguments("across", across) | _Group.arguments("down", down)
    program = program_of(permute, form, name="permute", threads=1 << _THREAD_BITS)
    return Launch(program, blocks_across * ceil_div(height, 1 << down_bits), arguments)


def _cells(axes: Sequence[Axis]) -> int:
    return math.prod(x.size for x in axes)


def _merged(axes: Sequence[Axis]) -> list[Axis]:
    """Return as few axes as possible, starting with the one that has the target's shortest stride."""
    merged: list[Axis] = []
    for x in sorted((x for x in axes if x.size > 1), key=lambda x: abs(x.target)):
        last = merged[-1] if merged else None
        continues = last and (x.source, x.target) == (last.size * last.source, last.size * last.target)
        if last and continues and last.size * x.size <= _MOST_CELLS:
            merged[-1] = last._replace(size=last.size * x.size)
        else:
            merged.append(x)
    return merged or [Axis(1, 1, 1)]


def _vector(sizes: Sequence[int], strides: Sequence[int], axis: int, alignment: int, dtype: DType) -> int:
    """Return the most elements along `axis` that one access can take."""
    if strides[axis] != 1:
        return 1
    others = (step for i, step in enumerate(strides) if i != axis)
    return math.gcd(VECTOR_BYTES // dtype.itemsize, alignment, sizes[axis], *others)


def _grouped(axes: Sequence[Axis], near: int) -> tuple[list[Axis], list[Axis]]:
    """The group that has fewer cells takes the axis that is next in its array."""
    across, down = [axes[0]], [axes[near]] if near else []
    rest = [x for i, x in enumerate(axes) if i not in (0, near)]
    while rest:
        goes_down = _cells(down) < _cells(across) or not down
        chosen = min(rest, key=lambda x: abs(x.source) or math.inf) if goes_down else rest[0]
        (down if goes_down else across).append(chosen)
        rest.remove(chosen)
    for group in (across, down):
        group += [Axis(1, 0, 0)] * (_FEWEST_AXES - len(group))
    return across, down


class _Group:
    def __init__(self, args: Arguments, name: str, axes: int) -> None:
        self.cells = args.scalar(f"{name}_cells", I32)
        self.sizes = [Divisor.declare(args, f"{name}_size_{i}") for i in range(axes - 1)]
        self.strides = [
            [args.scalar(f"{name}_{array}_{i}", I64) for i in range(axes)] for array in ("source", "target")
        ]

    @staticmethod
    def arguments(name: str, axes: Sequence[Axis]) -> dict[str, Argument]:
        arguments: dict[str, Argument] = {f"{name}_cells": _cells(axes)}
        for i, x in enumerate(axes):
            arguments |= {f"{name}_source_{i}": x.source, f"{name}_target_{i}": x.target}
            if i < len(axes) - 1:
                arguments |= Divisor.arguments(f"{name}_size_{i}", x.size)
        return arguments

    def offsets(self, cell: Value, starts: Sequence[Value | int] = (0, 0)) -> list[Value]:
        """Return the offsets in the source and in the target."""
        indices = []
        for size in self.sizes:
            cell, index = size.divide(cell)
            indices.append(index)
        return [
            sum(
                (i.to(I64) * step for i, step in zip([*indices, cell], steps, strict=True)), lang.lift(x, I64)
            )
            for steps, x in zip(self.strides, starts, strict=True)
        ]


def permute(form: _Form, args: Arguments) -> None:
    source, target = args.pointer("source", form.dtype), args.pointer("target", form.dtype)
    across, down = _Group(args, "across", form.axes[0]), _Group(args, "down", form.axes[1])

    def lines(name: str, count: int) -> list[Value | int]:
        """Return their offsets in a cell. Multiples of one stride would make the compiler split vectors."""
        return [0, *(args.scalar(f"{name}_{i}", I64) for i in range(1, count if form.transposes else 1))]

    reads, writes = lines("read", form.writes), lines("write", form.reads)
    lane_bits, down_bits = args.scalar("lane_bits", I32), args.scalar("down_bits", I32)
    block_down, block_across = Divisor.declare(args, "blocks_across").divide(lang.block_index())
    thread, width = lang.thread_index(), (1 << _THREAD_BITS) >> down_bits
    row = (block_down << down_bits) + (thread >> lane_bits & (1 << down_bits) - 1)
    col = (thread >> lane_bits + down_bits << lane_bits) + (thread & (1 << lane_bits) - 1)
    starts = down.offsets(row)
    cols = [(block_across * form.cells + i) * width + col for i in range(form.cells)]
    places = [(*across.offsets(x, starts), (x < across.cells) & (row < down.cells)) for x in cols]
    lang.wait_for_previous_kernel()  # or this reads what that has yet to write
    lang.allow_next_kernel()

    def load(index: Value, inside: Value) -> list[Value]:
        return load_run(source, index, form.reads, inside)

    cells = [[load(start + line, inside) for line in reads] for start, _, inside in places]
    for cell, (_, start, inside) in zip(cells, places, strict=True):
        with when(inside):
            runs = [list(x) for x in zip(*cell, strict=True)] if form.transposes else cell
            for line, run in zip(writes, runs, strict=True):
                store_run(target, start + line, run)
