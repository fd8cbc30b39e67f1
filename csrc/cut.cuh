// The value and the cut, once the ends of the window have been found.
// fusedloss/selection/cut.py is the twin of this file.
#pragma once

#include <cfloat>

#include "batch.cuh"
#include "sums.cuh"

namespace fusedloss {

constexpr int kCutLength = 6;

// Two values that enclose the kept items, and how a row falls around them. Masked items count as items at -inf.
struct Boundary {
  bool has_nan;  // If so, the rest means nothing.
  double high;
  double low;
  double above_high;
  double at_high;
  double between;
  double at_low;
  Sum sum_between;
};

// `at_ends` is what the items at the two ends add to the value.
template <class F>
__device__ double value_of(const Sum& between, double divisor, const Sum& at_ends, bool mean) {
  const double plain = between.plain / divisor + at_ends.plain;
  const double shrunk = between.shrunk / divisor + at_ends.shrunk;
  const double value = fabs(plain) < INFINITY ? plain : shrunk / kShrink;
  // Rounding must not carry a mean of finite items past the largest finite number.
  constexpr double kLargest = F::kBits == 64 ? DBL_MAX : FLT_MAX;
  return mean && fabs(shrunk) < INFINITY ? fmax(-kLargest, fmin(value, kLargest)) : value;
}

// Writes the row's value and cut.
template <class F>
__device__ void conclude(const Batch<F>& batch, Count row, const Kept& kept, const Boundary& boundary) {
  double* cut = batch.cuts + row * kCutLength;
  cut[5] = kept.k;
  if (boundary.has_nan || kept.k != kept.k) {
    batch.values[row] = NAN;
    for (int entry = 0; entry < 5; ++entry) cut[entry] = NAN;
    return;
  }

  const double high = boundary.high, low = boundary.low;
  const bool mean = batch.window.takes_mean();
  const double divisor = mean && kept.k > 0 ? kept.k : 1.0;
  const double kept_at_high = low == high ? 0.0 : boundary.above_high + boundary.at_high - kept.dropped;
  const double weight_high = kept_at_high / divisor;
  const double weight_low = (kept.k - kept_at_high - boundary.between) / divisor;
  const Sum at_ends = Sum::of_copies(low, weight_low) + Sum::of_copies(high, weight_high);
  const bool low_decides = batch.window.is_tail() && weight_low > 0 && fabs(low) == INFINITY;
  const double value = low_decides ? low : value_of<F>(boundary.sum_between, divisor, at_ends, mean);
  batch.values[row] = static_cast<typename F::Real>(value);

  const double masked = static_cast<double>(batch.length) - kept.n;
  const double at_low = low == -INFINITY ? boundary.at_low - masked : boundary.at_low;
  const double share_between = kept.k > 0 ? 1.0 / divisor : 0.0;
  const double share_at_low = at_low > 0 ? weight_low / at_low : share_between;
  cut[0] = low;
  cut[1] = share_between;
  cut[2] = share_at_low;
  cut[3] = high;
  cut[4] = low == high ? share_at_low : boundary.at_high > 0 ? weight_high / boundary.at_high : share_between;
}

}  // namespace fusedloss
