"""These launches run a step on any arrays. A matrix whose layout the kernel can't take is copied first."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from gemmsmith import lang
from gemmsmith.backends.device import Device
from gemmsmith.backends.interface import Argument, Launch, Number, Region, TensorMapSpec
from gemmsmith.core.problem import VECTOR_BYTES, Matrix, Problem
from gemmsmith.kernels import round_up
from gemmsmith.kernels.batches import fits_tma
from gemmsmith.kernels.epilogue import elementwise
from gemmsmith.ladder.gemm import Box, Form, Gemm
from gemmsmith.ladder.tile import Tile, require
from gemmsmith.lang import Program
from gemmsmith.planner.launches import Launches, Overlap

Kernel: TypeAlias = Callable[[Any, Gemm], None]


class Traced(NamedTuple):
    program: Program
    boxes: dict[str, Box]  # of the matrices that it asked tensor maps of


def trace(name: str, kernel: Kernel, params: Tile, form: Form, device: Device) -> Traced:
    """Trace a step's kernel. Raise ValueError if the params make no kernel that the device can run."""
    threads, blocks = params.threads, params.blocks_per_multiprocessor
    require(threads > 0, "a thread's or a warp's tile must fit in block_m by block_n")
    require(
        threads <= 1024 and threads % device.warp_size == 0,
        f"a block needs whole warps of {device.warp_size} and at most 1,024 threads, not {threads}",
    )
    require(threads * blocks <= 2048, f"{blocks} blocks of {threads} threads don't fit on an SM")
    traced = _trace(name, kernel, params, form)
    # The limit is a block's. On NVIDIA's GPUs it is also all that an SM has.
    size = traced.program.shared_bytes * (blocks if device.architecture.startswith("sm_") else 1)
    require(
        size <= device.shared_bytes,
        f"these need {size:,} bytes of shared memory; {device.name} has {device.shared_bytes:,}",
    )
    return traced


@lru_cache(maxsize=1024)
def _trace(name: str, kernel: Kernel, params: Tile, form: Form) -> Traced:
    boxes = {}

    def body(args: lang.Arguments) -> None:
        g = Gemm(args, form)
        kernel(params, g)
        boxes.update({x.name: x.box for x in (g.a, g.b, g.c) if x.box})

    blocks = params.blocks_per_multiprocessor
    return Traced(lang.trace(body, name, threads=params.threads, blocks_per_multiprocessor=blocks), boxes)


class StepSchedule(Launches):
    """Steps on tensor cores take B as [n, k], and need rows that start at multiples of 16 bytes."""

    def __init__(
        self,
        name: str,
        kernel: Kernel,
        params: Tile,
        tensor_cores: bool,
        problem: Problem,
        device: Device,
        overlap: Overlap,
        b_arrays: Mapping[str, Argument] | None = None,
    ) -> None:
        """With `b_arrays`, B is in a format that the kernel reads for itself."""
        super().__init__(problem)
        result, self.tensor_cores = problem.result, tensor_cores
        if 0 in result.out.shape:
            return
        if problem.k == 0:
            self.add(elementwise.launch(result), "scale c, since alpha or K is 0")
            return
        a = self._readable(problem.a, "a")
        b = a if b_arrays else self._readable(problem.b.transposed() if tensor_cores else problem.b, "b")
        c, reads_c = result.out, bool(result.operands)
        whole = round_up(c.cols, VECTOR_BYTES // c.dtype.itemsize) if tensor_cores else c.cols
        is_copied = overlap == "any" or not self._fits(c) or whole != c.cols
        if is_copied:
            c = self.scratch_rows(replace(c, shape=(1, c.rows, whole), strides=(0, whole, 1)))
            if reads_c:
                self.copy(result.out, replace(c, shape=result.out.shape), "copy c into rows that fit")
        # The steps on tensor cores fetch past the end of K, and count on getting zeros.
        tile = params.block_m, params.block_n, getattr(params, "block_k", 1)
        whole_tiles = not tensor_cores and not any(map(operator.mod, (problem.m, problem.n, problem.k), tile))
        vectors = _vector(a), _vector(b), _vector(c)
        form = Form(a.dtype, tensor_cores, vectors, reads_c, device.warp_size, whole_tiles)
        program, boxes = trace(name, kernel, params, form, device)
        arguments: dict[str, Argument] = {"m": problem.m, "n": problem.n, "k": problem.k, "c_cols": c.cols}
        arguments |= dict(zip(("alpha", "beta"), map(Number, result.number_slots), strict=False))
        for letter, x in zip("abc", (a, b, c), strict=True):
            region = Region(x.slot, x.dtype, x.shape[1:], (x.strides[1], 1))
            arguments |= {letter: region, f"{letter}_texture": region, f"{letter}_pitch": x.strides[1]}
            if letter in boxes:
                arguments[f"{letter}_map"] = TensorMapSpec(region, boxes[letter][:2], boxes[letter][2])
        arguments |= {f"b_{name}": x for name, x in (b_arrays or {}).items()}
        blocks, cluster = params.grid(problem.m, problem.n, device)
        self.add(Launch(program, blocks, arguments, cluster), "the product")
        if is_copied:
            self.copy(replace(c, shape=result.out.shape), result.out, "copy the result into c")

    def _fits(self, x: Matrix) -> bool:
        return fits_tma(x) if self.tensor_cores else (x.strides[2] == 1 or x.cols == 1) and x.strides[1] >= 0

    def _readable(self, x: Matrix, name: str) -> Matrix:
        if self._fits(x):
            return x
        packed = self.scratch_rows(x)
        self.copy(x, packed, f"copy {name} into rows that fit")
        return packed


def _vector(x: Matrix) -> int:
    """Return how many elements one access can move: a whole 16 bytes if the matrix is aligned, or else 1."""
    most = VECTOR_BYTES // x.dtype.itemsize
    return most if math.gcd(x.alignment // x.dtype.itemsize, x.strides[1], x.cols) == most else 1
