"""HIP's runtime with no GPU behind it. It refuses what the real one refuses, and records the launches.

Its code objects are HIP source, so it reads a launch's arguments by the kernel's own declaration.
"""

# ruff: noqa: N802, N803, N815 (the names are HIP's)

import ctypes
import enum
import re
import threading
import time
from types import SimpleNamespace
from typing import NamedTuple

_SCALARS = {
    "bool": ctypes.c_bool,
    "int": ctypes.c_int32,
    "unsigned": ctypes.c_uint32,
    "long long": ctypes.c_int64,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
}

CARDS = [
    SimpleNamespace(
        name="AMD Instinct MI300X",
        gcnArchName="gfx942:sramecc+:xnack-",
        multiProcessorCount=304,
        sharedMemPerBlock=65_536,
        l2CacheSize=4 * 2**20,
        memoryClockRate=1_300_000,
        memoryBusWidth=8192,
        warpSize=64,
        integrated=0,
    ),
    SimpleNamespace(
        name="AMD Radeon RX 7900 XTX",
        gcnArchName="gfx1100",
        multiProcessorCount=48,
        sharedMemPerBlock=65_536,
        l2CacheSize=6 * 2**20,
        memoryClockRate=1_249_000,
        memoryBusWidth=384,
        warpSize=32,
        integrated=0,
    ),
]


class Error(enum.IntEnum):
    hipSuccess = 0
    hipErrorInvalidValue = 1
    hipErrorOutOfMemory = 2
    hipErrorNoDevice = 100
    hipErrorInvalidDevice = 101
    hipErrorNoBinaryForGpu = 209
    hipErrorNotFound = 500


class Started(NamedTuple):
    name: str
    device: int
    grid: tuple
    block: tuple
    shared_bytes: int
    stream: int
    arguments: dict


def compile_source(source, architecture):
    return f"{architecture}\n{source}".encode()


class FakeHip:
    def __init__(self):
        self.cards, self.thread = CARDS, threading.local()
        self.modules, self.started = [], []
        self.launch_error = Error.hipSuccess

    @property
    def current(self):
        return getattr(self.thread, "device", 0)

    def hipRuntimeGetVersion(self):
        return Error.hipSuccess, 60342134

    def hipGetDeviceCount(self):
        return Error.hipSuccess if self.cards else Error.hipErrorNoDevice, len(self.cards)

    def hipGetDeviceProperties(self, deviceId):
        return Error.hipSuccess, self.cards[deviceId]

    def hipGetDevice(self):
        return Error.hipSuccess, self.current

    def hipSetDevice(self, deviceId):
        self.thread.device = deviceId
        return (Error.hipSuccess,)

    def hipModuleLoadData(self, image):
        architecture, source = image.decode().split("\n", 1)
        if architecture != self.cards[self.current].gcnArchName.split(":")[0]:
            return Error.hipErrorNoBinaryForGpu, None
        time.sleep(0.001)  # other threads run meanwhile, as they do in the real one
        self.modules.append((self.current, source))
        return Error.hipSuccess, self.modules[-1]

    def hipModuleGetFunction(self, module, kname):
        device, source = module
        head = re.search(rf"void {kname.decode()}\((.*?)\) {{", source, re.DOTALL)
        if head is None:
            return Error.hipErrorNotFound, None
        return Error.hipSuccess, (device, kname.decode(), re.findall(r"(\S.*) (\w+)", head[1]))

    def hipModuleLaunchKernel(
        self, f, gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes, stream,
        kernelParams, extra,
    ):  # fmt: skip
        device, name, parameters = f
        if device != self.current:
            return (Error.hipErrorInvalidDevice,)
        if not 0 < gridDimX * blockDimX < 2**32 or (kernelParams and extra):
            return (Error.hipErrorInvalidValue,)
        time.sleep(0)
        table = (ctypes.c_void_p * len(parameters)).from_address(kernelParams)
        arguments = {
            name: (ctypes.c_uint64 if kind[-1] in "*>" else _SCALARS[kind]).from_address(address).value
            for (kind, name), address in zip(parameters, table, strict=True)
        }
        sizes = (gridDimX, gridDimY, gridDimZ), (blockDimX, blockDimY, blockDimZ), sharedMemBytes
        self.started.append(Started(name, device, *sizes, stream, arguments))
        return (self.launch_error,)
