"""A Codebook as a module."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from gemmsmith.api.codebook import Codebook, coding_of
from gemmsmith.core.problem import VECTOR_BYTES
from gemmsmith.kernels import round_up
from gemmsmith.torch.weights.base import Parts, Weight, copy_of, rows_and_columns
from gemmsmith.torch.weights.recoding import requantize, unpack


class CodedWeight(Weight):
    """A Codebook's parts.

    Each row of codes is padded to 16 bytes. `form` is rows, columns, bits and group.
    """

    names, float_name = ("codes", "table", "scales", "form"), "scales"

    @staticmethod
    def shapes_for(shape: Sequence[int], bits: int, group: int | None) -> dict[str, tuple[int, ...]]:
        shape = rows_and_columns(shape)
        coding = coding_of(shape, bits, group)
        return {
            "codes": (shape[0], round_up(coding.row_bytes, VECTOR_BYTES)),
            "table": (2**bits,),  # so that no code lies beyond it
            "scales": (shape[0], coding.groups),
            "form": (4,),
        }

    def format_name(self) -> str:
        return f"{len(self.table).bit_length() - 1}-bit codebook"

    @staticmethod
    def _parts_of(matrix: Codebook) -> Parts:
        if matrix.is_transposed:
            raise ValueError("a layer takes a Codebook whose rows are its outputs, not a transpose")
        if not isinstance(matrix.codes, torch.Tensor):
            matrix = matrix.to(torch.empty(0))
        codes = nn.functional.pad(matrix.codes, (0, -matrix.codes.shape[1] % VECTOR_BYTES)).contiguous()
        form = torch.tensor([*matrix.shape, matrix.bits, matrix.group], device=codes.device)
        return {
            "codes": codes,
            "table": copy_of(matrix.table),
            "scales": copy_of(matrix.scales),
            "form": form,
        }

    def _over(self, parts: Parts) -> Codebook:
        if len(settings := self._settings(parts)) != 2:
            raise ValueError("form must hold the rows, the columns, the bits and the group")
        bits, group = settings
        coding, (codes, table, scales, _) = (
            coding_of(rows_and_columns(self.shape), bits, group),
            parts.values(),
        )
        for name, shape in self.shapes_for(self.shape, bits, group).items():
            if parts[name].shape != shape:
                found = tuple(parts[name].shape)
                raise ValueError(
                    f"with {bits} bits in groups of {group}, {name} has shape {shape}, not {found}"
                )
        if codes.shape[1] != coding.row_bytes:
            codes = codes[:, : coding.row_bytes]
        return Codebook(codes, table, scales, shape=coding.shape, bits=bits, group=group)

    def _exported(self, parts: Parts) -> Any:
        codes = parts["codes"][:, : self._matrix.codes.shape[1]]
        return self._matrix.replaced(codes=codes, table=parts["table"], scales=parts["scales"])

    def _checked(self, parts: Parts) -> Parts:
        self._over(parts)
        for name in ("table", "scales"):
            x, dtype = parts[name], self.table.dtype
            if not x.is_floating_point() or not x.to(dtype).isfinite().all():
                raise ValueError(f"the {name} must be floats that are finite in {dtype}")
        return parts

    def dense(self) -> Any:
        if self.scales.is_meta:
            return self.scales.new_empty(self.shape)
        if not torch.compiler.is_compiling():
            return self.get().dequantize().contiguous().view(self.shape)
        columns, bits, group = self.shape[-1], self._matrix.bits, self._matrix.group
        entries = self.table[unpack(self.codes, bits)[:, :columns].int()]
        return (entries * self.scales.repeat_interleave(min(group, columns), 1)[:, :columns]).view(self.shape)

    def _store(self, dense: Any) -> None:
        for name, x in self._parts_of(requantize(self.get(), dense.flatten(0, -2))).items():
            getattr(self, name).copy_(x)
