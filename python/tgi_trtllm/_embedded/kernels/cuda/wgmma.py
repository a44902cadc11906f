"""Writes the header for Hopper's warpgroup MMA, whose instruction names every register."""

from collections.abc import Iterable

_DECLARATIONS = """
// d[64, N] = a[64, K] x b[K, N], plus d if it `adds`, by four warps. K is 32 bytes of TYPE. `a` is
// in registers. `b` is the descriptor of a tile with a row for each of N, or in 16 bits and with
// BY_ROWS, for each of K.
template <Type TYPE, bool BY_ROWS, int SUMS>
DEVICE void wgmma(float (&d)[SUMS], u32 const (&a)[4], u64 b, bool adds = true);

// The same with `a` in a tile too.
template <Type TYPE, int SUMS>
DEVICE void wgmma(float (&d)[SUMS], u64 a, u64 b, bool adds);
"""
_IN_REGISTERS = "u32 const (&a)[4]", [f'"r"(a[{index}])' for index in range(4)]
_IN_A_TILE = "u64 a", ['"l"(a)']
_FP8 = "float8_e4m3fn"
_SUFFIXES = {
    "float16": "k16.f32.f16.f16",
    "bfloat16": "k16.f32.bf16.bf16",
    _FP8: "k32.f32.e4m3.e4m3",
}


def header(widths: Iterable[int]) -> str:
    """For these values of N."""
    return _DECLARATIONS + "".join(
        _definition(width, dtype, by_rows)
        for width in widths
        for dtype in _SUFFIXES
        for by_rows in (False, True, None)
        if not (by_rows and dtype == _FP8)
    )


def _definition(width: int, dtype: str, by_rows: bool | None) -> str:
    """`by_rows` is None for an `a` in a tile."""
    parameter, inputs = _IN_A_TILE if by_rows is None else _IN_REGISTERS
    count = width // 2
    *names, b, adds = (f"%{index}" for index in range(count + len(inputs) + 2))
    d, a = ", ".join(names[:count]), ", ".join(names[count:])
    if by_rows is None:
        template, transposes = dtype, ", 0, 0"
    else:
        template, transposes, a = f"{dtype}, {by_rows:d}", f", {by_rows:d}", f"{{{a}}}"
    sums = ", ".join(f'"+f"(d[{index}])' for index in range(count))
    return f"""
template <>
DEVICE void wgmma<{template}>(float (&d)[{count}], {parameter}, u64 b, bool adds) {{
  asm volatile("{{ .reg .pred adds; setp.ne.b32 adds, {adds}, 0;"
      "wgmma.mma_async.sync.aligned.m64n{width}{_SUFFIXES[dtype]} "
      "{{{d}}}, {a}, {b}, adds, 1, 1{transposes * (dtype != _FP8)}; }}"
      : {sums} : {", ".join(inputs)}, "l"(b), "r"(int(adds)));
}}"""
