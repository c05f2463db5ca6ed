"""An `Entry` is a step in one run, with its params, its inputs and its error bounds."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmsmith.backends.device import MODELS, Device
from gemmsmith.bench import accuracy
from gemmsmith.bench.dtypes import aligned_empty, name_of
from gemmsmith.bench.rows import failure
from gemmsmith.bench.shapes import Shape
from gemmsmith.bench.step_rows import Result
from gemmsmith.core.call import Call
from gemmsmith.expression import Recording
from gemmsmith.ladder.step import SCALED, Step
from gemmsmith.ladder.tile import Tile
from gemmsmith.lang.program import KernelError
from gemmsmith.lowering.batch_axes import problem_of
from gemmsmith.planner import winners
from gemmsmith.runtime.dispatch import with_views

ALPHA, BETA = 1.5, -0.75
FP16_SUMS = {"sum_bits": 16}
FP16_SUMS_INPUTS = 0.1  # with fp16 accumulators, inputs are uniform from 0 to this


def _aligned_copy(x: NDArray[Any]) -> NDArray[Any]:
    copy = aligned_empty(x.shape, x.dtype)
    copy[...] = x
    return copy


class Entry:
    """The constructor raises ValueError if the pinned params make no kernel for the device."""

    def __init__(self, step: Step, device: Device, pins: Mapping[str, int]) -> None:
        self.step, self.device, self.pins, family = step, device, pins, step.family
        self.has_fp16_sums = FP16_SUMS.items() <= pins.items()
        self.label = step.full_name + " with fp16 sums" * self.has_fp16_sums
        self.defaults = next(step.valid_params(device), step.params())
        try:
            self.params = self.params_at(family.headline_size)
            self.program = step.program(device, self.params)
        except (ValueError, KernelError) as error:
            prefix = "" if str(error).startswith(f"{step.full_name}:") else f"{step.full_name}: "
            raise ValueError(f"{prefix}{error}") from None
        self.result = Result(
            family=family.name,
            name=step.name,
            title=(step.module.__doc__ or "").partition("\n")[0],
            parent=step.parent.name if step.parent else None,
            dtype=name_of(family.dtype),
            sums="fp16" if self.has_fp16_sums else "fp32",
            headline_size=family.headline_size,
            params=asdict(self.params),
        )

    def params_at(self, size: int) -> Tile:
        """Return the defaults with the pinned changes, or else what a call at this size would take."""
        if self.pins:
            return replace(self.defaults, **self.pins)
        a, b, c = self.arrays(self.timed_shape(size))
        problem = problem_of(with_views(Call(a, (b,), Recording(SCALED, (), (1.0,)), outs=(c,))))
        is_model = any(self.device is model for model in MODELS.values())
        gpu = winners.gpu_label(self.device, simulated=is_model)
        return self.step.winner(problem, self.device, gpu) or self.defaults

    def shape(self, m: int, n: int, k: int) -> Shape:
        return Shape(suite=self.step.family.name, m=m, n=n, k=k, trans_b=self.step.family.tensor_cores)

    def timed_shape(self, size: int) -> Shape:
        return self.shape(self.step.family.rows or size, size, size)

    def ragged(self, tiles: int) -> Shape:
        """Return odd sizes just past that many tiles, with enough of K to reuse the first stage."""
        p = self.params
        k = getattr(p, "block_k", 160 if self.step.family.rows else 64) * (getattr(p, "stages", 1) + 1)
        return self.shape(tiles * p.block_m + 3, tiles * p.block_n + 5, k + (16 if self.step.format else 7))

    def arrays(self, shape: Shape) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """Return A, B and C, uninitialised, in the layouts that the family prefers."""
        a, b, c = (aligned_empty(x, self.step.family.dtype) for x in (*shape.stored, (shape.m, shape.n)))
        return a, b.T if shape.trans_b else b, c

    def given(self, b: Any) -> tuple[Any, Any]:
        """Return B as the step takes it, and its values. A format may prune or round them."""
        if not self.step.format:
            return b, b
        weights, values = self.step.format.example(b.T)
        if isinstance(b, np.ndarray):  # NumPy aligns only to 16 bytes, so the count of sectors would vary
            weights = self.step.format.copied(weights, _aligned_copy)
        return weights.T, values.T

    def slack(self, k: int) -> float:
        if not self.step.family.tensor_cores:
            return accuracy.scalar_slack(k, self.step.family.dtype)
        return accuracy.fp16_sums_slack(k) if self.has_fp16_sums else accuracy.tensor_core_slack(k)

    def judge(self, found: accuracy.Accuracy, shape: Shape, when: str = "") -> None:
        most = accuracy.MOST_RELATIVE_ERROR
        if not self.step.family.tensor_cores:  # at a long K, the bound on each element would admit TF32
            most = 4 * math.sqrt(shape.k + 8) * float(np.finfo(self.step.family.dtype).eps)
        if (fault := found.fault(most)) and not self.result.problem:
            self.result.problem = f"wrong result at {shape.size}{when}: {fault}"
            if x := found.first_wrong:
                values = f"which is {x.got:.7g} and should be {x.expected:.7g}"
                self.result.problem += f". The first is C[{x.row}, {x.column}], {values}"

    def check(
        self, shape: Shape, alpha: float, beta: float, call: Callable[..., NDArray[Any]] | None = None
    ) -> float:
        """Return the relative error on random arrays.

        `call` stands in for the step, to take them to a GPU.
        """
        random = np.random.default_rng(0)
        a, b, c = self.arrays(shape)
        for x in (a, b, c):
            uniform = self.has_fp16_sums
            x[...] = random.uniform(0, FP16_SUMS_INPUTS, x.shape) if uniform else random.normal(size=x.shape)
        given, b = self.given(b)
        # alpha * A @ B + beta * C is one product: [alpha * A, beta * I] @ [B; C].
        left, right = np.hstack([alpha * a.astype(np.float64), beta * np.eye(shape.m)]), np.vstack([b, c])
        got = (call or self.step)(a, given, c, alpha=alpha, beta=beta, params=self.params)
        found = accuracy.check_product(
            left[None], right[None], got[None], out_dtype=c.dtype, slack=self.slack(shape.k)
        )
        self.judge(found, shape, " with alpha and beta" if beta else "")
        return found.relative_error

    @contextmanager
    def failing_alone(self) -> Iterator[None]:
        """Record an exception as this step's problem, so that the other steps' results aren't lost."""
        try:
            yield
        except Exception as error:
            self.result.problem = self.result.problem or failure(error)
