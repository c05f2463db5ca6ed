"""The closures that a Program is compiled into. Integer arguments are slots, or positions in the code."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gemmsmith.backends.simulator.blocks import PAUSE, Operation, Strand, Values, Wait, blend
from gemmsmith.backends.simulator.lanes import Lanes
from gemmsmith.backends.simulator.reports import HazardError
from gemmsmith.backends.simulator.tensor_cores import as_table
from gemmsmith.backends.simulator.threads import Threads
from gemmsmith.lang.machine import WARP, Machine
from gemmsmith.lang.program import Line, Step, Symbol
from gemmsmith.lang.scalars import ELEMENT
from gemmsmith.lang.types import Array


def _where(condition: Array, yes: Array, no: Array) -> Array:
    return np.where(condition, yes, no) if condition.ndim else yes if condition else no


# These mean the same as the NumPy functions, and are ten times faster on scalars.
_FASTER: dict[Any, Callable[..., Any]] = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul, np.divide: operator.truediv,
    np.floor_divide: operator.floordiv, np.remainder: operator.mod, np.negative: operator.neg,
    np.bitwise_and: operator.and_, np.bitwise_or: operator.or_, np.bitwise_xor: operator.xor,
    np.left_shift: operator.lshift, np.right_shift: operator.rshift, np.invert: operator.invert,
    np.less: operator.lt, np.less_equal: operator.le, np.greater: operator.gt, np.greater_equal: operator.ge,
    np.equal: operator.eq, np.not_equal: operator.ne, np.where: _where,
}  # fmt: skip


def pure(meaning: Callable[..., Any], result: int, *operands: int) -> Operation:
    """Arithmetic runs on the whole block's vector, which is cheaper than picking out the strand's part."""
    function = _FASTER.get(meaning, meaning)
    if isinstance(meaning, np.ufunc) and len(operands) == 2:
        left, right = operands

        def binary(values: Values, strand: Strand) -> None:
            values[result] = function(values[left], values[right])

        return binary

    def general(values: Values, strand: Strand) -> None:
        value = function(*[values[slot] for slot in operands])
        values[result] = value if value.ndim else value[()]

    return general


def effect(step: Step, position: int, result: int | None, operands: Sequence[Any]) -> Operation:
    """Return an operation that needs the machine.

    An integer operand is a slot, and any other is passed as it is.
    """
    meaning = step.instruction.meaning

    def run(values: Values, strand: Strand) -> int | None:
        lanes = strand.lanes
        given = [values[x] if type(x) is int else x for x in operands]
        is_partial = lanes.count < len(lanes.mask)
        if is_partial:
            given = [x[lanes.index] if type(x) is np.ndarray else x for x in given]
        waits: list[Wait] = []
        machine: Machine = Threads(strand, lanes, step, waits)
        value = meaning(machine, *given)
        if result is not None:
            if value.ndim and is_partial:
                theirs, value = value, np.zeros((*value.shape[:-1], len(lanes.mask)), value.dtype)
                value[..., lanes.index] = theirs
            values[result] = list(value) if value.ndim == 2 else value
        return strand.block.suspend(strand, waits, position + 1) if waits else None

    return run


def copy(result: int, source: int) -> Operation:
    def run(values: Values, strand: Strand) -> None:
        values[result] = values[source]

    return run


# Arrays of registers


def fill(array: int, count: int, source: int) -> Operation:
    def run(values: Values, strand: Strand) -> None:
        values[array] = [values[source]] * count

    return run


def _checked(index: Array, count: int, lanes: Lanes) -> Array:
    """Return an index that all threads can use, including those outside the strand."""
    if not index.ndim and 0 <= index < count:
        return index
    index = np.where(lanes.mask, index, 0)
    if (outside := (index < 0) | (index >= count)).any():
        thread = int(np.argmax(outside))
        raise HazardError(f"out of bounds: index {index[thread]} in an array of {count} registers", thread)
    return index


def get_register(result: int, array: int, index: int) -> Operation:
    def run(values: Values, strand: Strand) -> None:
        registers = values[array]
        at = _checked(values[index], len(registers), strand.lanes)
        values[result] = ELEMENT.meaning(as_table(registers, len(at)), at) if at.ndim else registers[at]

    return run


def set_register(array: int, index: int, source: int) -> Operation:
    def run(values: Values, strand: Strand) -> None:
        registers = values[array] = values[array].copy()
        at = _checked(values[index], len(registers), strand.lanes)
        if at.ndim:
            registers[:] = [blend(at == i, values[source], old) for i, old in enumerate(registers)]
        else:
            registers[at] = values[source]

    return run


def get_known_register(result: int, array: int, at: int) -> Operation:
    """Here `at` is the index itself, and not a slot."""

    def run(values: Values, strand: Strand) -> None:
        values[result] = values[array][at]

    return run


def set_known_register(array: int, at: int, source: int) -> Operation:
    def run(values: Values, strand: Strand) -> None:
        registers = values[array] = values[array].copy()
        registers[at] = values[source]

    return run


def touch(accumulator: Symbol, replaces_all: bool) -> Operation:
    """Return the check that runs before threads use an array that the tensor cores also use."""

    def run(values: Values, strand: Strand) -> None:
        for warpgroup in strand.lanes.warpgroups:
            strand.block.cores(warpgroup).touch(accumulator, replaces_all=replaces_all)

    return run


def write_fragment(fragment: Symbol) -> Operation:
    """Return the check that runs before a write to an array that a wgmma takes as its A operand."""

    def run(values: Values, strand: Strand) -> None:
        for warpgroup in strand.lanes.warpgroups:
            strand.block.cores(warpgroup).write_fragment(fragment)

    return run


# Control flow


def jump(target: int) -> Operation:
    return lambda values, strand: target


def branch(condition: int, otherwise: int) -> Operation:
    """Threads go on where the condition holds, and to `otherwise` where it doesn't."""

    def run(values: Values, strand: Strand) -> int | None:
        holds, lanes = values[condition], strand.lanes
        if not holds.ndim:
            return None if holds else otherwise
        count = np.count_nonzero(holds[lanes.index])
        if not count:
            return otherwise
        if count < lanes.count:
            strand.block.ready.append(strand.split(lanes.of(lanes.mask & ~holds), otherwise))
        return None

    return run


