"""Roughly how many instructions a user's function takes for an element."""

from __future__ import annotations

from gemmsmith.expression import costs
from gemmsmith.kernels.epilogue.output import Output

WORTH_HIDING = 4
_TILE_EPILOGUE = 4
_REDUCTIONS = {"argmax": 4, "argmin": 4, "logsumexp": 6}  # the others take one
_ALONG_K = 14  # its shuffles take shared memory's bandwidth, of which the MMAs leave little
_ROUND_TRIP = 2  # to widen an element of an operand and round it again


def _of(output: Output) -> int:
    is_narrow = not output.reductions and all(x.dtype.itemsize == 2 or x.saturates for x in output.outs)
    in_rows = tuple([f"array{i}" for i, x in enumerate(output.operands) if x.across == "same"])
    return costs.of_expression(output.expression, is_narrow=is_narrow, in_rows=in_rows)


def of_epilogue(output: Output) -> int:
    matrices = sum(x.varies_down and x.across != "same" for x in output.inputs)
    reductions = sum(_REDUCTIONS.get(x.kind, 1) for x in output.reductions)
    return _of(output) + reductions + 2 * matrices + _TILE_EPILOGUE * (output.tile is not None)


def of_transform(output: Output) -> int:
    return _of(output) + _ROUND_TRIP + _ALONG_K * sum(x.across != "same" for x in output.inputs)
