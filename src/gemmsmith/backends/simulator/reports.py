"""A simulation gives its caller a record of each launch, or an error."""

from __future__ import annotations

from dataclasses import dataclass

from gemmsmith.lang.program import Line


@dataclass(frozen=True)
class LaunchRecord:
    """One kernel that ran. A request is one instruction of one warp."""

    name: str
    blocks: int
    threads: int
    cluster: int
    shared_bytes: int
    global_requests: int = 0  # threads' own loads and stores
    global_sectors: int = 0  # the 32-byte sectors that each request touched, added up
    global_bytes: int = 0  # what the threads asked for
    shared_requests: int = 0
    bank_conflicts: int = 0  # the passes that requests took beyond the minimum for their width
    # A load counts its whole box, a multicast counts once, and a store counts its box after clipping.
    tma_bytes: int = 0
    mma_flops: int = 0
    texture_requests: int = 0  # those of the global requests that go through the texture units
    block_syncs: int = 0  # how often a warp came to a barrier of its whole block


class SimulationError(Exception):
    """A kernel or its launch would fail on a GPU, or would work only by luck."""

    def __init__(self, message: str, line: Line | None = None) -> None:
        super().__init__(f"{line}: {message}" if line else message)
        self.line = line


class HazardError(Exception):
    """A problem found by a part that doesn't know the line. It becomes a SimulationError on its way out."""

    def __init__(self, problem: str, thread: int | None = None) -> None:
        super().__init__(problem)
        self.thread = thread  # the culprit's index in its block, if it is one of several
