"""Compiled kernels and their launch metadata, from the disk cache, a worker process or this thread."""

from __future__ import annotations

import contextlib
import json
import os
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import numpy as np

from gemmsmith.backends import cache, sources, workers
from gemmsmith.backends.cuda import compiler
from gemmsmith.lang import Program, to_cuda
from gemmsmith.lang.deferred import DeferredProgram
from gemmsmith.lang.printer import entry_name


class Binary(NamedTuple):
    entry: str
    shared_bytes: int
    waits_for_previous_kernel: bool
    parameters: tuple[tuple[str, ...], ...]  # each one's name, kind and dtype
    cubin: bytes

    @classmethod
    def of(cls, program: Program, cubin: bytes) -> Binary:
        parameters = tuple([(x.name, x.kind, np.dtype(x.dtype).name) for x in program.parameters])
        waits = program.waits_for_previous_kernel
        return cls(entry_name(program), program.shared_bytes, waits, parameters, cubin)


def _spec_key(program: Program, architecture: str) -> str | None:
    """Return the key that finds a kernel without tracing it, or None if the kernel has users' code in it."""
    if not (isinstance(program, DeferredProgram) and (digest := sources.digest())):
        return None
    return f"{compiler.toolchain_key(architecture)}\n{digest}\n{program.spec.hex()}"


def cached(program: Program, architecture: str) -> Binary | None:
    """Return the binary if the disk cache has it under the key that is quickest to find."""
    if key := _spec_key(program, architecture):
        header, _, cubin = (cache.read(key) or b"").partition(b"\n")
        found = Binary._make([*json.loads(header), cubin]) if header else None
        return found and found._replace(parameters=tuple(map(tuple, found.parameters)))
    code = cache.read(compiler.source_key(to_cuda(program), architecture))
    return None if code is None else Binary.of(program, code)


def binary_of(program: Program, architecture: str) -> Binary:
    """Return the binary from the disk cache, or compile it into the cache in this thread."""
    key = _spec_key(program, architecture)
    if key and (binary := cached(program, architecture)):
        return binary
    binary = Binary.of(program, compiler.cubin_of(program, architecture))
    if key and sources.are_unchanged():  # otherwise a module imported late may be newer than the digest
        cache.write(key, json.dumps(binary[:-1]).encode() + b"\n" + binary.cubin)
    return binary


def _from_spec(program: Program, architecture: str, key: str) -> Binary:
    if _spec_key(program, architecture) != key:
        raise RuntimeError("the worker has another version of gemmsmith or of NVRTC")
    return binary_of(program, architecture)


def _from_source(source: str, architecture: str, toolchain: str, without_code: Binary) -> Binary:
    if compiler.toolchain_key(architecture) != toolchain:
        raise RuntimeError("the worker has another version of NVRTC")
    return without_code._replace(cubin=compiler.cubin_of_source(source, architecture))


_requests: dict[tuple[Program, str], Future[Binary]] = {}
_lock = threading.Lock()


def requested(program: Program, architecture: str) -> Future[Binary] | None:
    """Return the binary's future if it is in the disk cache or a worker has been given it."""
    if (future := _requests.get((program, architecture))) is None and (
        found := cached(program, architecture)
    ):
        future = _requests[program, architecture] = Future()
        future.set_result(found)
    return future


def request(program: Program, architecture: str) -> Future[Binary]:
    """Have a worker compile the program, unless it is cached or under way."""
    with _lock:
        if future := requested(program, architecture):
            return future
        if key := _spec_key(program, architecture):
            job = partial(_from_spec, program, architecture, key)
        else:
            toolchain, without_code = compiler.toolchain_key(architecture), Binary.of(program, b"")
            job = partial(_from_source, to_cuda(program), architecture, toolchain, without_code)
        future = _requests[program, architecture] = workers.submit(job)
        return future


def compile_together(programs: Iterable[Program], architecture: str, most_at_once: int) -> None:
    """Compile those that aren't finished, in threads, and wait. An error stays in its program's future.

    NVRTC releases the GIL, so each program compiles while the next one is traced.
    """
    room, threads = threading.Semaphore(most_at_once), dict[Program, threading.Thread]()

    def run(program: Program) -> None:
        future = Future[Binary]()
        with room:
            try:
                future.set_result(binary_of(program, architecture))
            except Exception as reason:
                future.set_exception(reason)
        _requests[program, architecture] = future

    for program in programs:
        if program not in threads and not finished(program, architecture):
            with contextlib.suppress(Exception):  # its thread meets the error again
                _ = program.body  # traces it
            threads[program] = threading.Thread(target=run, args=(program,), name="gemmsmith compile")
            threads[program].start()
    for thread in threads.values():
        thread.join()


def finished(program: Program, architecture: str) -> Binary | None:
    """Return the binary if it is already compiled, and otherwise None."""
    future = requested(program, architecture)
    return future.result() if future and future.done() and not future.exception() else None


def forget_requests() -> None:
    global _lock
    _requests.clear()
    _lock = threading.Lock()


os.register_at_fork(after_in_child=forget_requests)
