"""The passes that fit a Codebook to a weight: by kernels, or by NumPy with the same bits.

Both keep the scales, and change them in place.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gemmsmith.arrays import Library
from gemmsmith.backends.interface import Argument, Backend, Launch
from gemmsmith.core.view import View
from gemmsmith.formats import fitting
from gemmsmith.formats.coding import Coding, nearest
from gemmsmith.kernels import ceil_div, round_up
from gemmsmith.kernels.copies import codebook_fit
from gemmsmith.kernels.copies.codebook_fit import TEAM, THREADS
from gemmsmith.lang import Program
from gemmsmith.lang.types import F32, F64, I64, U32, Array

AT_ONCE = 2**16  # elements. With this many, NumPy's temporaries stay in the cache.


def launch_pass(
    program: Program,
    threads: int,
    arrays: Mapping[str, Any],
    numbers: Mapping[str, float],
    library: Library,
    backend: Backend,
) -> None:
    arguments: dict[str, Argument] = {**numbers}
    addresses: list[int] = []
    for name, x in arrays.items():
        _, address, description = library.inspect(x)
        view = View.of(library, description, len(addresses))
        arguments[name] = view.region
        addresses.append(address)
    launch = backend.bind([Launch(program, ceil_div(threads, THREADS), arguments, may_start_early=False)])
    launch(addresses, library.stream(view.device))


class ByKernels:
    def __init__(self, w: Any, scales: Any, coding: Coding, library: Library, backend: Backend) -> None:
        self.w, _, description = library.inspect(w)
        self.view, self.scales = View.of(library, description), scales
        self.coding, self.library, self.backend = coding, library, backend

    def peaks(self) -> None:
        self._run(codebook_fit.program(codebook_fit.peaks, self.view.dtype), {})

    def histogram(self, largest: float, whole: float) -> Array:
        counts = self._placed(np.zeros(fitting.BINS, I64))
        program = codebook_fit.program(codebook_fit.histogram, self.view.dtype)
        self._run(program, {"counts": counts}, largest=largest, whole=whole)
        return self.library.to_host(counts)

    def rescale(self, factors: Array, snapped: Array, unit: float) -> None:
        arrays = {"factors": self._placed(factors), "snapped": self._placed(snapped)}
        self._run(
            codebook_fit.program(codebook_fit.rescale, self.view.dtype),
            arrays,
            trials=len(factors),
            unit=unit,
        )

    def encode(self, codes: Any, table: Array, names: Array) -> None:
        arrays = {"codes": codes, "table": self._placed(table), "names": self._placed(names)}
        program = codebook_fit.program(codebook_fit.encode, self.view.dtype, self.coding.bits)
        pitch = View.of(self.library, self.library.inspect(codes)[2]).strides[0]
        self._run(program, arrays, self.coding.row_bytes, pitch=pitch)

    def _placed(self, values: Array) -> Any:
        return self.library.from_host(values, self.view.device)

    def _run(self, program: Program, arrays: dict[str, Any], row_threads: int = 0, **numbers: float) -> None:
        """Launch with `row_threads` threads for each row, or else with TEAM threads for each group."""
        coding, (rows, cols), (down, across) = self.coding, self.view.shape, self.view.strides
        numbers |= {"rows": rows, "cols": cols, "down": down, "across": across}
        numbers |= {"group": coding.group, "groups": coding.groups}
        threads, arrays = (
            rows * (row_threads or coding.groups * TEAM),
            {"w": self.w, "scales": self.scales} | arrays,
        )
        launch_pass(program, threads, arrays, numbers, self.library, self.backend)


class ByNumPy:
    def __init__(self, w: Array, scales: Array, coding: Coding) -> None:
        self.w, self.scales, self.coding = w, scales, coding
        self.length = round_up(min(coding.group, coding.shape[1]), TEAM)  # of a group, in whole steps
        self.inside = self._in_teams(np.ones((1, coding.shape[1]), F32)) > 0

    def _bands(self) -> Iterator[slice]:
        height = max(1, AT_ONCE // self.coding.shape[1])
        return (slice(top, top + height) for top in range(0, len(self.w), height))

    def _in_teams(self, rows: Array) -> Array:
        """Return the rows as [step, lane, row, group], as the kernel's threads read them,
        padded with zeros.
        """
        whole = np.zeros((len(rows), self.coding.groups * self.length), F32)
        whole[:, : rows.shape[1]] = rows
        return whole.reshape(len(rows), self.coding.groups, -1, TEAM).transpose(2, 3, 0, 1).copy()

    def peaks(self) -> None:
        for band in self._bands():
            bits = self._in_teams(self.w[band]).view(U32)
            key = (bits << 1 | ~bits >> 31).max(axis=(0, 1))
            self.scales[band] = np.where(key > 1, (key >> 1 | ~key << 31).view(F32), 0)

    def histogram(self, largest: float, whole: float) -> Array:
        counts = np.zeros(fitting.BINS, F64)
        for band in self._bands():
            scales = self.scales[band].astype(F32)
            share = np.minimum(abs(scales) / largest, 2)
            weights = ((share * share * whole).astype(I64) + 1) * (scales != 0)
            bins = fitting.bin_of(self.w[band].astype(F32) / self.coding.spread(scales))
            counts += np.bincount(bins.ravel(), self.coding.spread(weights).ravel(), fitting.BINS)
        return counts

    def rescale(self, factors: Array, snapped: Array, unit: float) -> None:
        dtype, limits = self.scales.dtype, fitting.range_of(self.scales.dtype)

        def storable(x: Array) -> Array:
            size = np.fmin(np.fmax(abs(x), limits[0]), limits[1])
            found: Array = np.copysign(size, x).astype(dtype).astype(F32)
            return found

        for band in self._bands():
            w, old = self._in_teams(self.w[band]), self.scales[band].astype(F32)
            best = first = storable(old * factors[0])
            least = np.full(old.shape, np.inf, F32)
            for factor in factors:
                scale = storable(old * factor)
                x = w / scale * unit
                entry = snapped.take(fitting.bin_of(x)) * self.inside
                miss = x - entry
                misses, slope, entries = map(_over_team, (miss * miss, miss * entry, entry * entry))
                refined = storable(scale + scale * np.where(entries > 0, slope / entries, 0))
                change, size = (refined - scale) / scale, scale / first
                error = (misses + change * (change * entries - (slope + slope))) * (size * size)
                best, least = np.where(error < least, refined, best), np.fmin(error, least)
            self.scales[band] = np.where(old == 0, 0, best)

    def encode(self, codes: Array, table: Array, names: Array) -> None:
        for band in self._bands():
            scales = self.coding.spread(self.scales[band].astype(F32))
            codes[band] = self.coding.packed(names[nearest(self.w[band].astype(F32), table, scales)])


def _over_team(terms: Array) -> Array:
    """Sum in the kernel's order: each lane's steps first, and then the lanes in a tree."""
    sums: Array = terms.sum(axis=0)
    while len(sums) > 1:
        sums = sums[: len(sums) // 2] + sums[len(sums) // 2 :]
    return sums.reshape(sums.shape[1:])
