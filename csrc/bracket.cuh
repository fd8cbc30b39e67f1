// The sampled bracket: two pivots that almost surely enclose the threshold, and one pass that splits the items by them.
#pragma once

#include "tail.cuh"
#include "workspace.cuh"

namespace fusedloss {

// One index in each of kSampleSize equal stretches. They are scattered, as a fixed stride fails on periodic data.
__host__ __device__ inline Count sample_position(unsigned index, Count length) {
  Count hash = (index + Count{1}) * 0x9e3779b97f4a7c15;  // SplitMix64's multipliers.
  hash = (hash ^ hash >> 30) * 0xbf58476d1ce4e5b9;
  hash = (hash ^ hash >> 27) * 0x94d049bb133111eb;
  const Count start = index * length / kSampleSize;
  const Count end = (index + Count{1}) * length / kSampleSize;
  return start + ((hash >> 32) * (end - start) >> 32);
}

// A thread for each item of the sample. They also zero the state, which saves a memset.
template <class F>
FUSEDLOSS_KERNEL draw_sample(Problem<F> problem, Workspace<F> workspace) {
  const unsigned index = blockIdx.x * kThreads + threadIdx.x;
  workspace.sample[index] = problem.items[sample_position(index, problem.items.length())];
  static_assert(sizeof(State<F>) <= kSampleSize * sizeof(uint4));
  if (index < sizeof(State<F>) / sizeof(uint4)) reinterpret_cast<uint4*>(workspace.state)[index] = {};
}

constexpr unsigned kPivots = 2;

// One block finds each pivot. A pivot beyond the sample's end is an infinity.
template <class F>
__device__ __forceinline__ void choose_pivot(const Problem<F>& problem, const Workspace<F>& workspace, bool is_high,
                                             unsigned* bins) {
  const double fraction = static_cast<double>(tail_size(problem).rank) / static_cast<double>(problem.items.length());
  const double expected = kSampleSize * fraction;
  // Five binomial deviations. The constant covers the skew where few sampled items are expected.
  const double margin = 5 * sqrt(expected * (1 - fraction)) + 8;
  const double rank = is_high ? floor(expected - margin) : ceil(expected + margin);

  Count key = is_high ? Count{F::kHighestKey} : Count{F::kLowestKey};
  if (rank >= 1 && rank <= kSampleSize) {
    key = search_in_block(Span<F>(workspace.sample, kSampleSize), static_cast<Count>(rank), bins).prefix;
  }
  if (threadIdx.x == 0) (is_high ? workspace.state->high_key : workspace.state->low_key).write(key);
}

// One warp's items on their way to the buffer, in shared memory. Batches keep atomics on the buffer's length rare.
template <class F>
class Batch {
 public:
  using Bits = typename F::Bits;
  static constexpr unsigned kFull = 512 / sizeof(Bits);

  __device__ void open() {
    if (lane_index() == 0) length_ = 0;
    __syncwarp();
  }

  __device__ void push(Bits bits) { items_[atomicAdd(&length_, 1u)] = bits; }

  // The whole warp calls this. What does not fit in the buffer is counted and dropped.
  __device__ void flush_if_at_least(unsigned minimum, const Workspace<F>& workspace) {
    __syncwarp();
    const unsigned length = length_;
    __syncwarp();
    if (length < minimum) return;
    Count start = 0;
    if (lane_index() == 0) start = atomicAdd(&workspace.state->tally.between, Count{length});
    start = __shfl_sync(kWholeWarp, start, 0);
    for (unsigned i = lane_index(); i < length && start + i < workspace.capacity; i += kWarpSize) {
      workspace.buffer[start + i] = items_[i];
    }
    open();
  }

 private:
  unsigned length_;
  Bits items_[kFull + Span<F>::kPerTile / kWarps];  // An unfinished batch, and then a whole tile between the pivots.
};

struct PartitionTotals {
  BracketSums sums;
  Count above;
  Count at_high;
  Count at_low;
  Count nans;

