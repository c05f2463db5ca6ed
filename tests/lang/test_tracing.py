"""Mistakes are errors at the user's line, tracing is thread-safe, and the printed source reads well."""

import linecache
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gemmsmith import lang
from gemmsmith.lang import BF16, F32, I32, KernelError, loop, otherwise, when


def python_if(out, n):
    if n > 0:  # here
        out[0] = 1


def python_range(out, n):
    for i in range(n):  # here
        out[i] = 1


def value_after_its_loop(out, n):
    for i in loop(0, n):
        last = i * 2
    out[0] = last  # here


def value_after_its_when(out, n):
    with when(n > 0):
        twice = n * 2
    out[0] = twice  # here


def break_from_loop(out, n):
    for i in loop(0, n):  # here
        out[i] = 1
        break


def return_from_when(out, n):
    with when(n == 0):  # here
        return
    out[0] = 1


def stray_otherwise(out, n):
    with otherwise():  # here
        out[0] = 1


def backward_loop(out, n):
    for i in loop(n, 0, -1):  # here
        out[i] = 1


def wrong_type(out, n):
    out[0] = n * 0.5  # here


def narrow_arithmetic(out, n):
    out[0] = (n.to(BF16) * n.to(BF16)).to(I32)  # here


def odd_vector(out, n):
    out.load_vector(0, 3)  # here


def register_out_of_range(out, n):
    out[0] = lang.Registers.filled(4, 0)[4]  # here


def odd_register_count(out, n):
    lang.claim_registers(100)  # here


MISTAKES = {
    python_if: "Use `when`",
    python_range: "Use `loop`",
    value_after_its_loop: "inside a `loop` that has ended",
    value_after_its_when: "inside a `when` that has ended",
    break_from_loop: "left early",
    return_from_when: "does nothing on the GPU",
    stray_otherwise: "straight after a `when`",
    backward_loop: "must be positive, not -1",
    wrong_type: "needs int32 and was given float32",
    narrow_arithmetic: r"\.to\(F32\)",
    odd_vector: "not 3 int32",
    register_out_of_range: "outside an array of 4",
    odd_register_count: "steps of 8, not 100",
}


def traced(kernel):
    return lang.trace(lambda args: kernel(args.pointer("out", I32), args.scalar("n", I32)), "k", threads=32)


@pytest.mark.parametrize("kernel", MISTAKES, ids=lambda kernel: kernel.__name__)
def test_a_mistake_is_an_error_at_its_line(kernel):
    with pytest.raises(KernelError, match=MISTAKES[kernel]) as caught:
        traced(kernel)
    assert linecache.getline(*caught.value.line).endswith("# here\n")


def test_the_language_needs_a_trace_even_after_one_failed():
    with pytest.raises(KernelError):
        traced(python_if)
    with pytest.raises(KernelError, match="only inside a function that `trace` is calling"):
        lang.thread_index()


def test_a_value_belongs_to_its_own_trace():
    kept = []
    traced(lambda out, n: kept.append(n + 1))
    with pytest.raises(KernelError, match="another kernel's trace"):
        traced(lambda out, n: kept[0] + n)


def test_traces_that_take_turns_in_threads_do_not_mix():
    def source(seed, pause):
        def kernel(out, n):
            for i in loop(0, n):
                for j in range(10):
                    pause()
                    with when(i > j):
                        out[i] = i * seed + j

        return lang.to_cuda(traced(kernel))

    turns = threading.Barrier(4, timeout=30)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(source, range(2, 6), [turns.wait] * 4))
    assert together == [source(seed, lambda: None) for seed in range(2, 6)]


def test_the_printed_source_keeps_the_kernels_names_and_shape():
    def row_sums(args):
        x, out, width = args.pointer("x", F32), args.pointer("out", F32), args.scalar("width", I32)
        row = lang.thread_index()
        total = lang.Var(0.0)
        for col in loop(0, width):
            value = x[row * width + col]
            with when(value > 0):
                total.set(total + value * (value - 1))
        out[row] = total

    source = lang.to_cuda(lang.trace(row_sums, "row_sums", threads=32))
    assert source[source.index("  const int row") :].splitlines() == [
        "  const int row = (int)threadIdx.x;",
        "  float total = 0.0f;",
        "  for (int col = 0; col < width; col += 1) {",
        "    const float value = load(x + ((row * width) + col), true);",
        "    if (value > 0.0f) {",
        "      total = total + (value * (value - 1.0f));",
        "    }",
        "  }",
        "  out[row] = total;",
        "}",
    ]


def test_the_printer_reads_a_var_before_it_changes():
    def kernel(out, n):
        counter = lang.Var(n)
        earlier = [counter * 3]
        counter.set(0)
        out[counter] = earlier[0]

    source = lang.to_cuda(traced(kernel))
    assert source.index("counter * 3") < source.index("counter = 0")


def test_the_printed_source_names_shared_arrays():
    def move(args):
        first, second = lang.shared(32, F32), lang.shared(32, F32)
        first[0] = args.scalar("x", F32)
        second[1] = first[2] + 1

    lines = lang.to_cuda(lang.trace(move, "move", threads=1)).splitlines()
    names = [line.partition("  // ")[2] for line in lines if "shared_at<float>(" in line]
    assert names == ["first", "first", "second"]
