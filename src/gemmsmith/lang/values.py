"""One thread's values: scalars that Python's operators record, variables, and register arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache
from types import FrameType
from typing import TypeAlias

import numpy as np

from gemmsmith.lang import conversions, mathematics, recorder, scalars
from gemmsmith.lang.program import Assign, Constant, Instruction, Line, Operand, SharedArray, Step, Symbol
from gemmsmith.lang.recorder import mistake
from gemmsmith.lang.types import BOOL, F32, F64, I32, I64, NARROW_FLOATS, DType, convert

Scalar: TypeAlias = "Value | int | float"
Index: TypeAlias = "Value | int"


class Held:
    """Anything in a kernel's Python that stands for an operand."""

    __slots__ = ("operand",)

    def __init__(self, operand: Operand) -> None:
        self.operand = operand

    @property
    def dtype(self) -> DType:
        return self.operand.dtype


class SharedAddress(Held):
    """An instruction's operand that points into `array`, which lets the simulator check its bounds."""

    __slots__ = ("array", "value")

    def __init__(self, value: Value, array: SharedArray | None) -> None:
        self.operand, self.value, self.array = value.operand, value, array


def _binary(name: str, *, reflected: bool = False) -> Callable[[Value, Scalar], Value]:
    def method(self: Value, other: Scalar) -> Value:
        return apply(name, other, self) if reflected else apply(name, self, other)

    return method


class Value(Held):
    """A scalar that is known only on the GPU. Operators mean what they do in NumPy."""

    __slots__ = ()
    __array_ufunc__ = None  # makes `np.int32(1) + value` call `__radd__`

    def __bool__(self) -> bool:
        raise mistake(
            "this value is known only on the GPU, so Python can't branch on it. "
            "Use `when` or `where` for `if`, `&` and `|` for `and` and `or`, `minimum` for `min`, "
            "and `assert_` for `assert`."
        )

    def __index__(self) -> int:
        raise mistake("this value is known only on the GPU. Use `loop` for `range`, or index `Registers`.")

    def to(self, dtype: DType) -> Value:
        """Return this value as another type.

        Floats round to nearest even, and become integers as in `convert`.
        """
        if dtype == self.dtype:
            return self
        if self.dtype in NARROW_FLOATS and dtype != F32:
            return self.to(F32).to(dtype)
        if dtype in NARROW_FLOATS and self.dtype not in (F32, F64):
            return self.to(F32 if self.dtype.itemsize < 4 else F64).to(dtype)
        conversion = conversions.conversion(self.dtype, dtype)
        if self.dtype.kind == "f" and dtype.kind in "iu":  # C++ leaves a cast that doesn't fit undefined
            least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
            inside, is_large = (self > float(least)) & (self < float(most + 1)), self >= float(most + 1)
            outside = where(is_large, lift(most, dtype), where(self < 0, lift(least, dtype), lift(0, dtype)))
            return where(inside, compute(conversion, dtype, where(inside, self, 0.0)), outside)
        return compute(conversion, dtype, self)

    def view(self, dtype: DType) -> Value:
        """Return the same bits as another type of the same size. Arithmetic in an unsigned type wraps."""
        if dtype == self.dtype:
            return self
        if dtype.itemsize != self.dtype.itemsize or BOOL in (dtype, self.dtype):
            raise mistake(f"a view is between numbers of one size, not {self.dtype} and {dtype}. Use `.to`.")
        return compute(conversions.bit_cast(self.dtype, dtype), dtype, self)

    def __neg__(self) -> Value:
        return apply("negative", self)

    def __abs__(self) -> Value:
        return apply("absolute", self)

    def __invert__(self) -> Value:
        return apply("invert", self)

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", reflected=True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", reflected=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", reflected=True)
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _binary("floor_divide", reflected=True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", reflected=True)
    __and__, __rand__ = _binary("bitwise_and"), _binary("bitwise_and", reflected=True)
    __or__, __ror__ = _binary("bitwise_or"), _binary("bitwise_or", reflected=True)
    __xor__, __rxor__ = _binary("bitwise_xor"), _binary("bitwise_xor", reflected=True)
    __lshift__, __rlshift__ = _binary("left_shift"), _binary("left_shift", reflected=True)
    __rshift__, __rrshift__ = _binary("right_shift"), _binary("right_shift", reflected=True)
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __eq__ = _binary("equal")  # type: ignore[assignment]
    __ne__ = _binary("not_equal")  # type: ignore[assignment]


class Var(Value):
    """A register that keeps what is assigned to it across `loop` and `when`."""

    __slots__ = ()
    operand: Symbol

    def __init__(self, initial: Scalar, dtype: DType | None = None) -> None:
        value = lift(initial, dtype)
        super().__init__(_declare(value.dtype, None, value))

    def set(self, value: Scalar) -> None:
        _assign(self.operand, None, lift(value, self.dtype))


class Registers(Held):
    """An array of registers. An index that the compiler can't work out moves it to slow memory."""

    __slots__ = ()
    operand: Symbol

    @classmethod
    def filled(cls, count: int, initial: Scalar, dtype: DType | None = None) -> Registers:
        value = lift(initial, dtype)
        return cls(_declare(value.dtype, count, value))

    def __len__(self) -> int:
        return self.operand.count or 0

    def __iter__(self) -> Iterator[Value]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Index) -> Value:
        return compute(scalars.ELEMENT, self.dtype, self, self._index(index))

    def __setitem__(self, index: Index, value: Scalar) -> None:
        _assign(self.operand, self._index(index), lift(value, self.dtype))

    def fill(self, value: Scalar) -> None:
        _assign(self.operand, None, lift(value, self.dtype))

    def _index(self, index: Index) -> Value:
        if isinstance(index, int) and not 0 <= index < len(self):
            raise mistake(f"index {index} is outside an array of {len(self)} registers")
        return lift(index, I32)


