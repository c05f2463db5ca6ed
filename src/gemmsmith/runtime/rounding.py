"""The passes that round a weight to a QuantizedWeight's format: by kernels, or by NumPy with the same bits.

Their arrays are row-major stacks. `low`, `high`, `scales` and `zero_points` have a number for each block.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from gemmsmith.arrays import Library
from gemmsmith.backends.interface import Backend
from gemmsmith.core.view import View
from gemmsmith.formats.quantization import Quantization
from gemmsmith.formats.rounding import Rounding
from gemmsmith.kernels.copies import block_rounding, codebook_fit
from gemmsmith.kernels.copies.codebook_fit import TEAM
from gemmsmith.lang import Program
from gemmsmith.lang.types import F32, Array
from gemmsmith.runtime.quantizing import AT_ONCE, launch_pass

_ARITHMETIC: Any = SimpleNamespace(apply=lambda name, *x: getattr(np, name)(*x), cast=np.ndarray.astype)


class ByKernels:
    def __init__(self, w: Any, form: Quantization, library: Library, backend: Backend) -> None:
        self.w, _, description = library.inspect(w)
        self.view, self.form, self.library, self.backend = (
            View.of(library, description),
            form,
            library,
            backend,
        )

    def ranges(self, arrays: Mapping[str, Any]) -> None:
        self._run(codebook_fit.program(block_rounding.ranges, self.view.dtype), arrays)

    def round_blocks(self, arrays: Mapping[str, Any]) -> None:
        self._run(
            codebook_fit.program(block_rounding.round_blocks, self.view.dtype, self.form.format), arrays
        )

    def _run(self, program: Program, arrays: Mapping[str, Any]) -> None:
        form, matrices = self.form, math.prod(self.form.shape[:-2])
        names = (
            "matrices",
            "rows",
            "cols",
            "height",
            "width",
            "down",
            "across",
            "stride_0",
            "stride_1",
            "stride_2",
        )
        sizes = matrices, *form.shape[-2:], *form.block, *form.blocks, *(0, *self.view.strides)[-3:]
        threads, numbers = matrices * math.prod(form.blocks) * TEAM, dict(zip(names, sizes, strict=True))
        launch_pass(program, threads, {"w": self.w, **arrays}, numbers, self.library, self.backend)


class ByNumPy:
    def __init__(self, w: Any, form: Quantization, library: Library) -> None:
        self.w, self.form, self.library = library.to_host(w)[(None,) * (3 - w.ndim)], form, library

    def _bands(self) -> Iterator[tuple[int, slice, slice, Array]]:
        """Yield the weight in chunks of whole block rows.

        Each item has the matrix's index, a slice of block rows, the matching slice of rows, and the
        zero-padded values as [block, row, block, column].
        """
        (n, k), (down, across) = self.form.shape[-2:], self.form.blocks
        height, width = map(min, self.form.block, (n, k))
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

    def round_blocks(self, arrays: Mapping[str, Any]) -> None:
        held = {name: self.library.to_host(x) for name, x in arrays.items()}
        rounding = Rounding(self.form.format, self.w.dtype, _ARITHMETIC)
        for i, blocks, rows, weights in self._bands():
            low, high = (held[name][i, blocks, None, :, None] for name in ("low", "high"))
            found, codes = rounding.block(low, high, held["tensor_scale"][i]), held["codes"][i, rows]
            held["scales"][i, blocks] = found.stored_scale[:, 0, :, 0]
            if found.zero_point is not None:
                held["zero_points"][i, blocks] = found.zero_point[:, 0, :, 0]
            padded = rounding.code(weights, found).reshape(-1, math.prod(weights.shape[2:]))
            codes[...] = padded[: len(codes), : codes.shape[1]]
