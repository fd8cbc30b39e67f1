// The whole selection of a short input, in one launch of one block.
#pragma once

#include "radix.cuh"
#include "tail.cuh"

namespace fusedloss {

struct SumAndNans {
  double sum;
  Count nans;

  __device__ SumAndNans operator+(const SumAndNans& other) const { return {sum + other.sum, nans + other.nans}; }
};

template <class F>
FUSEDLOSS_KERNEL select_in_one_block(Problem<F> problem) {
  using Real = typename F::Real;
  const TailSize size = tail_size(problem);
  if (problem.items.length() == 0) {
    if (threadIdx.x == 0) conclude(problem, size, Boundary::at(-INFINITY, 0, 0, 0.0));
    return;
  }

  const Search search = search_in_block(problem.items, size.rank);
  const Real threshold = item_of<F>(search.prefix);
  double sum = 0;
  bool saw_nan = false;
  problem.items.sweep(Share::alone(), [&](typename F::Bits bits) {
    const Real item = F::decode(bits);
    saw_nan |= item != item;
    if (item > threshold) sum += item;
  });

  const SumAndNans total = block_sum(SumAndNans{sum, saw_nan});
  if (threadIdx.x != 0) return;
  const Boundary boundary = Boundary::at(threshold, size.rank - search.rank, search.matching, total.sum);
  conclude(problem, size, total.nans ? Boundary::nan() : boundary);
}

}  // namespace fusedloss
