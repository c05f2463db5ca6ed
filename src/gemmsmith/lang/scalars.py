"""Arithmetic on scalars. Each operation has the name and the meaning of a NumPy ufunc."""

from __future__ import annotations

from functools import cache

import numpy as np

from gemmsmith.lang import mathematics
from gemmsmith.lang.program import Instruction
from gemmsmith.lang.types import C_NAMES, F32, F64, I64, NARROW_FLOATS, U16, Array, DType

COMPARISONS = {
    "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=", "equal": "==", "not_equal": "!=",
}  # fmt: skip
GIVING_BOOL = {*COMPARISONS, *mathematics.PREDICATES}
_BITWISE = {"bitwise_and": "{0} & {1}", "bitwise_or": "{0} | {1}", "bitwise_xor": "{0} ^ {1}"}
_RING = {"add": "{0} + {1}", "subtract": "{0} - {1}", "multiply": "{0} * {1}", "negative": "-{0}"}

# C++ for each kind of type. Text that starts with `return` or a declaration is a function's body.
_FORMS = {
    "b": {
        **_BITWISE,
        "invert": "!{0}",
        "absolute": "{0}",
        **dict.fromkeys(("add", "maximum"), "{0} | {1}"),
        **dict.fromkeys(("multiply", "minimum"), "{0} & {1}"),
    },
    "i": {
        **_RING,
        **_BITWISE,
        "invert": "~{0}",
        "left_shift": "{0} << {1}",
        "right_shift": "{0} >> {1}",
        "absolute": "return x < 0 ? -x : x;",
        "sign": "return (x > 0) - (x < 0);",
        **dict.fromkeys(("maximum", "fmax"), "return x > y ? x : y;"),
        **dict.fromkeys(("minimum", "fmin"), "return x < y ? x : y;"),
        "fmod": "return y == 0 || y == -1 ? 0 : x % y;",
        "floor_divide": "return y == 0 ? 0 : x / y - (x % y != 0 && (x < 0) != (y < 0));",
        "remainder": "T r = y == 0 ? 0 : x % y; return r != 0 && (r < 0) != (y < 0) ? r + y : r;",
    },
    "f": {
        **_RING,
        "divide": "{0} / {1}",
        "absolute": "fabs({0})",
        "sign": "return x > 0 ? T(1) : x < 0 ? T(-1) : x == 0 ? T(0) : x;",
        "sqrt": "sqrt({0})",
        "power": "pow({0}, {1})",
        # A limit is usually y, and the same for many values, so its test for NaN leaves their loop.
        "maximum": "return x <= y || y != y ? y : x;",
        "minimum": "return x >= y || y != y ? y : x;",
        "floor_divide": (
            "T r = fmod(x, y), q = (x - r) / y; if (y == 0) return x / y;\n"
            "  if (r != 0 && (r < 0) != (y < 0)) q -= 1;\n"
            "  if (q == 0) return copysign(T(0), x / y);\n"
            "  return q - floor(q) > T(0.5) ? floor(q) + 1 : floor(q);"
        ),
        "remainder": (
            "T r = fmod(x, y); if (r == 0) return copysign(T(0), y);\n"
            "  return (r < 0) != (y < 0) ? r + y : r;"
        ),
    },
}
_FORMS["u"] = {
    **_FORMS["i"],
    "absolute": "{0}",
    "floor_divide": "return y == 0 ? 0 : x / y;",
    "sign": "return x != 0;",
    **dict.fromkeys(("remainder", "fmod"), "return y == 0 ? 0 : x % y;"),
}


@cache
def operation(name: str, dtype: DType) -> Instruction | None:
    """Return the ufunc `name` on operands of one type, if the language has it."""
    if dtype in NARROW_FLOATS:
        return None
    if name in COMPARISONS:
        return Instruction(name, f"{{0}} {COMPARISONS[name]} {{1}}", getattr(np, name), pure=True)
    if dtype.kind == "f" and (function := mathematics.function(name, dtype)):
        return function
    form = _FORMS[dtype.kind].get(name)
    if form is None:
        return None
    if (name, dtype) == ("multiply", U16):  # C++ would multiply them as int, which can overflow
        form = f"1u * {form}"
    ufunc, c_name = getattr(np, name), C_NAMES[dtype]
    if not form.endswith(";"):
        widened_by_c = dtype.itemsize < 4
        return Instruction(name, f"({c_name})({form})" if widened_by_c else form, ufunc, pure=True)
    parameters = ", ".join(f"{c_name} {x}" for x in "xy"[: ufunc.nin])
    # C already uses these three names for its float functions.
    called = f"integer_{name}" if name in ("fmax", "fmin", "fmod") else name
    definition = f"DEVICE {c_name} {called}({parameters}) {{\n  {form.replace('T', c_name)}\n}}"
    call = f"{called}({{0}}, {{1}})" if ufunc.nin == 2 else f"{called}({{0}})"
    return Instruction(name, call, ufunc, pure=True, definition=definition)


_BELOW_A_TIE = np.int64(2**28 - 1)  # these bits are zero in a float64 that is halfway between two float32


def _fused_multiply_add(x: Array, y: Array, z: Array) -> Array:
    # The product is exact in float64. Rounding the sum twice goes wrong only if the first lands on a tie.
    total = x.astype(F64) * y.astype(F64) + z.astype(F64)
    rounded: Array = total.astype(F32)
    inexact = rounded.astype(F64) != total
    if np.count_nonzero(inexact) and np.count_nonzero(inexact & (total.view(I64) & _BELOW_A_TIE == 0)):
        return _rounded_through_odd(x, y, z)
    return rounded


def _rounded_through_odd(x: Array, y: Array, z: Array) -> Array:
    """An inexact sum that is rounded to odd is never a tie."""
    product, addend = np.asarray(x, F64) * y, np.asarray(z, F64)
    total, lost = _sum_and_error(product, addend)
    inexact = np.isfinite(total) & (lost != 0) & (np.asarray(total).view(np.int64) & 1 == 0)
    odd: Array = np.where(inexact, np.nextafter(total, np.copysign(np.inf, lost)), total)
    return odd.astype(F32)


def _sum_and_error(x: Array, y: Array) -> tuple[Array, Array]:
    total = x + y
    part = total - x
    return total, (x - (total - part)) + (y - part)


def _halves(x: Array) -> tuple[Array, Array]:
    """Split a float64 into two parts of 26 bits, so that products of parts are exact."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _fused_multiply_add_f64(x: Array, y: Array, z: Array) -> Array:
    """The result is exactly rounded, except within about 2**-53 ulp of a tie or near the range's ends."""
    (x_high, x_low), (y_high, y_low), product = _halves(x), _halves(y), x * y
    total, lost = _sum_and_error(product, z)
    lost = lost + (x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low)
    return np.where(np.isfinite(lost) & (lost != 0), total + lost, total)


def _element(registers: Array, index: Array) -> Array:
    picked: Array = registers[index, np.arange(len(index))]  # from an array of [register, thread]
    return picked


WHERE = Instruction("where", "{0} ? {1} : {2}", np.where, pure=True)
FMA = {
    F32: Instruction("fma", "fmaf({0}, {1}, {2})", _fused_multiply_add, pure=True),
    F64: Instruction("fma", "fma({0}, {1}, {2})", _fused_multiply_add_f64, pure=True),
}
ELEMENT = Instruction("element", "{0}[{1}]", _element, pure=True)
