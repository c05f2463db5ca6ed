"""A Call is a product as a tree of named operands and recorded functions.

The leaves of the tree are arrays and Python numbers. `flatten` lists them, and returns the same tree with
each leaf replaced by its index in those lists. That tree is the call's *spec*. A spec is hashable, so it is
the key of the cache of plans, and it is plain data, so PyTorch and JAX can store it. `bind` puts leaves back.

Every product builds and flattens a Call, so the code here is written for speed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, NoReturn, Self, TypeAlias

import numpy as np

from gemmsmith.core.view import transposed_axes
from gemmsmith.expression import IDENTITY, Expression, Recording
from gemmsmith.expression.rewrites import with_positions_swapped

_new: Any = tuple.__new__  # builds a named tuple in half the time that its constructor takes

PLAIN = Recording(IDENTITY, (), ())  # the epilogue that returns the accumulator


class Part(NamedTuple):
    """A format, an operator or a tile epilogue, with the arrays and numbers that it reads at each call."""

    kind: Any
    arrays: tuple[Any, ...] = ()
    numbers: tuple[Any, ...] = ()


class Operand(NamedTuple):
    """A matrix that is more than a bare array. Its layout, encoding and structure are independent."""

    data: Any  # an array, another Operand, or None if the matrix has no memory
    transposed: bool = False  # true if the last two axes are swapped. A vector then becomes a column.
    layout: Part | None = None  # where the elements lie. None is strided.
    encoding: Part | None = None  # how a value is stored: with scales, as a code, or as two numbers
    structure: Part | None = None  # which elements there are: groups, sparse blocks or a diagonal

    @property
    def parts(self) -> list[Part]:
        return [x for x in self[2:] if x]

    @property
    def shape(self) -> tuple[int, ...]:
        shape = () if self.data is None else tuple(self.data.shape)
        for part in self.parts:
            shape = part.kind.matrix_shape(shape, part.arrays)
        return transposed_axes(shape, 1) if self.transposed else shape

    @property
    def dtype(self) -> Any:
        part = self.encoding or self.structure
        return part.kind.matrix_dtype(self.data, part.arrays) if part else self.data.dtype


_NOT_ARRAYS: set[type] = {Operand}  # every leaf is looked up here, and `isinstance` would be slow


class _Ufuncs:
    """`__array_ufunc__`, by which `array @= matrix` works in place and other arithmetic fails at once.

    NumPy reads it from the class. CuPy reads it from the instance, and leaves `@` to us only if it is None.
    """

    _IN_PLACE_AXES = None, [(-2, -1)] * 3, [(-1,), (-2, -1), (-1,)]  # what `@=` passes

    def __get__(self, instance: Any, owner: type) -> Any:
        return self._apply if instance is None else None

    def _apply(
        self, _: Any, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = (), axes: Any = None, **more: Any
    ) -> Any:
        if ufunc in (np.equal, np.not_equal):  # `matrix in items` compares it with any arrays there
            return ufunc is np.not_equal
        if ufunc is not np.matmul or method != "__call__" or more or axes not in self._IN_PLACE_AXES:
            return NotImplemented
        result = Formatted.matmul(*inputs)
        if not out:
            return result
        if result.shape != out[0].shape:
            raise ValueError(f"the product has shape {result.shape}, so it can't replace {out[0].shape}")
        np.copyto(out[0], result)
        return out[0]


class Formatted:
    """The base of the matrices that users hold: Codebook, BlockSparse, Layout, Diagonal and the others."""

    __array_ufunc__ = _Ufuncs()

    attributes: ClassVar[tuple[str, ...]]  # the names that `replaced` copies. A dataclass needs none.
    matmul: ClassVar[Any]  # `gs.matmul`. The api layer sets this, since core can't import it.

    def __init_subclass__(cls) -> None:
        _NOT_ARRAYS.add(cls)

    def __matmul__(self, other: Any) -> Any:
        return Formatted.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return Formatted.matmul(other, self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        """Without this, NumPy would wrap the matrix in an array of one object."""
        method = next((x for x in ("to_dense", "dequantize") if hasattr(self, x)), None)
        remedy = f"Call `{method}()`." if method else "Use its arrays, or multiply it by an identity matrix."
        raise TypeError(f"a {type(self).__name__} isn't converted to an array unasked. {remedy}")

    def as_operand(self) -> Operand:
        raise NotImplementedError

    def replaced(self, **changes: Any) -> Self:
        """Return a shallow copy with other values for some attributes. Nothing is checked."""
        other = object.__new__(type(self))
        for name in self.attributes:
            setattr(other, name, changes[name] if name in changes else getattr(self, name))
        return other


def as_operand(x: Any) -> Operand:
    if type(x) not in _NOT_ARRAYS:
        return Operand(x)
    return x if type(x) is Operand else x.as_operand()


def transposed(x: Any) -> Any:
    """Return the transpose of an array or a matrix, without asking its library for a view."""
    if type(x) not in _NOT_ARRAYS:
        return _new(Operand, (x, True, None, None, None))
    data, flag, layout, encoding, structure = x if type(x) is Operand else x.as_operand()
    if flag and not (layout or encoding or structure):
        return data
    return _new(Operand, (data, not flag, layout, encoding, structure))


def for_transpose(function: Recording) -> Recording:
    """Return the same function of a matrix's elements, for the matrix's transpose."""
    expression, arrays, numbers = function
    arrays = tuple([transposed(x) if x.shape else x for x in arrays])
    return Recording(with_positions_swapped(expression), arrays, numbers)


class Options(NamedTuple):
    """The settings of a call that hold no array and no number that may change."""

    out_dtype: Any = None  # one for all the results, or a tuple with one for each
    params: Any = None  # a Params, or a planner's Recipe
    acc_dtype: Any = None
    precision: str | None = None
    batch_invariant: bool = False
    max_sms: int | None = None
    subscripts: str | None = None  # makes the call an einsum of `a` and all of `bs`
    reads_operands: bool = True  # false if the accumulators are zeros, as with alpha=0
    autocast: bool = False  # true if PyTorch's autocast chose `out_dtype`, and the caller didn't
    symmetry: Any = None  # a Symmetry. Only the lowering of a symmetric product sets it.
    is_interleaved: bool = False  # true if each element of the second out follows that of the first in memory
    bounds_copies: bool = False  # true for a gradient, which runs while a program's memory is near its peak


DEFAULTS = Options()


class Call(NamedTuple):
    """`outs = epilogue(transform_a(a) @ transform_b(b) for b in bs)`."""

    a: Any
    bs: tuple[Any, ...]
    epilogue: Recording = PLAIN
    options: Options = DEFAULTS
    transform_a: Recording | None = None
    transform_b: Recording | None = None
    operator: Part | None = None  # None multiplies and adds
    tile_epilogue: Part | None = None  # its arrays are those that it reads, then those that it writes
    outs: tuple[Any, ...] = ()  # empty if the results are new arrays. These are always the last leaves.

    @property
    def operands(self) -> tuple[Any, ...]:
        return self.a, *self.bs

    @property
    def transforms(self) -> tuple[Recording | None, Recording | None]:
        return self.transform_a, self.transform_b

    @property
    def functions(self) -> list[Recording]:
        return [x for x in (self.epilogue, self.transform_a, self.transform_b) if x]

    @property
    def matrices(self) -> list[Any]:
        """The operands, the arrays that the functions read, and the outs."""
        return [*self.operands, *(x for function in self.functions for x in function.arrays), *self.outs]

    def with_options(self, **changes: Any) -> Call:
        return self._replace(options=self.options._replace(**changes))

    def with_matrices(
        self, change: Callable[[Any], Any], *, a: bool = False, b: bool = False, result: bool = False
    ) -> Call:
        """Apply `change` to the inputs on the chosen sides.

        `a` selects the left operand and its transform's arrays, `b` the right operands and their transform's
        arrays, and `result` the epilogue's arrays.
        """

        def function(x: Recording | None) -> Any:
            return x and x._replace(arrays=tuple(map(change, x.arrays)))

        call = self
        if a:
            call = call._replace(a=change(call.a), transform_a=function(call.transform_a))
        if b:
            call = call._replace(bs=tuple(map(change, call.bs)), transform_b=function(call.transform_b))
        return call._replace(epilogue=function(call.epilogue)) if result else call

    def with_expressions(self, change: Callable[[Recording], Expression]) -> Call:
        """Give each function the expression that `change` returns for it."""
        epilogue, of_a, of_b = (
            x and x._replace(expression=change(x)) for x in (self.epilogue, *self.transforms)
        )
        assert epilogue
        return self._replace(epilogue=epilogue, transform_a=of_a, transform_b=of_b)

    def with_outs(self, first_slot: int, count: int) -> Spec:
        """Return this spec with outs, whose arrays follow its others."""
        return self._replace(outs=tuple(range(first_slot, first_slot + count)))

    def flatten(self) -> tuple[Spec, list[Any], list[Any]]:
        """Return the spec, the arrays and the numbers."""
        a, bs, epilogue, options, transform_a, transform_b, operator, tile_epilogue, outs = self
        arrays: list[Any] = []
        numbers: list[Any] = []
        fields = (
            _flat(a, arrays, numbers),
            (_flat(bs[0], arrays, numbers),) if len(bs) == 1 else _all_flat(bs, arrays, numbers),
            epilogue if epilogue is PLAIN else _flat_part(epilogue, arrays, numbers),
            options,
            transform_a and _flat_part(transform_a, arrays, numbers),
            transform_b and _flat_part(transform_b, arrays, numbers),
            operator and _flat_part(operator, arrays, numbers),
            tile_epilogue and _flat_part(tile_epilogue, arrays, numbers),
            outs and _all_flat(outs, arrays, numbers),
        )
        return _new(Call, fields), arrays, numbers

    def bind(self, arrays: Sequence[Any], numbers: Sequence[Any] | None = None) -> Call:
        """Return this spec with these leaves. Without `numbers`, each number stays its index."""
        matrix, part = partial(_bound, arrays, numbers), partial(_bound_part, arrays, numbers)
        a, bs, epilogue, options, transform_a, transform_b, operator, tile_epilogue, outs = self
        parts = part(transform_a), part(transform_b), part(operator), part(tile_epilogue)
        return Call(
            matrix(a), tuple(map(matrix, bs)), part(epilogue), options, *parts, tuple(map(matrix, outs))
        )


Spec: TypeAlias = Call  # a Call whose leaves are indices


def _flat(x: Any, arrays: list[Any], numbers: list[Any]) -> Any:
    if type(x) not in _NOT_ARRAYS:
        arrays.append(x)
        return len(arrays) - 1
    data, flag, layout, encoding, structure = x if type(x) is Operand else x.as_operand()
    if type(data) in _NOT_ARRAYS:
        data = _flat(data, arrays, numbers)
    elif data is not None:
        arrays.append(data)
        data = len(arrays) - 1
    fields = (
        data,
        flag,
        layout and _flat_part(layout, arrays, numbers),
        encoding and _flat_part(encoding, arrays, numbers),
        structure and _flat_part(structure, arrays, numbers),
    )
    return _new(Operand, fields)


def _all_flat(matrices: Sequence[Any], arrays: list[Any], numbers: list[Any]) -> tuple[Any, ...]:
    found: tuple[Any, ...] = ()
    for x in matrices:
        if type(x) in _NOT_ARRAYS:
            found += (_flat(x, arrays, numbers),)
        else:
            found += (len(arrays),)
            arrays.append(x)
    return found


def _flat_part(x: Part | Recording, arrays: list[Any], numbers: list[Any]) -> Any:
    kind, own_arrays, own_numbers = x
    own_arrays = own_arrays and _all_flat(own_arrays, arrays, numbers)
    if own_numbers:
        start = len(numbers)
        numbers += own_numbers
        own_numbers = tuple(range(start, len(numbers)))
    return _new(type(x), (kind, own_arrays, own_numbers))


def _bound(arrays: Sequence[Any], numbers: Sequence[Any] | None, x: Any) -> Any:
    """Return a matrix of a spec with its leaves put back.

    As a recursive closure, this would be in a reference cycle, which would keep the arrays alive until the
    next garbage collection.
    """
    if type(x) is not Operand:
        return None if x is None else arrays[x]
    parts = [part and _bound_part(arrays, numbers, part) for part in x[2:]]
    return _new(Operand, (_bound(arrays, numbers, x.data), x.transposed, *parts))


def _bound_part(arrays: Sequence[Any], numbers: Sequence[Any] | None, x: Any) -> Any:
    if x is None or x is PLAIN:
        return x
    kind, own_arrays, own_numbers = x
    if numbers is not None:
        own_numbers = tuple([numbers[i] for i in own_numbers])
    return _new(type(x), (kind, tuple([_bound(arrays, numbers, y) for y in own_arrays]), own_numbers))


def leaves(x: Any) -> Iterator[Any]:
    """Yield every array of a matrix, its data first."""
    if type(x) not in _NOT_ARRAYS:
        yield x
        return
    x = as_operand(x)
    for inner in (x.data, *(array for part in x.parts for array in part.arrays)):
        if inner is not None:
            yield from leaves(inner)


def formats_of(x: Any) -> Iterator[Any]:
    """Yield every format in a matrix, the outermost first."""
    if type(x) is Operand:
        yield from (part.kind for part in x.parts)
        yield from formats_of(x.data)
