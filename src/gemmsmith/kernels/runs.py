"""Loads and stores of a run, which is a thread's neighbours in memory. A vector needs two or more."""

from __future__ import annotations

from collections.abc import Sequence

from gemmsmith.core.problem import VECTOR_BYTES
from gemmsmith.lang import Global, Index, Shared, Value


def load_run(data: Global, index: Index, count: int, mask: Value | bool) -> list[Value]:
    return [*data.load_vector(index, count, mask)] if count > 1 else [data.load(index, mask)]


def load_shared_run(memory: Shared, index: Index, count: int) -> list[Value]:
    """The run may be longer than a vector."""
    vector = min(count, VECTOR_BYTES // memory.dtype.itemsize)
    if vector == 1:
        return [memory[index]]
    return [x for i in range(0, count, vector) for x in memory.load_vector(index + i, vector)]


def store_run(data: Global | Shared, index: Index, values: Sequence[Value]) -> None:
    if len(values) > 1:
        data.store_vector(index, values)
    else:
        data[index] = values[0]
