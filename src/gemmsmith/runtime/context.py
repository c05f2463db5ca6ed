"""A context decides where a thread's calls run, and caches the plans that have been bound there."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from gemmsmith.arrays import CPU, Description, Library
from gemmsmith.backends import cuda, hip
from gemmsmith.backends.interface import Backend
from gemmsmith.core.call import Spec
from gemmsmith.core.operators import Operator
from gemmsmith.core.view import View
from gemmsmith.expression.reductions import reduces
from gemmsmith.lowering.entry import lower, lower_symmetric
from gemmsmith.lowering.program import Product, Program
from gemmsmith.lowering.symmetry import Twins, twins_of
from gemmsmith.planner.launches import Launches
from gemmsmith.planner.winners import gpu_label
from gemmsmith.runtime.binding import BoundPlan, bind
from gemmsmith.runtime.layout_outs import with_layout_checks
from gemmsmith.runtime.overlaps import unless_outs_overlap
from gemmsmith.runtime.steps import plan_of

# A context remembers this many plans. Binding one again is quick, since its kernels stay loaded.
MOST_PLANS = 8192


class Signature(NamedTuple):
    """Everything that decides how a call runs. It is the key of the plan cache."""

    spec: Spec
    library: Library
    descriptions: tuple[Description, ...]  # one for each array

    @property
    def views(self) -> list[View]:
        return [View.of(self.library, x, slot) for slot, x in enumerate(self.descriptions)]


class Context:
    """With a `simulator`, CPU arrays go through the GPU's kernels. Without one, they go through NumPy."""

    def __init__(self, simulator: Backend | None = None) -> None:
        self.simulator = simulator
        # The cache takes the fields of a Signature. It holds no reference to this context, since a cycle
        # would keep a finished simulation's memory until the next collection.
        self.bound_plan: Any = lru_cache(MOST_PLANS)(partial(_bound_plan, simulator))
        self.shortcuts: dict[Any, Any] = {}  # for a front end that can recognize its arrays more quickly
        _contexts.add(self)

    def prepare(self, signature: Signature) -> None:
        """Make every check, and compile and load the kernels, for a call that is yet to come."""
        _bound_plan(self.simulator, *signature, waits=True)
        self.bound_plan(*signature)


_contexts: weakref.WeakSet[Context] = weakref.WeakSet()


def backend_for(device: int, simulator: Backend | None) -> Backend | None:
    """Return the back end for arrays on that device, or None if NumPy multiplies them."""
    if device == CPU:
        return simulator
    return hip.gpu(device) if hip.serves_pytorch() else cuda.gpu(device)


def plans_of(signature: Signature) -> tuple[Program, list[Launches]]:
    """Lower a call on a real or simulated GPU, and plan each of its products, without compiling anything."""
    views = signature.views
    backend = backend_for(views[0].device, current.get().simulator)
    assert backend
    program, label = (
        lower(signature.spec, views, backend.device),
        gpu_label(backend.device, simulated=views[0].device == CPU),
    )
    return program, [plan_of(x, backend.device, label) for x in program.steps if isinstance(x, Product)]


def _bound_plan(simulator: Backend | None, *fields: Any, waits: bool = False) -> BoundPlan:
    spec, library, _ = signature = Signature(*fields)
    views = signature.views
    backend = backend_for(views[0].device if views else CPU, simulator)
    gpu = backend.device if backend else None
    program = lower(spec, views, gpu)
    plan = bind(program, spec, library, backend, waits=waits)
    if twins := twins_of(spec, views):
        plan = _unless_symmetric(
            plan,
            twins,
            cache(lambda: bind(lower_symmetric(spec, views, gpu), spec, library, backend, waits=True)),
        )
    if spec.operator and isinstance(spec.operator.kind, Operator) and spec.operator.kind.key is None:
        operator = next(x.problem.operator for x in reversed(program.steps) if isinstance(x, Product))
        plan = _for_each_source(operator, plan, lambda: bind(lower(spec, views, gpu), spec, library, backend))
    is_in_pieces = spec.options.precision == "split" and len(program.steps) > 1
    if spec.outs and (
        is_in_pieces or reduces(spec.epilogue.expression)
    ):  # a step may read after an out is written
        safe = cache(lambda: bind(lower(spec, views, gpu, outs_overlap=True), spec, library, backend))
        plan = unless_outs_overlap(plan, safe, spec, views)
    return with_layout_checks(plan, spec, views) if spec.outs else plan


def _unless_symmetric(plan: BoundPlan, twins: Twins, symmetric: Callable[[], BoundPlan]) -> BoundPlan:
    """Run the other plan where the addresses show that a matrix is multiplied by its own transpose."""
    first, second = twins.arrays[0]

    def run(arrays: Any, addresses: list[Any], numbers: Any) -> Any:
        is_symmetric = addresses[first] == addresses[second] and twins.hold(addresses, numbers)
        return (symmetric() if is_symmetric else plan)(arrays, addresses, numbers)

    return run


def _for_each_source(operator: Operator, first: BoundPlan, bind_again: Callable[[], BoundPlan]) -> BoundPlan:
    """Keep a plan for each source that the operator prints, since what it closes over may change."""
    plans = {operator.printed(): first}

    def run(arrays: Any, addresses: list[Any], numbers: Any) -> Any:
        if (source := operator.printed()) not in plans:
            plans[source] = bind_again()
        return plans[source](arrays, addresses, numbers)

    return run


current: ContextVar[Context] = ContextVar("context", default=Context())  # noqa: B039 (threads share its cache)


@contextmanager
def using(context: Context) -> Iterator[Context]:
    """Run this thread's calls in that context."""
    token = current.set(context)
    try:
        yield context
    finally:
        current.reset(token)


def forget_plans() -> None:
    """Make every thread's next calls choose their kernels again."""
    for context in list(_contexts):
        context.bound_plan.cache_clear()
        context.shortcuts = {}  # a new one, since a call under way may yet add to the old