def lift(x: Scalar, dtype: DType | None = None) -> Value:
    """Return `x` as a Value. A Python number takes `dtype`, and a Value must have it already."""
    if isinstance(x, Value):
        if dtype is not None and x.dtype != dtype:
            raise mistake(f"this needs {dtype} and was given {x.dtype}. Convert it with `.to`.")
        return x
    number = x.item() if isinstance(x, np.generic) else x
    if not isinstance(number, int | float):
        raise mistake(f"a kernel computes with numbers and its own values, not {type(x).__name__}")
    if dtype is None:
        dtype = {bool: BOOL, float: F32}.get(type(number), I32 if -(2**31) <= number < 2**31 else I64)
    return Value((_whole_constant if isinstance(number, int) else _constant)(number, dtype))


def _constant(number: float, dtype: DType) -> Constant:
    if dtype.kind in "iu" and not (
        isinstance(number, int) and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max
    ):
        raise mistake(f"{number} is not a value of {dtype}")
    with np.errstate(over="ignore"):
        return Constant(convert(np.asarray(number), dtype)[()], dtype)


# Floats aren't cached, because 0.0 and -0.0 would be the same key.
_whole_constant = lru_cache(maxsize=4096)(_constant)


def promote(*operands: Scalar) -> list[Value]:
    """Convert operands to one type by NumPy's rules, except that an integer and an F32 give F32."""
    types = {x.dtype for x in operands if isinstance(x, Value)}
    numbers = {lift(x).dtype for x in operands if not isinstance(x, Value)}
    floats = [t for t in types if t.kind not in "biu"]
    if floats:
        dtype = floats[0] if len(floats) == 1 else F64 if F64 in floats else F32
    elif F32 in numbers:
        dtype = F32
    else:
        dtype = np.result_type(*(types - {BOOL} or types | numbers))
        if dtype == F64:
            raise mistake("uint64 and a signed integer have no common type. Convert one with `.to`.")
    return [x.to(dtype) if isinstance(x, Value) else lift(x, dtype) for x in operands]


def apply(name: str, *operands: Scalar) -> Value:
    """Return the NumPy ufunc `name`, such as "add" or "exp", or else "erf" or "erfc"."""
    values = promote(*operands)
    dtype = values[0].dtype
    if dtype.kind in "iu" and len(values) == 2 and (shorter := _shortcut(name, *values)) is not None:
        return shorter
    instruction = scalars.operation(name, dtype)
    if instruction is None:
        remedy = "" if dtype.kind == "f" and dtype not in NARROW_FLOATS else " Convert with `.to(F32)` first."
        raise mistake(f"there is no `{name}` on {dtype}.{remedy}")
    if len(values) != (count := 1 + ("{1}" in instruction.cuda)):
        raise mistake(f"`{name}` takes {count} operand{'s' * (count > 1)}, not {len(values)}")
    return compute(instruction, BOOL if name in scalars.GIVING_BOOL else dtype, *values)


def apply_wrapping(name: str, *operands: Scalar) -> Value:
    """Do what `apply` does, but wrap a signed integer that overflows, as NumPy does."""
    values = promote(*operands)
    dtype = values[0].dtype
    if dtype.kind != "i":
        return apply(name, *values)
    if name == "absolute":
        return where(values[0] < 0, apply_wrapping("negative", *values), values[0])
    if name in ("floor_divide", "remainder"):  # only the lowest value over -1 overflows
        x, y = values
        by_minus_one = apply_wrapping("negative", x) if name == "floor_divide" else 0
        return where(y == -1, by_minus_one, apply(name, x, where(y == -1, 1, y)))
    if name in ("add", "subtract", "multiply", "negative", "left_shift"):
        unsigned = np.dtype(f"u{dtype.itemsize}")
        return apply(name, *(x.view(unsigned) for x in values)).view(dtype)
    return apply(name, *values)


def _shortcut(name: str, left: Value, right: Value) -> Value | None:
    """Apply the integer identities that keep the printed source short.

    The compiler does all other folding.
    """
    if name in ("add", "multiply") and isinstance(left.operand, Constant):
        left, right = right, left
    if not isinstance(right.operand, Constant) or isinstance(left, Var):  # a Var's value must be copied now
        return None
    number = int(right.operand.value)
    if (name, number) in {("add", 0), ("subtract", 0), ("multiply", 1), ("floor_divide", 1)}:
        return left
    if (name, number) in {("multiply", 0), ("remainder", 1)}:
        return lift(0, left.dtype)
    if name in ("floor_divide", "remainder") and number > 0 and number.bit_count() == 1:
        return left >> (number.bit_length() - 1) if name == "floor_divide" else left & (number - 1)
    return None


