"""A stand-in for NVIDIA's driver, with contexts and streams. It records launches and runs no kernel."""

import contextlib
import ctypes
import functools
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from gemmsmith.backends.device import H200

_HANDLES = 2**45  # no handle or address fits 32 bits


class FakeDriver:
    """Each `cu...` method replaces the driver's function of that name. It keeps one thread's state."""

    def __init__(self, driver):
        self.driver, self.ok = driver, driver.CUresult.CUDA_SUCCESS
        self.gpus, self.busy, self.version, self.memory_clock_khz = [H200, H200], set(), 13050, 3_201_000
        self.error = 0  # that launches and tensor maps return
        self.primaries, self.contexts, self.streams, self.functions, self.stack = {}, {}, {}, {}, []
        self.launches, self.encoded = [], []
        self.capturing, self.capture_mode = set(), driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
        self.order = []  # launches, waits and memory operations, as (what, context, stream, ...)
        self.numbers = itertools.count(_HANDLES, 2**32)
        pointer, number = ctypes.c_void_p, ctypes.c_int
        longs, ints = ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_uint32)
        self.entry_points = {
            b"cuLaunchKernelEx": ctypes.CFUNCTYPE(ctypes.c_int, *[pointer] * 4)(self._launch),
            b"cuCtxGetCurrent": ctypes.CFUNCTYPE(ctypes.c_int, pointer)(self._get_current),
            b"cuStreamIsCapturing": ctypes.CFUNCTYPE(ctypes.c_int, pointer, pointer)(self._is_capturing),
            b"cuTensorMapReplaceAddress": ctypes.CFUNCTYPE(ctypes.c_int, pointer, pointer)(
                self._replace_address
            ),
            b"cuTensorMapEncodeTiled": ctypes.CFUNCTYPE(
                number, pointer, number, number, pointer, longs, longs, ints, ints, *[number] * 4
            )(self._encode),
        }

    def new_context(self, sms=None, gpu=0, handle=None):
        """With `sms`, it is a green context. Pass an earlier one's `handle` to destroy and replace that."""
        handle, sms = handle or next(self.numbers), sms or self.gpus[gpu].multiprocessors
        self.contexts[handle] = SimpleNamespace(id=next(self.numbers), gpu=gpu, sms=sms)
        return handle

    def new_stream(self, context):
        self.streams[stream := next(self.numbers)] = context
        return stream

    def primary(self, gpu=0):
        if gpu not in self.primaries:
            self.primaries[gpu] = self.new_context(gpu=gpu)
        return self.primaries[gpu]

    @contextlib.contextmanager
    def inside(self, context):
        self.stack.append(context)
        yield
        assert self.stack.pop() == context

    @property
    def current(self):
        return self.stack[-1] if self.stack else 0

    def _place(self, stream):
        is_green = self.current not in self.primaries.values()
        assert self.streams.get(stream, self.current) == self.current != 0, "the stream is another context's"
        assert not (is_green and stream == 2), "a green context has no per-thread stream"
        return self.current, stream

    def _get_current(self, cell):
        ctypes.c_uint64.from_address(cell).value = self.current
        return 0

    def _launch(self, config, function, table, extra):
        config, (program, context) = self.driver.CUlaunchConfig(_ptr=config), self.functions[function]
        stream = int(config.hStream)
        is_foreign = self.streams.get(stream, self.current) != self.current
        if context is not self.contexts.get(self.current) or is_foreign or extra:
            return int(self.driver.CUresult.CUDA_ERROR_INVALID_HANDLE)
        arguments, cells = {}, (ctypes.c_void_p * len(program.parameters)).from_address(table or 0)
        for parameter, cell in zip(program.parameters, cells, strict=True):
            if parameter.kind == "scalar":
                value = np.ctypeslib.as_ctypes_type(parameter.dtype).from_address(cell).value
            elif parameter.kind == "tensor_map":
                value = tuple((ctypes.c_uint64 * 2).from_address(cell))
            else:
                value = ctypes.c_uint64.from_address(cell).value
            arguments[parameter.name] = value
        place = {"context": self.current, "stream": stream, "threads": config.blockDimX}
        place |= {"shared_bytes": config.sharedMemBytes, "attributes": self._attributes(config)}
        self.launches.append(
            SimpleNamespace(program=program, blocks=config.gridDimX, **place, args=arguments)
        )
        self.order.append(("launch", self.current, stream))
        return self.error

    def _attributes(self, config):
        found, size = {}, 72  # of a CUlaunchAttribute
        first = ctypes.c_uint64.from_address(config.getPtr() + 40).value
        for x in (self.driver.CUlaunchAttribute(_ptr=first + i * size) for i in range(config.numAttrs)):
            name, cluster = x.id.name.removeprefix("CU_LAUNCH_ATTRIBUTE_"), x.value.clusterDim
            is_cluster = name == "CLUSTER_DIMENSION"
            found[name] = (
                (cluster.x, cluster.y, cluster.z)
                if is_cluster
                else x.value.programmaticStreamSerializationAllowed
            )
        return found

    def cuThreadExchangeStreamCaptureMode(self, mode):
        before, self.capture_mode = self.capture_mode, mode
        return self.ok, before

    def _is_capturing(self, stream, cell):
        ctypes.c_int.from_address(cell).value = stream in self.capturing
        return 0

    def cuStreamGetCaptureInfo(self, stream):
        """Each entry of `order` is a node, which follows the one before."""
        return self.ok, 1, stream, None, [len(self.order)], None, 1

    def cuModuleLoadData(self, module):
        assert self.capture_mode.name.endswith("RELAXED"), "this would end another thread's capture"
        return self.ok, module

    def cuGetProcAddress(self, name, *_):
        return self.ok, ctypes.cast(self.entry_points[name], ctypes.c_void_p).value, 0

    def cuDeviceGetAttribute(self, attribute, gpu):
        device = self.gpus[gpu]
        major, minor = divmod(int(device.architecture.removeprefix("sm_")), 10)
        return self.ok, {
            "COMPUTE_CAPABILITY_MAJOR": major,
            "COMPUTE_CAPABILITY_MINOR": minor,
            "MULTIPROCESSOR_COUNT": device.multiprocessors,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": device.shared_bytes,
            "L2_CACHE_SIZE": device.l2_bytes,
            "MEMORY_CLOCK_RATE": self.memory_clock_khz,
            "GLOBAL_MEMORY_BUS_WIDTH": 6016,
        }[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDevicePrimaryCtxRetain(self, gpu):
        if gpu in self.busy:
            return self.driver.CUresult.CUDA_ERROR_DEVICE_UNAVAILABLE, None
        return self.ok, self.primary(gpu)

    def cuCtxPushCurrent(self, context):
        self.stack.append(context)
        return (self.ok,)

    def cuCtxSetCurrent(self, context):
        self.stack[-1:] = [context]
        return (self.ok,)

    def cuOccupancyMaxActiveClusters(self, function, config):
        context = self.contexts[self.current]
        return self.ok, self.gpus[context.gpu].limited_to(context.sms).clusters[config.gridDimX - 1]

    def cuModuleGetFunction(self, program, name):
        if isinstance(program, bytes):  # real machine code, whose parameters are unknown here
            assert name in program
            program = SimpleNamespace(name=name.decode().removeprefix("gemmsmith_"), parameters=())
        self.functions[function := next(self.numbers)] = program, self.contexts[self.current]
        return self.ok, function

    def _encode(self, tensor_map, dtype, rank, address, shape, strides, box, steps, *settings):
        assert tensor_map % 64 == 0
        self.encoded.append((dtype, shape[:rank], strides[: rank - 1], box[:rank], steps[:rank], *settings))
        return self._replace_address(tensor_map, address)

    def _replace_address(self, tensor_map, address):
        """A map holds its address, then 64 bits that are all set."""
        if not self.error:
            (ctypes.c_uint64 * 2).from_address(tensor_map)[:] = address, 2**64 - 1
        return self.error

    def cuEventRecord(self, event, stream):
        assert event.context == self.current
        event.place = self._place(stream)
        return (self.ok,)

    def cuStreamWaitEvent(self, stream, event, flags):
        self.order.append(("wait", *self._place(stream), *event.place))
        return (self.ok,)

    def cuMemAllocAsync(self, size, stream):
        self.order.append(("allocate", *self._place(stream)))
        return self.ok, next(self.numbers)

    def cuMemFreeAsync(self, address, stream):
        self.order.append(("free", *self._place(stream)))
        return (self.ok,)

    def replacements(self):
        values = {
            "cuDriverGetVersion": lambda: self.version,
            "cuDeviceGetCount": lambda: len(self.gpus),
            "cuDeviceGet": lambda index: index,
            "cuDeviceGetName": lambda size, gpu: self.gpus[gpu].name.encode(),
            "cuCtxGetCurrent": lambda: self.current,
            "cuCtxPopCurrent": self.stack.pop,
            "cuCtxGetId": lambda context: self.contexts[context].id,
            "cuCtxGetDevice": lambda: self.contexts[self.current].gpu,
            "cuCtxGetDevResource": lambda context, kind: SimpleNamespace(
                sm=SimpleNamespace(smCount=self.contexts[context].sms)
            ),
            "cuStreamGetCtx": lambda stream: self.streams[stream],
            "cuFuncSetAttribute": lambda *_: None,
            "cuEventCreate": lambda flags: SimpleNamespace(context=self.current),
            "cuEventDestroy": lambda event: None,
        }
        return {
            **{name: lambda *x, value=value: (self.ok, value(*x)) for name, value in values.items()},
            "cuInit": lambda flags: (self.ok,),
            "cuDevicePrimaryCtxGetState": lambda gpu: (self.ok, 0, gpu in self.primaries),
            **{
                name: getattr(self, name) for name in dir(self) if name.startswith("cu") and name[2].isupper()
            },
        }


@contextlib.contextmanager
def fake_cuda(compiles=False):
    """Replace the driver, and by default compile nothing. No GPU or launcher from inside is kept after."""
    driver = pytest.importorskip("cuda.bindings.driver")
    from gemmsmith.backends.cuda import binaries, card
    from gemmsmith.backends.cuda.driver import entry_point
    from gemmsmith.runtime.context import forget_plans

    fake = FakeDriver(driver)
    with pytest.MonkeyPatch.context() as patch:
        for name, replacement in fake.replacements().items():
            patch.setattr(driver, name, replacement)
        if not compiles:
            patch.setattr(binaries, "finished", lambda program, _: binaries.Binary.of(program, program))
        patch.setattr(binaries, "_requests", {})
        patch.setattr(card, "open_gpu", functools.cache(card.open_gpu.__wrapped__))
        entry_point.cache_clear()
        forget_plans()
        try:
            yield fake
        finally:
            entry_point.cache_clear()
            forget_plans()
