"""`cp.async`: each thread copies up to 16 bytes from global to shared memory, bypassing its registers."""

from __future__ import annotations

from functools import cache

import numpy as np

from gemmsmith.lang.instructions.ptx import ptx
from gemmsmith.lang.machine import AMPERE, CHUNK_BYTES, Handle, Machine
from gemmsmith.lang.memory import Global, Shared, as_index
from gemmsmith.lang.program import Instruction
from gemmsmith.lang.recorder import mistake
from gemmsmith.lang.types import I32, Array
from gemmsmith.lang.values import Index, execute, lift

_ELEMENT_BYTES = 4


def _copy(
    machine: Machine, address: Array, source: Handle, index: Array, counts: Array, size: int = CHUNK_BYTES
) -> None:
    if (wrong := np.extract((counts < 0) | (counts > size), counts)).size:
        remedy = "Clamp the count with `minimum` and `maximum`."
        raise machine.error(f"copy_async reads 0 to {size} bytes, not {wrong[0]:,}. {remedy}")
    machine.store_shared_async(address, machine.load_chunk(source, index, counts, size))


_DEFINITION = """\
DEVICE void copy_async(int to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
      :: "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)) : "memory");
}
DEVICE void copy_async(int to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
      :: "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(bytes) : "memory");
}"""
_WHOLE, _PADDED = (
    Instruction("copy_async", call, _copy, definition=_DEFINITION, needs=AMPERE)
    for call in ("copy_async({0}, {1} + {2})", "copy_async({0}, {1} + {2}, {3})")
)


def copy_async(
    to: Shared,
    source: Global,
    index: Index,
    byte_count: Index = CHUNK_BYTES,
    *,
    size: int = CHUNK_BYTES,
    in_l1: bool = False,
) -> None:
    """Start to fill `size` bytes at `to`: `byte_count` bytes from `source[index]` on, and then zeros.

    `size` is 4, 8 or 16, and both addresses are multiples of it. With a count of 0 nothing is read, and
    `index` may be anything. A copy of 16 bytes bypasses the L1 cache, unless `in_l1` is true.
    """
    if size not in (4, 8, CHUNK_BYTES):
        raise mistake(f"copy_async fills 4, 8 or {CHUNK_BYTES} bytes, not {size}")
    if isinstance(byte_count, int) and not 0 <= byte_count <= size:
        raise mistake(f"copy_async reads 0 to {size} bytes, not {byte_count}")
    instruction = _WHOLE if isinstance(byte_count, int) and byte_count == CHUNK_BYTES else _PADDED
    instruction = instruction if size == CHUNK_BYTES and not in_l1 else _through_l1(size)
    execute(instruction, to.pointer, source, as_index(index), lift(byte_count, I32))


@cache
def _through_l1(size: int) -> Instruction:
    def meaning(machine: Machine, address: Array, source: Handle, index: Array, counts: Array) -> None:
        _copy(machine, address, source, index, counts, size)

    definition = f"""\
DEVICE void copy_{size}_async(int to, const void* from, int bytes) {{
  asm volatile("cp.async.ca.shared.global [%0], [%1], {size}, %2;"
      :: "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(bytes) : "memory");
}}"""
    call = f"copy_{size}_async({{0}}, {{1}} + {{2}}, {{3}})"
    return Instruction("copy_async", call, meaning, definition=definition, needs=AMPERE)


def _copy_element(machine: Machine, address: Array, source: Handle, index: Array) -> None:
    machine.store_shared_async(address, machine.load_global(source, index, np.array(True), _ELEMENT_BYTES))


_ELEMENT_DEFINITION = """\
DEVICE void copy_element_async(int to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
      :: "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)) : "memory");
}"""
_ELEMENT = Instruction(
    "copy_async",
    "copy_element_async({0}, {1} + {2})",
    _copy_element,
    definition=_ELEMENT_DEFINITION,
    needs=AMPERE,
)


def copy_element_async(to: Shared, source: Global, index: Index) -> None:
    """Start to copy one element of 4 bytes. It is committed and waited for as `copy_async` is."""
    if source.dtype.itemsize != _ELEMENT_BYTES:
        raise mistake(f"copy_element_async copies elements of {_ELEMENT_BYTES} bytes, not {source.dtype}")
    execute(_ELEMENT, to.pointer, source, as_index(index))


def copy_async_commit() -> None:
    """Make one group of this thread's copies since the last commit. An empty group counts too."""
    text = "cp.async.commit_group;"
    execute(ptx("copy_async_commit", text, lambda machine: machine.commit_async_stores(), 1, AMPERE))


def copy_async_wait(pending: int) -> None:
    """Wait until all but this thread's last `pending` groups have landed.

    Other threads may read them only after a barrier that follows this.
    """

    def meaning(machine: Machine) -> None:
        machine.wait_for_async_stores(pending)

    if pending < 0:
        raise mistake(f"copy_async_wait leaves 0 or more groups pending, not {pending}")
    execute(ptx(f"copy_async_wait_{pending}", f"cp.async.wait_group {pending};", meaning, 1, AMPERE))
