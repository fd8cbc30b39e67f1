// The radix select by one block for each row: all of a middling row's selection, and the end of a long one's.
#pragma once

#include "candidates.cuh"

namespace fusedloss {

// Each level has a fixed cost for every warp, so a shorter row gets fewer of them and shares its SM with more rows.
inline unsigned block_size_for(Count length) {
  unsigned threads = kThreads;
  while (threads > 128 && length <= threads * 8) threads /= 2;
  return threads;
}

template <class F>
FUSEDLOSS_KERNEL select_in_one_block(Batch<F> batch, Workspace<F> workspace, unsigned partition_blocks) {
  __shared__ Candidates<F> candidates;
  Radix<F>& radix = candidates.radix;
  const Count row = blockIdx.x;
  candidates.find(batch, workspace, row);

  Extent<F> extent = {};
#pragma unroll 1
  for (int level = 0; level < Candidates<F>::kLastLevel; ++level) {
    const Extent<F> of_thread = candidates.count_level(Share::alone(), level);
    if (level == 0) extent = block_sum(of_thread);
    radix.pick_digits(level);
  }
  const Integer128 sum = candidates.count_last_level(Share::alone(), extent);
  radix.pick_digits(Candidates<F>::kLastLevel);
  const auto count_of = [&](int histogram, unsigned bin) { return radix.bins[histogram][bin]; };
  candidates.finish(batch, workspace, row, partition_blocks, extent, sum, count_of);
}

}  // namespace fusedloss
