"""The passes that fit a Codebook to a weight: by kernels, or by NumPy with the same bits.

Both keep the scales, and change them in place.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from gemmsmith.core.view import View
from gemmsmith.formats import fitting
from gemmsmith.formats.coding import Coding, nearest
from gemmsmith.kernels import round_up
from gemmsmith.kernels.copies import codebook_fit
from gemmsmith.kernels.copies.block_rounding import TEAM
from gemmsmith.lang.types import F32, F64, I64, Array
from gemmsmith.runtime import rounding
from gemmsmith.runtime.rounding import AT_ONCE


class ByKernels:
    def __init__(self, groups: rounding.ByKernels, scales: Any, bits: int) -> None:
        self.run, self.library, self.scales, self.bits = groups.run, groups.library, scales, bits
        self.placed = partial(self.library.from_host, device=groups.view.device)

    def histogram(self, largest: float, whole: float) -> Array:
        arrays = {"scales": self.scales, "counts": self.placed(np.zeros(fitting.BINS, I64))}
        self.run(codebook_fit.histogram, arrays, largest=largest, whole=whole)
        return self.library.to_host(arrays["counts"])

    def rescale(self, factors: Array, snapped: Array, unit: float) -> None:
        arrays = {"scales": self.scales, "factors": self.placed(factors), "snapped": self.placed(snapped)}
        self.run(codebook_fit.rescale, arrays, trials=len(factors), unit=unit)

    def encode(self, codes: Any, table: Array, names: Array) -> None:
        arrays = {
            "scales": self.scales,
            "codes": codes,
            "table": self.placed(table),
            "names": self.placed(names),
        }
        pitch = View.of(self.library, self.library.describe(codes)).strides[0]
        self.run(codebook_fit.encode, arrays, self.bits, pitch=pitch)


class ByNumPy:
    def __init__(self, w: Array, scales: Array, coding: Coding) -> None:
        self.w, self.scales, self.coding = w, scales, coding
        self.length = round_up(min(coding.group, coding.shape[1]), TEAM)  # of a group, in whole steps
        self.inside = self._in_teams(np.ones((1, coding.shape[1]), F32)) > 0

    def _bands(self) -> Iterator[slice]:
        height = max(1, AT_ONCE // self.coding.shape[1])
        return (slice(top, top + height) for top in range(0, len(self.w), height))

    def _in_teams(self, rows: Array) -> Array:
        """Return the rows as [step, lane, row, group], as a team reads them, padded with zeros."""
        whole = np.zeros((len(rows), self.coding.groups * self.length), F32)
        whole[:, : rows.shape[1]] = rows
        return whole.reshape(len(rows), self.coding.groups, -1, TEAM).transpose(2, 3, 0, 1).copy()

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