  __device__ PartitionTotals operator+(const PartitionTotals& other) const {
    return {sums + other.sums, above + other.above, at_high + other.at_high, at_low + other.at_low, nans + other.nans};
  }
};

// The main pass. Ties with a pivot are only counted, so saturated or masked data does not fill the buffer.
template <class F>
__device__ __forceinline__ void partition_share(Span<F> items, Share share, const Workspace<F>& workspace,
                                                Batch<F>& batch) {
  using Real = typename F::Real;
  batch.open();

  State<F>& state = *workspace.state;
  const Real high = item_of<F>(state.high_key.read());
  const Real low = item_of<F>(state.low_key.read());
  unsigned above = 0, at_high = 0, at_low = 0, nans = 0;
  OrderedSum<F> sum_above, sum_between;

  const auto classify = [&](typename F::Bits bits) {
    const Real item = F::decode(bits);
    const bool is_above = item > high;
    above += is_above;
    sum_above.add(is_above ? item : Real{0});
    // Nearly all items leave here, which keeps the pass within the instructions that its memory traffic hides.
    if (is_above || item < low) return;
    if (low < item && item < high) {
      sum_between.add(item);
      batch.push(bits);
    } else {
      at_high += item == high;
      at_low += item == low;
      nans += item != item;
    }
  };
  const auto close_tile = [&](unsigned least_to_flush) {
    sum_above.close_tile();
    sum_between.close_tile();
    batch.flush_if_at_least(least_to_flush, workspace);
  };
  items.sweep(share, classify, [&] { close_tile(Batch<F>::kFull); });
  close_tile(1);

  const PartitionTotals totals = block_sum(
      PartitionTotals{{sum_above.total(), sum_between.total()}, above, at_high, low == high ? 0 : at_low, nans});
  if (threadIdx.x != 0) return;
  state.bracket_sums[share.index] = totals.sums;
  atomicAdd(&state.tally.above, totals.above);
  atomicAdd(&state.tally.at_high, totals.at_high);
  atomicAdd(&state.tally.at_low, totals.at_low);
  atomicAdd(&state.tally.nans, totals.nans);
}

// kPivots turns to choose the pivots, and then the rest of the grid shares the main pass.
template <class F>
FUSEDLOSS_KERNEL partition(Problem<F> problem, Workspace<F> workspace) {
  // Side by side they would not fit in the 48 KB that a block may declare.
  __shared__ union {
    unsigned bins[kBins];
    Batch<F> batches[kWarps];
  } memory;
  Turns& turns = workspace.state->bracket_turns;
  const unsigned turn = turns.take();
  if (turn < kPivots) {
    choose_pivot(problem, workspace, turn == 0, memory.bins);
    turns.finish();
  } else {
    turns.wait_for_turns_before(kPivots);
    partition_share(problem.items, {turn - kPivots, gridDim.x - kPivots}, workspace, memory.batches[warp_index()]);
  }
}

// Where the threshold turned out to be.
enum class Place { kNowhere, kHighPivot, kBuffer, kLowPivot, kAnyItem };

struct Verdict {
  Place place;
  Count above;  // How many items are greater than everything in that place.
};

// kNowhere means that an item is NaN. kAnyItem means that there was no bracket, or that it missed or overflowed.
template <class F>
__device__ Verdict judge_bracket(const Workspace<F>& workspace, Count rank) {
  if (workspace.capacity == 0) return {Place::kAnyItem, 0};
  const Tally tally = workspace.state->tally;
  const Count from_high = tally.above + tally.at_high;
  const Count above_low = from_high + tally.between;
  if (tally.nans) return {Place::kNowhere, 0};
  if (rank <= tally.above || rank > above_low + tally.at_low) return {Place::kAnyItem, 0};
  if (rank <= from_high) return {Place::kHighPivot, tally.above};
  if (rank > above_low) return {Place::kLowPivot, above_low};
  if (tally.between > workspace.capacity) return {Place::kAnyItem, 0};
  return {Place::kBuffer, from_high};
}

}  // namespace fusedloss
