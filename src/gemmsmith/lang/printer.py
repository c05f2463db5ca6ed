"""Print a Program as CUDA C++ or as HIP. The two differ only in their preludes.

A value that the Python held in a variable keeps that name. One that is used once is printed in place.
"""

from __future__ import annotations

import re
from collections import Counter
from functools import cache
from typing import NamedTuple

import numpy as np

from gemmsmith.lang.program import (
    Assign,
    Constant,
    KernelError,
    Loop,
    Operand,
    Parameter,
    Program,
    Scope,
    Statement,
    Step,
    Symbol,
    When,
)
from gemmsmith.lang.types import BOOL, C_NAMES, F32, I32, I64, NARROW_FLOATS, U32, U64

_COMMON_PRELUDE = """\
#define DEVICE __device__ __forceinline__
typedef unsigned short f16, bf16;
typedef unsigned char e4m3, e5m2;
template <class T, int N> struct Registers {
  T data[N];
  __device__ T& operator[](int i) { return data[i]; }
  __device__ void fill(T x) {
    #pragma unroll
    for (int i = 0; i < N; ++i) data[i] = x;
  }
};
extern __shared__ __align__(1024) char shared[];
"""

_CUDA_PRELUDE = """\
#define WARP_SIZE 32
struct __align__(64) TensorMap { char opaque[128]; };
DEVICE unsigned shared_address(int offset) { return __cvta_generic_to_shared(shared) + offset; }"""

_HIP_PRELUDE = """\
#if defined(__GFX8__) || defined(__GFX9__)
#define WARP_SIZE 64
#else
#define WARP_SIZE 32
#endif
// HIP's second bound counts wavefronts on each of a multiprocessor's four SIMDs, not blocks.
#undef __launch_bounds__
#define __launch_bounds__(threads, blocks) __attribute__((amdgpu_flat_work_group_size(1, threads), \\
    amdgpu_waves_per_eu(((threads + WARP_SIZE - 1) / WARP_SIZE * blocks + 3) / 4)))
// HIP 6 lacks these two, and HIP 7's refuse a 32-bit mask. The whole wavefront always takes part.
#define __shfl_sync(mask, value, lane) __shfl(value, lane)
#define __syncwarp() (__builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront"), \\
    __builtin_amdgcn_wave_barrier(), __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront"))
// HIP's own is a loop over bytes.
#define memcpy __builtin_memcpy"""

_KEYWORDS = """alignas alignof asm auto bool case catch char compl concept const default delete do double enum
explicit export extern false float friend goto inline int long mutable namespace new operator private
protected public register requires short signed sizeof static struct switch template this throw true typedef
typename union unsigned using virtual void volatile xor fabs sqrt pow fma fmaf
and bitand bitor break class constexpr continue decltype else for if linux noexcept not nullptr or return try
typeid typeof unix while defined memcpy"""

_INNERMOST = re.compile(r"\([^()]*\)|\[[^\[\]]*\]")
_BARE_OPERAND = re.compile(r"(?<=[(\[,]) ?\{(\d+)\}(?=[)\],])")
# Under HIP a kernel never starts before the one ahead of it has ended, so these have nothing to do.
_EARLY_STARTS = ("wait_for_previous_kernel", "allow_next_kernel")
_GUARDED = re.compile(r"^ *#if.*?^ *#endif", re.MULTILINE | re.DOTALL)
_ASSEMBLY = re.compile(r"\basm\b")


class _Text(NamedTuple):
    code: str
    is_compound: bool = False  # needs parentheses beside an operator
    reads_variable: bool = False  # would change if it were printed after an assignment


def _identifier(name: str) -> str:
    """Replace each character that C++ doesn't allow in a name with an underscore."""
    return re.sub(r"\W", "_", name, flags=re.ASCII)


def entry_name(program: Program) -> str:
    """Return the kernel's symbol in the compiled code."""
    return "gemmsmith_" + _identifier(program.name)


def to_cuda(program: Program) -> str:
    """Return the traced kernel as CUDA C++."""
    return _Printer(program, _CUDA_PRELUDE).source()


