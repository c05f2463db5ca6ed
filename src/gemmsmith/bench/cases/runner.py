"""The checks and timing of cases."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from gemmsmith.bench import dense
from gemmsmith.bench.cases.case import Case, Inputs, Peer
from gemmsmith.bench.cases.rows import CaseRow, PeerRow
from gemmsmith.bench.dense import MOST_COMPILES, MOST_INPUT_SETS
from gemmsmith.bench.kinds import KINDS
from gemmsmith.bench.operands import peer_settings
from gemmsmith.bench.races import peak_bytes, race
from gemmsmith.bench.rows import failure
from gemmsmith.timing.torch_clocks import QUEUE

FEW_INPUT_SETS = 8  # enough if each result is larger than the L2, and so evicts the inputs
LONGEST_REFUSAL = 200  # characters

_Refusals = dict[Peer, str]


def measure_cases(cases: Sequence[Case], modes: Sequence[str], l2_bytes: int) -> Iterator[CaseRow]:
    """Measure each mode in a separate pass, so that no burst measurement follows a sustained load."""
    refusals: _Refusals = {}  # remembered across modes, so that a slow peer fails only once
    with peer_settings(KINDS["fp32"]):  # no peer may use tf32
        with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_COMPILES)) as pool:
            for case in cases:
                pool.submit(_compile, case)
        for mode in modes:
            for case in cases:
                yield _measure(case, mode, l2_bytes, refusals)


def _compile(case: Case) -> None:
    """Run the case once to compile it. An error here happens again in the row, which reports it."""
    inputs = case.make()
    case.ours(*inputs)
    for peer in case.peers:
        if not (peer.slow or peer.tunes):
            peer.call(*peer.prepare(*inputs))


def _measure(case: Case, mode: str, l2_bytes: int, refusals: _Refusals) -> CaseRow:
    row = CaseRow(
        suite=case.suite,
        name=case.name,
        size=case.size,
        dtype=case.dtype,
        mode=mode,
        operations=case.operations,
        parameters=case.parameters,
        problem="not timed",
        peers=[
            PeerRow(name=p.name, operations=p.operations or case.operations, in_graph=p.in_graph)
            for p in case.peers
        ],
    )
    try:
        sets = [case.make()]
        result = case.ours(*sets[0])
        accuracy = case.check(result, *sets[0])
        if fault := accuracy.fault(case.most_relative_error):
            return replace(row, problem=f"wrong result: {fault}")
        sets += [case.make() for _ in range(_input_sets(case, sets[0], result, l2_bytes) - 1)]

        contenders: dict[str, Sequence[Callable[[], Any]]] = {"": [partial(case.ours, *x) for x in sets]}
        for call in contenders[""]:  # a quantized or sparse matrix may repack itself at its first use
            call()
        errors = {}
        for peer in [peer for peer in case.peers if peer not in refusals]:
            try:
                calls = [partial(peer.call, *peer.prepare(*inputs)) for inputs in sets]
                theirs = calls[0]()
                if peer.same_result:
                    errors[peer] = case.check(theirs, *sets[0]).relative_error
                contenders[peer.name] = calls
            except Exception as error:  # the peer lacks this size or this type, or can't run on this machine
                refusals[peer] = failure(error)[:LONGEST_REFUSAL]

        peaks = {name: peak_bytes(calls[0]) for name, calls in contenders.items() if case.measures_memory}
        clocks = {peer.name: QUEUE for peer in case.peers if not peer.in_graph}
        if case.clock:
            clocks = dict.fromkeys(contenders, case.clock)
        times = race(contenders, mode, device=dense.DEVICE, clocks=clocks)
        ours = times[""]
        if fault := case.check(ours.last_result, *sets[ours.last_set]).fault(case.most_relative_error):
            return replace(row, problem=f"wrong result in the timed graph: {fault}")
        peers = [
            replace(blank, refusal=refusals[peer])
            if peer in refusals
            else replace(
                blank,
                relative_error=errors.get(peer),
                us=times[peer.name].us,
                peak_bytes=peaks.get(peer.name),
            )
            for peer, blank in zip(case.peers, row.peers, strict=True)
        ]
        row = replace(row, input_sets=len(sets), relative_error=accuracy.relative_error)
        return replace(row, problem=None, us=ours.us, peak_bytes=peaks.get(""), peers=peers)
    except Exception as error:  # one case that fails or runs out of memory mustn't end the run
        return replace(row, problem=failure(error))


def _input_sets(case: Case, inputs: Inputs, result: Any, l2_bytes: int) -> int:
    """Return how many input sets exceed twice the L2 together, so that each call reads from DRAM."""
    most = FEW_INPUT_SETS if getattr(result, "nbytes", 0) > l2_bytes else MOST_INPUT_SETS
    set_bytes = case.bytes_read or sum(int(x.nbytes) for x in inputs)
    return min(most, max(2, 2 * l2_bytes // set_bytes + 1))
