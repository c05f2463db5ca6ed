"""The kernel that the planner chose for a product, and why."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple, TypeVar

from gemmsmith.backends.interface import Launch
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Problem

NO_PINS = Params()
_T = TypeVar("_T")


class Choice(NamedTuple):
    params: Params
    launch: Launch
    why: str | Callable[[], str]  # a function, where the words would take longer than the choice
    problem: Problem  # after any packing
    time_us: float = math.inf  # of the product, without the copies before it, if its family prices it

    @property
    def reason(self) -> str:
        return self.why if isinstance(self.why, str) else self.why()


def reason_for(ranked: Sequence[tuple[float, Params]]) -> str:
    (time_us, _), *others = ranked
    reason = f"The cost model expects this kernel to take {time_us:.1f} µs."
    if others:
        reason += f" The next best, at {others[0][0]:.1f} µs, is {others[0][1]}."
    return reason


@lru_cache(maxsize=4096, typed=True)
def updated(params: Params, **changes: Any) -> Params:
    """Return changed params from a cache. `replace` takes several microseconds to check the fields."""
    return replace(params, **changes)


def with_pinned_tile(
    kernel: str, ways: Sequence[_T], pins: Params, tile_of: Callable[[_T], Any] = lambda x: x
) -> list[_T]:
    """Return the ways whose `block_m` and `block_n` the pins allow, or raise an error if there are none."""
    tiles = [(x.block_m, x.block_n) for x in map(tile_of, ways)]
    is_allowed = [pins.block_m in (None, m) and pins.block_n in (None, n) for m, n in tiles]
    if not any(is_allowed):
        sizes = ", ".join(f"{m} x {n}" for m, n in tiles)
        raise ValueError(
            f"params: for this product, the {kernel} kernel's block_m x block_n is one of {sizes}"
        )
    return list(compress(ways, is_allowed))


def square_group(tiles: int, height: int, width: int) -> int:
    """Return how many rows of tiles to visit together. Tiles that run together read least as a square."""
    return max(1, round(float((tiles * (width / height)) ** 0.5)))
