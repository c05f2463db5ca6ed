"""What a report holds of each of the ladder's steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from gemmsmith.bench.rows import Row, Speed

COUNTED_K = 256  # the K at which the simulator counts a step's traffic
SHARED_OUT_K = 2048  # the same for the steps with few rows, which split K among their warps


@dataclass(frozen=True, kw_only=True)
class Timing(Row):
    is_tuned: bool = False  # the params are a saved winner's, and differ from the defaults


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """The simulator's counters, as rates that don't depend on how many tiles ran."""

    sectors_per_request: float | None  # None where only TMA touches global memory
    sector_use: float | None  # bytes asked for, over the sectors' bytes. Above 1, threads share them.
    bytes_per_flop: float  # whole sectors, and TMA's boxes
    global_requests_per_mflop: float
    shared_requests_per_mflop: float
    bank_conflicts_per_mflop: float
    # Older reports lack these.
    texture_requests_per_mflop: float | None = None  # which are among the global requests
    block_syncs_per_mflop: float | None = None
    shared_bytes: int | None = None


@dataclass(frozen=True)
class Footprint:
    registers: int
    spill_bytes: int
    shared_bytes: int
    blocks: int | None  # resident on one SM, if the architecture's limits are known
    warps: int | None


@dataclass(kw_only=True)
class Result:
    """The results of one step, with one accumulator type."""

    family: str
    name: str
    title: str
    parent: str | None
    dtype: str
    sums: str
    headline_size: int
    params: dict[str, Any]  # at the headline size
    problem: str | None = None
    relative_error: float | None = None  # at the ragged size
    footprint: Footprint | None = None
    traffic: Traffic | None = None
    timings: list[Timing] = field(default_factory=list)

    @property
    def group(self) -> str:
        return f"{self.family}, {self.dtype}" + (" with fp16 sums" if self.sums == "fp16" else "")

    def timing(self, size: int) -> Timing | None:
        """A step that is wrong anywhere has no times."""
        return None if self.problem else next((x for x in self.timings if x.shape.n == size), None)

    def speed(self, size: int) -> Speed | None:
        timing = self.timing(size)
        return timing.speed if timing else None

    def as_dict(self) -> dict[str, Any]:
        speed = self.speed(self.headline_size)
        return {
            **asdict(self),
            "timings": [] if self.problem else [timing.as_dict() for timing in self.timings],
            "correct": not self.problem,
            **({"ratio": speed.ratio, "tflops": speed.tflops} if speed else {}),
        }


def grouped(results: Sequence[Result]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.group, []).append(result)
    return groups


def as_list(results: Sequence[Result]) -> list[dict[str, Any]]:
    """Return one object for each step. Its second result, if it has one, goes inside it."""
    steps: dict[tuple[str, str], dict[str, Any]] = {}
    for result in results:
        found = result.as_dict()
        if (first := steps.setdefault((result.family, result.name), found)) is not found:
            first["fp16_sums"] = found
    return list(steps.values())


def sizes_of(results: Sequence[Result]) -> list[int]:
    return sorted({timing.shape.n for result in results for timing in result.timings})
