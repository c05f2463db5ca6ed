"""Run a kernel in the simulator on NumPy arrays."""

import linecache
import re
from typing import NamedTuple

import numpy as np
import pytest

from gemmsmith import lang
from gemmsmith.backends.device import H200
from gemmsmith.backends.interface import Boxes, Launch, Number, Region
from gemmsmith.backends.simulator import SimulationError, Simulator


class Mapped(NamedTuple):
    array: np.ndarray
    box: tuple
    swizzle: int = 0


def region_of(slot, array):
    return Region(slot, array.dtype, array.shape, tuple(x // array.itemsize for x in array.strides))


def run(kernel, *, threads=32, blocks=1, cluster=1, **given):
    """Call `kernel` with an argument for each array, Mapped array or NumPy scalar. Returns the record."""
    arguments, values, declarations = {}, [], {}
    for slot, (name, x) in enumerate(given.items()):
        if isinstance(x, Mapped):
            arguments[name] = Boxes(region_of(slot, x.array), x.box, x.swizzle)
            declarations[name], value = (lang.Arguments.tensor_map, x.array.dtype), x.array.ctypes.data
        elif isinstance(x, np.ndarray):
            arguments[name] = region_of(slot, x)
            declarations[name], value = (lang.Arguments.pointer, x.dtype), x.ctypes.data
        else:
            arguments[name] = Number(slot)
            declarations[name], value = (lang.Arguments.scalar, x.dtype), x.item()
        values.append(value)

    def declared(args):
        kernel(**{name: declare(args, name, dtype) for name, (declare, dtype) in declarations.items()})

    program = lang.trace(declared, getattr(kernel, "__name__", "kernel"), threads=threads)
    simulator = Simulator(H200)
    simulator.bind([Launch(program, blocks, arguments, cluster)])(values, 0)
    (record,) = simulator.launches
    return record


def assert_fault(call, cause, *sources):
    """`call` fails for `cause`, and the lines that the message names hold `sources`, in order."""
    with pytest.raises(SimulationError, match=cause) as caught:
        call()
    places = re.findall(r"(\S+\.py):(\d+)", str(caught.value))
    lines = [linecache.getline(file, int(number)) for file, number in places]
    assert len(lines) >= len(sources), caught.value
    for source, line in zip(sources, lines, strict=False):
        assert source in line, caught.value
    return str(caught.value)
