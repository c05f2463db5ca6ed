"""The rules that the front ends call. A call whose epilogue reduces has rules of its own."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, TypeAlias

from gemmsmith.autodiff import derivative, forward, reductions, reverse
from gemmsmith.autodiff.derivative import Derivative
from gemmsmith.autodiff.reductions import ReducingDerivative
from gemmsmith.core.call import Spec
from gemmsmith.expression.reductions import reduces

AnyDerivative: TypeAlias = Derivative | ReducingDerivative

_reducing_derivative_of = lru_cache(maxsize=4096)(ReducingDerivative)


def derivative_of(spec: Spec, dtypes: tuple[Any, ...], wanted: tuple[bool, ...]) -> AnyDerivative:
    find = _reducing_derivative_of if reduces(spec.epilogue.expression) else derivative.derivative_of
    return find(spec, dtypes, wanted)


def vjp(of: AnyDerivative, *arguments: Any) -> list[Any]:
    """The arguments are those of `reverse.vjp`."""
    return reverse.vjp(of, *arguments) if isinstance(of, Derivative) else reductions.vjp(of, *arguments)


def jvp(of: AnyDerivative, *arguments: Any) -> list[Any]:
    """The arguments are those of `forward.jvp`."""
    return forward.jvp(of, *arguments) if isinstance(of, Derivative) else reductions.jvp(of, *arguments)
