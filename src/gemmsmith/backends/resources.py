"""What a compiled kernel takes of a multiprocessor."""

from typing import NamedTuple


class Resources(NamedTuple):
    registers: int  # of each thread
    spill_bytes: int  # that each thread keeps in memory, for want of registers
    shared_bytes: int  # of each block
