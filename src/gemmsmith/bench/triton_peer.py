"""The Triton matmul's configurations, and how it is compiled and called."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from concurrent.futures import Executor
from functools import cache, partial
from typing import Any, NamedTuple

from gemmsmith.bench import triton_cache
from gemmsmith.bench.rivals import Entrant
from gemmsmith.bench.shapes import Shape
from gemmsmith.bench.triton_cache import Variant

GROUP = 8  # rows of tiles in a band
MANY_OUTPUTS = 2**22  # this many outputs fill a GPU with tiles of any size


class Config(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int


CONFIGS = (
    Config(128, 256, 64, 8, 3),
    Config(256, 128, 64, 8, 4),
    Config(128, 128, 64, 8, 3),
    Config(128, 64, 64, 4, 4),
    Config(64, 128, 128, 4, 4),
    Config(64, 64, 128, 4, 5),
    Config(64, 32, 128, 4, 6),
    Config(32, 32, 64, 2, 4),
    Config(16, 64, 128, 4, 5),
    Config(16, 32, 256, 2, 5),
)


def configs_for(shape: Shape) -> list[Config]:
    """Return the configs that could win.

    This leaves out mostly empty tiles, and small tiles for a large result.
    """
    fit = [x for x in CONFIGS if x.block_m <= max(64, 2 * shape.m) and x.block_n <= max(128, 2 * shape.n)]
    if shape.output_elements < MANY_OUTPUTS or min(shape.m, shape.n) < 128:
        return fit
    return [x for x in fit if x.block_m >= 128]


def entrants(shape: Shape) -> list[Entrant]:
    return [Entrant(x._asdict(), partial(matmul, config=x)) for x in configs_for(shape)]


@cache
def _kernel() -> Any:
    from gemmsmith.bench import triton_kernel

    return triton_kernel.matmul


def arguments_of(a: Any, b: Any, config: Config) -> tuple[tuple[int, ...], dict[str, Any]]:
    """Return the kernel's integer arguments, and its constants and options."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    a_strides, b_strides = ((0, *x.stride())[-3:] for x in (a, b))
    longest = max(n, *a_strides[1:], *b_strides[1:])
    return (m, n, k, *a_strides, *b_strides), {
        "m_multiple": 16 if a_strides[1] == 1 and m % 16 == 0 else 1,
        "wide": 2 * max(config[:3]) * longest >= 2**31,
        "group": GROUP,
        **config._asdict(),
    }


def matmul(a: Any, b: Any, config: Config) -> Any:
    """Multiply two matrices, or two batches of the same length."""
    c = a.new_empty((*a.shape[:-1], b.shape[-1]))
    launch(_kernel(), a, b, c, config)
    return c


def launch(kernel: Any, a: Any, b: Any, c: Any, config: Config) -> Any:
    """Return the compiled kernel that was launched."""
    integers, constants = arguments_of(a, b, config)
    m, n = integers[:2]
    tiles = c.numel() // (m * n) * -(-m // config.block_m) * -(-n // config.block_n)
    return kernel[(tiles,)](a, b, c, *integers, **constants)


def variants(products: Iterable[tuple[Shape, Any, Any]]) -> list[Variant]:
    """Return one variant for each kernel that Triton will compile for these shapes and operands."""
    found = {}
    for shape, a, b in products:
        dtype = str(a.dtype).removeprefix("torch.")
        for config in configs_for(shape):
            integers, constants = arguments_of(a, b, config)
            classes = [(x == 1, x % 16 == 0, x < 2**31) for x in integers[1:]]
            found[dtype, *classes, *constants.values()] = Variant(dtype, integers, constants)
    return list(found.values())


def compile_ahead(products: Iterable[tuple[Shape, Any, Any]], pool: Executor) -> None:
    """Compile the variants in parallel.

    Errors are ignored, since they happen again in the row that reports them.
    """

    def load(variant: Variant) -> object:
        return triton_cache.compiled(variant).run  # reading `run` builds the launcher with a C compiler

    with contextlib.suppress(Exception), contextlib.closing(triton_cache.stored(variants(products))) as ready:
        first = next(ready)
        with contextlib.suppress(Exception):
            load(first)  # the first load also sets up Triton's tables, so it runs alone
        for variant in ready:
            pool.submit(load, variant)