def check_step(step: int) -> Operation:
    def run(values: Values, strand: Strand) -> None:
        steps = values[step][strand.lanes.index] if values[step].ndim else values[step]
        if steps.min() <= 0:
            raise HazardError(f"a loop's step must be positive, not {steps.min()}")

    return run


def join(position: int, live: Sequence[int]) -> Operation:
    """Paths meet here. Strands that are behind catch up first, unless they are blocked."""

    def run(values: Values, strand: Strand) -> int | None:
        ready = strand.block.ready
        if not ready:
            return None
        if any(other.position < position for other in ready):
            strand.position = position
            ready.append(strand)
            return PAUSE
        for other in [other for other in ready if other.position == position]:
            ready.remove(other)
            strand.absorb(other, live)
        return None

    return run


def gather(position: int, live: Sequence[int], together: int) -> Operation:
    """Hold threads back until their whole warp or warpgroup has arrived."""

    def run(values: Values, strand: Strand) -> int | None:
        size = strand.lanes.warp_size if together == WARP else together
        if not strand.lanes.ragged(size):
            return None
        gathering = strand.block.gathering
        if position in gathering:
            strand.absorb(gathering.pop(position), live)
        ragged = strand.lanes.ragged(size)
        if ragged and ragged.count == strand.lanes.count:
            strand.position, gathering[position] = position, strand
            return PAUSE
        if ragged:
            gathering[position] = strand.split(ragged, position)
        return None

    return run


def finish(line: Line) -> Operation:
    def run(values: Values, strand: Strand) -> int:
        strand.block.exit(strand.lanes, line)
        return PAUSE

    return run
