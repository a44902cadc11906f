// CUDA's half-precision number, on the CPU. It rounds as the real one does, and takes as much room.
#pragma once

#include <cmath>
#include <cstdint>

class __half {
 public:
  __half(float value) {
    float size = std::abs(value);
    int exponent = size < 0x1p-14F ? -14 : std::ilogb(std::fmin(size, 65536.0F));
    auto steps = std::lrint(std::ldexp(std::fmin(size, 65536.0F), 10 - exponent));
    bits_ = static_cast<uint16_t>(((exponent + 14) << 10) + steps + (value < 0 ? 0x8000 : 0));
  }

  operator float() const {
    int field = bits_ >> 10 & 31;
    auto steps = static_cast<float>((bits_ & 1023) + (field ? 1024 : 0));
    float size = field == 31 ? INFINITY : std::ldexp(steps, (field ? field : 1) - 25);
    return bits_ & 0x8000 ? -size : size;
  }

 private:
  uint16_t bits_;
};
