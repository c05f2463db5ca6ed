"""Memory from the driver's own pool."""

from __future__ import annotations

import weakref

from cuda.bindings import driver

from gemmsmith.backends import cuda
from gemmsmith.backends.cuda.driver import check


class StreamMemory:
    """Taken and given back in a stream's order, so a kernel may still be using it when it is dropped.

    If the stream is being captured, the graph takes and gives back the memory at each replay.
    """

    def __init__(self, size: int, device: int, stream: int) -> None:
        self.size = size
        with cuda.gpu(device).current():
            self.address = int(check(driver.cuMemAllocAsync(max(size, 1), stream)))
        weakref.finalize(self, _free, self.address, device, stream).atexit = False


def _free(address: int, device: int, stream: int) -> None:
    with cuda.gpu(device).current():
        check(driver.cuMemFreeAsync(address, stream))
