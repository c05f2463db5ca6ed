"""Inductor's tracing, decompositions and graph passes, without its generated code."""

import torch
from functorch.compile import make_boxed_func
from torch._inductor import compile_fx
from torch._inductor.fx_passes.post_grad import post_grad_passes, view_to_reshape
from torch._inductor.virtualized import V


def _after_passes(graph, inputs, is_inference=False, **_):
    with V.set_fake_mode(torch._guards.detect_fake_mode(inputs)):
        view_to_reshape(graph)
        post_grad_passes(graph, is_inference)
    return make_boxed_func(graph.forward)


def without_code_generation(graph, inputs, options):
    with torch._functorch.config.patch(enable_autograd_cache=False):
        return compile_fx.compile_fx(graph, inputs, inner_compile=_after_passes, config_patches=options)
