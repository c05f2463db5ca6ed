"""Loads through a one-dimensional texture. AMD's data-centre GPUs have none, so HIP gets a plain load."""

from __future__ import annotations

from dataclasses import replace

from gemmsmith.lang.instructions.access import load_global
from gemmsmith.lang.instructions.ptx import no_effect
from gemmsmith.lang.program import Instruction
from gemmsmith.lang.types import F32

_DEFINITION = """\
#ifdef __HIP__
template <class T> struct Texture { const T* data; };
DEVICE float fetch(Texture<float> from, long long index, bool mask) { return mask ? from.data[index] : 0.0f; }
#else
// A texture starts at an aligned address. The array's first element is its texel `origin`.
template <class T> struct Texture { unsigned long long object; int origin; };
DEVICE float fetch(Texture<float> from, int index, bool mask) {
  float texel = 0.0f;
  if (mask) asm volatile("{ .reg .f32 y, z, w; tex.1d.v4.f32.s32 {%0, y, z, w}, [%1, {%2}]; }"
      : "=f"(texel) : "l"(from.object), "r"(from.origin + index));
  return texel;
}
#endif"""

# Operands: texture, index, mask.
FETCH = replace(load_global(F32, 1), name="fetch", cuda="fetch({0}, {1}, {2})", definition=_DEFINITION)
# For a texture that is never read, whose type the printed kernel still needs.
IGNORE = Instruction("ignore_texture", "(void){0}", no_effect, definition=_DEFINITION)
