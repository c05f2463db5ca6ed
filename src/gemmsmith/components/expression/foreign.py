"""Other libraries' scalars and calls, as an expression's numbers and operations."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from gemmsmith.components.expression.operations import COMPARISONS, OPERATIONS

Call: TypeAlias = tuple[str, tuple[Any, ...]]

SUPPORTED = (
    "Write it with + - * / // % **, `abs`, comparisons, & | ^ ~, `gs.relu`, `gs.where`, `gs.maximum` and "
    "`gs.minimum`, or apply it to the product's result."
)

# What PyTorch's operators are called, without their underscores. With an `r` in front they are reflected.
_TORCH_OPERATORS = {
    "add": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "truediv": "divide",
    "floordiv": "floor_divide", "mod": "remainder", "pow": "power",
    "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
    "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal",
    "eq": "equal", "ne": "not_equal",
}  # fmt: skip
_TORCH_REFLECTED = {f"r{name}": operation for name, operation in _TORCH_OPERATORS.items()}
_TORCH = {
    **{name: name for name in OPERATIONS if name != "equal"},  # `torch.equal` compares whole tensors
    **_TORCH_OPERATORS,
    "true_divide": "divide", "neg": "negative", "abs": "absolute", "bitwise_not": "invert",
}  # fmt: skip


def python_number(x: Any) -> bool | int | float:
    """The value of a NumPy scalar, or of an instance of a subclass of `int` or `float`."""
    value = x.item() if isinstance(x, np.generic) else x
    if isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, (float, np.floating)):
        return float(value)
    if isinstance(value, complex):
        raise TypeError("an epilogue's numbers are real. Apply a complex number to the product's result.")
    remedy = "Make it an array" if isinstance(x, (list, tuple)) else "Use one of those"
    raise TypeError(f"an epilogue computes with arrays and numbers, not {type(x).__name__}. {remedy}.")


def from_ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    if name not in OPERATIONS:
        raise TypeError(f"an epilogue can't use the ufunc `{name}`. {SUPPORTED}")
    if kwargs:
        raise _keyword_error(f"np.{name}", next(iter(kwargs)))
    if name in COMPARISONS and type(inputs[0]) is np.ndarray and inputs[0].ndim == 0:
        return name, (inputs[0][()], inputs[1])  # in `np.float32(1) < acc`, NumPy wraps the scalar
    return name, inputs


def from_numpy(function: Any, args: tuple[Any, ...]) -> Call:
    if function is not np.where or len(args) != 3:
        raise TypeError(f"an epilogue can't use this call of `np.{function.__name__}`. {SUPPORTED}")
    return "where", args


def from_torch(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    name = f"{function.__name__}"  # Dynamo sees a string only once it is formatted
    bare = name[2:-2] if name.startswith("__") else name
    operation = _TORCH.get(bare) or _TORCH_REFLECTED.get(bare)
    for keyword, value in kwargs.items():
        if operation is not None and value is not None and value is not False:
            raise _keyword_error(name, keyword)
    if operation is None or len(args) != OPERATIONS[operation].arity:
        raise TypeError(f"an epilogue can't use this call of PyTorch's `{name}`. {SUPPORTED}")
    if bare in _TORCH_REFLECTED or (name == "where" and "Tensor" in f"{function.__qualname__}"):
        return operation, (args[1], args[0], *args[2:])  # the method is `x.where(condition, y)`
    return operation, tuple(args)


def _keyword_error(function: str, keyword: str) -> TypeError:
    return TypeError(
        f"in an epilogue, `{function}` takes no `{keyword}=` and changes no array in place. "
        "Pass only its operands, by position, and use what it returns."
    )
