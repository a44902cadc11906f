// Types and small helpers for all kernels.
#pragma once

#define DEVICE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

// Named as in PyTorch.
enum Type { float32, float16, bfloat16, float8_e4m3fn, uint8 };

// The most that a thread moves with one instruction.
struct alignas(16) Chunk {
  u32 word[4];
};

struct alignas(16) Four {
  float value[4];
};

// See tensor_map.py.
struct alignas(64) TensorMap {
  u64 fields[16];
};

constexpr u32 ALL_LANES = 0xffffffff;
constexpr int WARPGROUP = 128;
constexpr float LOG2_E = 1.4426950408889634f;

DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE constexpr int smaller(int a, int b) { return a < b ? a : b; }
DEVICE constexpr int larger(int a, int b) { return a > b ? a : b; }
DEVICE constexpr int gcd(int a, int b) { return b ? gcd(b, a % b) : a; }
