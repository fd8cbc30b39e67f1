// A sample of a long row, and from it two pivots that almost surely enclose each end of the window.
#pragma once

#include "workspace.cuh"

namespace fusedloss {

// One index in each of `size` equal stretches. They are scattered, as a fixed stride fails on periodic data.
__host__ __device__ inline Count sample_position(unsigned index, unsigned size, Count length) {
  Count hash = (index + Count{1}) * 0x9e3779b97f4a7c15;  // SplitMix64's multipliers.
  hash = (hash ^ hash >> 30) * 0xbf58476d1ce4e5b9;
  hash = (hash ^ hash >> 27) * 0x94d049bb133111eb;
  const Count start = index * length / size;
  const Count end = (index + Count{1}) * length / size;
  return start + ((hash >> 32) * (end - start) >> 32);
}

// The ranks in the sample of a bracket's pivots. Those before its start stand for +inf, and after its end for -inf.
struct PivotRanks {
  double high;
  double low;

  __device__ static PivotRanks around(Count rank, Count length, unsigned sample_size) {
    const double fraction = static_cast<double>(rank) / static_cast<double>(length);
    const double expected = sample_size * fraction;
    // Five binomial deviations. The constant covers the skew where few sampled items are expected.
    const double margin = 5 * sqrt(expected * (1 - fraction)) + 8;
    return {floor(expected - margin), ceil(expected + margin)};
  }
};

// An open end has both pivots at its infinity. Brackets that overlap, as a median's do, are merged into the high one,
// and the low one's pivots then fall to the bottom of that.
__device__ inline PivotRanks pivot_ranks(const Kept& kept, int end, Count length, unsigned sample_size) {
  const PivotRanks at_top = {0, 0}, at_bottom = {sample_size + 1.0, sample_size + 1.0};
  const PivotRanks high = kept.high_rank() ? PivotRanks::around(kept.high_rank(), length, sample_size) : at_top;
  const PivotRanks low = kept.low_rank() ? PivotRanks::around(kept.low_rank(), length, sample_size) : at_bottom;
  if (high.low < low.high) return end == kHigh ? high : low;
  return end == kHigh ? PivotRanks{high.high, low.low} : at_top;
}

template <class F>
__device__ Search search_in_sample(double rank, unsigned sample_size) {
  if (rank < 1) return Search::known(F::kHighestKey, 0);
  return rank > sample_size ? Search::known(F::kLowestKey, 0) : Search::for_rank(static_cast<Count>(rank));
}

// One block finds the two pivots for one end of one row.
template <class F, class Sample>
__device__ __forceinline__ void choose_pivots(const Batch<F>& batch, Count row, int end, const Sample& sample,
                                              Radix<F>& radix, Brackets& brackets) {
  if (threadIdx.x == 0) {
    const auto size = static_cast<unsigned>(sample.length());
    const PivotRanks ranks = pivot_ranks(batch.kept_in(row), end, batch.length, size);
    const Search high = search_in_sample<F>(ranks.high, size), low = search_in_sample<F>(ranks.low, size);
    radix.searches[kHigh] = high;
    radix.searches[kLow] = low;
  }
  __syncthreads();
#pragma unroll 1
  for (int level = 0; level < kLevels<F> && radix.is_searching(); ++level) {
    radix.count_digits(sample, Share::among(0, 1), level, [](typename F::Key) {});
    radix.pick_digits(level);
  }
  if (threadIdx.x < kEnds) brackets.chosen_keys[2 * end + threadIdx.x].write(radix.searches[threadIdx.x].prefix);
}

// The small sample, spread over the registers of a block. It can be swept like a Span.
template <class F>
class HeldSample {
 public:
  __device__ explicit HeldSample(Span<F> items) {
#pragma unroll
    for (unsigned i = 0; i < kPerThread; ++i) {
      held_[i] = items[sample_position(i * kThreads + threadIdx.x, kSmallSample, items.length())];
    }
  }

  __device__ Count length() const { return kSmallSample; }

  template <class Visit>
  __device__ __forceinline__ void sweep(Share, Visit visit) const {
#pragma unroll
    for (const typename F::Bits bits : held_) visit(bits);
  }

 private:
  static constexpr unsigned kPerThread = kSmallSample / kThreads;
  typename F::Bits held_[kPerThread];
};

// A block for each row. It also zeroes the row's counters, which saves a memset.
template <class F>
__global__ void __launch_bounds__(kThreads, 1) choose_from_small_sample(Batch<F> batch, Workspace<F> workspace) {
  __shared__ Radix<F> radix;
  const Count row = blockIdx.x;
  Brackets& brackets = workspace.brackets(row);
  if (threadIdx.x == 0) brackets = {};
  const HeldSample<F> sample(batch.row(row));
  choose_pivots(batch, row, kHigh, sample, radix, brackets);
  __syncthreads();
  choose_pivots(batch, row, kLow, sample, radix, brackets);
}

constexpr unsigned kLargeSampleBlocks = kLargeSample / kThreads;

// A thread for each item of each row's sample. They also zero the row's counters.
template <class F>
FUSEDLOSS_KERNEL draw_large_sample(Batch<F> batch, Workspace<F> workspace) {
  const Count row = blockIdx.x / kLargeSampleBlocks;
  const unsigned index = blockIdx.x % kLargeSampleBlocks * kThreads + threadIdx.x;
  workspace.sample(row)[index] = batch.row(row)[sample_position(index, kLargeSample, batch.length)];
  static_assert(sizeof(Stages<F>) <= kLargeSample * sizeof(uint4));
  if (index < sizeof(Stages<F>) / sizeof(uint4)) reinterpret_cast<uint4*>(&workspace.stages(row))[index] = {};
  if (index == 0) workspace.brackets(row) = {};
}

}  // namespace fusedloss
