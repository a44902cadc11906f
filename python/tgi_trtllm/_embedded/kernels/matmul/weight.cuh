// Reads a weight as `BlockScaled` stores it, and widens it in registers to pairs of DTYPE.
//
// An octet is eight neighbouring values, which in 16 bits are one chunk.
//
// Constants: DTYPE, OUTPUTS, INPUTS, ENCODING, SCALE_TYPE, BLOCK_ROWS, BLOCK_COLUMNS and GLU.
#pragma once

#include "cuda/ptx.cuh"

// With w8a8, weights and inputs are both FP8, and are multiplied as they are.
enum Encoding { dense, w8a8, fp8, int8, int4_with_zeros, mxfp4, nvfp4 };
enum Glu { no_glu, swiglu, geglu, clamped_swiglu };

constexpr bool IS_BF16 = DTYPE == bfloat16;
constexpr bool IS_FP4 = ENCODING == mxfp4 || ENCODING == nvfp4;
constexpr bool IS_WIDENED = ENCODING != dense && ENCODING != w8a8;
constexpr int BITS = ENCODING == dense ? 16 : IS_FP4 || ENCODING == int4_with_zeros ? 4 : 8;
constexpr int CHUNK_VALUES = 128 / BITS;
constexpr int ROW_CHUNKS = INPUTS / CHUNK_VALUES;
// Gates, then ups.
constexpr int HALVES = GLU == no_glu ? 1 : 2;

constexpr int SCALE_BYTES = SCALE_TYPE == float32                             ? 4
                            : SCALE_TYPE == float16 || SCALE_TYPE == bfloat16 ? 2
                                                                              : 1;
constexpr int ROW_BLOCKS = ceil_div(INPUTS, BLOCK_COLUMNS);
// A row with one scale has it applied to its sum, where it need not be rounded.
constexpr bool HAS_ONE_SCALE = ENCODING != dense && ROW_BLOCKS == 1;
constexpr bool SCALES_VALUES = IS_WIDENED && ROW_BLOCKS > 1;
// Values that are multiplied as they are leave each block's scale to the sums.
constexpr bool SCALES_SUMS = ENCODING == w8a8 && ROW_BLOCKS > 1;

// Floating-point codes are widened by putting their bits in DTYPE's places, and come out too
// small by a power of two. The scale makes up for that, all but GAIN, which would let it
// overflow bfloat16.
constexpr float GAIN = IS_BF16 && (IS_FP4 || ENCODING == fp8) ? 0x1p32f : 1;
constexpr float SCALE_GAIN = ENCODING == fp8     ? (IS_BF16 ? 0x1p88f : 0x1p8f)
                             : IS_FP4 && IS_BF16 ? 0x1p94f
                                                 : 1;
// A float whose last bit is worth one, so that an integer can be written into its mantissa.
constexpr u32 INTEGER_BASE = IS_BF16 ? 0x43004300 : 0x64006400;
// float16 has room for a whole byte, so its high nibble stays in place, under a smaller exponent.
constexpr u32 NIBBLE_BASE = IS_BF16 ? INTEGER_BASE : 0x54006400,
              NIBBLES = IS_BF16 ? 0x000f000f : 0x00f0000f;
constexpr u32 ONES = IS_BF16 ? 0x3f803f80 : 0x3c003c00, SIGNS = 0x80008000;

DEVICE u32 same_pair(float value) { return pack<DTYPE>(value, value); }
DEVICE u32 multiply(u32 a, u32 b) { return pair_fma<DTYPE>(a, b, SIGNS); }

// Each half has an FP8 code, sign-extended. See GAIN for their size.
DEVICE u32 place_fp8(u32 bytes) {
  return IS_BF16 ? bytes << 4 & 0x87f087f0 : bytes << 7 & 0xbf80bf80;
}

DEVICE float scale_value(u32 bits) {
  if constexpr (SCALE_TYPE == float16) return unpack<float16>(bits, 0);
  if constexpr (SCALE_TYPE == bfloat16) return unpack<bfloat16>(bits, 0);
  if constexpr (SCALE_TYPE == uint8) return __uint_as_float((bits & 255) << 23);
  if constexpr (SCALE_TYPE == float8_e4m3fn)
    return __uint_as_float(int(bits << 24) >> 4 & 0x87f00000) * 0x1p120f;
  return __uint_as_float(bits);
}

// What is done to a row's sum, as saved. Nothing waits for the loads until it is used.
struct RowTerms {
  u32 row_scale, only_scale, saved_bias;

  DEVICE float scale() const {
    return GAIN * __uint_as_float(row_scale) * (HAS_ONE_SCALE ? scale_value(only_scale) : 1);
  }
  DEVICE float bias() const { return unpack<DTYPE>(saved_bias, 0); }
};

// With experts, rows count on from one to the next.
struct Weight {
  Chunk const* values;
  u8 const* scales;
  u8 const* zeros;
  float const* row_scales;
  u16 const* bias;

  DEVICE const Chunk* row(int index) const { return values + i64(index) * ROW_CHUNKS; }

  DEVICE RowTerms terms(int row) const {
    RowTerms terms{__float_as_uint(1), 0, 0};
    if (row_scales) terms.row_scale = load_early<4>(row_scales + row);
    if constexpr (HAS_ONE_SCALE)
      terms.only_scale = load_early<SCALE_BYTES>(scales + row / BLOCK_ROWS * SCALE_BYTES);
    if (bias) terms.saved_bias = load_early<2>(bias + row);
    return terms;
  }
};

// A block's scale and its negated zero, as pairs.
struct Factors {
  u32 scale, zero;
};