def to_hip(program: Program) -> str:
    """Return the traced kernel as HIP. The same source works for wavefronts of 32 and of 64 threads."""
    printer = _Printer(program, _HIP_PRELUDE, omitted=_EARLY_STARTS)
    for step in printer.steps:
        instruction = step.instruction
        unguarded = _GUARDED.sub("", f"{instruction.definition}\n{instruction.cuda}")
        if instruction.needs or _ASSEMBLY.search(unguarded):
            raise KernelError(
                step.line,
                f"`{instruction.name}` is written in PTX, which only NVIDIA GPUs run. "
                "For an AMD GPU, write the kernel without it.",
            )
    return printer.source()


class _Printer:
    def __init__(self, program: Program, prelude: str, omitted: tuple[str, ...] = ()) -> None:
        self.program, self.omitted = program, omitted
        self.lines: list[str] = []
        self.texts: dict[Operand, _Text] = {}
        self.unprinted: dict[Symbol, None] = {}  # values that read a variable, and wait for their one use
        statements = list(program.body.walk())
        self.uses: Counter[Operand] = Counter()
        # Go backwards, so that a value whose only users are dead is found to be dead too.
        for statement in reversed(statements):
            if not self.is_unused(statement):
                self.uses.update(statement.operands)
        # C++ reads a loop's bounds in every iteration, so they are never printed in place.
        self.uses.update(x for s in statements if isinstance(s, Loop) for x in (s.stop, s.step))
        self.steps = [s for s in statements if isinstance(s, Step) and not self.is_unused(s)]
        definitions = dict.fromkeys(step.instruction.definition for step in self.steps)
        self.definitions = [_COMMON_PRELUDE + prelude, *filter(None, definitions)]
        calls = {step.instruction.cuda for step in self.steps}
        functions = re.findall(r"(\w+)\(", "\n".join([*self.definitions, *calls]))
        self.taken = {*_KEYWORDS.split(), *functions, "shared", *(C_NAMES[x] for x in NARROW_FLOATS)}
        self.suffixes: Counter[str] = Counter()

    def is_unused(self, statement: Statement) -> bool:
        if not isinstance(statement, Step):
            return False
        if statement.result is None:
            return statement.instruction.name in self.omitted
        return statement.instruction.pure and not statement.result.mutable and not self.uses[statement.result]

    def source(self) -> str:
        parameters = ",\n".join(f"    {self.parameter(p)}" for p in self.program.parameters)
        self.scope(self.program.body, "  ")
        bounds = f"__launch_bounds__({self.program.threads}, {self.program.blocks_per_multiprocessor})"
        head = f'extern "C" __global__ {bounds} void {entry_name(self.program)}(\n{parameters}) {{'
        return "\n\n".join([*self.definitions, "\n".join([head, *self.lines, "}\n"])])

    def parameter(self, parameter: Parameter) -> str:
        c_name = C_NAMES[parameter.dtype]
        kinds = {
            "scalar": c_name,
            "pointer": f"{c_name}*",
            "tensor_map": "const __grid_constant__ TensorMap",
            "texture": f"Texture<{c_name}>",
        }
        return f"{kinds[parameter.kind]} {self.name(parameter)}"

    def name(self, operand: Symbol | Parameter) -> str:
        """Return a fresh identifier.

        Lower case and no leading underscore keep it clear of the compiler's macros.
        """
        stem = _identifier(operand.name or "").lower().lstrip("_0123456789") or "v"
        name = stem
        while name in self.taken:
            self.suffixes[stem] += 1
            name = f"{stem}_{self.suffixes[stem] + 1}"
        self.taken.add(name)
        self.texts[operand] = _Text(name, reads_variable=isinstance(operand, Symbol) and operand.mutable)
        return name

    def text(self, operand: Operand) -> _Text:
        if isinstance(operand, Constant):
            return _literal(operand)
        if isinstance(operand, Symbol):
            self.unprinted.pop(operand, None)
        return self.texts[operand]

    def scope(self, scope: Scope, indent: str) -> None:
        for statement in scope.statements:
            if isinstance(statement, Step):
                self.step(statement, indent)
                continue
            operands = [self.text(x).code for x in statement.operands]
            self.flush(indent)
            if isinstance(statement, Assign):
                self.lines.append(indent + self.assignment(statement, *operands))
            elif isinstance(statement, Loop):
                self.loop(statement, indent, *operands)
            else:
                self.branch(statement, indent, *operands)
        self.flush(indent)

    def step(self, step: Step, indent: str) -> None:
        if self.is_unused(step):
            return
        result, template = step.result, step.instruction.cuda
        operands = [self.text(x) for x in step.operands]
        is_compound, bare = _shape(template)
        code = template.format(
            *(f"({x.code})" if x.is_compound and i not in bare else x.code for i, x in enumerate(operands))
        )
        is_plain = result is not None and step.instruction.pure and not result.mutable
        if result and is_plain and result.name is None and self.uses[result] == 1 and len(code) < 100:
            self.texts[result] = _Text(code, is_compound, any(x.reads_variable for x in operands))
            if self.texts[result].reads_variable:
                self.unprinted[result] = None
            return
        if not step.instruction.pure:
            self.flush(indent)
        line = f"{self.declaration(result)} = {code};" if result else f"{code};"
        # An address in shared memory is only an offset, so a comment says which arrays the line uses.
        arrays = ", ".join(_identifier(x.name) for x in step.arrays if x and x.name)
        self.lines.append(indent + line + (f"  // {arrays}" if arrays else ""))

    def flush(self, indent: str) -> None:
        """Print the pending values that read a variable, before an assignment can change it."""
        for symbol in self.unprinted:
            code = self.texts[symbol].code
            self.lines.append(f"{indent}{self.declaration(symbol)} = {code};")
        self.unprinted.clear()

    def declaration(self, symbol: Symbol) -> str:
        c_name = C_NAMES[symbol.dtype]
        if symbol.count is not None:
            return f"Registers<{c_name}, {symbol.count}> {self.name(symbol)}"
        return f"{'' if symbol.mutable else 'const '}{c_name} {self.name(symbol)}"

    def assignment(self, assign: Assign, value: str, index: str | None = None) -> str:
        target = assign.target
        start = self.declaration(target) if assign.declares else self.texts[target].code
        if target.count is None:
            return f"{start} = {value};"
        if index is not None:
            return f"{start}[{index}] = {value};"
        return f"{start}{'; ' + self.texts[target].code if assign.declares else ''}.fill({value});"

    def loop(self, loop: Loop, indent: str, start: str, stop: str, step: str) -> None:
        index, c_name = self.name(loop.index), C_NAMES[loop.index.dtype]
        if loop.unroll is not None:
            self.lines.append(f"{indent}#pragma unroll {loop.unroll:d}")
        self.lines.append(f"{indent}for ({c_name} {index} = {start}; {index} < {stop}; {index} += {step}) {{")
        self.scope(loop.body, indent + "  ")
        self.lines.append(indent + "}")

    def branch(self, when: When, indent: str, condition: str) -> None:
        self.lines.append(f"{indent}if ({condition}) {{")
        self.scope(when.body, indent + "  ")
        if when.otherwise:
            self.lines.append(indent + "} else {")
            self.scope(when.otherwise, indent + "  ")
        self.lines.append(indent + "}")


