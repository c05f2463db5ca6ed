"""Flags in global memory, with which one block tells another that its data is ready.

The writer stores its data, calls `fence_global` and stores the flag. The reader loads the flag, calls
`fence_global` and loads the data. A reader must never spin on a flag, since the writer may not have started.
"""

from __future__ import annotations

from gemmsmith.lang.machine import Handle, Machine
from gemmsmith.lang.memory import Global, as_index
from gemmsmith.lang.program import Instruction
from gemmsmith.lang.recorder import mistake
from gemmsmith.lang.types import I32, Array
from gemmsmith.lang.values import Index, Value, compute, execute, lift


def fence_global() -> None:
    """Order this thread's flag loads and stores with the block's accesses that it has synchronised with."""
    execute(Instruction("fence_global", "__threadfence()", lambda machine: machine.fence_global()))


def store_flag(flags: Global, index: Index, value: Index) -> None:
    """Set a flag that other blocks read with `load_flag`. Call `fence_global` first to publish data."""

    def meaning(machine: Machine, pointer: Handle, index: Array, value: Array) -> None:
        machine.store_flag(pointer, index, value)

    instruction = Instruction("store_global", "((volatile int*){0})[{1}] = {2}", meaning)
    execute(instruction, _checked(flags), as_index(index), lift(value, I32))


def load_flag(flags: Global, index: Index) -> Value:
    """Load a flag that another block may store at any time."""

    def meaning(machine: Machine, pointer: Handle, index: Array) -> Array:
        return machine.load_flag(pointer, index)

    execute(Instruction("let_others_run", "(void)0", lambda machine: machine.let_others_run()))
    instruction = Instruction("load_global", "((volatile const int*){0})[{1}]", meaning)
    return compute(instruction, I32, _checked(flags), as_index(index))


def _checked(flags: Global) -> Global:
    if flags.dtype != I32:
        raise mistake(f"flags are int32, not {flags.dtype}")
    return flags