def where(condition: Value, yes: Scalar, no: Scalar) -> Value:
    """Return `yes` where the condition holds, else `no`. Both are computed."""
    choices = promote(yes, no)
    return compute(scalars.WHERE, choices[0].dtype, lift(condition, BOOL), *choices)


def minimum(x: Scalar, y: Scalar) -> Value:
    """Return the smaller value, or NaN if either is NaN."""
    return apply("minimum", x, y)


def maximum(x: Scalar, y: Scalar) -> Value:
    """Return the larger value, or NaN if either is NaN."""
    return apply("maximum", x, y)


def fma(x: Scalar, y: Scalar, z: Scalar) -> Value:
    """Return x * y + z in F32 or F64, rounded once.

    The compiler never fuses a product and a sum by itself.
    """
    dtype = F64 if any(isinstance(v, Value) and v.dtype == F64 for v in (x, y, z)) else F32
    return compute(scalars.FMA[dtype], dtype, lift(x, dtype), lift(y, dtype), lift(z, dtype))


def exp2_approx(x: Scalar) -> Value:
    """Return 2 ** x in F32, within 2 ulp. A subnormal result is zero."""
    return compute(mathematics.EXP2_APPROX, F32, lift(x, F32))


def reciprocal_approx(x: Scalar) -> Value:
    """Return 1 / x in F32, within 1 ulp. A subnormal operand or result is a zero of its sign."""
    return compute(mathematics.RECIPROCAL_APPROX, F32, lift(x, F32))


def tanh_approx(x: Scalar) -> Value:
    """Return tanh(x) in F32, with a relative error of up to 2 ** -11."""
    return compute(mathematics.TANH_APPROX, F32, lift(x, F32))


def round_tf32(x: Scalar) -> Value:
    """Return the nearest F32 that has 10 bits of fraction, with ties to even. NaN and infinity stay so."""
    return compute(conversions.ROUND_TF32, F32, lift(x, F32))


def compute(instruction: Instruction, dtype: DType, *operands: Held) -> Value:
    """Record an instruction that gives a scalar."""
    line, used = name_and_locate(*operands)
    result = Symbol(dtype, recorder.current().scope, line)
    recorder.current().add(Step(instruction, result, used, line, _arrays(instruction, operands)), used)
    return Value(result)


def compute_registers(instruction: Instruction, dtype: DType, count: int, *operands: Held) -> Registers:
    """Record an instruction that gives an array."""
    line, used = name_and_locate(*operands)
    result = Symbol(dtype, recorder.current().scope, line, count, mutable=True)
    recorder.current().add(Step(instruction, result, used, line, _arrays(instruction, operands)), used)
    return Registers(result)


def execute(instruction: Instruction, *operands: Held) -> None:
    """Record an instruction that gives nothing."""
    line, used = name_and_locate(*operands)
    recorder.current().add(Step(instruction, None, used, line, _arrays(instruction, operands)), used)


def _arrays(instruction: Instruction, operands: tuple[Held, ...]) -> tuple[SharedArray | None, ...]:
    return () if instruction.pure else tuple([x.array for x in operands if type(x) is SharedAddress])


def name_and_locate(*operands: Held) -> tuple[Line, tuple[Operand, ...]]:
    """Return the caller's line. Operands that it holds in variables get their names, for the printer."""
    frame = recorder.user_frame()
    for held in operands:
        if isinstance(held.operand, Symbol) and held.operand.name is None:
            held.operand.name = _name_in(frame, held.value if type(held) is SharedAddress else held)
    return Line(frame.f_code.co_filename, frame.f_lineno), tuple(held.operand for held in operands)


def _name_in(frame: FrameType, held: Held) -> str | None:
    """Return the name of the variable that holds the value in `frame`, or None.

    If that variable is a function's parameter, prefer a caller's name for the value.
    """
    fields = getattr((variables := frame.f_locals).get("self"), "__dict__", {})
    name = next((name for table in (variables, fields) for name, x in table.items() if x is held), None)
    if name in frame.f_code.co_varnames[: frame.f_code.co_argcount]:
        names = (x for outer in recorder.kernel_frames() for x, y in outer.f_locals.items() if y is held)
        return next(names, name)
    return name


def _declare(dtype: DType, count: int | None, initial: Value) -> Symbol:
    line, used = name_and_locate(initial)
    target = Symbol(dtype, recorder.current().scope, line, count, mutable=True)
    recorder.current().add(Assign(target, None, initial.operand, line, declares=True), used)
    return target


def _assign(target: Symbol, index: Value | None, value: Value) -> None:
    line, used = name_and_locate(value) if index is None else name_and_locate(value, index)
    statement = Assign(target, None if index is None else index.operand, value.operand, line)
    recorder.current().add(statement, (target, *used))
