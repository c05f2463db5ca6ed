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


class Tape(Operations):
    """A tape records a rule as it runs, to repeat it on other arrays of the same shapes and types."""

    def __init__(self, framework: Framework, inputs: Sequence[Any]) -> None:
        super().__init__(framework)
        self._count = len(inputs)
        self._steps: list[tuple[Callable[..., Any], list[int]]] = []
        # Each array's place among the inputs and the steps' results. If an id is used again, it is by a later
        # result, which then replaces the entry.
        self._places = {id(x): place for place, x in enumerate(inputs)}

    def apply(self, function: Callable[..., Any], *arrays: Any) -> Any:
        self._steps.append((function, [self._places[id(x)] for x in arrays]))
        result = function(*arrays)
        for x in result if type(result) is tuple else (result,):
            self._places[id(x)] = self._count
            self._count += 1
        return result

    def replayer(self, outputs: Sequence[Any]) -> Callable[[list[Any]], list[Any]]:
        """Return a function from inputs to outputs. It clears each value in its list after its last use."""
        wanted = [None if x is None else self._places[id(x)] for x in outputs]
        last_uses = {place: i for i, (_, places) in enumerate(self._steps) for place in places}
        steps = [
            (function, _getter(places), [x for x in places if last_uses[x] == i and x not in wanted])
            for i, (function, places) in enumerate(self._steps)
        ]

        def replay(values: list[Any]) -> list[Any]:
            for function, arguments_in, finished in steps:
                result = function(*arguments_in(values))
                values += result if type(result) is tuple else (result,)
                for place in finished:
                    values[place] = None
            return [None if place is None else values[place] for place in wanted]

        return replay


def _getter(places: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    return itemgetter(*places) if len(places) > 1 else itemgetter(slice(places[0], places[0] + 1))
