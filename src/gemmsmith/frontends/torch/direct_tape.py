"""A tape for a backward pass on plain tensors, whose calls go straight to their bound plans."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gemmsmith.autodiff.operations import Framework, Tape
from gemmsmith.core.call import Call
from gemmsmith.frontends.torch.mixed_types import promotion_for
from gemmsmith.runtime.context import current
from gemmsmith.runtime.dispatch import signature_of


class DirectTape(Tape):
    """A replay's inputs must have the recorded ones' strides and alignment, and need no gradient.

    Those decide every later tensor's too, so no call has to check its own. A view that only a call reads is
    never made again, since the call can take the address of the tensor behind it.
    """

    most_summed = 2**22  # PyTorch's sum of long columns takes about 50 MiB of scratch memory on a GPU

    def __init__(self, framework: Framework, inputs: Sequence[Any]) -> None:
        super().__init__(framework, inputs)
        # This maps the place of a view to that of its base. Any base will do for an empty tensor.
        self._bases: dict[int, int] = {}

    def apply(self, function: Callable[..., Any], *arrays: Any) -> Any:
        first = self.place_of(arrays[0])
        result = super().apply(function, *arrays)
        for x in result if type(result) is tuple else (result,):
            if not x.numel() or x.data_ptr() == arrays[0].data_ptr():
                self._bases[self.place_of(x)] = self._bases.get(first, first)
        return result

    def run(self, call: Call) -> Any:
        spec, tensors, numbers = call.flatten()
        if promotion_for(spec, tensors) or any(x.is_conj() or x.is_neg() for x in tensors):
            return super().run(call)
        plan = current.get().bound_plan(*signature_of(spec, tensors))
        empty = [slot for slot, x in enumerate(tensors) if not x.numel()]

        def launch(*given: Any) -> Any:
            addresses = [x.data_ptr() for x in given]
            for slot in empty:
                addresses[slot] = 0
            return plan(None, addresses, numbers)

        places = [self._bases.get(x, x) for x in map(self.place_of, tensors)]
        return self.record(launch, places, launch(*tensors))
