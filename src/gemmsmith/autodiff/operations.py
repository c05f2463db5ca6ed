"""What the rules need from a framework, and a tape that replays them without their Python logic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from gemmsmith.core.call import Call, Spec
from gemmsmith.lang import DType


class Framework(NamedTuple):
    """The functions that a framework gives the rules.

    The rules also use the methods that PyTorch's and JAX's arrays share, such as `reshape` and `mT`.
    """

    # This runs a call as a public function would, so that its result can be differentiated again.
    run: Callable[[Spec, list[Any], Sequence[Any]], Any]
    empty: Callable[[tuple[int, ...], DType, Any], Any]  # takes a shape, a type and an array on the device
    arange: Callable[[int, Any], Any]
    broadcast_to: Callable[[Any, tuple[int, ...]], Any]
    concatenate: Callable[[Sequence[Any], int], Any]
    sum: Callable[[Any, tuple[int, ...], DType], Any]  # over those axes. It adds in float32 at least.
    conjugate: Callable[[Any], Any] | None  # None if its gradients of complex values aren't conjugated


class Operations:
    """Runs a rule's array operations. They all go through `apply`, so that a `Tape` can record them."""

    most_summed: int | None = None  # elements. A larger array is summed by a product, not by the framework.

    def __init__(self, framework: Framework) -> None:
        self.framework = framework

    def apply(self, function: Callable[..., Any], *arrays: Any) -> Any:
        """Return `function(*arrays)`. The function must close over no array."""
        return function(*arrays)

    def run(self, call: Call) -> Any:
        (spec, arrays, numbers), run = call.flatten(), self.framework.run
        return self.apply(lambda *given: run(spec, [*given], numbers), *arrays)

    def reshape(self, x: Any, shape: Sequence[int]) -> Any:
        shape = tuple(shape)
        return x if tuple(x.shape) == shape else self.apply(lambda y: y.reshape(shape), x)

    def broadcast_to(self, x: Any, shape: Sequence[int]) -> Any:
        shape, broadcast_to = tuple(shape), self.framework.broadcast_to
        return x if tuple(x.shape) == shape else self.apply(lambda y: broadcast_to(y, shape), x)


class _Step(NamedTuple):
    function: Callable[..., Any]
    places: list[int]  # of its arguments
    results: range  # their places


class Tape(Operations):
    """A tape records a rule as it runs, to repeat it on other arrays of the same shapes and types."""

    def __init__(self, framework: Framework, inputs: Sequence[Any]) -> None:
        super().__init__(framework)
        self._count = len(inputs)
        self._steps: list[_Step] = []
        # Each array's place among the inputs and the steps' results. If an id is used again, it is by a later
        # result, which then replaces the entry.
        self._places = {id(x): place for place, x in enumerate(inputs)}

    def place_of(self, x: Any) -> int:
        return self._places[id(x)]

    def apply(self, function: Callable[..., Any], *arrays: Any) -> Any:
        return self.record(function, list(map(self.place_of, arrays)), function(*arrays))

    def record(self, function: Callable[..., Any], places: list[int], result: Any) -> Any:
        """Add a step that gave `result` for the arrays at those places, and return the result."""
        results, first = result if type(result) is tuple else (result,), self._count
        self._count += len(results)
        self._places |= {id(x): place for place, x in enumerate(results, first)}
        self._steps.append(_Step(function, places, range(first, self._count)))
        return result

    def replayer(self, outputs: Sequence[Any]) -> Callable[[list[Any]], list[Any]]:
        """Return a function from inputs to outputs, which skips the steps that no output needs.

        It clears each value in its list after its last use.
        """
        wanted = [None if x is None else self.place_of(x) for x in outputs]
        needed, steps = set(wanted), list[tuple[Any, ...]]()
        for function, places, results in reversed(self._steps):
            if not needed.isdisjoint(results):
                where = slice(results.start, results.stop)
                steps.insert(0, (function, getter(places), where, list(set(places) - needed)))
                needed.update(places)
        blanks = [None] * sum(len(x.results) for x in self._steps)

        def replay(values: list[Any]) -> list[Any]:
            values += blanks
            for function, arguments_in, where, finished in steps:
                result = function(*arguments_in(values))
                values[where] = result if type(result) is tuple else (result,)
                for place in finished:
                    values[place] = None
            return [None if place is None else values[place] for place in wanted]

        return replay


def getter(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Return a function that gives a sequence of the items at those places, however few they are."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
