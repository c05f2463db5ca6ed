"""These functions build a kernel from other kernels, and run their blocks on its own."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import fields, replace
from functools import cache, partial
from typing import Any

from gemmsmith.lang import recorder
from gemmsmith.lang.control import loop, otherwise, when
from gemmsmith.lang.deferred import defer
from gemmsmith.lang.instructions.threads import (
    block_count,
    block_index,
    sync_block,
    wait_for_previous_kernel,
)
from gemmsmith.lang.program import Instruction, Operand, Parameter, Program, Scope, Statement, Step, Symbol
from gemmsmith.lang.trace import Arguments
from gemmsmith.lang.types import I32, DType
from gemmsmith.lang.values import Value

_SAME = Instruction("same", "{0}", lambda x: x, pure=True)


@cache
def in_turns(program: Program) -> Program:
    """Return a persistent kernel that runs `all_blocks` (a new argument) blocks of `program`.

    That program must have no clusters and set up no barrier.
    """
    return defer(partial(_in_turns, program), f"{program.name}_in_turns", threads=program.threads)


def _in_turns(program: Program, args: Arguments) -> None:
    args.parameters |= {x.name: x for x in program.parameters}
    recorder.current().shared_bytes = program.shared_bytes
    count = args.scalar("all_blocks", I32)
    for turn in loop(block_index(), count, block_count(), unroll=1):
        stand_ins = {"block_index": turn.operand, "block_count": count.operand}
        _copy(program.body, recorder.current().scope, stand_ins)
        sync_block()  # or the next turn writes shared memory that this one has yet to read


@cache
def side_by_side(*programs: Program) -> Program:
    """Return a kernel whose first blocks run the first program, whose next ones run the second, and so on.

    Program i has `blocks_{i}` (a new argument) blocks, and its own arguments get the prefix `p{i}_`. They
    all have the same numbers of threads and of blocks on an SM, and clusters of one size.
    """
    return defer(
        partial(_side_by_side, programs),
        "_and_".join(x.name for x in programs),
        threads=programs[0].threads,
        blocks_per_multiprocessor=programs[0].blocks_per_multiprocessor,
    )


def _side_by_side(programs: Sequence[Program], args: Arguments) -> None:
    recorder.current().shared_bytes = max(x.shared_bytes for x in programs)

    def run_from(place: int, index: Value) -> None:
        program, is_last = programs[place], place == len(programs) - 1
        renamed = {x: replace(x, name=f"p{place}_{x.name}") for x in program.parameters}
        args.parameters |= {x.name: x for x in renamed.values()}
        count = args.scalar(f"blocks_{place}", I32)
        with nullcontext() if is_last else when(index < count):
            stand_ins = {"block_index": index.operand, "block_count": count.operand}
            _copy(program.body, recorder.current().scope, stand_ins, renamed)
        if not is_last:
            with otherwise():
                run_from(place + 1, index - count)

    run_from(0, block_index())


@cache
def conditional(program: Program, dtype: DType) -> Program:
    """Return a kernel that runs `program` only if `condition[0]` equals `wanted`, which are new arguments.

    An earlier kernel writes that flag, so the host never waits for it.
    """
    return defer(
        partial(_conditional, program, dtype),
        program.name,
        threads=program.threads,
        blocks_per_multiprocessor=program.blocks_per_multiprocessor,
    )


def _conditional(program: Program, dtype: DType, args: Arguments) -> None:
    args.parameters |= {x.name: x for x in program.parameters}
    recorder.current().shared_bytes = program.shared_bytes
    # Wait even if the program is skipped, or the next kernel could overtake the previous one.
    wait_for_previous_kernel()
    with when(args.pointer("condition", dtype)[0].to(I32) == args.scalar("wanted", I32)):
        _copy(program.body, recorder.current().scope, {})


def _copy(
    source: Scope, target: Scope, stand_ins: dict[str, Operand], renamed: dict[Any, Any] | None = None
) -> None:
    """Copy statements with new symbols, since a symbol belongs to one scope.

    An instruction that is named in `stand_ins` is replaced by that operand.
    """
    copies: dict[Any, Any] = {source: target, **(renamed or {})}

    def of_part(x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(of_part, x))
        if isinstance(x, Parameter):
            return copies.get(x, x)
        if not isinstance(x, Symbol | Scope):
            return x
        if x not in copies:
            copies[x] = new = copy.copy(x)
            if isinstance(new, Symbol):
                new.scope = of_part(new.scope)
            else:
                new.statements = list(map(of_statement, new.statements))
        return copies[x]

    def of_statement(x: Statement) -> Statement:
        x = replace(x, **{field.name: of_part(getattr(x, field.name)) for field in fields(x)})
        if isinstance(x, Step) and x.instruction.name in stand_ins:
            return replace(x, instruction=_SAME, operands=(stand_ins[x.instruction.name],))
        return x

    target.statements += map(of_statement, source.statements)