// The saved scales and zeros of a row's `COLUMNS` columns, from a multiple of that.
template <int COLUMNS>
struct Scales {
  static constexpr int COUNT = larger(COLUMNS / BLOCK_COLUMNS, 1);
  // As many are loaded together as stay aligned in every row.
  static constexpr int RUN = gcd(gcd(COUNT, ROW_BLOCKS), 4 / SCALE_BYTES);
  u32 scales[COUNT / RUN], zeros[COUNT / RUN];

  // Past the row's end, they repeat.
  DEVICE void load(Weight const& weight, int row, u32 column) {
    constexpr bool IS_CHUNK = COUNT * SCALE_BYTES == sizeof(Chunk) && ROW_BLOCKS % COUNT == 0;
    Chunk chunk;
#pragma unroll
    for (int run = 0; run < COUNT / RUN; run++) {
      u32 block = u32(row) / BLOCK_ROWS * ROW_BLOCKS +
                  smaller(column / BLOCK_COLUMNS + run * RUN,
                          ROW_BLOCKS - (IS_CHUNK ? COUNT - run * RUN : RUN));
      u8 const* const saved = weight.scales + u64(block) * SCALE_BYTES;
      if (IS_CHUNK && run == 0) chunk = load_streaming(saved);
      if constexpr (SCALES_VALUES || SCALES_SUMS)
        scales[run] = IS_CHUNK ? chunk.word[run] : load_early<RUN * SCALE_BYTES>(saved);
      if constexpr (ENCODING == int4_with_zeros) zeros[run] = load_early<RUN>(weight.zeros + block);
    }
  }

  DEVICE Scales of_lane(int lane) const {
    Scales theirs;
#pragma unroll
    for (int run = 0; run < COUNT / RUN; run++) {
      if constexpr (SCALES_VALUES) theirs.scales[run] = __shfl_sync(ALL_LANES, scales[run], lane);
      if constexpr (ENCODING == int4_with_zeros)
        theirs.zeros[run] = __shfl_sync(ALL_LANES, zeros[run], lane);
    }
    return theirs;
  }

  DEVICE Factors at(int column) const {
    int block = column / BLOCK_COLUMNS, run = block / RUN, place = block % RUN;
    float scale = SCALE_GAIN;
    if constexpr (SCALES_VALUES) scale *= scale_value(scales[run] >> place * SCALE_BYTES * 8);
    Factors factors{same_pair(scale), 0};
    // Small blocks have so many scales that it pays to widen two at once.
    if constexpr (SCALES_VALUES && (ENCODING == nvfp4 || (ENCODING == mxfp4 && IS_BF16))) {
      u32 two = permute(scales[run], 0, 0x9180 + place / 2 * 0x2222);
      two = ENCODING == mxfp4 ? permute(scales[run], 0, 0x4140 + place / 2 * 0x0202) << 7
                              : multiply(place_fp8(two), same_pair(IS_BF16 ? 0x1p120f : 0x1p8f));
      if constexpr (SCALE_GAIN != 1) two = multiply(two, same_pair(SCALE_GAIN));
      factors.scale = both_halves(two, place % 2);
    }
    if constexpr (ENCODING == int4_with_zeros) {
      u32 const zero = zeros[run] >> 8 * place & 255;
      factors.zero = zero * (IS_BF16 ? 0x00010001 : 0x00100001) + (SIGNS | NIBBLE_BASE);
    }
    return factors;
  }
};

// One of the four pairs of a chunk's `octet`th eight values. `pair` may differ between threads.
DEVICE u32 widen(Chunk const& chunk, int octet, int pair, Factors factors) {
  if constexpr (ENCODING == dense) return chunk.word[pair];
  // Each half gets a byte that holds its value, sign-extended.
  u32 word = chunk.word[octet * BITS / 4], bytes, values;
  if constexpr (BITS == 8)
    bytes = permute(word, chunk.word[2 * octet + 1], 0x9180 + pair * 0x2222);
  else if constexpr (IS_FP4)
    bytes = permute(word << 4, word, 0xc480 + pair * 0x1111);
  else
    bytes = permute(word, IS_BF16 ? word >> 4 : word, 0xc480 + pair * 0x1111);

  if constexpr (ENCODING == fp8) {
    values = place_fp8(bytes);
  } else if constexpr (IS_FP4) {
    values =
        IS_BF16 ? bytes << 2 & 0x81c081c0 : multiply(bytes << 5 & 0x8e008e00, same_pair(0x1p14f));
  } else if constexpr (ENCODING == int8) {
    values = pair_fma<DTYPE>(and_or(bytes, 0x007f007f, INTEGER_BASE), ONES,
                             and_or(bytes, 0x00800080, SIGNS | INTEGER_BASE));
  } else {
    values = pair_fma<DTYPE>(and_or(bytes, NIBBLES, NIBBLE_BASE), ONES, factors.zero);
  }
  return SCALES_VALUES || SCALE_GAIN != 1 ? multiply(values, factors.scale) : values;
}

// See `apply_glu` in norm_act/triton.py.
DEVICE float apply_glu(float gate, float up) {
  float logit = gate;
  if constexpr (GLU == geglu) logit = 1.5957691216057308f * (gate + 0.044715f * gate * gate * gate);
  if constexpr (GLU == clamped_swiglu) {
    gate = fminf(gate, GLU_LIMIT);
    up = fminf(fmaxf(up, -GLU_LIMIT), GLU_LIMIT) + 1;
    logit = GLU_ALPHA * gate;
  }
  // Half the work, and far more exact than the FP8 that the result is rounded to next.
  if constexpr (ENCODING == w8a8) return (0.5f * gate * fast_tanh(0.5f * logit) + 0.5f * gate) * up;
  return __fdividef(gate * up, 1 + fast_exp2(-LOG2_E * logit));
}
