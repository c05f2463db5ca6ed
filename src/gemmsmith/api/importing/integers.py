"""Integer codes that are packed into 32-bit words: AWQ, GPTQ and compressed-tensors' pack-quantized."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gemmsmith.api.importing.tensors import (
    FLOATS,
    WORDS,
    Arguments,
    bytes_of,
    fields_of,
    finite,
    group_size_for,
    is_array,
    on_host,
    require,
    shape_of,
    whole_number,
)
from gemmsmith.api.repacking import viewed_as
from gemmsmith.lang.types import U8, Array


def read_awq(
    qweight: Any, qzeros: Any, scales: Any, bits: int = 4, group_size: int | None = None
) -> Arguments:
    """Read AutoAWQ's "gemm" layout, in which a word holds a code from each of eight rows of the weight."""
    if bits != 4:
        raise ValueError(f"AWQ's codes have 4 bits, not {bits!r}")
    *stack, k, words = shape_of(qweight, "qweight", WORDS, 2)
    shape, groups = (*stack, 8 * words, k), shape_of(scales, "scales", FLOATS, 2)[-2]
    require(scales, "scales", FLOATS, (*stack, groups, 8 * words), shape)
    require(qzeros, "qzeros", WORDS, (*stack, groups, words), shape)
    group = group_size_for(k, groups, group_size, "scales")

    def unpacked(x: Any) -> Any:  # a word has its four even rows, and then its four odd ones
        fields = fields_of(x, 4, 8 * words).reshape(*x.shape, 2, 4)
        return fields.swapaxes(-1, -2).reshape(*x.shape[:-1], 8 * words).swapaxes(-1, -2)

    scales = finite(scales, "scales").swapaxes(-1, -2)
    return _arguments(4, unpacked(qweight), scales, unpacked(qzeros), (1, group))


