"""Writes the header for Hopper's warpgroup MMA, whose instruction names every register."""

from collections.abc import Iterable
from itertools import product

_DECLARATIONS = """
// d[64, N] = a[64, 16] x b[16, N], plus d if it `adds`, by four warps. `a` is in registers. `b` is
// the descriptor of a tile with a row for each of N, or with BY_ROWS, for each of 16.
template <Type TYPE, bool BY_ROWS, int SUMS>
DEVICE void wgmma(float (&d)[SUMS], u32 const (&a)[4], u64 b, bool adds = true);

// The same with `a` in a tile too.
template <Type TYPE, int SUMS>
DEVICE void wgmma(float (&d)[SUMS], u64 a, u64 b, bool adds);
"""
_IN_REGISTERS = "u32 const (&a)[4]", [f'"r"(a[{index}])' for index in range(4)]
_IN_A_TILE = "u64 a", ['"l"(a)']


def header(widths: Iterable[int]) -> str:
    """For these values of N."""
    cases = product(widths, ("float16", "bfloat16"), (False, True, None))
    return _DECLARATIONS + "".join(_definition(*case) for case in cases)


def _definition(width: int, dtype: str, by_rows: bool | None) -> str:
    """`by_rows` is None for an `a` in a tile."""
    parameter, inputs = _IN_A_TILE if by_rows is None else _IN_REGISTERS
    count, ptx = width // 2, dtype.replace("float", "f")
    *names, b, adds = (f"%{index}" for index in range(count + len(inputs) + 2))
    d, a = ", ".join(names[:count]), ", ".join(names[count:])
    if by_rows is None:
        template, transposes = dtype, "0, 0"
    else:
        template, transposes, a = f"{dtype}, {by_rows:d}", f"{by_rows:d}", f"{{{a}}}"
    sums = ", ".join(f'"+f"(d[{index}])' for index in range(count))
    return f"""
template <>
DEVICE void wgmma<{template}>(float (&d)[{count}], {parameter}, u64 b, bool adds) {{
  asm volatile("{{ .reg .pred adds; setp.ne.b32 adds, {adds}, 0;"
      "wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{ptx}.{ptx} "
      "{{{d}}}, {a}, {b}, adds, 1, 1, {transposes}; }}"
      : {sums} : {", ".join(inputs)}, "l"(b), "r"(int(adds)));
}}"""
