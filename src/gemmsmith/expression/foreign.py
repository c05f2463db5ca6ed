"""Other libraries' scalars, functions and methods, translated to an expression's numbers and operations."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from gemmsmith.expression.calls import CALLS, Apply
from gemmsmith.expression.operations import CASTS, COMPARISONS, OPERATIONS
from gemmsmith.expression.reductions import REUSE

SUPPORTED = (
    "Write it with operators, NumPy's or PyTorch's elementwise functions, or gemmsmith's own (`gs.exp`, "
    "`gs.erf`, `gs.relu`, `gs.where`, `gs.maximum`...), or apply it to the whole array outside the product."
)
_BY_REDUCTIONS = {
    "any": "`gs.sum(x != 0, axis) > 0`",
    "all": "`gs.sum(x == 0, axis) == 0`",
    "count_nonzero": "`gs.sum(x != 0, axis)`",
    "var": "`gs.mean(x * x, axis) - gs.mean(x, axis) ** 2`, if the mean is small,",
    **dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm"), "`gs.sum(x * x, axis) ** 0.5`"),
}
_REMEDIES = {
    **{name: f"Write {text} instead." for name, text in _BY_REDUCTIONS.items()},
    **dict.fromkeys(("softmax", "log_softmax"), f"It needs each row's logsumexp, and {REUSE}"),
    **dict.fromkeys(("squeeze", "unsqueeze"), "To choose a reduced value's axes, use `keepdims`."),
}

# These are PyTorch's operators, without their underscores. A leading `r` swaps the operands.
_OPERATORS = {
    "add": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "truediv": "divide",
    "floordiv": "floor_divide", "mod": "remainder", "pow": "power",
    "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
    "lshift": "left_shift", "rshift": "right_shift",
    "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal",
    "eq": "equal", "ne": "not_equal",
}  # fmt: skip
_REFLECTED = {f"r{name}": operation for name, operation in _OPERATORS.items()}
_NAMES = {
    **{name: name for name in (*OPERATIONS, *CALLS) if name not in (*CASTS, "scaled", "clip_method")},
    **_OPERATORS,
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "true_divide": "divide", "neg": "negative", "abs": "absolute", "bitwise_not": "invert",
    "bitwise_left_shift": "left_shift", "bitwise_right_shift": "right_shift",
    "around": "round", "fix": "trunc", "conj": "conjugate", "conj_physical": "conjugate", "sgn": "sign",
    "radians": "deg2rad", "degrees": "rad2deg", "expit": "sigmoid", "log_expit": "log_sigmoid",
    "amax": "max", "amin": "min", "astype": "cast", "to": "cast", "type": "cast",
}  # fmt: skip
# In PyTorch, these functions have different derivatives at a tie than we give NumPy's.
_TORCH_NAMES = {**_NAMES, "clip": "clamp", "fmax": "fmax.first", "fmin": "fmin.first"}
_METHOD_NAMES = {**_TORCH_NAMES, "clip": "clip_method"}  # NumPy's and JAX's arrays have a `.clip` too
_WITH_INDICES = {"max": "max_with_indices", "min": "min_with_indices"}
_TORCH_NAMES |= _WITH_INDICES
_OPERAND_KEYWORDS = "a", "array", "condition", "input", "other"  # in the order of the parameters
_UFUNC_REDUCTIONS = {"add": "sum", "maximum": "max", "minimum": "min", "logaddexp": "logsumexp"}
_CAST_METHODS = {
    "float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16", "bool": "bool",
    "char": "int8", "byte": "uint8", "short": "int16", "int": "int32", "long": "int64",
}  # fmt: skip
METHODS = {*_CAST_METHODS, *_NAMES, "type_as", "masked_fill"} - {"equal"}  # a traced value has these


def python_number(x: Any) -> bool | int | float | complex:
    """Convert a NumPy scalar, or an instance of a subclass of a Python number, to a plain number."""
    value = x.item() if isinstance(x, np.generic) else x
    if isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, (float, np.floating)):
        return float(value)
    if isinstance(value, (complex, np.complexfloating)):
        return complex(value)
    remedy = "Make it an array" if isinstance(x, (list, tuple)) else "Use one of those"
    raise TypeError(f"a traced function computes with arrays and numbers, not {type(x).__name__}. {remedy}.")


def remedy_for(label: str) -> str:
    """Return what to write in place of an unsupported function, whose name is the label's last word."""
    return _REMEDIES.get(re.findall(r"\w*(?=`?$)", label)[0], SUPPORTED)


