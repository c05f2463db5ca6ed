"""A benchmark case and its peers, as a suite defines them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gemmsmith.bench.accuracy import MOST_RELATIVE_ERROR, Accuracy
from gemmsmith.timing.timer import Clock

Inputs = tuple[Any, ...]  # each has `nbytes`, unless the case has `bytes_read`


@dataclass(frozen=True)
class Peer:
    name: str
    call: Callable[..., Any]  # takes an input set
    prepare: Callable[..., Inputs] = lambda *inputs: inputs  # converts our input set to the peer's, untimed
    same_result: bool = True  # False if it computes something else, such as a copy
    operations: int | None = None  # set if it differs from the case's; the ratio then compares rates
    slow: bool = False  # its first call takes many seconds
    tunes: bool = False  # `prepare` times its settings, and so needs the GPU to itself
    in_graph: bool = True  # False if capturing it may fail; its calls are then queued back to back


@dataclass(frozen=True, kw_only=True)
class Case:
    suite: str
    name: str
    size: str
    dtype: str
    operations: int
    bytes_read: int | None = None  # set if our call reads only part of an input set
    make: Callable[[], Inputs]  # returns a new random input set
    ours: Callable[..., Any]  # takes an input set
    check: Callable[..., Accuracy]  # takes a result, followed by its input set
    most_relative_error: float = MOST_RELATIVE_ERROR
    measures_memory: bool = False  # report one call's peak memory, for us and for each peer
    peers: Sequence[Peer] = ()
    clock: Clock | None = None  # times every contender, in place of a CUDA graph
    parameters: dict[str, float] = field(default_factory=dict)  # the values that the suite varies, for plots
