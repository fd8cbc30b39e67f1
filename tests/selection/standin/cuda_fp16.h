// The stand-in's float16: only widening to float.
#pragma once

#include "cuda_runtime.h"

struct __half {
  unsigned short bits;
};

inline __half __ushort_as_half(unsigned short bits) { return {bits}; }

inline float __half2float(__half half) {
  const unsigned exponent = half.bits >> 10 & 31, fraction = half.bits & 1023;
  const unsigned wide_exponent = exponent == 31 ? 255 : exponent + 112;
  const float magnitude = exponent == 0 ? fraction * 0x1p-24f : __uint_as_float(wide_exponent << 23 | fraction << 13);
  return __uint_as_float(__builtin_bit_cast(unsigned, magnitude) | (half.bits & 0x8000u) << 16);
}
