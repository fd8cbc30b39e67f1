// The four item formats, and integer keys that sort as the items do.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

namespace fusedloss {

using Count = unsigned long long;  // The 64-bit type that CUDA's atomics and shuffles are declared for.

template <class T>
__host__ __device__ T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
__host__ __device__ T larger(T a, T b) {
  return a < b ? b : a;
}

// Items are stored as Bits and compared as Real, which is also the type of the selected value.
template <class BitsType, class RealType, class KeyType, int kStoredFractionBits>
struct Format {
  using Bits = BitsType;
  using Real = RealType;
  using Key = KeyType;

  static constexpr int kBits = 8 * sizeof(Bits);
  static constexpr Key kSign = Key{1} << (kBits - 1);
  static constexpr int kFractionBits = kStoredFractionBits;
  static constexpr int kExponentBias = (1 << (kBits - kFractionBits - 2)) - 1;
  static constexpr Key kInfinity = kSign - (Key{1} << kFractionBits);
  static constexpr Key kLowestKey = kSign - kInfinity;
  static constexpr Key kHighestKey = kSign + kInfinity;

  // Both zeros get one key. A NaN of either sign gets a key above kHighestKey.
  __device__ static Key key_of(Bits bits) {
    const Key magnitude = bits & (kSign - 1);
    return bits >= kSign && magnitude <= kInfinity ? kSign - magnitude : kSign + magnitude;
  }

  // The item's bits without its sign.
  __device__ static Key magnitude_of(Key key) { return key >= kSign ? key - kSign : kSign - key; }

  __device__ static Bits bits_of(Key key) { return static_cast<Bits>((key >= kSign ? 0 : kSign) | magnitude_of(key)); }
};

struct Float16 : Format<uint16_t, float, uint32_t, 10> {
  __device__ static Real decode(Bits bits) { return __half2float(__ushort_as_half(bits)); }
};

struct BFloat16 : Format<uint16_t, float, uint32_t, 7> {
  __device__ static Real decode(Bits bits) { return __uint_as_float(static_cast<uint32_t>(bits) << 16); }
};

struct Float32 : Format<uint32_t, float, uint32_t, 23> {
  __device__ static Real decode(Bits bits) { return __uint_as_float(bits); }
};

struct Float64 : Format<Count, double, Count, 52> {
  __device__ static Real decode(Bits bits) { return __longlong_as_double(static_cast<long long>(bits)); }
};

template <class F>
__device__ typename F::Real item_of(Count key) {
  return F::decode(F::bits_of(static_cast<typename F::Key>(key)));
}

}  // namespace fusedloss
