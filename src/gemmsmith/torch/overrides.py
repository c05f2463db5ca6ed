"""enable: our kernels in place of PyTorch's own for `mm`, `addmm`, `bmm` and `baddbmm`.

They are registered for the device's dispatch key, which lies below autograd, autocast, `torch.func` and
tensor subclasses. So they see only plain tensors, and all of those features work as they did.
"""

from __future__ import annotations

import contextlib
import math
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from gemmsmith.api import simulation
from gemmsmith.arrays import library_of
from gemmsmith.core.call import PLAIN, Call, Options, Spec
from gemmsmith.expression import Expression, Recording
from gemmsmith.frontends.torch.dispatch import add_shortcut, without_conjugates
from gemmsmith.frontends.torch.guards import guard_for
from gemmsmith.runtime.binding import BoundPlan
from gemmsmith.runtime.context import Signature, current, plans_of
from gemmsmith.torch.choice import FLOATS, is_hopper, is_on_hopper, is_ours_faster
from gemmsmith.torch.precision import TF32_TYPES, allows_tf32

# Each operator's operands have this many axes.
_RANKS = {
    **dict.fromkeys(("mm", "mm.out", "addmm", "addmm.out", "addmm_"), 2),
    **dict.fromkeys(("bmm", "bmm.out", "baddbmm", "baddbmm.out", "baddbmm_"), 3),
}
_EPILOGUES = {
    "product": PLAIN,
    "sum": Recording(Expression("t0 = add.bias acc0 array0; return t0"), (2,), ()),
    "scaled product": Recording(
        Expression("unused float1; t0 = multiply acc0 float0; return t0"), (2,), (0, 1)
    ),
    "scaled sum": Recording(
        Expression("t0 = multiply acc0 float0; t1 = multiply array0 float1; t2 = add t0 t1; return t2"),
        (2,),
        (0, 1),
    ),
}
_MOST_SCRATCH_BYTES = 2**22  # A product that needs more, as to copy an operand, stays with PyTorch.
# Handing a product back to PyTorch costs the host about 5 µs. Only one with more terms than this hides it.
_FEW_TERMS = 2**30
_COMPLEX = torch.complex64, torch.complex128
_current_context = current.get


class enable:  # noqa: N801 (it is called as a function is)
    """Run PyTorch's `mm`, `addmm`, `bmm` and `baddbmm` on gemmsmith's kernels, wherever those are faster.

    It takes effect at once, in every thread. `enable(False)` turns it off. As a context manager, it restores
    the earlier setting at the end of its block.
    """

    def __init__(self, mode: bool = True) -> None:
        if not isinstance(mode, bool):
            raise TypeError(f"enable takes True or False, not {mode!r:.60}. For one model, use `convert`.")
        if mode and not hasattr(torch.library, "get_kernel"):
            raise RuntimeError(f"enable needs PyTorch 2.9 or later, and this is {torch.__version__}")
        self._earlier = _REGISTRY.is_on
        _REGISTRY.turn(mode)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        _REGISTRY.turn(self._earlier)


def disable() -> enable:
    """Give PyTorch its products back. This is `enable(False)`."""
    return enable(False)


class _Registry:
    """Registers our kernels only while they are needed.

    A kernel in Python costs time even if it hands the call back to PyTorch.
    """

    def __init__(self) -> None:
        self.is_on = self.has_hopper = self.is_watching = False
        self.libraries: dict[str, Any] = {}  # by their dispatch keys
        self.lock = threading.RLock()

    def turn(self, is_on: bool) -> None:
        self.is_on = is_on
        if not self.is_watching:
            self.is_watching = True
            simulation.WATCHERS.append(self.update)
            torch.cuda._lazy_call(self.find_hopper)  # starting CUDA here would forbid the program to fork
        self.update()

    def find_hopper(self) -> None:
        self.has_hopper = any(map(is_hopper, range(torch.cuda.device_count())))
        self.update()

    def update(self) -> None:
        with self.lock:
            for key, is_needed in (("CUDA", self.has_hopper), ("CPU", bool(simulation.RUNNING))):
                if self.is_on and is_needed and key not in self.libraries:
                    self.libraries[key] = _registered(key)
                elif key in self.libraries and not (self.is_on and is_needed):
                    self.libraries.pop(key)._destroy()


_REGISTRY = _Registry()


def _registered(key: str) -> Any:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, rank in _RANKS.items():
            theirs = torch.library.get_kernel(f"aten::{name}", key).call_boxed
            library.impl(
                name,
                _kernel(name, rank, theirs, torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))),
                key,
            )
    return library


