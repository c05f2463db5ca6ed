"""Kernel launches on CUDA. The arguments are laid out once, and each launch updates only what changed."""

from __future__ import annotations

import ctypes
import operator
import struct
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from cuda.bindings import driver

from gemmsmith.backends.cuda.binaries import Binary
from gemmsmith.backends.cuda.capture import capturing_kernels, is_capturing
from gemmsmith.backends.cuda.driver import DEFAULT_STREAMS, check_code, entry_point
from gemmsmith.backends.cuda.tensor_maps import MAP_BYTES, TensorMapArgument
from gemmsmith.backends.cuda.textures import TextureArgument, Textures
from gemmsmith.backends.interface import Launch, Launcher, Number
from gemmsmith.lang.machine import HOPPER

# A CUlaunchConfig: the grid, the block, the shared bytes, the stream, and the attributes' address and count.
# Two CUlaunchAttributes follow it, each an id and a value of 64 bytes.
_CONFIG = struct.Struct("=7I4xQQI4x" + "I4x3I52x" * 2)
_STREAM_WORD, _COUNT_WORD, _FIRST_ATTRIBUTE, _ATTRIBUTE_BYTES = 4, 6, 56, 72
_CLUSTER = int(driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
_EARLY_START = int(driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
_WORDS = {"scalar": 1, "pointer": 1, "texture": 2, "tensor_map": MAP_BYTES // 8}  # in 8-byte words
_as_pointer = ctypes.c_void_p.from_param  # ctypes would pass a plain integer as 32 bits

# A model's layers share a BoundKernel, and call it with the same few sets of addresses repeatedly. Copying
# the saved arguments for a set is faster than asking the driver to update each tensor map.
_saved_arguments: dict[tuple[object, Any], bytes] = {}
_MOST_SAVED = 8192


class Function:
    """A loaded kernel, and the layout of the buffer that each of its BoundKernels has.

    The buffer holds the config, the table of the arguments' addresses, a word for each scalar and pointer,
    and then the textures and the tensor maps. Offsets into it are counted in words of 8 bytes.
    """

    def __init__(self, handle: Any, binary: Binary, threads: int, capability: int) -> None:
        self.handle, self.threads, self.shared_bytes = handle, threads, binary.shared_bytes
        self.capability = capability
        self.starts_early = capability >= HOPPER and binary.waits_for_previous_kernel
        self.as_argument = _as_pointer(int(handle))
        self.table_word = _CONFIG.size // 8
        self.first_scalar = word = self.table_word + len(binary.parameters)
        self.words: dict[str, int] = {}  # each parameter's offset
        named = {kind: [x for x, y, _ in binary.parameters if y == kind] for kind in _WORDS}
        for kind, size in _WORDS.items():
            word += -word % size
            self.words |= {name: word + i * size for i, name in enumerate(named[kind])}
            word += size * len(named[kind])
        self.scalars, self.pointers, self.textures, self.maps = named.values()
        self.address_words = self.first_scalar + len(self.scalars), word  # these words depend on addresses
        self.offsets = [8 * self.words[name] for name, _, _ in binary.parameters]
        self.types = [
            np.ctypeslib.as_ctypes_type(np.dtype(x)) for _, kind, x in binary.parameters if kind == "scalar"
        ]
        cells = "".join(f"{x._type_}{8 - ctypes.sizeof(x)}x" for x in self.types)
        # The format "?" would pack a Number as true, where "B" raises the error that BoundKernel expects.
        self.pack_scalars = struct.Struct(cells.replace("?", "B")).pack_into
        self.pack_table = struct.Struct(f"{len(self.offsets)}Q").pack_into
        self.buffer_type = ctypes.c_uint64 * (word + MAP_BYTES // 8)  # with room to align it


class BoundKernel:
    """One launch of a kernel, with a buffer that holds its config and arguments between calls."""

    def __init__(self, function: Function, launch: Launch, textures: Textures) -> None:
        arguments: Any = launch.arguments
        self.buffer = buffer = function.buffer_type()
        skipped = -ctypes.addressof(buffer) % MAP_BYTES
        base, first, words = ctypes.addressof(buffer) + skipped, skipped // 8, function.words
        self.stream, self.stream_word = 0, first + _STREAM_WORD
        has_cluster, starts_early = launch.cluster > 1, function.starts_early and launch.may_start_early
        _CONFIG.pack_into(
            buffer, skipped, launch.blocks, 1, 1, function.threads, 1, 1, function.shared_bytes, 0,
            base + _FIRST_ATTRIBUTE + _ATTRIBUTE_BYTES * (not has_cluster), has_cluster + starts_early,
            _CLUSTER, launch.cluster, 1, 1, _EARLY_START, 1, 0, 0,
        )  # fmt: skip
        self.attribute_count_word, self.starts_early = first + _COUNT_WORD, starts_early
        function.pack_table(buffer, skipped + 8 * function.table_word, *[base + x for x in function.offsets])

        self.numbers: list[tuple[Any, int]] = []  # the cells that hold the call's numbers, with their slots
        scalars = [arguments[name] for name in function.scalars]
        try:
            function.pack_scalars(buffer, skipped + 8 * function.first_scalar, *scalars)
        except (struct.error, OverflowError):  # some are Numbers, or need C's conversions
            for word, (kind, x) in enumerate(
                zip(function.types, scalars, strict=True), function.first_scalar
            ):
                cell = kind.from_address(base + 8 * word)
                if type(x) is Number:
                    self.numbers.append((cell, x.slot))
                else:
                    cell.value = x

        self.pointers = [(first + words[name], arguments[name].slot) for name in function.pointers]
        # These arguments are updated whenever their arrays' addresses change.
        self.maps: list[TensorMapArgument | TextureArgument] = [
            TensorMapArgument(arguments[name], base + 8 * words[name], function.capability)
            for name in function.maps
        ]
        for name in function.textures:
            self.maps.append(TextureArgument(name, arguments[name], base + 8 * words[name], textures))
        low, high = function.address_words
        self.address_bytes, self.key = memoryview(buffer).cast("B")[skipped:][8 * low : 8 * high], object()
        slots = [slot for _, slot in self.pointers] + [x.slot for x in self.maps]
        self.addresses_in = operator.itemgetter(*slots) if slots else lambda values: ()
        self.addresses: Any = None  # the addresses that the buffer holds now
        config, table = _as_pointer(base), _as_pointer(base + 8 * function.table_word)
        self.launch = partial(
            entry_point(b"cuLaunchKernelEx", (), True), config, function.as_argument, table, None
        )

    def start(self, values: Sequence[Any], stream: int) -> None:
        if (addresses := self.addresses_in(values)) != self.addresses:
            if saved := _saved_arguments.get((self.key, addresses)):
                self.address_bytes[:] = saved
            else:
                self._move(values, addresses)
            self.addresses = addresses
        # These are always written, since a comparison would take -0.0 for 0.0.
        for cell, slot in self.numbers:
            cell.value = values[slot]
        if stream != self.stream:
            self.buffer[self.stream_word] = self.stream = stream
        if error := self.launch():
            check_code(error)

    def start_late(self, values: Sequence[Any], stream: int) -> None:
        """Start the kernel without programmatic dependent launch, which is the config's last attribute."""
        self.buffer[self.attribute_count_word] -= self.starts_early
        try:
            self.start(values, stream)
        finally:
            self.buffer[self.attribute_count_word] += self.starts_early

    def _move(self, values: Sequence[Any], addresses: Any) -> None:
        self.addresses, buffer = None, self.buffer  # in case a move fails
        for word, slot in self.pointers:
            buffer[word] = values[slot]
        for mapped in self.maps:
            mapped.move(values[mapped.slot])
        if len(_saved_arguments) >= _MOST_SAVED:
            _saved_arguments.clear()
        _saved_arguments[self.key, addresses] = self.address_bytes.tobytes()


def _capture(kernels: Sequence[BoundKernel], values: Sequence[int | float], stream: int) -> None:
    """Launch the kernels into a graph capture. The first starts early only if it follows one of ours.

    Other libraries' kernels rarely trigger a dependent launch early, so asking for one only adds delay.
    """
    with capturing_kernels(stream) as follows_ours:
        for i, kernel in enumerate(kernels):
            (kernel.start if i or follows_ours else kernel.start_late)(values, stream)


def launcher(kernels: Sequence[BoundKernel], context: int, find_context: Launcher) -> Callable[..., None]:
    """Return a function that starts the kernels if `context` is current and known to own the stream.

    Any other launch goes to `find_context`, which checks the context and calls back with `is_checked`.
    """
    lock, current = threading.Lock(), ctypes.c_void_p()
    find_current = partial(entry_point(b"cuCtxGetCurrent"), ctypes.byref(current))
    launches, has_numbers = [x.launch for x in kernels], any(x.numbers for x in kernels)
    held: Sequence[int | float] | None = None  # the values that the kernels' buffers hold now
    held_stream, known_streams = 0, set(DEFAULT_STREAMS)

    def start(values: Sequence[int | float], stream: int, is_checked: bool = False) -> None:
        nonlocal held, held_stream
        with lock:  # calls share each kernel's buffer, so it mustn't change until the driver has copied it
            if (not find_current() and current.value == context) or is_checked:
                is_captured = stream and is_capturing(stream)  # the default stream can't be captured
                if values == held and stream == held_stream and not is_captured:
                    for launch in launches:
                        if error := launch():
                            check_code(error)
                    return
                if is_checked:
                    known_streams.add(stream)
                if stream in known_streams:
                    held = None
                    if is_captured:
                        _capture(kernels, values, stream)
                        return
                    for kernel in kernels:
                        kernel.start(values, stream)
                    if not has_numbers:  # scalars can't be compared, since 0.0 equals -0.0
                        held, held_stream = values[:], stream
                    return
        find_context(values, stream)

    return start
