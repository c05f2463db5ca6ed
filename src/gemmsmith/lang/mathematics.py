"""Functions of floats: the accurate ones of the GPU's library, and the hardware's quick approximations."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from gemmsmith.lang.conversions import where_available
from gemmsmith.lang.machine import AMPERE, TURING
from gemmsmith.lang.program import Instruction
from gemmsmith.lang.types import C_NAMES, F32, Array, DType

_SAME_NAMES = """exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh hypot cbrt floor ceil trunc
rint copysign fmax fmin fmod nextafter erf erfc"""
# NumPy's names, and C's for doubles.
_LIBRARY = {name: name for name in _SAME_NAMES.split()} | {
    f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
}
PREDICATES = ("isnan", "isinf", "isfinite", "signbit")

# Equal operands are handled first, because the difference of two equal infinities is NaN.
_LOG_OF_SUM = """\
DEVICE {T} {name}({T} x, {T} y) {{
  if (x == y) return x + {T}({log_of_two!r});
  return (x > y ? x : y) + {T}({log_of_e!r}) * log1p{f}({power}{f}(-fabs{f}(x - y)));
}}"""
_BASES = {"logaddexp": ("exp", math.log(2), 1.0), "logaddexp2": ("exp2", 1.0, math.log2(math.e))}


def erf_of_array(x: Array) -> Array:
    """Return the error function, which NumPy lacks."""
    from scipy import special  # slow to load

    values: Array = special.erf(x)
    return values


def erfc_of_array(x: Array) -> Array:
    """Return one minus the error function, accurate where that is small."""
    from scipy import special

    values: Array = special.erfc(x)
    return values


def _with_ordered_zeros(ufunc: np.ufunc, of_signs: np.ufunc) -> Callable[[Array, Array], Array]:
    """The GPU puts -0 below +0. NumPy's choice between them depends on the processor."""

    def meaning(x: Array, y: Array) -> Array:
        chosen: Array = ufunc(x, y)
        if chosen.all():
            return chosen
        bits = f"u{chosen.itemsize}"
        return np.where(x == y, of_signs(x.view(bits), y.view(bits)).view(chosen.dtype), chosen)

    return meaning


_MEANINGS: dict[str, Callable[..., Array]] = {
    "erf": erf_of_array,
    "erfc": erfc_of_array,
    **{name: _with_ordered_zeros(getattr(np, name), np.bitwise_and) for name in ("maximum", "fmax")},
    **{name: _with_ordered_zeros(getattr(np, name), np.bitwise_or) for name in ("minimum", "fmin")},
}


def function(name: str, dtype: DType) -> Instruction | None:
    """Return the function `name` of F32 or F64, if it is one of this file's."""
    suffix = "f" if dtype == F32 else ""
    if name in _LIBRARY:
        meaning = _MEANINGS.get(name) or getattr(np, name)
        is_binary = name in ("fmax", "fmin") or getattr(meaning, "nin", 1) == 2
        call = _LIBRARY[name] + suffix + ("({0}, {1})" if is_binary else "({0})")
        return Instruction(name, call, meaning, pure=True)
    if name in PREDICATES:
        return Instruction(name, f"(bool){name}({{0}})", getattr(np, name), pure=True)
    if name in _BASES:
        power, log_of_two, log_of_e = _BASES[name]
        definition = _LOG_OF_SUM.format(
            T=C_NAMES[dtype], name=name, f=suffix, power=power, log_of_two=log_of_two, log_of_e=log_of_e
        )
        return Instruction(name, f"{name}({{0}}, {{1}})", getattr(np, name), pure=True, definition=definition)
    if name in ("maximum", "minimum") and dtype == F32:
        return _extreme(name)
    return None


def _extreme(name: str) -> Instruction:
    assembly = f'  float z; asm("{name[:3]}.NaN.f32 %0, %1, %2;" : "=f"(z) : "f"(x), "f"(y)); return z;'
    elsewhere = f"  return x {'>' if name == 'maximum' else '<'} y || x != x ? x : y;"
    definition = (
        f"DEVICE float {name}(float x, float y) {{\n{where_available(AMPERE, assembly, elsewhere)}\n}}"
    )
    return Instruction(name, f"{name}({{0}}, {{1}})", _MEANINGS[name], pure=True, definition=definition)


def _flushed(x: Array) -> Array:
    return np.where(abs(x) < np.finfo(F32).smallest_normal, np.copysign(np.float32(0), x), x)


def _approximation(
    name: str, ptx: str, since: int, elsewhere: str, meaning: Callable[[Array], Array]
) -> Instruction:
    assembly = f'  float y; asm("{ptx}.f32 %0, %1;" : "=f"(y) : "f"(x)); return y;'
    body = where_available(since, assembly, f"  return {elsewhere};")
    definition = f"DEVICE float {name}(float x) {{\n{body}\n}}"
    return Instruction(name, f"{name}({{0}})", meaning, pure=True, definition=definition)


EXP2_APPROX = _approximation(
    "exp2_approx", "ex2.approx.ftz", 0, "__builtin_amdgcn_exp2f(x)", lambda x: _flushed(np.exp2(x))
)
RECIPROCAL_APPROX = _approximation(
    "reciprocal_approx", "rcp.approx.ftz", 0, "__builtin_amdgcn_rcpf(x)", lambda x: _flushed(1 / _flushed(x))
)
TANH_APPROX = _approximation("tanh_approx", "tanh.approx", TURING, "tanhf(x)", np.tanh)
