"""The contract between the runtime and a back end."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

from gemmsmith.backends.device import Device
from gemmsmith.lang import DType, Program


class Region(NamedTuple):
    """A strided array whose first element's address is `values[slot]` at each launch."""

    slot: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements; may be zero or negative

    @property
    def extent(self) -> tuple[int, int]:
        """The byte offsets of the array's start and end, relative to its first element."""
        return extent(self.shape, self.strides, self.dtype.itemsize)


def extent(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    if 0 in shape:
        return 0, 0
    spans = [(size - 1) * stride * itemsize for size, stride in zip(shape, strides, strict=True)]
    return sum(x for x in spans if x < 0), sum(x for x in spans if x > 0) + itemsize


class TensorMapSpec(NamedTuple):
    """A tensor map, with which TMA copies `box`-shaped tiles of `region`. The last stride must be 1."""

    region: Region
    box: tuple[int, ...]
    swizzle: int  # 0, 32, 64 or 128 bytes
    tf32: bool = False  # a load rounds float32 as `round_tf32` does
    fetched_bytes: int = 128  # the L2 promotion, which is how much L2 fetches on a miss: 128 or 256


class Number(NamedTuple):
    """A scalar that is `values[slot]` at each launch."""

    slot: int


Argument: TypeAlias = int | float | Number | Region | TensorMapSpec


@dataclass(frozen=True)
class Launch:
    """Everything about a kernel's launch that stays the same from call to call."""

    program: Program
    blocks: int
    arguments: Mapping[str, Argument]  # by parameter name
    cluster: int = 1  # blocks in a cluster
    may_start_early: bool = True  # allows programmatic dependent launch, to overlap the previous kernel
    compiles_slowly: bool = False  # several times as slowly as its stand-in


# A launcher takes `values`, which are one call's addresses and scalars, and a stream's handle.
Launcher: TypeAlias = Callable[[Sequence[int | float], int], None]


class StandIns(Protocol):
    """A plan's stand-in kernels, which run while its own kernels are still compiling."""

    is_pinned: bool  # the caller asked for these exact kernels, so nothing may stand in
    layer: Hashable  # is equal for a product's plans at every M, or None if M is unlikely to change

    def stand_in(self, place: int) -> Launch | None:
        """Return a launch with the same bits as launch number `place`, by a kernel that many Ms share."""

    def programs_for_other_rows(self) -> list[Program]:
        """Return the programs that let the same product run at any other M."""


class Backend(Protocol):
    @property
    def device(self) -> Device: ...

    def bind(
        self,
        launches: Sequence[Launch],
        replan: Callable[[], Launcher] | None = None,
        stand_ins: StandIns | None = None,
    ) -> Launcher:
        """Do all the slow work once, and return a function that starts the kernels in order, from any thread.

        A later launch may come in another CUDA context of the same GPU, such as a green context with fewer
        SMs. The launcher then calls `replan` once for that context, and uses the result for every launch
        there. While `replan` runs, `device` and `bind` refer to that context. Without `replan`, the same
        launches run there. A back end that has no contexts never calls it.

        `stand_ins` is the plan that the launches came from. With it, a back end may compile in the background
        and run stand-in kernels until that is done. Without it, the launcher runs exactly these kernels.
        """
