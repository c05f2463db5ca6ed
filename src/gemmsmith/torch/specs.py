"""The spec of a layer's call of `gs.linear`, which is built once because only the call's arrays change."""

from __future__ import annotations

from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from gemmsmith.api.products import PLUS_BIAS
from gemmsmith.core.call import PLAIN, Call, Options, Spec, leaves, transposed
from gemmsmith.expression import Recording

Settings = tuple[bool, str | None, bool]  # whether there is a bias, `precision` and `batch_invariant`


class Specs(dict[Settings, Spec]):
    """The specs for one form of weight. Their arrays are the input, the weight's arrays and the bias."""

    def __init__(self, weight: Any) -> None:
        self.arrays = list(leaves(weight))
        self.form = Call(0, (transposed(weight),)).flatten()[0].bs

    def __missing__(self, settings: Settings) -> Spec:
        self[settings] = spec = _spec(self.form, 1 + len(self.arrays), *settings)
        return spec


@lru_cache(maxsize=4096)
def interned(spec: Spec) -> Spec:
    """Return one object for all equal specs, so that like layers' specs are quick to compare."""
    return spec


def _spec(bs: Any, bias_slot: int, has_bias: bool, precision: str | None, batch_invariant: bool) -> Spec:
    epilogue = Recording(PLUS_BIAS, (bias_slot,), ()) if has_bias else PLAIN
    return interned(Call(0, bs, epilogue, Options(precision=precision, batch_invariant=batch_invariant)))


DENSE = Specs(object()), Specs(transposed(object()))  # for a weight of [out, in], and one of [in, out]
_of_matrices: WeakKeyDictionary[Any, Specs] = WeakKeyDictionary()


def specs_of(matrix: Any) -> Specs:
    """Return the specs for a layer's own Codebook or BlockSparse, whose attributes never change."""
    try:
        return _of_matrices[matrix]
    except KeyError:
        return _of_matrices.setdefault(matrix, Specs(matrix))
