"""Traced values, and the tape that their operations are written on.

This runs on every call that has an epilogue or a transform, so it infers no types and builds no graph.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from gemmsmith.expression import calls, foreign
from gemmsmith.expression.operations import REDUCTIONS
from gemmsmith.expression.reductions import REUSE
from gemmsmith.expression.symbols import symbolic_kind


class _Active(threading.local):
    tape: Tape | None = None


active = _Active()

_LEAKED = (
    "this traced value belongs to another call of an epilogue or other function. Don't keep one, or pass "
    "it to another thread or product: compute it from this function's own parameters."
)
_BROADCAST = (
    "Close over an array that broadcasts, such as `v[:, None]` for `v[gs.row()]`, or choose with `gs.where`."
)
_NO_INDEXING = (
    f"a traced function sees one element at a time: it has no indexing, length or `@`. {_BROADCAST}"
)


class Tape:
    """The statements of one recording, and the operands that they name."""

    __slots__ = ("arrays", "extra", "numbers", "statements")

    def __init__(self, extra: int) -> None:
        self.extra = extra
        self.statements: list[str] = []
        self.arrays: list[Any] = []
        self.numbers: list[Any] = []

    def name(self, x: Any) -> str:
        """Return the name of `x` in the statements. A new array or number is added to the operands."""
        kind = type(x)
        if kind is Traced:
            if x.tape is not self:
                raise TypeError(_LEAKED)
            return x.name  # type: ignore[no-any-return]
        if kind is float or kind is int or kind is bool or kind is complex:
            self.numbers.append(x)
            return f"{kind.__name__}{len(self.numbers) - 1}"
        if isinstance(x, np.generic) or not (hasattr(x, "shape") and hasattr(x, "dtype")):
            if (symbolic := symbolic_kind(x)) is None:
                return self.name(foreign.python_number(x))
            return self.name(bool(x)) if symbolic is bool else self.deferred_number(symbolic, x).name
        place = self.extra
        for array in self.arrays:
            if array is x:
                return f"array{place}"
            place += 1
        self.arrays.append(x)
        return f"array{place}"

    def deferred_number(self, kind: type, x: Any) -> Traced:
        """Add a number of that Python type whose value comes later: a symbol, or a tensor that holds it."""
        self.numbers.append(x)
        return Traced(self, f"{kind.__name__}{len(self.numbers) - 1}")


def apply(operation: str, *operands: Any) -> Traced:
    """Record one operation on this thread's tape."""
    tape = active.tape
    if tape is None:
        raise TypeError(_LEAKED)
    statements = tape.statements
    name = f"t{len(statements)}"
    statement = f"{name} = {operation}"
    for x in operands:
        statement = f"{statement} {x.name if type(x) is Traced and x.tape is tape else tape.name(x)}"
    statements.append(statement)
    return Traced(tape, name)


def _unary(operation: str) -> Callable[[Traced], Traced]:
    return lambda self: apply(operation, self)


def _binary(operation: str) -> Callable[[Traced, Any], Traced]:
    def method(self: Traced, other: Any) -> Traced:
        """This is `apply` with its loop unrolled, for speed."""
        tape = self.tape
        if tape is not active.tape:
            raise TypeError(_LEAKED)
        statements = tape.statements
        name = f"t{len(statements)}"
        operand = other.name if type(other) is Traced and other.tape is tape else tape.name(other)
        statements.append(f"{name} = {operation} {self.name} {operand}")
        return Traced(tape, name)

    return method


def _reflected(operation: str) -> Callable[[Traced, Any], Traced]:
    return lambda self, other: apply(operation, other, self)


