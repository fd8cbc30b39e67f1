// The size of the tail, and its value and shares once the threshold is known.
// fusedloss/selection/tail.py is the twin of this file.
#pragma once

#include <cfloat>
#include <cmath>

#include "span.cuh"
#include "sums.cuh"

namespace fusedloss {

// The arguments of fusedloss_select.
template <class F>
struct Problem {
  Span<F> items;
  const double* count;
  double alpha;
  double alpha_error;
  double item_limit;  // 0 if alpha sizes the tail.
  bool exact;
  bool mean;
  typename F::Real* value;
  double* cut;
};

struct TailSize {
  double masked;
  double k;    // The tail's total weight.
  Count rank;  // The threshold's, 1 being the largest item. Some item has it, unless there is none.
};

// The item of a given rank and what surrounds it. All four are NaN if any item is.
struct Boundary {
  double threshold;
  double above;
  double ties;
  Sum sum_above;

  __device__ static Boundary nan() { return {NAN, NAN, NAN, {NAN, NAN}}; }

  __device__ static Boundary at(double threshold, Count above, Count ties, Sum sum_above) {
    return {threshold, static_cast<double>(above), static_cast<double>(ties), sum_above};
  }
};

template <class F>
__device__ TailSize tail_size(const Problem<F>& problem) {
  const double length = static_cast<double>(problem.items.length());
  const double n = problem.count ? *problem.count : length;
  const double product = problem.alpha * n;
  // 0.07 * 100 is 7.000000000000001, which must not reach for an eighth item.
  const double size = fabs(product - rint(product)) <= product * problem.alpha_error ? rint(product) : product;
  const double rank = problem.item_limit > 0 ? fmin(n, problem.item_limit) : ceil(size);
  const double k = problem.exact && problem.item_limit == 0 ? size : rank;
  return {length - n, k, static_cast<Count>(fmax(1.0, fmin(rank, length)))};
}

// The value of a tail whose threshold is finite.
template <class F>
__device__ double tail_value(const Boundary& boundary, double divisor, double weight_at, bool mean) {
  const double plain = boundary.sum_above.plain / divisor + weight_at * boundary.threshold;
  const double shrunk = boundary.sum_above.shrunk / divisor + weight_at * (boundary.threshold * kShrink);
  const double value = fabs(plain) < INFINITY ? plain : shrunk / kShrink;
  // Rounding must not carry a mean of finite items past the largest finite number.
  constexpr double kLargest = F::kBits == 64 ? DBL_MAX : FLT_MAX;
  return mean && fabs(shrunk) < INFINITY ? fmax(-kLargest, fmin(value, kLargest)) : value;
}

// Writes value and cut. The boundary's ties include the masked items if its threshold is -inf.
template <class F>
__device__ void conclude(const Problem<F>& problem, const Boundary& boundary) {
  const TailSize size = tail_size(problem);
  const double threshold = boundary.threshold;
  const double ties = threshold == -INFINITY ? boundary.ties - size.masked : boundary.ties;
  const double divisor = problem.mean && size.k > 0 ? size.k : 1.0;
  const double weight_at = (size.k - boundary.above) / divisor;
  const double value =
      fabs(threshold) == INFINITY ? threshold : tail_value<F>(boundary, divisor, weight_at, problem.mean);
  *problem.value = static_cast<typename F::Real>(size.k > 0 ? value : 0.0);
  problem.cut[0] = threshold;
  problem.cut[1] = threshold != threshold ? threshold : size.k > 0 ? 1.0 / divisor : 0.0;
  problem.cut[2] = weight_at / (ties == 0 ? 1.0 : ties);
  problem.cut[3] = threshold != threshold ? threshold : INFINITY;
  problem.cut[4] = problem.cut[threshold == INFINITY ? 2 : 1];
  problem.cut[5] = size.k;
}

}  // namespace fusedloss
