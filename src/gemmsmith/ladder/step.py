"""A step of the ladder, and a family of them."""

from __future__ import annotations

import contextlib
import importlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any

from gemmsmith.api.simulation import simulate
from gemmsmith.arrays import CPU, library_of
from gemmsmith.backends.device import Device
from gemmsmith.core.call import Call, Formatted, Options
from gemmsmith.core.problem import VECTOR_BYTES, Problem
from gemmsmith.expression import Recording, record
from gemmsmith.frontends.compiling import dynamo, under_dynamo
from gemmsmith.ladder.gemm import Form
from gemmsmith.ladder.schedule import StepSchedule, trace
from gemmsmith.ladder.tile import Tile
from gemmsmith.ladder.weight_formats import WeightFormat
from gemmsmith.lang import DType, Program
from gemmsmith.lang.program import KernelError
from gemmsmith.planner import winners
from gemmsmith.planner.launches import Launches, Overlap, Recipe
from gemmsmith.runtime.context import current
from gemmsmith.runtime.dispatch import run

SCALED = record(lambda acc: 2.0 * acc).expression
_UPDATED = record(lambda acc, c: 2.0 * acc + 2.0 * c, extra=1).expression


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    dtype: DType  # of A, B and C
    tensor_cores: bool  # if so, B is best stored [n, k]; else [k, n]
    needs: str  # the GPUs that `runs_on` accepts, in words
    runs_on: Callable[[Device], bool]
    headline_size: int
    parents: dict[str, str | None]  # each step in order, and the one that it changes
    rows: int | None = None  # the M at which the steps are timed, if that isn't N and K

    @property
    def steps(self) -> list[Step]:
        return [Step(self, name) for name in self.parents]


@dataclass(frozen=True)
class Step:
    """A step's file defines `Params`, which is a `Tile`, and `kernel(p, g)`."""

    family: Family
    name: str

    @property
    def full_name(self) -> str:
        return f"{self.family.name}.{self.name}"

    @property
    def parent(self) -> Step | None:
        name = self.family.parents[self.name]
        return None if name is None else Step(self.family, name)

    @property
    def module(self) -> ModuleType:
        return importlib.import_module(f"gemmsmith.ladder.{self.full_name}")

    @property
    def format(self) -> WeightFormat | None:
        """The format in which the step takes B, if that isn't a dense array."""
        return getattr(self.module, "FORMAT", None)

    @property
    def source(self) -> str:
        return Path(inspect.getfile(self.module)).read_text(encoding="utf-8")

    def params(self, **changes: int) -> Tile:
        """Return the step's defaults, with these changes."""
        names = vars(self.module.Params())
        if unknown := changes.keys() - names:
            raise TypeError(f"{self.full_name} has no param {min(unknown)!r}. It has {', '.join(names)}.")
        params: Tile = self.module.Params(**changes)
        return params

    def valid_params(self, device: Device) -> Iterator[Tile]:
        """Yield each combination of choices that makes a kernel for the device, the defaults first."""
        self._check_device(device)
        for params in self.module.Params.combinations():
            with contextlib.suppress(ValueError):
                self.program(device, params)
                yield params

    def program(
        self, device: Device, params: Tile | None = None, *, reads_c: bool = False, ragged: bool = False
    ) -> Program:
        """Return the kernel for aligned matrices, made of whole tiles unless `ragged`."""
        self._check_device(device)
        family, vector = self.family, VECTOR_BYTES // self.family.dtype.itemsize
        whole_tiles = not (ragged or family.tensor_cores)
        form = Form(family.dtype, family.tensor_cores, (vector,) * 3, reads_c, device.warp_size, whole_tiles)
        params = params or next(self.valid_params(device))
        return trace(self.full_name, self.module.kernel, params, form, device).program

    def schedule(
        self, problem: Problem, device: Device, params: Tile | None = None, overlap: Overlap = "none"
    ) -> Launches:
        """Return the launches for a problem. Raise ValueError if the params make no kernel for the device."""
        family = self.family
        for x in (problem.a, problem.result.out):
            if x.dtype != family.dtype:
                raise TypeError(f"the {family.name} steps take a, b and c in {family.dtype}, not {x.dtype}")
        self._check_device(device)
        params = params or next(self.valid_params(device))
        arrays = self.format and self.format.arrays(problem.b)
        if self.format and not arrays:
            raise TypeError(f"{self.full_name} takes b as {self.format.description}, where weights is [n, k]")
        return StepSchedule(
            self.full_name, self.module.kernel, params, family.tensor_cores, problem, device, overlap, arrays
        )

    def winner(self, problem: Problem, device: Device, gpu: str) -> Tile | None:
        """Return the tuner's params for this product and this GPU's label, if they still make a kernel."""
        if won := winners.find(winners.key_of(gpu, self.full_name, problem, {})):
            with contextlib.suppress(TypeError, ValueError, KernelError):
                if (params := self.params(**won.params)) in self.module.Params.combinations():
                    self.schedule(problem, device, params)
                    return params
        return None

    def _check_device(self, device: Device) -> None:
        if not self.family.runs_on(device):
            raise NotImplementedError(
                f"the {self.family.name} steps need {self.family.needs}, "
                f"and {device.name} is {device.architecture}"
            )

    def __call__(
        self, a: Any, b: Any, c: Any, *, alpha: Any = 1, beta: Any = 0, params: Tile | None = None
    ) -> Any:
        """Set c to alpha * a @ b + beta * c, and return it. CPU arrays always go through the simulator.

        Without `params` it uses the tuner's winner for this GPU and product, or else the step's defaults.
        """
        if under_dynamo():
            return dynamo().call_eagerly(self, a, b, c, alpha=alpha, beta=beta, params=params)
        if not isinstance(alpha, Real) or not isinstance(beta, Real):
            raise TypeError("alpha and beta must be real numbers")
        if params is not None and type(params) is not self.module.Params:
            raise TypeError(f"params must come from this step's `params`, such as {self.params()}")
        described = [library_of(type(x)).inspect(x)[2] for x in (a, b, c) if not isinstance(x, Formatted)]
        if any(len(shape) != 2 for _, shape, *_ in described):
            raise ValueError("a ladder step takes matrices with two axes. gs.gemm takes vectors and batches.")
        scaled, updated = (
            Recording(SCALED, (), (float(alpha),)),
            Recording(_UPDATED, (c,), (float(alpha), float(beta))),
        )
        options = Options(params=_Run(self, params), reads_operands=alpha != 0)
        needs_simulator = described[-1][3] == CPU and current.get().simulator is None
        with simulate() if needs_simulator else contextlib.nullcontext():
            run(*Call(a, (b,), updated if beta else scaled, options, outs=(c,)).flatten())
        return c


@dataclass(frozen=True)
class _Run(Recipe):
    step: Step
    params: Tile | None

    def launches(
        self, problem: Problem, device: Device, overlap: Overlap, gpu: str | None = None
    ) -> Launches:
        params = self.params or (self.step.winner(problem, device, gpu) if gpu else None)
        return self.step.schedule(problem, device, params, overlap)
