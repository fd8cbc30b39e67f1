// The radix select by many blocks for each row, in one launch: a stage of blocks for each digit, then one block that
// concludes.
#pragma once

#include "candidates.cuh"

namespace fusedloss {

template <class F>
__device__ auto counts_of_level(const Stages<F>& stages, int level) {
  return [&stages, level](int histogram, unsigned bin) { return stages.histograms[level][histogram][bin].read(); };
}

template <class F>
__device__ Extent<F> extent_of(const Stages<F>& stages) {
  using Key = typename F::Key;
  return {static_cast<Key>(~stages.complement_of_lowest_key.read()), static_cast<Key>(stages.highest_key.read())};
}

// Brings the searches to `level` digits. Every block picks the newest digit for itself, which saves a stage.
template <class F>
__device__ __forceinline__ void resume_searches(Radix<F>& radix, const Stages<F>& stages, int level) {
  if (threadIdx.x < kEnds) radix.searches[threadIdx.x] = stages.searches[level - 1][threadIdx.x].read();
  __syncthreads();
  radix.pick_digits(level - 1, counts_of_level(stages, level - 1));
}

// A block's work. It stays in shared memory, as the loops over float64 items have no register to spare for it.
struct Assignment {
  unsigned row;
  int level;
  unsigned index;  // Among the level's blocks.
};

template <class F>
__device__ __forceinline__ void count_and_post(Candidates<F>& candidates, const Workspace<F>& workspace,
                                               const Assignment& mine, unsigned blocks) {
  const auto stages = [&]() -> Stages<F>& { return workspace.stages(mine.row); };
  const Radix<F>& radix = candidates.radix;
  const Share share = Share::among(mine.index, blocks);
  if (mine.index == 0 && threadIdx.x < kEnds) {
    stages().searches[mine.level][threadIdx.x].write(radix.searches[threadIdx.x]);
  }

  if (mine.level == Candidates<F>::kLastLevel) {
    const Integer128 sum = block_sum(candidates.count_last_level(share, extent_of(stages())));
    if (threadIdx.x == 0) stages().sums[mine.index].write(sum);
  } else if (const Extent<F> of_thread = candidates.count_level(share, mine.level); mine.level == 0) {
    const Extent<F> extent = block_sum(of_thread);
    if (threadIdx.x == 0) {
      stages().highest_key.raise_to(extent.highest);
      stages().complement_of_lowest_key.raise_to(~Count{extent.lowest});
    }
  }

  for (int end = 0; end < kEnds; ++end) {
    if (!radix.has_histogram(end, mine.level)) continue;
    Posted<Count>* histogram = stages().histograms[mine.level][end];
    for (unsigned bin = threadIdx.x; bin < kBins; bin += kThreads) {
      if (radix.bins[end][bin]) histogram[bin].add(radix.bins[end][bin]);
    }
  }
}

// Each row has `blocks` turns for each level, and one more. As many shared it in the main pass, if there was one.
template <class F>
FUSEDLOSS_KERNEL select_in_many_blocks(Batch<F> batch, Workspace<F> workspace, unsigned blocks) {
  __shared__ Candidates<F> candidates;
  __shared__ Assignment mine;
  // Blocks tend to start in the order of their indices, and so every row's first stage starts before any row's second.
  const unsigned row = blockIdx.x % batch.rows;
  Stages<F>& stages = workspace.stages(row);
  const unsigned turn = stages.turns.take();
  if (threadIdx.x == 0) mine = {row, static_cast<int>(turn / blocks), turn % blocks};
  candidates.find(batch, workspace, row);

  stages.turns.wait_for_turns_before(mine.level * blocks);
  const bool has_items = mine.index < candidates.items().tiles();
  if (has_items && mine.level > 0) resume_searches(candidates.radix, stages, mine.level);
  if (mine.level < kLevels<F>) {
    if (has_items) count_and_post(candidates, workspace, mine, blocks);
    workspace.stages(mine.row).turns.finish();
  } else {
    const auto count_of = counts_of_level(stages, Candidates<F>::kLastLevel);
    candidates.finish(batch, workspace, row, blocks, extent_of(stages), stages.sums[threadIdx.x].read(), count_of);
  }
}

}  // namespace fusedloss
