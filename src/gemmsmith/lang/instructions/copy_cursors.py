"""An address in global memory that stays in its own registers, for a run of asynchronous copies."""

from __future__ import annotations

import numpy as np

from gemmsmith.lang.machine import AMPERE, CHUNK_BYTES, Handle, Machine
from gemmsmith.lang.memory import Global, Shared, as_index
from gemmsmith.lang.program import Instruction
from gemmsmith.lang.types import I32, I64, U32, Array
from gemmsmith.lang.values import Index, Value, Var, compute, execute, lift

# On the GPU a cursor holds an address, and in the simulator an index.
_DEFINITION = """\
DEVICE long long cursor_at(const void* from) { return (long long)__cvta_generic_to_global(from); }
template <class T> DEVICE long long cursor_after(const T*, long long cursor, int count) {
  asm volatile("add.s64 %0, %0, %1;" : "+l"(cursor) : "l"(count * (long long)sizeof(T)));
  return cursor;
}
template <class T>
DEVICE void copy_from_cursor(int to, const T*, long long cursor, int ahead, unsigned mask) {
  asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }"
      :: "r"(shared_address(to)), "l"(cursor + ahead * (long long)sizeof(T)), "r"(mask) : "memory");
}"""


def _copy(machine: Machine, address: Array, source: Handle, index: Array, ahead: Array, mask: Array) -> None:
    counts = np.where(mask, CHUNK_BYTES, 0)
    machine.store_shared_async(address, machine.load_chunk(source, index + ahead, counts))


_AT, _AFTER, _COPY = (
    Instruction(name, call, meaning, definition=_DEFINITION, needs=AMPERE)
    for name, call, meaning in (
        ("cursor_at", "cursor_at({0} + {1})", lambda machine, source, index: index.astype(I64)),
        ("cursor_after", "cursor_after({0}, {1}, {2})", lambda machine, source, index, count: index + count),
        ("copy_async", "copy_from_cursor({0}, {1}, {2}, {3}, {4})", _copy),
    )
)


class CopyCursor:
    """The address of `source[index]`, held so that the compiler can't recompute it from other values.

    A copy holds its address's registers for a while after it starts. Given many addresses, the compiler
    computes each in the same two registers, so that every copy waits for the one before.
    """

    def __init__(self, source: Global, index: Index) -> None:
        self.source, self.place = source, Var(compute(_AT, I64, source, as_index(index)))

    def copy_async(self, to: Shared, mask: Value | bool = True, ahead: int = 0) -> None:
        """Copy as `lang.copy_async` does, from `ahead` elements on. Where `mask` is zero, write zeros."""
        execute(_COPY, to.pointer, self.source, self.place, lift(ahead, I32), lift(mask).to(U32))

    def advance(self, count: int) -> None:
        self.place.set(compute(_AFTER, I64, self.source, self.place, lift(count, I32)))
