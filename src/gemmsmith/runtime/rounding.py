"""The passes that round a weight to a QuantizedWeight's format: by kernels, or by NumPy with the same bits.

Their arrays are row-major stacks. `low`, `high`, `scales` and `zero_points` have a number for each block.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from gemmsmith.arrays import library_of
from gemmsmith.backends.interface import Argument, Backend, Launch
from gemmsmith.core.view import View
from gemmsmith.formats.rounding import Rounding
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.copies import block_rounding
from gemmsmith.kernels.copies.block_rounding import SIZES, TEAM, THREADS
from gemmsmith.lang import DType, Program
from gemmsmith.lang.deferred import defer
from gemmsmith.lang.types import F32, Array

AT_ONCE = 2**16  # elements. With this many, NumPy's temporaries stay in the cache.
_ARITHMETIC: Any = SimpleNamespace(apply=lambda name, *x: getattr(np, name)(*x), cast=np.ndarray.astype)


@cache
def program(kernel: Callable[..., None], dtype: DType, *settings: object) -> Program:
    return defer(partial(kernel, *settings, dtype), f"{kernel.__name__}_{dtype.name}", threads=THREADS)


class ByKernels:
    def __init__(self, w: Any, block: tuple[int, int], backend: Backend) -> None:
        self.library, self.block, self.backend = library_of(type(w)), block, backend
        self.w, _, description = self.library.inspect(w)
        self.view = View.of(self.library, description)

    def ranges(self, arrays: Mapping[str, Any]) -> None:
        self.run(block_rounding.ranges, arrays)

    def round_blocks(self, format: str, arrays: Mapping[str, Any]) -> None:
        self.run(block_rounding.round_blocks, arrays, format)

    def run(
        self, kernel: Callable[..., None], arrays: Mapping[str, Any], *settings: object, **numbers: float
    ) -> None:
        """Launch a kernel with a team of threads for each block."""
        shape, strides = (1, *self.view.shape)[-3:], (0, *self.view.strides)[-3:]
        blocks, addresses = list(map(ceil_div, shape[1:], self.block)), list[int]()
        arguments: dict[str, Argument] = dict(
            zip(SIZES, (*shape, *self.block, *blocks, *strides), strict=True)
        )
        for name, x in {"w": self.w, **arrays}.items():
            _, address, description = self.library.inspect(x)
            arguments[name] = View.of(self.library, description, len(addresses)).region
            addresses.append(address)
        count = ceil_div(shape[0] * math.prod(blocks) * TEAM, THREADS)
        launch = Launch(
            program(kernel, self.view.dtype, *settings), count, arguments | numbers, may_start_early=False
        )
        self.backend.bind([launch])(addresses, self.library.stream(self.view.device))


class ByNumPy:
    def __init__(self, w: Any, block: tuple[int, int]) -> None:
        self.library, self.block = library_of(type(w)), block
        self.w = self.library.to_host(w)[(None,) * (3 - w.ndim)]

    def _bands(self) -> Iterator[tuple[int, slice, slice, Array]]:
        """Yield the weight in chunks of whole block rows.

        Each item has the matrix's index, a slice of block rows, the matching slice of rows, and the
        zero-padded values as [block, row, block, column].
        """
        (n, k), (height, width) = self.w.shape[1:], map(min, self.block, self.w.shape[1:])
        down, across = ceil_div(n, height), ceil_div(k, width)
        count = max(1, AT_ONCE // (height * k))
        for i, matrix in enumerate(self.w):
            for first in range(0, down, count):
                rows = slice(first * height, (first + count) * height)
                padded = np.zeros((min(count, down - first) * height, across * width), F32)
                padded[: len(matrix[rows]), :k] = matrix[rows]
                yield i, slice(first, first + count), rows, padded.reshape(-1, height, across, width)

    def ranges(self, arrays: Mapping[str, Any]) -> None:
        low, high = (self.library.to_host(arrays[name]) for name in ("low", "high"))
        for i, blocks, _, weights in self._bands():
            low[i, blocks], high[i, blocks] = weights.min((1, 3), initial=0), weights.max((1, 3), initial=0)

    def round_blocks(self, format: str, arrays: Mapping[str, Any]) -> None:
        held = {name: self.library.to_host(x) for name, x in arrays.items()}
        rounding = Rounding(format, self.w.dtype, _ARITHMETIC)
        for i, blocks, rows, weights in self._bands():
            low, high = (held[name][i, blocks, None, :, None] for name in ("low", "high"))
            found, codes = rounding.block(low, high, held["tensor_scale"][i]), held["codes"][i, rows]
            held["scales"][i, blocks] = found.stored_scale[:, 0, :, 0]
            if found.zero_point is not None:
                held["zero_points"][i, blocks] = found.zero_point[:, 0, :, 0]
            padded = rounding.code(weights, found).reshape(-1, math.prod(weights.shape[2:]))
            codes[...] = padded[: len(codes), : codes.shape[1]]
