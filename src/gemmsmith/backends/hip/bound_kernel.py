"""Kernel launches on HIP. The arguments are laid out once, and each launch updates only what can change."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from gemmsmith.backends.device import Device
from gemmsmith.backends.hip import runtime
from gemmsmith.backends.interface import Launch, Number, Region, TensorMapSpec

# HIP counts a grid's threads in 32 bits.
_MOST_THREADS = 2**32 - 1


def check_launch(launch: Launch, device: Device) -> None:
    program = launch.program
    if launch.cluster > 1 or any(isinstance(x, TensorMapSpec) for x in launch.arguments.values()):
        raise ValueError(
            f"{program.name} uses clusters or tensor maps, which {device.name} lacks. It needs a Hopper GPU."
        )
    if launch.blocks * program.threads > _MOST_THREADS:
        raise ValueError(
            f"{program.name} would start {launch.blocks:,} blocks of {program.threads} threads, and HIP "
            f"allows {_MOST_THREADS:,} threads in all. Split the work, or give each thread more of it."
        )
    if program.shared_bytes > device.shared_bytes:
        raise ValueError(
            f"{program.name} needs {program.shared_bytes:,} bytes of shared memory, and {device.name} has "
            f"{device.shared_bytes:,}. Use smaller tiles."
        )


class BoundKernel:
    def __init__(self, function: Any, launch: Launch) -> None:
        program = launch.program
        self.launch_kernel = runtime.bindings().hip.hipModuleLaunchKernel
        self.fixed = function, launch.blocks, 1, 1, program.threads, 1, 1, program.shared_bytes
        self.cells: list[Any] = []
        self.changing: list[tuple[Any, int]] = []  # the cells that each launch sets, with their slots
        for parameter in program.parameters:
            argument = launch.arguments[parameter.name]
            is_pointer = isinstance(argument, Region)  # a texture is a struct of one pointer
            cell: Any = (ctypes.c_uint64 if is_pointer else np.ctypeslib.as_ctypes_type(parameter.dtype))()
            if isinstance(argument, Region | Number):
                self.changing.append((cell, argument.slot))
            else:
                cell.value = argument
            self.cells.append(cell)
        self.table = (ctypes.c_void_p * len(self.cells))(*map(ctypes.addressof, self.cells))
        self.table_address = ctypes.addressof(self.table)

    def start(self, values: Sequence[int | float], stream: int) -> None:
        for cell, slot in self.changing:
            cell.value = values[slot]
        runtime.check(self.launch_kernel(*self.fixed, stream, self.table_address, None))
