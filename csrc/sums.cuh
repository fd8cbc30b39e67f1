// Two ways to add many terms: accurately in a fixed order, and with the same bits in any order.
#pragma once

#include <cmath>

#include "formats.cuh"

namespace fusedloss {

// Kahan's sum, whose error does not grow with the number of terms.
class CompensatedSum {
 public:
  __device__ void add(double term) {
    const double corrected = term - excess_;
    const double sum = sum_ + corrected;
    excess_ = fabs(sum) < INFINITY ? (sum - sum_) - corrected : 0.0;
    sum_ = sum;
  }

  __device__ double total() const { return sum_; }

 private:
  double sum_ = 0;
  double excess_ = 0;
};

// Fixed point for terms up to a known magnitude. Integers add associatively, so their order cannot change the sum.
// A term loses less than 2^-85 of that magnitude, and 2^40 terms cannot overflow the sum.
class FixedPoint {
 public:
  // Held as two halves, because the compiler moves a whole __int128 through local memory to shuffle it.
  struct Integer {
    Count lower;
    long long upper;

    __device__ Integer operator+(const Integer& other) const {
      const Count sum = lower + other.lower;
      return {sum, upper + other.upper + (sum < lower)};
    }
  };

  __device__ explicit FixedPoint(double finite_bound) {
    const int shift = finite_bound > 0 ? 53 - ilogb(finite_bound) : 0;
    first_scale_ = scalbn(1.0, shift / 2);
    second_scale_ = scalbn(1.0, shift - shift / 2);
  }

  __device__ Integer encode(double term) const {
    const double scaled = term * first_scale_ * second_scale_;
    const double floored = floor(scaled);
    const auto whole = static_cast<long long>(floored);
    const auto fraction = static_cast<Count>((scaled - floored) * kOne);
    return Integer{static_cast<Count>(whole) << 32, whole >> 32} + Integer{fraction, 0};
  }

  __device__ double decode(Integer sum) const {
    const double units = static_cast<double>(sum.upper) * 0x1p64 + static_cast<double>(sum.lower);
    return units / kOne / first_scale_ / second_scale_;
  }

 private:
  static constexpr double kOne = 0x1p32;
  // Their product, a power of two, would overflow for a subnormal bound.
  double first_scale_;
  double second_scale_;
};

}  // namespace fusedloss
