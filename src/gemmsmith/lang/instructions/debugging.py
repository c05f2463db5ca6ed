"""`print` and `assert_` run on the GPU. Python's own `print` and `assert` run once, while tracing."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Sequence

import numpy as np

from gemmsmith.lang import recorder
from gemmsmith.lang.control import when
from gemmsmith.lang.instructions.threads import block_index, thread_index
from gemmsmith.lang.machine import Machine
from gemmsmith.lang.program import Instruction
from gemmsmith.lang.types import BOOL, F32, F64, I64, U64, Array
from gemmsmith.lang.values import Registers, Value, execute, lift

_MOST_VALUES = 30  # CUDA's printf takes 32 values, and the block and thread indices use two

_FAIL = """\
DEVICE void fail_assertion() {
#if defined(__HIP__)
  __builtin_trap();
#else
  assert(false);
#endif
}"""


def print(*items: object) -> None:
    """Each thread that gets here prints one line: its block, its index, and the items with spaces between."""
    template, values = _format(items)

    def meaning(machine: Machine, *operands: Array) -> None:
        for thread, text in _texts(machine, template, operands[2:]):
            sys.stdout.write(f"block {machine.block_index}, thread {thread}: {text}\n")

    execute(
        Instruction("print", _printf(template, len(values)), meaning), block_index(), thread_index(), *values
    )


def assert_(condition: Value | bool, *items: object) -> None:
    """Stop the kernel if `condition` is false in any thread, and show the items as `print` does."""
    line = recorder.here()
    place = f"{os.path.basename(line.file)}:{line.number}: ".replace("%", "%%")
    with when(~lift(condition, BOOL)):
        template, values = _format(("assertion failed:", *items) if items else ("assertion failed",))

        def meaning(machine: Machine, *operands: Array) -> None:
            _, text = next(_texts(machine, template, operands[2:]))
            first, _ = next(machine.by_group(1))
            raise first.error(text)

        cuda = f"{_printf(place + template, len(values))}; fail_assertion()"
        execute(
            Instruction("assert", cuda, meaning, definition=_FAIL), block_index(), thread_index(), *values
        )


def _format(items: Sequence[object]) -> tuple[str, list[Value]]:
    """Return a format that means the same to C and to Python, and its values, each widened to 64 bits."""
    words, values = [], []
    for item in items:
        if not isinstance(item, Value | Registers):
            words.append(str(item).replace("%", "%%"))
            continue
        for x in item if isinstance(item, Registers) else [item]:
            if x.dtype.kind in "biu":
                words.append("%llu" if x.dtype == U64 else "%lld")
                values.append(x if x.dtype == U64 else x.to(I64))
            else:
                words.append("%.17g" if x.dtype == F64 else "%.9g")
                values.append(x if x.dtype == F64 else x.to(F32).to(F64))
    if len(values) > _MOST_VALUES:
        raise recorder.mistake(
            f"one line can show {_MOST_VALUES} values, not {len(values)}. Split it in two."
        )
    return " ".join(words), values


def _texts(machine: Machine, template: str, operands: Sequence[Array]) -> Iterator[tuple[int, str]]:
    # Python's % doesn't accept the length modifier "ll".
    template = re.sub(r"(%%)|(%)ll", r"\1\2", template)
    columns = [np.broadcast_to(x, len(machine.threads)).tolist() for x in operands]
    for thread, *row in zip(machine.threads.tolist(), *columns, strict=True):
        yield thread, template % tuple(row)


def _printf(template: str, count: int) -> str:
    # Octal escapes keep the user's text from ending the literal, or from being taken for assembly.
    literal = re.sub(
        r"[^\w %.,:=+*<>\[\]-]|a(?=sm)",
        lambda match: "".join(f"\\{byte:03o}" for byte in match[0].encode(errors="replace")),
        template.replace("\0", ""),
        flags=re.ASCII,
    )
    operands = ", ".join(f"{{{i}}}" for i in range(count + 2))
    return f'printf("block %d, thread %d: {literal}\\n", {operands})'
