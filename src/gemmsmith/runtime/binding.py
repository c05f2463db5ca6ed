"""Do all the slow work for a Program once, so that a call only allocates its results and launches."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from gemmsmith.arrays import Allocator, Library
from gemmsmith.backends.interface import Backend, Launcher
from gemmsmith.core.call import Spec, leaves
from gemmsmith.core.view import View
from gemmsmith.lowering.program import NOWHERE, Product, Program
from gemmsmith.runtime.steps import bind_step

# A bound plan takes a call's arrays, a list of their addresses that it may change, and the call's numbers. It
# returns the result or the tuple of results, or None if the call has outs.
BoundPlan: TypeAlias = Callable[[Any, list[Any], Sequence[Any]], Any]


def bind(
    program: Program, spec: Spec, library: Library, backend: Backend | None, *, waits: bool = False
) -> BoundPlan:
    known: dict[Hashable, Launcher] = {}  # a product's pieces are planned once
    launchers = []
    for i, step in enumerate(program.steps):
        key = step.signature if type(step) is Product and len(program.steps) > 1 else i
        if key not in known:
            known[key] = bind_step(step, library, backend, waits=waits)
        launchers.append(known[key])
    stream, returns_tuple = library.stream_getter(program.device), spec.epilogue.expression.returns_tuple
    is_single_product = len(launchers) == 1 and getattr(program.steps[0], "numbers", ()) is None
    if is_single_product and all(x.shape for x in program.buffers):
        allocators = [library.allocator(x.shape, x.dtype, x.device) for x in program.buffers]
        return one_step(launchers[0], allocators, stream, returns_tuple=returns_tuple)
    results = () if spec.outs else program.results
    return _many_steps(program, launchers, results, library, stream, returns_tuple=returns_tuple)


def one_step(
    launch: Launcher, allocators: Sequence[Allocator], stream: Callable[[], int], *, returns_tuple: bool
) -> BoundPlan:
    """Bind a Program of one step, whose launcher can take the call's own list of addresses."""

    def one_result(arrays: Any, values: list[Any], numbers: Sequence[Any]) -> Any:
        result, address = allocate()
        values.append(address)
        values += numbers
        launch(values, stream())
        return result

    def any_results(arrays: Any, values: list[Any], numbers: Sequence[Any]) -> Any:
        results: tuple[Any, ...] = ()
        for allocate in allocators:
            result, address = allocate()
            results += (result,)
            values.append(address)
        values += numbers
        launch(values, stream())
        return results or None

    if returns_tuple or not allocators:
        return any_results
    (allocate,) = allocators
    return one_result


def _many_steps(
    program: Program,
    launchers: Sequence[Launcher],
    results: Sequence[Any],
    library: Library,
    stream: Callable[[], int],
    *,
    returns_tuple: bool,
) -> BoundPlan:
    """Bind any Program. Each scratch buffer lives from the first step that uses it to the last."""
    buffers = {x.slot: x for x in program.buffers}
    returned = {view.slot for x in results for view in leaves(x)}
    uses = [{x.slot for x in step.views} & buffers.keys() - returned for step in program.steps]
    allocate_results = [
        (i, library.allocator(buffers[i].shape, buffers[i].dtype, program.device)) for i in returned
    ]
    steps, last = [], {slot: i for i, slots in enumerate(uses) for slot in slots}
    first = {slot: i for i, slots in reversed(list(enumerate(uses))) for slot in slots}
    for i, (step, launch) in enumerate(zip(program.steps, launchers, strict=True)):
        first_used, last_used = ([slot for slot in uses[i] if when[slot] == i] for when in (first, last))
        scratch = [
            (j, library.scratch_allocator(buffers[j].region.extent[1], program.device)) for j in first_used
        ]
        sources = [(x.slot, x.offset) for x in step.views]
        steps.append((scratch, sources, step.numbers if isinstance(step, Product) else (), launch, last_used))
    unknown = [0] * (len(buffers) - NOWHERE)  # the buffers' addresses, and then that of NOWHERE

    def array_of(x: Any, memory: dict[int, Any]) -> Any:
        if type(x) is not View:
            return x.map(lambda part: array_of(part, memory))
        is_whole = (x.shape, x.strides) == (buffers[x.slot].shape, buffers[x.slot].strides)
        return library.as_result(
            memory[x.slot] if is_whole else library.view(memory[x.slot], x.shape, x.strides)
        )

    def run(arrays: Any, addresses: list[Any], numbers: Sequence[Any]) -> Any:
        addresses += unknown
        memory: dict[int, Any] = {}
        for slot, allocate in allocate_results:
            memory[slot], addresses[slot] = allocate()
        handle = stream()
        for scratch, sources, own_numbers, launch, last_used in steps:
            for slot, allocate in scratch:
                memory[slot], addresses[slot] = allocate()
            values = [addresses[slot] + offset for slot, offset in sources]
            values += numbers if own_numbers is None else [number(numbers) for number in own_numbers]
            launch(values, handle)
            for slot in last_used:
                del memory[slot]
        found = tuple([array_of(x, memory) for x in results])
        return (found if returns_tuple else found[0]) if found else None

    return run
