"""The tuner's winners on disk: one small JSON file for each GPU model, kind of kernel and product."""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from gemmsmith.backends.cache import cache_folder
from gemmsmith.backends.device import Device
from gemmsmith.core.problem import Problem
from gemmsmith.lang import F32

FORMAT = 1
LIBRARY = "library"  # as a key's `kernels`, where a ladder step has its name

Key: TypeAlias = dict[str, Any]


class Winner(NamedTuple):
    key: Key
    params: dict[str, Any]
    us: float
    default_us: float | None  # None if the default was dropped


def gpu_label(device: Device, *, simulated: bool = False) -> str:
    """A simulated card shares no winners with the real one, nor does a part of a card with the whole."""
    return f"{'simulated ' * simulated}{device.name}, {device.multiprocessors} multiprocessors"


def key_of(gpu: str, kernels: str, problem: Problem, pins: Mapping[str, Any]) -> Key:
    """The key leaves out the epilogue, which doesn't change the main loop."""
    matrices = {"a": problem.a, "b": problem.b, "out": problem.result.out}
    key: Key = {"gpu": gpu, "kernels": kernels, "pins": dict(pins)}
    if kernels == LIBRARY and (problem.sum_dtype != F32 or problem.precision or any(problem.scales)):
        key["arithmetic"] = [
            problem.sum_dtype.name,
            problem.precision,
            *(x and x.rows for x in problem.scales),
        ]
    return key | {
        name: {"dtype": x.dtype.name, "shape": [*x.shape], "strides": [*x.strides], "alignment": x.alignment}
        for name, x in matrices.items()
    }


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def seal(fields: Mapping[str, Any]) -> str:
    """Return one line of JSON, with the format's number and a checksum."""
    content = {"format": FORMAT, **fields}
    return json.dumps({**content, "checksum": digest(content)})


def unseal(text: bytes) -> dict[str, Any] | None:
    """Return what was sealed, or None if it is damaged or in another format."""
    try:
        content = dict(json.loads(text))
        is_whole = content.pop("checksum") == digest(content)
        return content if is_whole and content.pop("format") == FORMAT else None
    except (ValueError, TypeError, KeyError, RecursionError):
        return None


def folder() -> Path:
    return cache_folder() / "tuned"


def path_of(key: Key) -> Path:
    return folder() / f"{digest(key)}.json"


def _read(path: Path) -> Winner | None:
    try:
        winner = Winner(**unseal(path.read_bytes()) or {})
    except (OSError, TypeError):
        return None
    return winner if path_of(winner.key) == path else None


def find(key: Key) -> Winner | None:
    return _read(path_of(key))


@lru_cache(maxsize=1)
def _listing(cache: str | None) -> frozenset[str]:
    """`cache` is what the environment calls the folder, so that a change of it is noticed."""
    try:
        return frozenset(x for x in os.listdir(folder()) if x.endswith(".json"))
    except OSError:
        return frozenset()


def are_any(*, again: bool) -> bool:
    """Return whether any winner is saved. The folder is listed only if `again` is true, and after a save."""
    if again:
        _listing.cache_clear()
    return bool(_listing(os.environ.get("GEMMSMITH_CACHE")))


def find_listed(key: Key) -> Winner | None:
    """Find a winner, but read the disk only if it was there when the folder was listed."""
    return find(key) if f"{digest(key)}.json" in _listing(os.environ.get("GEMMSMITH_CACHE")) else None


def winners() -> list[Winner]:
    """Return every saved winner, for any GPU."""
    found = filter(None, map(_read, folder().glob("*.json")))
    return sorted(found, key=lambda x: (x.key["gpu"], x.key["kernels"], x.key["a"]["shape"], digest(x.key)))


def make_folder() -> None:
    cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    folder().mkdir(exist_ok=True)


def save(winner: Winner) -> None:
    """Readers see the whole file or none."""
    make_folder()
    with tempfile.TemporaryDirectory(dir=folder()) as drafts:
        draft = Path(drafts, "draft")
        draft.write_text(seal(winner._asdict()) + "\n")
        draft.replace(path_of(winner.key))
    _listing.cache_clear()
