"""Turn a Python function into a Program."""

from __future__ import annotations

from collections.abc import Callable

from gemmsmith.lang import recorder
from gemmsmith.lang.instructions import textures
from gemmsmith.lang.memory import Global, TensorMap, Texture
from gemmsmith.lang.program import Kind, Parameter, Program, Scope, Step
from gemmsmith.lang.types import C_NAMES, F32, DType
from gemmsmith.lang.values import Value, execute

_MOST_ARGUMENTS = 4000  # CUDA allows 32,764 bytes of kernel arguments, and most arguments take 8


class Arguments:
    """A kernel declares its arguments with these methods. A launch then gives them by name."""

    def __init__(self) -> None:
        self.parameters: dict[str, Parameter] = {}

    def scalar(self, name: str, dtype: DType) -> Value:
        return Value(self._declare(name, "scalar", dtype))

    def pointer(self, name: str, dtype: DType) -> Global:
        return Global(self._declare(name, "pointer", dtype))

    def tensor_map(self, name: str, dtype: DType) -> TensorMap:
        return TensorMap(self._declare(name, "tensor_map", dtype))

    def texture(self, name: str, dtype: DType) -> Texture:
        if dtype != F32:
            raise recorder.mistake(f"a texture holds float32, not {dtype}. Use `pointer`.")
        return Texture(self._declare(name, "texture", dtype))

    def _declare(self, name: str, kind: Kind, dtype: DType) -> Parameter:
        if name in self.parameters:
            raise recorder.mistake(f"the kernel already has an argument named {name!r}")
        if dtype not in C_NAMES:
            raise recorder.mistake(f"the kernel language has no type {dtype}")
        if len(self.parameters) >= _MOST_ARGUMENTS:
            raise ValueError(
                f"this kernel needs more than {_MOST_ARGUMENTS:,} arguments, which is the limit. Each use of "
                "a number takes one, and each array about four. Use fewer of them in one function."
            )
        self.parameters[name] = Parameter(name, kind, dtype)
        return self.parameters[name]


def _ignore_unread_textures(arguments: Arguments, body: Scope) -> None:
    for parameter in arguments.parameters.values():
        steps = (statement for statement in body.walk() if isinstance(statement, Step))
        if parameter.kind == "texture" and not any(step.operands[:1] == (parameter,) for step in steps):
            execute(textures.IGNORE, Texture(parameter))


def trace(
    kernel: Callable[[Arguments], None], name: str, *, threads: int, blocks_per_multiprocessor: int = 1
) -> Program:
    """Call `kernel` once, recording what one thread does."""
    if not 1 <= threads <= 1024:
        raise ValueError(f"a block has 1 to 1024 threads, not {threads}")
    arguments = Arguments()
    with recorder.recording() as active:
        body = active.scope
        kernel(arguments)
        _ignore_unread_textures(arguments, body)
        active.close(body)
    parameters = tuple(arguments.parameters.values())
    arrays = tuple(active.shared_arrays)
    return Program(name, parameters, body, threads, active.shared_bytes, blocks_per_multiprocessor, arrays)