def read_gptq(
    qweight: Any,
    qzeros: Any,
    scales: Any,
    g_idx: Any = None,
    version: int = 1,
    bits: int | None = None,
    group_size: int | None = None,
    desc_act: bool = False,
) -> Arguments:
    """Read GPTQ's layout. `qweight` is packed along K, `qzeros` along N. `g_idx` has each column's group."""
    if version not in (1, 2):
        raise ValueError(f"version must be 1 or 2, not {version!r}")
    if desc_act and g_idx is None:
        raise ValueError("with desc_act, g_idx is needed")
    *stack, words, n = shape_of(qweight, "qweight", WORDS, 2)
    groups, zero_words = shape_of(scales, "scales", FLOATS, 2)[-2], shape_of(qzeros, "qzeros", WORDS, 2)[-1]
    bits = _bits_for(n, zero_words, bits, "qzeros")
    shape = (*stack, n, words * 32 // bits)
    require(scales, "scales", FLOATS, (*stack, groups, n), shape)
    require(qzeros, "qzeros", WORDS, (*stack, groups, zero_words), shape)
    group, order = _groups_and_order(g_idx, "g_idx", shape, groups, group_size, "scales")
    zeros = fields_of(qzeros, bits, n).swapaxes(-1, -2)
    if version == 1:  # it stores each zero point minus 1, so 0 wraps round
        zeros = (zeros + 1) & (2**bits - 1)
    codes, scales = bytes_of(qweight.swapaxes(-1, -2)), finite(scales, "scales").swapaxes(-1, -2)
    return _arguments(bits, codes, scales, zeros, (1, group)) | {"packed": bits == 4, "order": order}


def read_pack_quantized(
    weight_packed: Any,
    weight_scale: Any,
    weight_shape: Any = None,
    weight_zero_point: Any = None,
    weight_g_idx: Any = None,
    bits: int | None = None,
    group_size: int | None = None,
    block: Sequence[int] | None = None,
) -> Arguments:
    """Read signed codes, which are stored with half their range added. Zero points are packed along N."""
    *stack, n, words = shape_of(weight_packed, "weight_packed", WORDS, 2)
    if weight_shape is None:
        k = words * 32 // _checked_bits(4 if bits is None else bits)
    else:
        sizes = np.atleast_2d(on_host(weight_shape))
        if sizes.dtype.kind not in "iu" or sizes.shape[1] < 2 or (sizes[:, -2:] != (n, sizes[0, -1])).any():
            raise ValueError(
                f"weight_packed has {n} rows, which doesn't fit weight_shape {sizes[0].tolist()}"
            )
        k = int(sizes[0, -1])
    bits, shape = _bits_for(k, words, bits, "weight_packed"), (*stack, n, k)
    shape_of(weight_scale, "weight_scale", FLOATS)
    order = None
    if weight_g_idx is not None and (on_host(weight_g_idx) != -1).any():
        groups = weight_scale.shape[-1]
        group_size, order = _groups_and_order(
            weight_g_idx, "weight_g_idx", shape, groups, group_size, "weight_scale"
        )
    scales, sides = scales_and_block(weight_scale, "weight_scale", shape, group_size, block)
    zeros, (down, across) = weight_zero_point, scales.shape[-2:]
    if is_array(zeros) and "int8" in str(zeros.dtype):  # not packed, as for a single scale
        require(zeros, "weight_zero_point", ["int8"], weight_scale.shape, shape)
        zeros = (viewed_as(zeros, U8) + 2 ** (bits - 1)).reshape(scales.shape)
    elif zeros is not None:
        require(zeros, "weight_zero_point", WORDS, (*stack, -(-down * bits // 32), across), shape)
        zeros = fields_of(zeros.swapaxes(-1, -2), bits, down).swapaxes(-1, -2)
    is_packed = bits == 4 and k % 2 == 0
    codes = bytes_of(weight_packed)[..., : k // 2] if is_packed else fields_of(weight_packed, bits, k)
    return _arguments(bits, codes, scales, zeros, sides) | {"packed": is_packed, "order": order}


def scales_and_block(
    scales: Any, name: str, shape: Sequence[int], group_size: int | None, block: Sequence[int] | None
) -> tuple[Any, tuple[int, int]]:
    """Return the scales as a 2-D grid for each matrix, and the rows and columns that share one scale."""
    (*stack, n, k), found = shape, tuple(scales.shape)
    own = found[len(stack) :]
    if found[: len(stack)] != tuple(stack) or len(own) > 2 or 0 in own:
        raise ValueError(f"{name} has the shape {found}, which doesn't fit a weight of shape {tuple(shape)}")
    down, across = (*own, 1, 1)[:2]
    if block is not None:
        if (
            not isinstance(block, Sequence)
            or len(block) != 2
            or min(whole_number(x, "block") for x in block) < 1
        ):
            raise ValueError(f"block must be the rows and the columns that share a scale, not {block!r}")
        sides = block[0], block[1]
    elif down == n:
        sides = 1, group_size_for(k, across, group_size, name)
    else:
        sides = (n, k) if down == across == 1 else (128, 128)
    if (down, across) != (wanted := (-(-n // sides[0]), -(-k // sides[1]))):
        raise ValueError(
            f"for a weight of shape {tuple(shape)} in blocks of {sides[0]} by {sides[1]}, {name} must have "
            f"the shape {(*stack, *wanted)}, not {found}. For other blocks, pass `block`."
        )
    return finite(scales, name).reshape(*stack, down, across), sides


def _arguments(bits: int, codes: Any, scales: Any, zeros: Any, block: tuple[int, int]) -> Arguments:
    if zeros is not None and bool((zeros == 2 ** (bits - 1)).all()):
        zeros = None  # it is symmetric, so the kernels needn't read them
    given = {"codes": codes, "scales": scales, "zero_points": zeros, "block": block, "dtype": scales.dtype}
    return {"format": f"int{bits}", **given}


def _checked_bits(bits: Any, whose: str = "its") -> int:
    if whole_number(bits, "bits") not in (4, 8):
        raise ValueError(f"{whose} codes have {bits} bits, and gemmsmith reads codes of 4 or 8")
    return int(bits)


def _bits_for(count: int, words: int, given: int | None, name: str) -> int:
    """Return the width of `count` fields that fill `words` words."""
    for bits in (4, 8, 2, 3, 5, 6, 7, 1) if given is None else (_checked_bits(given),):
        if -(-count * bits // 32) == words:
            return _checked_bits(bits, f"going by {name}, its")
    raise ValueError(
        f"{name} has {words} words for {count} codes, which fits no width of {given or '4 or 8'} bits"
    )


def _groups_and_order(
    g_idx: Any, name: str, shape: Sequence[int], groups: int, group_size: int | None, scales_name: str
) -> tuple[int, Array | None]:
    """Return the group's size, and the order of K that brings each group together, if it needs one."""
    *stack, _, k = shape
    if g_idx is None:
        return group_size_for(k, groups, group_size, scales_name), None
    require(g_idx, name, ["int32", "int64"], (*stack, k), shape)
    indices = on_host(g_idx)
    if indices.min() < 0 or indices.max() >= groups:
        raise ValueError(
            f"{scales_name} has {groups} groups, and {name} runs from {indices.min()} to {indices.max()}"
        )
    counted = int((indices.reshape(-1, k)[0] == 0).sum())
    size = counted if group_size is None else group_size_for(k, groups, group_size, scales_name)
    regular = np.arange(k) // max(size, 1)
    if (np.sort(indices) != regular).any() or regular[-1] != groups - 1:
        raise ValueError(
            f"{name} must give {size} columns to each of the {groups} groups, or fewer to the last"
        )
    return size, None if (indices == regular).all() else indices.argsort(kind="stable")
