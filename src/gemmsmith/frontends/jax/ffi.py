"""XLA's foreign-function interface in ctypes, as jaxlib's include/xla/ffi/api/c_api.h lays it out."""

from __future__ import annotations

import ctypes
import operator
import threading
from collections.abc import Callable, Generator
from ctypes import POINTER, Structure, c_char, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from functools import cache
from typing import Any

MAJOR, MINOR = 0, 4  # of the header. A later minor version only adds fields at the ends of structs.
METADATA_EXTENSION, EXECUTE_STAGE, STRING_ATTRIBUTE, INTERNAL_ERROR = 1, 3, 4, 13
CAPTURABLE = 1  # the trait of a handler whose launches XLA may capture in a CUDA graph, and replay without it

Function = ctypes.CFUNCTYPE(c_void_p, c_void_p)  # takes a struct, and gives an error or null
_HEAD = [("struct_size", c_size_t), ("extension_start", c_void_p)]


def _struct(name: str, *fields: tuple[str, Any]) -> Any:
    return type(f"XLA_FFI_{name}", (Structure,), {"_fields_": list(fields)})


Version = _struct("Api_Version", *_HEAD, ("major_version", c_int), ("minor_version", c_int))
Api = _struct(
    "Api",
    *_HEAD,
    ("api_version", Version),
    ("internal_api", c_void_p),
    ("XLA_FFI_Error_Create", Function),
    ("_error_details", c_void_p),
    ("_error_destroy", c_void_p),
    ("_handler_register", c_void_p),
    ("XLA_FFI_Stream_Get", ctypes.PYFUNCTYPE(c_void_p, c_void_p)),  # it is quick, so it keeps the GIL
)
ErrorArguments = _struct("Error_Create_Args", *_HEAD, ("message", c_char_p), ("errc", c_int))
StreamArguments = _struct("Stream_Get_Args", *_HEAD, ("ctx", c_void_p), ("stream", c_void_p))
Buffer = _struct(
    "Buffer", *_HEAD, ("dtype", c_int), ("data", c_size_t), ("rank", c_int64), ("dims", POINTER(c_int64))
)
Span = _struct("ByteSpan", ("ptr", POINTER(c_char)), ("len", c_size_t))
_LIST = [*_HEAD, ("size", c_int64), ("types", POINTER(c_int))]
Arguments = _struct("Args", *_LIST, ("args", POINTER(POINTER(Buffer))))
Results = _struct("Rets", *_LIST, ("rets", POINTER(POINTER(Buffer))))
Attributes = _struct("Attrs", *_LIST, ("names", POINTER(POINTER(Span))), ("attrs", POINTER(POINTER(Span))))
Frame = _struct(
    "CallFrame",
    *_HEAD,
    ("api", c_void_p),
    ("ctx", c_void_p),
    ("stage", c_int),
    ("args", Arguments),
    ("rets", Results),
    ("attrs", Attributes),
)
Metadata = _struct("Metadata", ("struct_size", c_size_t), ("api_version", Version), ("traits", c_uint32))
_Extension = _struct("InternalExtension", ("struct_size", c_size_t), ("type", c_int), ("next", c_void_p))
MetadataExtension = _struct(
    "Metadata_Extension", ("extension_base", _Extension), ("metadata", POINTER(Metadata))
)


class CallError(RuntimeError):
    """An error that one of XLA's functions returned. The handler passes it back to XLA."""


def _size(kind: Any) -> int:
    """Return a struct's size as XLA counts it, with no padding after the last field."""
    last = getattr(kind, kind._fields_[-1][0])
    return int(last.offset + last.size)


_SIZES = {kind: _size(kind) for kind in (Api, Frame, Metadata, StreamArguments)}


def _checked(x: Any) -> Any:
    if x.struct_size < _SIZES[type(x)]:
        raise RuntimeError(
            f"this XLA's {type(x).__name__} has {x.struct_size} bytes, and gemmsmith reads "
            f"{_SIZES[type(x)]}. Use JAX 0.10 or 0.11."
        )
    return x


def buffers(frame: Any) -> list[Any]:
    """Return the arguments' buffers, and then the results'."""
    args, rets = frame.args, frame.rets
    return [x[0] for x in args.args[: args.size] + rets.rets[: rets.size]]


def attribute(frame: Any) -> bytes:
    """Return the call's only attribute, which is a string."""
    attrs = frame.attrs
    if attrs.size != 1 or attrs.types[0] != STRING_ATTRIBUTE:
        raise ValueError("this call wasn't made by this version of gemmsmith. Trace or export it again.")
    span = attrs.attrs[0][0]
    return span.ptr[: span.len]  # type: ignore[no-any-return]


@cache
def _stream_getter(api: int) -> Any:
    return Api.from_address(api).XLA_FFI_Stream_Get


def stream(frame: Any) -> int:
    """Return XLA's CUstream."""
    arguments = StreamArguments(_SIZES[StreamArguments], None, frame.ctx)
    if error := _stream_getter(frame.api)(ctypes.byref(arguments)):
        raise CallError(error)
    return arguments.stream or 0


def _describe(api: Any, metadata: Any, traits: int) -> None:
    version = api.api_version
    minor = min(MINOR, version.minor_version)
    metadata.api_version = Version(_size(Version), None, MAJOR, minor)  # XLA refuses another major version
    metadata.traits = traits


class _Server(threading.local):
    """A callable that resumes this thread's generator without running any Python code first.

    A Ctrl-C that came while XLA ran is raised as soon as Python runs. In a function that would be before its
    `try`, and ctypes would give XLA an undefined result. The generator is always inside its `try`.
    """

    def __init__(self, serving: Callable[[], Generator[int | None, int, None]]) -> None:
        generator = serving()
        next(generator)
        self.send = generator.send

    __call__ = property(operator.attrgetter("send"))


def handler(execute: Callable[[Any], None], traits: int = 0) -> Any:
    """Return a C function that calls `execute(frame)`, and reports to XLA whatever that raises."""
    api: Any = None  # known from XLA's first call, which asks for the metadata

    def answer(frame: Any) -> None:
        nonlocal api
        if frame.extension_start:
            api = Api.from_address(frame.api)
            _checked(frame)
            extension = MetadataExtension.from_address(frame.extension_start)
            if extension.extension_base.type == METADATA_EXTENSION:
                return _describe(_checked(api), _checked(extension.metadata[0]), traits)
        if frame.stage != EXECUTE_STAGE:
            raise RuntimeError(f"XLA called it at stage {frame.stage}, and it only executes")
        return execute(frame)

    def serving() -> Generator[int | None, int, None]:
        result = None
        while True:
            try:
                while True:
                    address = yield result
                    answer(Frame.from_address(address))
                    result = None
            except GeneratorExit:
                return
            except CallError as error:
                result = error.args[0]
            except BaseException as error:
                message = f"gemmsmith: {type(error).__name__}: {error}".encode(errors="replace")
                arguments = ErrorArguments(_size(ErrorArguments), None, message, INTERNAL_ERROR)
                result = api.XLA_FFI_Error_Create(ctypes.addressof(arguments))

    return Function(_Server(serving))