def _kernel(name: str, rank: int, theirs: Callable[..., Any], keys: Any) -> Callable[..., Any]:
    is_in_place = name.endswith("_")

    def multiply(a: Any, b: Any, **out: Any) -> Any:
        found = _run(rank, "product", [a, b], (), out.get("out"))
        return theirs(keys, a, b, **out) if found is None else found

    def multiply_and_add(c: Any, a: Any, b: Any, **keywords: Any) -> Any:
        alpha, beta, out = (
            keywords.get("alpha", 1),
            keywords.get("beta", 1),
            c if is_in_place else keywords.get("out"),
        )
        found = None
        if alpha == 1 == beta:
            found = _run(rank, "sum", [a, b, c], (), out)
        elif alpha and complex not in (type(alpha), type(beta)):
            found = _run(
                rank, "scaled sum" if beta else "scaled product", [a, b, c], (float(alpha), float(beta)), out
            )
        return theirs(keys, c, a, b, **keywords) if found is None else found

    kernel: Callable[..., Any] = multiply_and_add if "add" in name else multiply
    # Where a compiled function falls back to eager mode, Dynamo would try to trace this and its callees.
    frames = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
    return kernel


def _run(rank: int, form: str, tensors: list[Any], numbers: Sequence[float], out: Any) -> Any:
    """Return the result, or None if PyTorch must compute it."""
    a, addresses, low_bits = tensors[0], [], 1
    # Attention has such batches of single rows when decoding. Their sizes are new at every token, and
    # planning a product takes milliseconds.
    if rank == 3 and a.is_cuda and a.shape[1:2] == (1,):
        return None
    if out is not None:
        tensors.append(out)
    for x in tensors:
        addresses.append(address := x.data_ptr())
        low_bits = low_bits << 4 | address & 15
    is_tf32 = (dtype := a.dtype) in TF32_TYPES and allows_tf32(a)
    conjugated = dtype in _COMPLEX and tuple([x.is_conj() for x in tensors])  # a mode hides it from a guard
    key = rank, form, is_tf32, conjugated, low_bits, a.shape, tensors[1].numel()
    shortcuts = _current_context().shortcuts
    for are_alike, plan in shortcuts.get(key, ()):  # noqa: B007 (the plan is used after the loop)
        if are_alike(*tensors):
            break
    else:
        is_ours = _is_ours(rank, tensors) and not (out is not None and out.is_conj())
        plan = _plan(_spec(form, is_tf32, out is not None), tensors) if is_ours else None
        add_shortcut(shortcuts, key, guard_for(tensors), plan)
    if plan is None:
        return None
    found = plan(tensors, addresses, numbers)
    return found if out is None else out


@cache
def _spec(form: str, is_tf32: bool, has_out: bool) -> Spec:
    spec = Call(0, (1,), _EPILOGUES[form], Options(precision="tf32" if is_tf32 else None))
    return spec.with_outs(2 if form == "product" else 3, 1) if has_out else spec


def _is_ours(rank: int, tensors: Sequence[Any]) -> bool:
    """Return whether our kernels take the call. Calls that PyTorch refuses go to it, to keep its errors."""
    a, b, *_ = tensors
    if not (a.ndim == b.ndim == rank and a.shape[:-2] == b.shape[:-2] and a.dtype in FLOATS + _COMPLEX):
        return False
    if any(x.dtype != a.dtype for x in tensors) or 0 in (*a.shape[:-1], b.shape[-1]):
        return False
    return is_ours_faster(a, b) or (is_on_hopper(a) and math.prod(a.shape) * b.shape[-1] <= _FEW_TERMS)


def _plan(spec: Spec, tensors: list[Any]) -> BoundPlan | None:
    """Return our plan, unless it would take more memory than PyTorch's product does."""
    descriptions = tuple([(x.dtype, x.shape, x.stride(), x.get_device(), x.data_ptr() & 15) for x in tensors])
    signature = Signature(without_conjugates(spec, tensors)[0], library_of(torch.Tensor), descriptions)
    with contextlib.suppress(ValueError):  # PyTorch then raises its own error, or resizes `out`
        program, plans = plans_of(signature)
        returned = {x.slot for x in program.results}
        buffers = [x.region.extent[1] for x in program.buffers if x.slot not in returned]
        if sum(buffers) + sum(sum(x.scratch_bytes) for x in plans) <= _MOST_SCRATCH_BYTES:
            plan: BoundPlan = _current_context().bound_plan(*signature)
            return plan
    return None
