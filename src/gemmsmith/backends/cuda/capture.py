"""What a launch needs to know about the CUDA graph that its stream is capturing."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from cuda.bindings import driver

from gemmsmith.backends.cuda.driver import entry_point

# The last nodes that our kernels added, by the capture's id. Only the latest capture is kept.
_our_nodes: dict[int, set[int]] = {}


def is_capturing(stream: int) -> bool:
    """Return whether the stream is capturing a graph, or False if the driver gives an error.

    Errors come from a default stream that has no context, or that can't be captured.
    """
    status = ctypes.c_int()
    error = entry_point(b"cuStreamIsCapturing")(ctypes.c_void_p(stream), ctypes.byref(status))
    return not error and status.value != 0


def _last_nodes(stream: int) -> tuple[int, set[int]]:
    """Return the capture's id, and the nodes that the stream's next node will follow."""
    error, _, capture, _, nodes, *_ = driver.cuStreamGetCaptureInfo(stream)
    return (0, set()) if error else (int(capture), set(map(int, nodes or ())))


@contextmanager
def capturing_kernels(stream: int) -> Iterator[bool]:
    """Yield whether the kernels that are captured inside this block will follow one of ours."""
    global _our_nodes
    capture, nodes = _last_nodes(stream)
    ours = _our_nodes.get(capture, set())
    yield not ours.isdisjoint(nodes)
    _our_nodes = {capture: ours - nodes | _last_nodes(stream)[1]}
