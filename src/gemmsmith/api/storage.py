"""save and load: quantized and sparse matrices in safetensors files. docs/storage.md has the format."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from gemmsmith.api.codebook import Codebook, coding_of
from gemmsmith.api.quantized_weight import QuantizedWeight
from gemmsmith.api.repacking import one_to_a_byte, two_to_a_byte
from gemmsmith.api.transfers import array_of, to_host, view_of
from gemmsmith.formats.block_sparse import BlockSparse
from gemmsmith.formats.files import replacing, safetensors_header
from gemmsmith.formats.quantization import BITS
from gemmsmith.lang.types import BF16, F16, F32, F64, I32, U8, Array

VERSION = 2  # A file without a QuantizedWeight is written as version 1, which older releases open.

_DTYPES = {"F64": F64, "F32": F32, "I32": I32, "F16": F16, "BF16": BF16, "U8": U8}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_PARTS = {"codebook": ("codes", "table", "scales"), "block_sparse": ("values", "indices", "indptr")}
_OPTIONAL = "zero_points", "tensor_scale", "tensor_divisor", "table", "order"  # a QuantizedWeight's parts
_NESTED = "scale_table", "outer_scales", "scale_offset"

Stored = Codebook | BlockSparse | QuantizedWeight


def save(path: str | os.PathLike[str], matrices: Stored | Mapping[str, Stored]) -> None:
    """Write a matrix, or a dictionary of them. Any older file stays whole until the new one replaces it."""
    _require_replaceable(Path(path))
    named: dict[str | None, Stored] = {}
    if isinstance(matrices, Mapping):
        for key, x in matrices.items():
            if not isinstance(key, str):
                raise TypeError(f"a matrix's name must be a string, not {key!r}")
            named[key] = x
    else:
        named[None] = matrices
    entries, tensors = [], dict[str, Array]()
    for name, x in named.items():
        entry, arrays = _taken_apart(x)
        entries.append({"name": name, **entry})
        tensors |= {_key(name, part): y for part, y in arrays.items()}
    listed = json.dumps(entries)
    version = VERSION if any(isinstance(x, QuantizedWeight) for x in named.values()) else 1
    metadata = {"gemmsmith.version": str(version), "gemmsmith.matrices": listed}
    with replacing(Path(path)) as draft, draft.open("wb") as file:
        file.writelines(_pieces(tensors, metadata | {"gemmsmith.sha256": _checksum(listed, tensors)}))


def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Return what was saved, in NumPy, or with the library and the device of the array `like`."""
    view_of(place := array_of(like))  # refuses any other kind
    listed, tensors = _read(Path(path))
    try:
        entries = json.loads(listed)
        found = {entry["name"]: _put_together(entry, tensors) for entry in entries}
        if tensors:
            raise ValueError(f"no matrix has the tensor {min(tensors)!r}")
        if list(found) != [None] and not all(isinstance(name, str) for name in found):
            raise ValueError("a matrix's name isn't a string")
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged, since its parts don't agree: {reason}") from None
    found = {name: x.to(place) for name, x in found.items()}
    return found.get(None, found)


def _key(name: str | None, part: str) -> str:
    return part if name is None else f"{name}.{part}"


def _taken_apart(x: Stored) -> tuple[dict[str, Any], dict[str, Array]]:
    if isinstance(x, QuantizedWeight):
        return _weight_taken_apart(x)
    if isinstance(x, BlockSparse):
        x = x.to(np.empty(0)) if x.is_transposed else x
        values, indices, indptr = map(to_host, (x.values, x.indices, x.indptr))
        parts = {"values": values, "indices": indices.astype(I32), "indptr": indptr.astype(I32)}
        return {"kind": "block_sparse", "shape": x.shape}, parts
    if not isinstance(x, Codebook):
        raise TypeError(
            "save takes a QuantizedWeight, a Codebook, a BlockSparse or a dictionary of them, "
            f"not {type(x).__name__}"
        )
    coding = coding_of((x.T if x.is_transposed else x).shape, x.bits, x.group)
    codes, table, scales = map(to_host, (x.codes, x.table, x.scales))
    if used := coding.shape[1] * x.bits % 8:  # the rest of a row's last byte may hold anything
        codes = codes.copy()
        codes[:, -1] &= 2**used - 1
    entry = {
        "kind": "codebook",
        "shape": coding.shape,
        "bits": x.bits,
        "group": x.group,
        "transposed": x.is_transposed,
    }
    return entry, {"codes": codes, "table": table, "scales": scales}


def _weight_taken_apart(x: QuantizedWeight) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return a weight's entry and arrays. The codes are in plain order, which no change of kernel affects."""
    parts = x.unpacked()
    entry = {key: parts.pop(key) for key in ("format", "block", "dtype", "activations")}
    entry = {"kind": "quantized", **entry, **{key: x.metadata[key] for key in ("shape", "transposed")}}
    if "nested" in parts:
        parts |= zip(_NESTED, parts.pop("nested"), strict=True)
    for name in ("codes", "zero_points") if BITS[x.format] == 4 else ():
        if name in parts:
            parts[name] = two_to_a_byte(parts[name])
    return entry, {
        name: to_host(y).astype(I32) if name == "order" else to_host(y) for name, y in parts.items()
    }


