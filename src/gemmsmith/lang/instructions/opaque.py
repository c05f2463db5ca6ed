"""This hint hides where a value came from, so that the compiler can't rewrite the code around it."""

from __future__ import annotations

from gemmsmith.lang.conversions import where_available
from gemmsmith.lang.program import Instruction
from gemmsmith.lang.types import I32
from gemmsmith.lang.values import Index, Value, compute, lift

_ASSEMBLY = '  asm volatile("" : "+r"(x));'
_DEFINITION = f"""\
DEVICE int opaque(int x) {{
{where_available(0, _ASSEMBLY, "")}
  return x;
}}"""
_OPAQUE = Instruction("opaque", "opaque({0})", lambda x: x, pure=True, definition=_DEFINITION)


def opaque(x: Index) -> Value:
    """Return the I32 `x`, which the compiler must then treat as unknown.

    Otherwise it may repeat all the arithmetic behind `x` at each use, to save a register. If `x` grows with a
    loop's counter, it may keep two registers for every address that depends on `x`.
    """
    return compute(_OPAQUE, I32, lift(x, I32))
