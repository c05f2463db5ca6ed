"""What a compiled kernel takes of a multiprocessor."""

from typing import NamedTuple


class Resources(NamedTuple):
    registers: int  # of each thread
    spill_bytes: int  # of each thread's values that found no register
    shared_bytes: int  # of each block
