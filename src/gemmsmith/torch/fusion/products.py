"""One call for several layers that have the same input, with an epilogue that was recorded once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gemmsmith.core.call import Call, Options, Spec, transposed
from gemmsmith.expression import Recording, record
from gemmsmith.expression.traced import apply
from gemmsmith.formats.block_sparse import BlockSparse
from gemmsmith.frontends.torch.dispatch import run
from gemmsmith.frontends.torch.guards import is_autocasting
from gemmsmith.torch.precision import TF32_TYPES, allows_tf32, autocast_operands, check_mixed_types
from gemmsmith.torch.specs import interned, specs_of
from gemmsmith.torch.stored import Stored


def can_share(layers: Sequence[Any]) -> bool:
    """Return whether one call can take these layers' weights."""
    kinds = {(x.in_features, x.batch_invariant, _format_of(x)) for x in layers}
    return len(kinds) == 1 and len(set(layers)) == len(layers)


def _format_of(layer: Any) -> Any:
    if not isinstance(layer, Stored):
        return type(layer.weight), layer.weight.dtype, layer.weight.device
    floats = layer.matrix.floats()
    return layer.matrix.format_name(), getattr(layer.matrix._matrix, "activations", None), floats.dtype


class FusedProduct:
    """Computes `epilogue(*accumulators, *extras)`, where each accumulator has its layer's bias added.

    With `halves`, one dense layer gives two accumulators, as `chunk(2, dim=-1)` would.
    """

    def __init__(
        self, layers: Sequence[Any], epilogue: Callable[..., Any], extras: int = 0, halves: bool = False
    ) -> None:
        self.layers, self.epilogue, self.extras, self.halves = layers, epilogue, extras, halves
        self.is_stored, self.is_drop_in = isinstance(layers[0], Stored), all(x.is_drop_in for x in layers)
        self.specs: dict[Any, tuple[Spec, Any, Any]] = {}  # each with its numbers, and its key's objects
        self._spec(None, None)  # which raises if it is no epilogue

    def __call__(self, x: Any, *extras: Any) -> Any:
        # The key has a bit for each layer's bias, and the id of each stored weight's spec.
        arrays, biases, weights, forms, key = [x], [], [], [], 0
        for layer in self.layers:
            parameters = layer._parameters
            if self.is_stored:
                weights.append(weight := layer._modules["matrix"].get())
                specs = specs_of(weight)
                arrays += specs.arrays
                forms.append(specs[False, None, False])
            else:
                arrays.append(parameters["weight"])
            key *= 2
            if (bias := parameters["bias"]) is not None:
                biases.append(bias)
                key += 1
        if is_autocasting() and self.is_drop_in and not weights:
            x, *_ = arrays = autocast_operands(*arrays)
        first, dtype = weights[0] if weights else arrays[1], x.dtype
        if (not weights or type(first) is BlockSparse) and dtype != first.dtype:
            check_mixed_types(x, first.dtype)
        if self.halves:
            arrays[1:] = first.chunk(2, int(self.layers[0].is_transposed))
            biases = biases and list(biases[0].chunk(2))
        precision = "tf32" if dtype in TF32_TYPES and allows_tf32(x) else None
        known = (key, precision, *map(id, forms)) if forms or precision else key
        if (found := self.specs.get(known)) is None:
            found = self.specs[known] = (*self._spec(weights, precision), forms)
        arrays += biases
        arrays += extras
        return run(found[0], arrays, found[1])

    def _spec(self, stored: Sequence[Any] | None, precision: str | None) -> tuple[Spec, Any]:
        layers = [*self.layers] * (2 if self.halves else 1)
        has_bias = [x.bias is not None for x in layers]
        weights = stored or [transposed(object()) if x.is_transposed else object() for x in layers]
        count, arrays = len(weights), sum(has_bias) + self.extras

        def after_biases(*values: Any) -> Any:
            given = iter(values[count:])
            sums = [
                apply("add.bias", x, next(given)) if y else x for x, y in zip(values, has_bias, strict=False)
            ]
            return self.epilogue(*sums, *given)

        expression, _, numbers = record(after_biases, arrays, count)
        epilogue = Recording(expression, tuple([object() for _ in range(arrays)]), numbers)
        options = Options(precision=precision, batch_invariant=self.layers[0].batch_invariant)
        spec, _, listed = Call(object(), tuple(map(transposed, weights)), epilogue, options).flatten()
        return interned(spec), listed
