"""explain: what a call would do, and why."""

from __future__ import annotations

import contextlib
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Unpack

import numpy as np

from gemmsmith.api.calls import call_of, point_at_line, right_operands
from gemmsmith.api.grouped import GROUPED_KEYWORDS, grouped_operands, with_group_rows
from gemmsmith.api.keywords import Function, Keywords, documented
from gemmsmith.arrays import CPU
from gemmsmith.backends import source_of
from gemmsmith.backends.device import MODELS, Device
from gemmsmith.core.call import leaves
from gemmsmith.core.params import Params
from gemmsmith.frontends.compiling import dynamo, under_dynamo
from gemmsmith.frontends.routing import signature_of
from gemmsmith.lowering.entry import lower, lower_symmetric
from gemmsmith.lowering.program import Copy, Mirror, Product, Quantize
from gemmsmith.lowering.symmetry import twins_of
from gemmsmith.planner.launches import in_words
from gemmsmith.planner.winners import gpu_label
from gemmsmith.runtime.context import Signature, backend_for, current
from gemmsmith.runtime.steps import FALLBACK_GPU, mirroring_launch, needs_kernel, plan_of, quantizing_launch

_ON_THE_CPU = "The arrays are on the CPU, outside gs.simulate. For a GPU's kernel, pass device='sm_90'."


@dataclass(frozen=True)
class Explanation:
    """What `explain` found for a call. Print it for a summary.

    `kernel` and `params` are the planner's choice, and `reason` says why. `steps` describes each launch,
    `source` is the product's CUDA C++ or HIP, and `scratch_bytes` is the temporary memory that it needs.
    """

    kernel: str  # as in Params; "elementwise" if K is 0, "none" for an empty result, or "numpy"
    params: Params | None
    reason: str
    steps: list[str]  # one for each kernel that is launched
    source: str = field(repr=False)  # the product kernel's source, in CUDA C++ or HIP
    scratch_bytes: int = 0

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        lines = [f"kernel: {self.kernel}", f"params: {self.params}", f"why: {self.reason}"]
        lines += [f"launch: {step}" for step in self.steps]
        lines.append(f"scratch memory: {self.scratch_bytes:,} bytes")
        if self.source:
            lines.append(f"source: {len(self.source.splitlines()):,} lines; print `.source` to read them")
        return "\n".join(lines)


@documented
def explain(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: Function | None = None,
    params: Params | None = None,
    device: Device | str | None = None,
    offsets: Any = None,
    **keywords: Unpack[Keywords],
) -> Explanation:
    """Return what `matmul` would run for these arguments. It reads none of their values and compiles nothing.

    `device` plans for that GPU, wherever the arrays are. For a built-in model, such as H200 or a name that
    `simulate` takes, it ignores the tuner's winners. With `offsets`, it explains `grouped_matmul`.

    Example:
        >>> a = np.ones((4096, 4096), np.float32)
        >>> gs.explain(a, a.copy(), device="sm_80").kernel
        'portable'
    """
    if under_dynamo():
        given = {
            "out": out,
            "out_dtype": out_dtype,
            "epilogue": epilogue,
            "params": params,
            "offsets": offsets,
        }
        return dynamo().call_eagerly(explain, a, b, device=device, **given, **keywords)  # type: ignore[no-any-return]
    if isinstance(device, str):
        if device not in MODELS:
            raise ValueError(f"device can be one of {', '.join(MODELS)}, not {device!r}")
        device = MODELS[device]
    if not isinstance(device, Device | None):
        raise TypeError(
            f"device must be an architecture's name, such as 'sm_90', or a Device, not {device!r}"
        )
    bs, epilogue = right_operands(b, epilogue)
    if offsets is not None:
        if unknown := keywords.keys() - GROUPED_KEYWORDS:
            raise TypeError(f"a grouped product has no keyword {min(unknown)!r}")
        bs = grouped_operands(a, bs, offsets)
    call = call_of(a, bs, epilogue, out, out_dtype, params, keywords)
    if offsets is not None:
        call = with_group_rows(call)
    try:
        if (signature := signature_of(call)) is None:
            raise TypeError("explain takes no DTensor. Call it on each rank's `to_local()`.")
        _, arrays, numbers = call.flatten()
        twins = twins_of(signature.spec, signature.views)
        is_symmetric = twins is not None and twins.hold(list(map(_address, arrays)), numbers)
        return explanation_of(signature, device, is_symmetric=is_symmetric)
    except (TypeError, ValueError) as error:
        point_at_line(error, call, epilogue, keywords)
        raise


def _address(x: Any) -> int:
    """Return an array's address. If it exposes none, return its `id`, so that it matches only itself."""
    if hasattr(x, "data_ptr"):
        with contextlib.suppress(RuntimeError):
            return int(x.data_ptr() or id(x))
    elif isinstance(x, np.ndarray):
        return int(x.ctypes.data)
    return int(getattr(getattr(x, "data", None), "ptr", id(x)))


def explanation_of(signature: Signature, gpu: Device | None, *, is_symmetric: bool = False) -> Explanation:
    views, label = signature.views, None
    is_on_cpu = not views or views[0].device == CPU
    if gpu is None:
        backend = backend_for(CPU if is_on_cpu else views[0].device, current.get().simulator)
        gpu = backend.device if backend else None
        label = gpu_label(gpu or FALLBACK_GPU, simulated=is_on_cpu)
    elif not any(gpu is model for model in MODELS.values()):
        label = gpu_label(gpu, simulated=False)
    program = (lower_symmetric if is_symmetric else lower)(signature.spec, views, gpu)
    products = [x for x in program.steps if not isinstance(x, Copy)]
    alike = {key: _explained(x, gpu, label) for key, x in {x.signature: x for x in products}.items()}
    passes = [alike[x.signature] for x in products]
    returned = {view.slot for x in program.results for view in leaves(x)}
    scratch_bytes = sum(x.region.extent[1] for x in program.buffers if x.slot not in returned)
    return replace(
        next((x for x in reversed(passes) if x.params), passes[-1]),
        steps=[step for x in passes for step in x.steps],
        scratch_bytes=scratch_bytes + max(x.scratch_bytes for x in passes),
    )


def _explained(step: Product | Mirror | Quantize, gpu: Device | None, label: str | None) -> Explanation:
    if isinstance(step, Mirror):
        if not gpu:
            return Explanation("numpy", None, _ON_THE_CPU, [], "")
        launches = [in_words(mirroring_launch(step), "copy one triangle of the result onto the other")]
        return Explanation("elementwise", None, "The result is symmetric.", launches, "")
    if isinstance(step, Quantize):
        launches = [in_words(quantizing_launch(step), "quantize the activations")] if gpu else []
        return Explanation("elementwise", None, "The weight asks for activations in fp8.", launches, "")
    if gpu is None and not needs_kernel(step.problem):
        return Explanation("numpy", None, _ON_THE_CPU, [], "")
    device = gpu or FALLBACK_GPU
    plan = plan_of(step, device, label)
    choice = getattr(plan, "choice", None)
    if not plan.launches:
        return Explanation("none", None, "The result is empty.", [], "")
    details = (
        plan.steps,
        source_of(
            (choice.launch if choice else plan.launches[-1]).program,
            device.architecture,
        ),
        sum(plan.scratch_bytes),
    )
    if choice is None:
        cause = (
            "K is 0, so there is nothing to multiply."
            if step.spec.options.reads_operands
            else "There is nothing to sum."
        )
        return Explanation("elementwise", None, cause, *details)
    return Explanation(str(choice.params.kernel), choice.params, choice.reason, *details)