def _call(apply: Apply, label: str, name: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Apply a function. `label` is what the user wrote, for errors, and `name` is our name for it."""
    options = {key: x for key, x in kwargs.items() if x is not None and x is not False}
    for keyword in options:
        if name is not None and (name not in CALLS or keyword in ("out", "inplace")):
            raise TypeError(
                f"in a traced function, {label} takes no `{keyword}=` and changes no array in place. "
                "Pass only its operands, by position, and use what it returns."
            )
    if name in CALLS and (name != "where" or len(args) == 3):
        return CALLS[name](apply, *args, **options)
    if name not in OPERATIONS or len(args) != OPERATIONS[name].arity:
        raise TypeError(f"a traced function can't use this call of {label}. {remedy_for(label)}")
    return apply(name, *args)


def _by_position(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Move the operands that were passed by keyword among the positional ones."""
    options = {key: x for key, x in kwargs.items() if key not in _OPERAND_KEYWORDS}
    return (*args, *[kwargs[key] for key in _OPERAND_KEYWORDS if key in kwargs]), options


def from_ufunc(
    apply: Apply, ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    if method == "reduce" and ufunc.__name__ in _UFUNC_REDUCTIONS:
        options = {"axis": 0} | _by_position((), kwargs)[1]  # NumPy leaves `array=` there too
        return _call(apply, f"`{name}`", _UFUNC_REDUCTIONS[ufunc.__name__], inputs, options)
    if name in COMPARISONS and type(inputs[0]) is np.ndarray and inputs[0].ndim == 0:
        inputs = inputs[0][()], inputs[1]  # in `np.float32(1) < acc`, NumPy wraps the scalar
    if name in OPERATIONS and name not in CALLS and not kwargs:
        return apply(name, *inputs)
    return _call(apply, f"the ufunc `{name}`", _NAMES.get(name), inputs, kwargs)


def from_numpy(apply: Apply, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _call(
        apply, f"`np.{function.__name__}`", _NAMES.get(function.__name__), *_by_position(args, kwargs)
    )


def from_torch(apply: Apply, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = function.__name__
    bare = name[2:-2] if name.startswith("__") else name.removeprefix("special_")
    args, kwargs = _by_position(args, kwargs)
    if bare in _REFLECTED or (name == "where" and len(args) == 3 and "Tensor" in function.__qualname__):
        args = (args[1], args[0], *args[2:])  # the method is `x.where(condition, y)`
    # `torch.equal` compares whole tensors.
    ours = None if name == "equal" else _TORCH_NAMES.get(bare) or _REFLECTED.get(bare)
    return _call(apply, f"PyTorch's `{name}`", ours, args, kwargs)


def from_method(apply: Apply, name: str, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Apply a method of NumPy's arrays or PyTorch's tensors."""
    if name in _CAST_METHODS:
        return _call(apply, f"`.{name}`", "cast", (x, _CAST_METHODS[name], *args), kwargs)
    if name == "type_as":
        return _call(apply, f"`.{name}`", "cast", (x, *[other.dtype for other in args]), kwargs)
    if name == "masked_fill":
        return _call(apply, f"`.{name}`", "where", (*args, x), kwargs)
    operands = (*args[:1], x, *args[1:]) if name == "where" else (x, *args)
    has_other = any(hasattr(y, "tape") or hasattr(y, "requires_grad") for y in args)  # traced, or a tensor
    is_pytorchs = name in _WITH_INDICES and ("dim" in kwargs or has_other)
    return _call(
        apply, f"`.{name}`", (_WITH_INDICES if is_pytorchs else _METHOD_NAMES)[name], operands, kwargs
    )
