"""Check steps on the GPU, and time them against the vendor's library, which PyTorch carries."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from gemmsmith.bench import dense
from gemmsmith.bench.kinds import KINDS
from gemmsmith.bench.ladder.compiling import compile_ahead
from gemmsmith.bench.ladder.entry import ALPHA, BETA, FP16_SUMS_INPUTS, Entry
from gemmsmith.bench.operands import peer_settings
from gemmsmith.bench.races import race
from gemmsmith.bench.rows import failure
from gemmsmith.bench.shapes import Shape
from gemmsmith.bench.step_rows import Timing
from gemmsmith.ladder.weight_formats import DENSITY
from gemmsmith.timing.timer import Call

SMALLEST_SIZE = 512
RAGGED_TILES = 2


def measure(
    entries: Sequence[Entry], sizes: Sequence[int], peer: str, progress: Callable[[str], None]
) -> None:
    """Fill in each entry's result. With no `sizes`, they halve from each family's headline size."""
    races: dict[tuple[str, Shape], list[Entry]] = {}
    for entry in entries:
        headline = entry.result.headline_size
        for size in sorted(
            sizes or {max(SMALLEST_SIZE, headline >> i) for i in range(headline.bit_length())}
        ):
            races.setdefault((entry.result.group, entry.timed_shape(size)), []).append(entry)
    calls = [(x, shape, x.params_at(shape.n), 0.0) for (_, shape), group in races.items() for x in group]
    compile_ahead(entries[0].device, calls + [(x, x.ragged(RAGGED_TILES), x.params, BETA) for x in entries])

    for entry in entries:
        with entry.failing_alone():
            shape = entry.ragged(RAGGED_TILES)
            entry.result.relative_error = entry.check(shape, ALPHA, BETA, partial(_on_gpu, entry))
    for done, ((name, shape), group) in enumerate(races.items(), 1):
        if right := [entry for entry in group if not entry.result.problem]:
            progress(f"[{done}/{len(races)}] {name}, {shape.size}")
            try:
                with peer_settings(KINDS["fp16-sums" if right[0].has_fp16_sums else "fp32"]):
                    _race(right, shape, peer)
            except Exception as error:  # the other families' figures are worth keeping
                for entry in right:
                    entry.result.problem = entry.result.problem or failure(error)


def _on_gpu(entry: Entry, a: Any, b: Any, c: Any, **keywords: Any) -> Any:
    a, c = (torch.from_numpy(x).to(dense.DEVICE) for x in (a, c))
    b = b.T.to(a).T if entry.step.format else torch.from_numpy(b).to(dense.DEVICE)  # which keeps B's layout
    entry.step(a, b, c, **keywords)
    return c.cpu().numpy()


def _given(entry: Entry, sets: Sequence[tuple[Any, Any]]) -> list[tuple[Any, Any, Any]]:
    """Return each set's A, its B as the step takes it, and that B's values."""
    if not entry.step.format:
        return [(a, b, b) for a, b in sets]
    # Weights in a format are smaller, so it takes more copies of them to overflow the L2.
    a, (given, b) = sets[0][0], entry.given(sets[0][1])
    return [(a, copy.deepcopy(given), b) for _ in range(round(len(sets) / DENSITY))]


def _race(entries: Sequence[Entry], shape: Shape, peer: str) -> None:
    """The steps of one family share the inputs. Each has a C of its own, as does the peer."""
    first = entries[0]
    dtype, slack = first.result.dtype, first.slack(shape.k)
    count = dense.input_sets(shape, dtype, first.device.l2_bytes)
    sets = [dense.random_operands(shape, dtype) for _ in range(count)]
    if first.has_fp16_sums:
        sets = [(a.uniform_(0, FP16_SUMS_INPUTS), b.uniform_(0, FP16_SUMS_INPUTS)) for a, b in sets]
    outs = {
        name: sets[0][0].new_full((shape.m, shape.n), math.nan)
        for name in (peer, *(x.label for x in entries))
    }

    contenders: dict[str, list[Call]] = {peer: [partial(torch.matmul, a, b, out=outs[peer]) for a, b in sets]}
    values = {peer: sets}  # of each contender's operands
    params = {entry: entry.params_at(shape.n) for entry in entries}
    for entry in entries:
        out = outs[entry.label]
        with entry.failing_alone():
            given = _given(entry, sets)
            values[entry.label] = [(a, b) for a, _, b in given]
            calls: list[Call] = [partial(entry.step, a, b, out, params=params[entry]) for a, b, _ in given]
            calls[0]()
            entry.judge(dense.check_tensors(*values[entry.label][0], out, dtype, slack), shape)
        if not entry.result.problem:
            contenders[entry.label] = calls

    times = race(contenders, "burst")
    found = {
        name: dense.check_tensors(*values[name][timed.last_set], outs[name], dtype, slack)
        for name, timed in times.items()
    }
    for entry in entries:
        if entry.label in times:
            entry.judge(found[entry.label], shape, " in the timed graph")
            timing = Timing(
                shape=shape,
                dtype=dtype,
                mode="burst",
                peer=peer,
                kernel=entry.step.full_name,
                params=asdict(params[entry]),
                is_tuned=not entry.pins and params[entry] != entry.defaults,
                input_sets=len(values[entry.label]),
                relative_error=found[entry.label].relative_error,
                peer_relative_error=found[peer].relative_error,
                us=times[entry.label].us,
                peer_us=times[peer].us,
            )
            entry.result.timings.append(timing)
