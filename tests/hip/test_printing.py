"""HIP source, which needs no toolchain."""

import inspect

import pytest

from gemmsmith import backends, lang
from gemmsmith.lang.printer import to_cuda, to_hip
from gemmsmith.lang.program import Instruction
from gemmsmith.lang.values import execute


def traced(kernel):
    return lang.trace(kernel, "kernel", threads=64)


def test_the_kernel_itself_is_the_same_for_both_vendors():
    def kernel(args):
        out, t = args.pointer("out", lang.F32), lang.thread_index()
        out[t] = lang.shuffle(out[t], t + 1)

    program = traced(kernel)
    cuda, hip = backends.source_of(program, "sm_90"), backends.source_of(program, "gfx942")
    assert (cuda, hip) == (to_cuda(program), to_hip(program))
    assert cuda.split("\n\n")[1:] == hip.split("\n\n")[1:]
    assert ("#define WARP_SIZE 64" in cuda, "#define WARP_SIZE 64" in hip) == (False, True)


def test_ptx_is_refused_with_its_name_and_line():
    line = inspect.currentframe().f_lineno + 1
    program = traced(lambda args: lang.sync_threads(1, 64))
    with pytest.raises(lang.KernelError, match=f"test_printing.py:{line}: `sync_threads` is written in PTX"):
        to_hip(program)


def test_only_ptx_inside_an_if_is_left_to_the_preprocessor():
    def with_definition(definition):
        return traced(lambda args: execute(Instruction("rest", "rest()", print, definition=definition)))

    guarded = 'DEVICE void rest() {\n#if defined(__CUDA_ARCH__)\n  asm("nanosleep.u32 1;");\n#endif\n}'
    assert guarded in to_hip(with_definition(guarded))
    with pytest.raises(lang.KernelError, match="`rest` is written in PTX"):
        to_hip(with_definition(guarded + '\nDEVICE void stop() { asm("trap;"); }'))


def test_early_starts_are_left_out():
    program = traced(lambda args: (lang.wait_for_previous_kernel(), lang.allow_next_kernel()))
    assert (to_cuda(program).count("griddepcontrol"), to_hip(program).count("griddepcontrol")) == (2, 0)
