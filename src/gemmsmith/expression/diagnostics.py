"""Errors that point at the user's line of code. This is slow, so it runs only after something has failed."""

from __future__ import annotations

import inspect
import linecache
import traceback
from collections.abc import Callable
from typing import Any

from gemmsmith.expression.foreign import SUPPORTED, remedy_for
from gemmsmith.expression.reductions import Dependencies
from gemmsmith.expression.traced import Traced

_LIBRARIES = ("gemmsmith", "numpy", "torch", "cupy")


def _is_users(names: dict[str, Any]) -> bool:
    return str(names.get("__name__")).partition(".")[0] not in _LIBRARIES


def _line(file: str, number: int) -> str:
    return f"{file}:{number}: {linecache.getline(file, number).strip()}".removesuffix(": ")


def definition(function: Callable[..., Any]) -> str | None:
    """Return the location and text of a function's first line, or None if it isn't the user's."""
    if not inspect.isfunction(function) or not _is_users(function.__globals__):
        return None
    return _line(function.__code__.co_filename, function.__code__.co_firstlineno)


class Located(list[str]):
    """A tape's statements, with the user's line for each."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str | None] = []

    def append(self, statement: str) -> None:
        super().append(statement)
        frame = inspect.currentframe()
        while frame and not _is_users(frame.f_globals):
            frame = None if frame.f_code.co_name == "record_on" else frame.f_back
        self.lines.append(_line(frame.f_code.co_filename, frame.f_lineno) if frame else None)


class Checked(Located):
    """A tape's statements, which raise an error in the user's code as soon as it misuses a reduced value."""

    def __init__(self) -> None:
        super().__init__()
        self.dependencies = Dependencies()

    def append(self, statement: str) -> None:
        super().append(statement)
        target, sign, *words = statement.split(" ")
        if sign == "=" and (reason := self.dependencies.add(target, words[0], words[1:])):
            raise TypeError(f"{reason}\nIt is used at {self.lines[-1]}" if self.lines[-1] else reason)


def explain(error: Exception, function: Callable[..., Any], accumulators: int, extra: int) -> None:
    """Raise a clearer error than the one that calling `function` raised, if there is one."""
    if isinstance(error, AttributeError):
        if isinstance(error.obj, Traced):
            raise AttributeError(
                f"a traced value is one element, and has no `.{error.name}`. {remedy_for(str(error.name))}"
            ) from error
        return
    if not callable(function):
        raise TypeError(f"this must be a function, such as `gs.relu` or a lambda, not {function!r}") from None
    _check_parameters(function, accumulators, extra)
    if "Traced" not in str(error):
        return
    # Another library, such as JAX, has named our class in an error of its own.
    frames = [x for x in traceback.walk_tb(error.__traceback__) if _is_users(x[0].f_globals)]
    place = f" ({_line(frames[0][0].f_code.co_filename, frames[0][1])})" if frames else ""
    raise TypeError(
        f"this call can't take a traced value{place}. JAX's functions never can. {SUPPORTED}"
    ) from error


def _check_parameters(function: Callable[..., Any], accumulators: int, extra: int) -> None:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # some built-in functions have none
        return
    try:
        signature.bind(*range(accumulators + extra))
    except TypeError:
        names = ["x"] if accumulators == 1 else [f"x{i}" for i in range(accumulators)]
        names += [f"array{i}" for i in range(extra)]
        code = getattr(function, "__code__", None)
        place = f" at {code.co_filename}:{code.co_firstlineno}" if code else ""
        reason = ", one for each product or operand" if accumulators > 1 else ""
        arrays = f" and {extra} for the arrays that follow" if extra else ""
        raise TypeError(
            f"the function{place} takes {signature}, and is called with {accumulators} "
            f"value{'s' * (accumulators != 1)}{reason}{arrays}. Write `lambda {', '.join(names)}: ...`, "
            "and close over anything else."
        ) from None
