// Two ways to add many items without overflow: accurately in a fixed order, and with the same bits in any order.
// Neither does float64 arithmetic for each 16- or 32-bit item, which a GeForce card runs at 1/64 of float32's rate.
#pragma once

#include <cmath>
#include <type_traits>

#include "formats.cuh"

namespace fusedloss {

constexpr int kShrinkBits = 64;
constexpr double kShrink = 0x1p-64;

// A sum taken twice: of the terms, and of the terms times kShrink. The second cannot overflow. It loses the smallest
// terms, so it is used only if the first did overflow, and then they do not matter.
struct Sum {
  double plain;
  double shrunk;

  // No copies of an infinity add up to 0.
  __device__ static Sum of_copies(double term, double copies) {
    return copies == 0 ? Sum{} : Sum{term * copies, term * kShrink * copies};
  }

  __device__ Sum operator+(const Sum& other) const { return {plain + other.plain, shrunk + other.shrunk}; }
};

// One thread's sum of 16- or 32-bit items. A tile's items, 32 at most, are added in float32 and the tiles in float64.
class NarrowSum {
 public:
  __device__ void add(float item) {
    tile_ += item;
    shrunk_tile_ = fmaf(item, static_cast<float>(kShrink), shrunk_tile_);
  }

  __device__ void close_tile() {
    const bool fits = fabsf(tile_) < INFINITY;
    total_ = fma(static_cast<double>(fits ? tile_ : shrunk_tile_), fits ? 1.0 : 1 / kShrink, total_);
    tile_ = shrunk_tile_ = 0;
  }

  __device__ Sum total() const { return Sum::of_copies(total_, 1); }

 private:
  float tile_ = 0;
  float shrunk_tile_ = 0;
  double total_ = 0;
};

// One thread's sum of float64 items. Kahan's method adds the tiles, so the error does not grow with their number.
class WideSum {
 public:
  __device__ void add(double item) {
    // Only the shrunk sum is kept once an item is large enough that 2^40 like it could overflow.
    if (scale_ == 1 && fabs(item) >= 0x1p980) {
      scale_ = kShrink;
      tile_ *= kShrink;
      total_ *= kShrink;
      excess_ *= kShrink;
    }
    tile_ = fma(item, static_cast<double>(scale_), tile_);
  }

  __device__ void close_tile() {
    const double corrected = tile_ - excess_;
    const double total = total_ + corrected;
    excess_ = fabs(total) < INFINITY ? (total - total_) - corrected : 0.0;
    total_ = total;
    tile_ = 0;
  }

  __device__ Sum total() const { return scale_ == 1 ? Sum::of_copies(total_, 1) : Sum{total_ / kShrink, total_}; }

 private:
  double tile_ = 0;
  double total_ = 0;
  double excess_ = 0;
  float scale_ = 1;
};

template <class F>
using OrderedSum = std::conditional_t<F::kBits == 64, WideSum, NarrowSum>;

// Held as two halves, because the compiler moves a whole __int128 through local memory to shuffle it.
struct Integer128 {
  Count lower;
  Count upper;

  __device__ Integer128 operator+(const Integer128& other) const {
    const Count sum = lower + other.lower;
    return {sum, upper + other.upper + (sum < lower)};
  }
};

// Fixed point for the finite items between two keys. Integers add associatively, so their order cannot change the sum.
// An item loses less than 2^-kPoint of the larger end's magnitude, and 2^40 items cannot overflow the sum.
template <class F>
class FixedPoint {
 public:
  using Key = typename F::Key;

  __device__ FixedPoint(Key one_end, Key other_end) {
    const Key one = F::magnitude_of(one_end), other = F::magnitude_of(other_end);
    top_exponent_ = exponent_of(one > other ? one : other);
  }

  __device__ Integer128 encode(Key key) const {
    const Key magnitude = F::magnitude_of(key);
    const int exponent = exponent_of(magnitude);
    // A normal number keeps a 1 of its exponent field, which is its implicit leading bit.
    const Units significand = magnitude - (static_cast<Key>(exponent - 1) << F::kFractionBits);
    const int below_top = top_exponent_ - exponent;
    const Units units = significand << (kPoint - F::kFractionBits) >> smaller(below_top, kPoint + 1);
    const __int128 with_sign = key < F::kSign ? -units : units;
    return {static_cast<Count>(with_sign), static_cast<Count>(with_sign >> 64)};
  }

  __device__ Sum decode(Integer128 sum) const {
    const auto signed_upper = static_cast<long long>(sum.upper);
    const double units = static_cast<double>(signed_upper) * 0x1p64 + static_cast<double>(sum.lower);
    const int exponent = top_exponent_ - F::kExponentBias - kPoint;
    return {scalbn(units, exponent), scalbn(units, exponent - kShrinkBits)};
  }

 private:
  // A narrower item is shifted in 64 bits, which takes half the instructions.
  using Units = std::conditional_t<F::kBits == 64, __int128, long long>;
  static constexpr int kPoint = F::kBits == 64 ? 85 : 62;

  // Subnormal numbers are spaced like those whose exponent field is 1.
  __device__ static int exponent_of(Key magnitude) {
    const int field = static_cast<int>(magnitude >> F::kFractionBits);
    return field > 1 ? field : 1;
  }

  int top_exponent_;
};

}  // namespace fusedloss