def _weight_put_together(entry: dict[str, Any], tensors: dict[str, Array]) -> QuantizedWeight:
    keys = {part: _key(entry["name"], part) for part in ("codes", "scales", *_OPTIONAL, *_NESTED)}
    parts: dict[str, Any] = {
        part: tensors.pop(key) for part, key in keys.items() if key in tensors or part in ("codes", "scales")
    }
    if "scale_table" in parts:
        parts["nested"] = [parts.pop(name) for name in _NESTED]
    counts = {"codes": [*entry["shape"]][-1:], "zero_points": parts["scales"].shape[-1:]}
    for name, (count,) in counts.items() if BITS.get(entry["format"]) == 4 else ():
        if name in parts:
            if parts[name].dtype != U8 or parts[name].shape[-1:] != (-(-count // 2),):
                raise ValueError(f"{name} must have rows of {count} codes, with two in a byte")
            parts[name] = one_to_a_byte(parts[name], count)
    x = QuantizedWeight(**parts, **{key: entry[key] for key in ("format", "block", "dtype", "activations")})
    if x.shape != tuple(entry["shape"]):
        raise ValueError(f"the codes have shape {x.shape}, not {tuple(entry['shape'])}")
    return x.mT if entry["transposed"] else x


def _put_together(entry: dict[str, Any], tensors: dict[str, Array]) -> Stored:
    """Rebuild one matrix, and remove its arrays from `tensors`."""
    if entry["kind"] == "quantized":
        return _weight_put_together(entry, tensors)
    if entry["kind"] not in _PARTS:
        raise ValueError(f"there is no kind of matrix {entry['kind']!r}")
    first, second, third = (tensors.pop(_key(entry["name"], part)) for part in _PARTS[entry["kind"]])
    if entry["kind"] == "block_sparse":
        return BlockSparse(first, second, third, entry["shape"])
    x = Codebook(first, second, third, shape=entry["shape"], bits=entry["bits"], group=entry["group"])
    if x.scales.shape != third.shape:
        raise ValueError(f"the scales have shape {third.shape}, not {x.scales.shape}")
    return x.T if entry["transposed"] else x


def _bytes_of(x: Array) -> memoryview:
    return np.ascontiguousarray(x).reshape(-1).view(U8).data


def _checksum(listed: str, tensors: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(listed.encode())
    for key, x in sorted(tensors.items()):
        digest.update(f"\n{key} {_NAMES[x.dtype]} {list(x.shape)}\n".encode())
        digest.update(_bytes_of(x))
    return digest.hexdigest()


def _pieces(tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> list[bytes | memoryview]:
    """Return the file's bytes in pieces. safetensors' own writer orders metadata differently each time."""
    header: dict[str, Any] = {"__metadata__": metadata}
    start, ordered = 0, sorted(tensors.items(), key=lambda item: -item[1].itemsize)  # so each is aligned
    for key, x in ordered:
        header[key] = {"dtype": _NAMES[x.dtype], "shape": x.shape, "data_offsets": [start, start + x.nbytes]}
        start += x.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little"), text, *(_bytes_of(x) for _, x in ordered)]


def _require_replaceable(path: Path) -> None:
    target = path.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{path} can't be written, since there is no directory {target.parent}")
    if not target.exists():
        return
    if not target.is_file():
        raise ValueError(f"{path} can't be replaced, since it isn't a file")
    if not os.access(target, os.W_OK):
        raise PermissionError(f"{path} can't be replaced, since it is read-only")
    names, metadata = safetensors_header(target) or ([], {})
    if names and "gemmsmith.version" not in metadata:
        raise FileExistsError(
            f"{path} is a checkpoint that gs.save didn't write, and replacing it would lose its tensors "
            f"({len(names):,} of them). Choose another name, or delete it first."
        )


def _read(path: Path) -> tuple[str, dict[str, Array]]:
    """Return the list of matrices and the tensors, after checking that the file is undamaged."""
    data = path.read_bytes()
    size = int.from_bytes(data[:8], "little")
    metadata: dict[str, str] = {}
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        metadata = dict(json.loads(data[8 : 8 + size])["__metadata__"])
    version = str(metadata.get("gemmsmith.version", ""))
    if version.isdecimal() and len(version) < 10 and int(version) > VERSION:
        raise ValueError(
            f"{path} has format version {version}, which is newer than {VERSION}. Upgrade gemmsmith."
        )
    try:
        found = safetensors.deserialize(data)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, damaged or not a safetensors file: {error}") from None
    if not version:
        raise ValueError(
            f"{path} is a safetensors file that gs.save didn't write: it has no gemmsmith.version"
        )
    if version not in ("1", "2"):
        raise ValueError(f"{path} is damaged: there is no format version {version!r}")
    tensors = {}
    for key, x in found:
        if x["dtype"] not in _DTYPES:
            raise ValueError(f"{path} is damaged: the tensor {key!r} is of {x['dtype']}")
        tensors[key] = np.frombuffer(x["data"], _DTYPES[x["dtype"]]).reshape(x["shape"])
    listed = metadata.get("gemmsmith.matrices", "")
    if metadata.get("gemmsmith.sha256") != _checksum(listed, tensors):
        raise ValueError(f"{path} is damaged: its checksum doesn't match its contents")
    return listed, tensors
