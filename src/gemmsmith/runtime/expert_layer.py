"""A layer of experts as a sort and three products, which all find their arrays in one list."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from gemmsmith.core.call import PLAIN, Call, Options, Spec, transposed
from gemmsmith.core.shapes import blame
from gemmsmith.expression import Recording
from gemmsmith.expression.group_arrays import without_per_group
from gemmsmith.formats.gathers import gathered
from gemmsmith.formats.groups import group_rows, in_groups
from gemmsmith.formats.row_sums import routing


class LayerProduct(NamedTuple):
    spec: Spec
    slots: list[int]  # where its arrays are in the layer's list


class ExpertLayer(NamedTuple):
    """The spec of a layer. It holds the arguments in two Calls, since those can be flattened quickly.

    The list has the arrays of `first`, those of `rest`, the sort's four results, and each product's result.
    """

    first: Spec  # the tokens, the first weights, the activation and the options of both grouped products
    rest: Spec  # the ids, then the routing weights and `down`, its bias, the result's dtype and any out
    ids_slot: int  # where the arrays of `rest` start
    size: int  # the number of the caller's arrays

    def run(
        self,
        arrays: Sequence[Any],
        numbers: Sequence[Any],
        sorted_choices: Sequence[Any],
        run: Callable[[Spec, list[Any], Sequence[Any]], Any],
        activate: Callable[[Call], Call] | None = None,
    ) -> Any:
        """Run each product with `run`, and return the last one's result.

        If the first product doesn't apply the activation, `activate` adds it to the second.
        """
        arrays = [*arrays, *sorted_choices]
        for place, (spec, slots) in enumerate(products_of(self)):
            given = [arrays[i] for i in slots]
            if activate and place == 1:
                spec, given, numbers = activate(spec.bind(given)).flatten()
            try:
                arrays.append(run(spec, given, numbers))
            except (TypeError, ValueError) as error:
                if (slot := getattr(error, "slot", -1)) in range(len(slots)):
                    blame(error, slots[slot])
                raise
            numbers = ()  # only the activation has any
        return arrays[-1]


@lru_cache(maxsize=1024)
def products_of(layer: ExpertLayer) -> list[LayerProduct]:
    return [LayerProduct(*x.flatten()[:2]) for x in _calls_of(layer)]


def _calls_of(layer: ExpertLayer) -> Iterator[Call]:
    """Yield Calls that have a slot in place of each array."""
    x, stacks, (expression, arrays, numbers), options = layer.first[:4]
    rest = layer.rest.bind(range(layer.ids_slot, layer.size))
    offsets, tokens, rows, choices, hidden, results = range(layer.size, layer.size + 6)
    weights, down = rest.bs

    def grouped(a: Any, experts: Sequence[Any], epilogue: Recording) -> Call:
        return Call(a, tuple([transposed(in_groups(w, offsets)) for w in experts]), epilogue, options)

    expression, by_expert = without_per_group(expression)
    arrays = tuple([group_rows(y) if place in by_expert else y for place, y in enumerate(arrays)])
    yield grouped(gathered(x, tokens), stacks, Recording(expression, arrays, numbers))
    yield grouped(hidden, [down], rest.epilogue)
    # A row's sum is always batch-invariant.
    last = Options(rest.options.out_dtype, max_sms=options.max_sms)
    yield Call(routing(weights, rows, choices), (results,), PLAIN, last, outs=rest.outs)
