"""`gs.launch` runs a kernel of your own on arrays, on their GPU or in the simulator."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from gemmsmith import lang
from gemmsmith.arrays import CPU
from gemmsmith.backends.device import H200
from gemmsmith.backends.interface import Argument, Backend, Launch, Launcher, Number, TensorMapSpec
from gemmsmith.core.view import View
from gemmsmith.lang.program import Parameter
from gemmsmith.runtime.context import backend_for, current
from gemmsmith.runtime.dispatch import inspect


class TensorMap(NamedTuple):
    """TMA moves `box`-shaped parts of `array`. Pass this for a kernel's `args.tensor_map`."""

    array: Any
    box: tuple[int, ...]
    swizzle: int = 0  # 0, 32, 64 or 128 bytes


def launch(
    kernel: Callable[[lang.Arguments], None], *, blocks: int, threads: int, cluster: int = 1
) -> Callable[..., None]:
    """Trace `kernel`, and return a function that runs it on arguments given by name.

        gs.launch(row_sums, blocks=2, threads=128)(x=x, out=out, rows=200, cols=8)

    GPU arrays run on their GPU, in the current stream. CPU arrays run in the simulator, which models sm_90
    unless `gs.simulate` chooses another GPU. Keep the function to launch again without tracing again.
    """
    if not (1 <= cluster <= blocks < 2**31 and blocks % cluster == 0):
        raise ValueError(f"blocks must be a multiple of cluster={cluster} from 1 to 2**31 - 1, not {blocks}")
    program = lang.trace(kernel, getattr(kernel, "__name__", "kernel"), threads=threads)
    names, stored = [x.name for x in program.parameters], program.written
    array_parameters = [x for x in program.parameters if x.kind != "scalar"]
    written = [slot for slot, x in enumerate(array_parameters) if x.name in stored]

    bind: Callable[..., Launcher] = lru_cache(maxsize=16)(
        lambda backend, *arguments: backend.bind([Launch(program, blocks, dict(arguments), cluster)])
    )

    def run(**given: Any) -> None:
        if given.keys() != set(names):
            raise TypeError(f"{program.name} takes the arguments {names}, and was given {list(given)}")
        library, arrays, addresses, descriptions = inspect(
            [_array(x, given[x.name]) for x in array_parameters], written
        )
        views = [View.of(library, x, slot) for slot, x in enumerate(descriptions)]
        device = views[0].device if views else CPU
        arguments: dict[str, Argument] = {}
        for parameter, view in zip(array_parameters, views, strict=True):
            name, x = parameter.name, given[parameter.name]
            if view.dtype != parameter.dtype:
                raise TypeError(
                    f"the kernel declares `{name}` as {parameter.dtype}, and the array is {view.dtype}"
                )
            if view.device != device:
                raise ValueError(f"`{name}` and `{array_parameters[0].name}` must be on the same device")
            is_map = parameter.kind == "tensor_map"
            arguments[name] = TensorMapSpec(view.region, tuple(x.box), x.swizzle) if is_map else view.region
        values: list[int | float] = [*addresses]
        for parameter in program.parameters:
            if parameter.kind == "scalar":
                arguments[parameter.name] = Number(len(values))
                values.append(_number(parameter, given[parameter.name]))
        launcher = bind(backend_for(device, current.get().simulator) or _simulator(), *arguments.items())
        for slot in written:
            library.note_write(arrays[slot])
        launcher(values, library.stream(device))

    return run


def _simulator() -> Backend:
    from gemmsmith.backends.simulator import Simulator

    return Simulator(H200)


def _array(parameter: Parameter, x: Any) -> Any:
    is_map = parameter.kind == "tensor_map"
    if is_map != isinstance(x, TensorMap) or isinstance(x, Real):
        wanted = "gs.TensorMap(array, box)" if is_map else "an array"
        raise TypeError(f"`{parameter.name}` takes {wanted}, not {type(x).__name__}")
    return x.array if is_map else x


def _number(parameter: Parameter, x: Any) -> int | float:
    dtype, number = parameter.dtype, x.item() if isinstance(x, np.generic) else x
    if not isinstance(number, int | float):
        raise TypeError(f"`{parameter.name}` takes a number, not {type(x).__name__}")
    if dtype.kind in "iu" and not (
        isinstance(number, int) and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max
    ):
        raise ValueError(f"`{parameter.name}` is {number}, which is not a value of {dtype}")
    return number
