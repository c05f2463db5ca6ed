"""The products of `extremes` through CuPy and JAX, each against that library's own, by the wall clock."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

import gemmsmith as gs
from gemmsmith.bench.cases.case import Case, Inputs, Peer
from gemmsmith.bench.cases.corners import case_of
from gemmsmith.bench.corners import Corner, drawn
from gemmsmith.timing.torch_clocks import WALL, wall_clock

COUNT = 30


def cases(seed: int) -> list[Case]:
    """A library that isn't installed has no cases."""
    corners = drawn(seed, COUNT)
    found = [_through_cupy(x) for x in corners if x.dtype != "bf16" and find_spec("cupy")]
    return found + [_through_jax(x) for x in corners if find_spec("jax")]


def _through_cupy(corner: Corner) -> Case:
    import cupy

    case = case_of("libraries", "CuPy", corner)
    return replace(
        case,
        make=lambda: tuple(map(cupy.from_dlpack, case.make())),
        check=lambda *arrays: case.check(*map(torch.from_dlpack, arrays)),
        peers=[Peer("cupy.matmul", cupy.matmul)],
        clock=WALL,
    )


def _through_jax(corner: Corner) -> Case:
    """JAX's arrays are all row-major, so an operand is transposed inside the jitted function."""
    import jax

    case = case_of("libraries", "JAX", corner)

    def transposed(*operands: Any) -> list[Any]:
        pairs = zip(operands, corner.layout, strict=True)
        return [x.mT if order == "T" and x.ndim > 1 else x for x, order in pairs]

    def make() -> Inputs:
        jax.config.update("jax_enable_x64", True)
        return tuple(map(jax.numpy.from_dlpack, transposed(*case.make())))

    def jitted(matmul: Any) -> Any:
        return jax.jit(lambda a, b: matmul(*transposed(a, b)))

    return replace(
        case,
        make=make,
        ours=jitted(gs.matmul),
        check=lambda c, *operands: case.check(
            torch.from_dlpack(c), *transposed(*map(torch.from_dlpack, operands))
        ),
        peers=[Peer("jnp.matmul", jitted(partial(jax.numpy.matmul, precision="highest")))],
        clock=wall_clock(jax.block_until_ready),
    )
