// The whole selection of a short input, in one launch of one block.
#pragma once

#include "radix.cuh"
#include "tail.cuh"

namespace fusedloss {

struct SumAndNans {
  Sum sum;
  Count nans;

  __device__ SumAndNans operator+(const SumAndNans& other) const { return {sum + other.sum, nans + other.nans}; }
};

template <class F>
FUSEDLOSS_KERNEL select_in_one_block(Problem<F> problem) {
  using Real = typename F::Real;
  __shared__ unsigned bins[kBins];
  if (problem.items.length() == 0) {
    if (threadIdx.x == 0) conclude(problem, Boundary::at(-INFINITY, 0, 0, {}));
    return;
  }

  const Count rank = tail_size(problem).rank;
  const Search search = search_in_block(problem.items, rank, bins);
  const Real threshold = item_of<F>(search.prefix);
  OrderedSum<F> sum;
  bool saw_nan = false;
  const auto add_if_above = [&](typename F::Bits bits) {
    const Real item = F::decode(bits);
    saw_nan |= item != item;
    if (item > threshold) sum.add(item);
  };
  problem.items.sweep(Share::alone(), add_if_above, [&] { sum.close_tile(); });
  sum.close_tile();

  const SumAndNans total = block_sum(SumAndNans{sum.total(), saw_nan});
  if (threadIdx.x != 0) return;
  const Boundary boundary = Boundary::at(threshold, rank - search.rank, search.matching, total.sum);
  conclude(problem, total.nans ? Boundary::nan() : boundary);
}

}  // namespace fusedloss