@cache
def _shape(template: str) -> tuple[bool, frozenset[int]]:
    """Return whether a template has an operator at its top, and which operands stand alone in brackets."""
    outside, removed = template, 1
    while removed:
        outside, removed = _INNERMOST.subn("", outside)
    is_compound = " " in outside or template.startswith(("-", "(", "~", "!"))
    return is_compound, frozenset(map(int, _BARE_OPERAND.findall(template)))


def _literal(constant: Constant) -> _Text:
    value, dtype = constant
    if dtype == BOOL:
        return _Text("true" if value else "false")
    if dtype in NARROW_FLOATS:
        return _Text(f"{C_NAMES[dtype]}({int.from_bytes(value.tobytes(), 'little'):#06x})")
    if dtype.kind == "f" and not np.isfinite(value):
        bits = int(value.view(I32 if dtype == F32 else I64))
        return _Text(f"__int_as_float({bits})" if dtype == F32 else f"__longlong_as_double({bits}ll)")
    if dtype.kind == "f":
        return _Text(f"{value!s}{'f' if dtype == F32 else ''}", bool(np.signbit(value)))
    suffix = {I32: "", U32: "u", I64: "ll", U64: "ull"}.get(dtype)
    if suffix is None or value == np.iinfo(dtype).min < 0:
        return _Text(f"({C_NAMES[dtype]}){value}", True)
    return _Text(f"{int(value):#x}{suffix}" if value > 2**24 else f"{value}{suffix}", bool(value < 0))