def _refusal(message: str) -> Callable[..., NoReturn]:
    def method(self: Traced, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(message)

    return method


class Traced:
    """A placeholder for one element while a function is recorded. Its operators follow NumPy."""

    __slots__ = ("name", "tape")

    def __init__(self, tape: Tape, name: str) -> None:
        self.tape = tape
        self.name = name

    __neg__, __pos__ = _unary("negative"), _unary("positive")
    __abs__, __invert__ = _unary("absolute"), _unary("invert")
    __add__, __radd__ = _binary("add"), _reflected("add")
    __sub__, __rsub__ = _binary("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _binary("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _binary("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _binary("remainder"), _reflected("remainder")
    __rpow__ = _reflected("power")
    __lshift__, __rlshift__ = _binary("left_shift"), _reflected("left_shift")
    __rshift__, __rrshift__ = _binary("right_shift"), _reflected("right_shift")
    __and__, __rand__ = _binary("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _binary("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _binary("bitwise_xor"), _reflected("bitwise_xor")
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __eq__ = _binary("equal")  # type: ignore[assignment]
    __ne__ = _binary("not_equal")  # type: ignore[assignment]

    def __pow__(self, exponent: Any) -> Any:
        return calls.power(apply, self, exponent)

    def __round__(self, ndigits: int | None = None) -> Any:
        return calls.around(apply, self, ndigits)

    @property
    def real(self) -> Traced:
        return apply("real", self)

    @property
    def imag(self) -> Traced:
        return apply("imag", self)

    def _extremes(self, error: Exception) -> calls.Extremes:
        """`acc.max(-1)` is the values in NumPy and a pair in PyTorch, so it serves as either."""
        words = self.tape.statements[int(self.name[1:])].split(" ") if self.name[0] == "t" else ()
        if not words or not words[2].startswith(("max.", "min.")):
            raise error
        return calls.Extremes(self, apply(f"arg{words[2]}", Traced(self.tape, words[3])))

    @property
    def values(self) -> Any:
        return self._extremes(AttributeError(name="values", obj=self)).values

    @property
    def indices(self) -> Any:
        return self._extremes(AttributeError(name="indices", obj=self)).indices

    def __iter__(self) -> Iterator[Any]:
        return iter(self._extremes(TypeError(_NO_INDEXING)))

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not int:
            is_reduced = any(f"= {kind}." in x for x in self.tape.statements for kind in REDUCTIONS)
            raise TypeError(f"{_NO_INDEXING} Also, {REUSE}" if is_reduced else _NO_INDEXING)
        return self._extremes(TypeError(_NO_INDEXING))[index]

    __bool__ = _refusal(
        "this function is recorded before its values are known, so Python can't branch on one. Write "
        "`gs.where(condition, x, y)` for `if`, `&`, `|` and `~` for `and`, `or` and `not`, and "
        "`gs.maximum` and `gs.minimum` for `max` and `min`."
    )
    __float__ = __int__ = __complex__ = __trunc__ = _refusal(
        "this function is recorded before its values are known, so `float`, `int` and the `math` module "
        "can't take one. Write `gs.exp(x)` or `np.exp(x)` for `math.exp(x)`, and so on, and "
        "`gs.cast(x, dtype)` to change a type."
    )
    __index__ = __setitem__ = __len__ = __matmul__ = __rmatmul__ = _refusal(_NO_INDEXING)
    __array__ = _refusal(
        f"a traced value can't become a NumPy array or scalar, or index one. {foreign.SUPPORTED} {_BROADCAST}"
    )

    if TYPE_CHECKING:  # the methods are added below

        def __getattr__(self, name: str) -> Callable[..., Any]: ...

    # CuPy's operators call NumPy's ufuncs on an operand that has this method, so they arrive here too.
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return foreign.from_ufunc(apply, ufunc, method, inputs, kwargs)

    def __array_function__(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        return foreign.from_numpy(apply, func, args, kwargs)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return foreign.from_torch(apply, func, args, kwargs or {})


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: foreign.from_method(apply, name, self, args, kwargs)


# A `__getattr__` would slow every access to `name` and `tape`.
for _name in foreign.METHODS - vars(Traced).keys():
    setattr(Traced, _name, _method(_name))
