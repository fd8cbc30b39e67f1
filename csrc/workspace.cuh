// Which method serves which batch, and the memory through which its kernels pass on their results.
//
// What one block reads from another of the same launch is a Posted value. All else is read in a later launch.
#pragma once

#include "radix.cuh"
#include "short_rows.cuh"
#include "sums.cuh"
#include "turns.cuh"

namespace fusedloss {

constexpr Count kOneBlockMax = 1 << 15;
constexpr Count kVeryLongMin = 1 << 21;
constexpr Count kLoneBracketMin = 1 << 22;  // A shorter row, if it is alone, stays in L2, where a second read is cheap.
constexpr Count kItemsMax = Count{1} << 40;
constexpr int kBlocksMax = kThreads;  // For one row. The concluding block gives each block's sum a thread.

constexpr unsigned kSmallSample = 1 << 13;  // One block holds it in registers.
constexpr unsigned kLargeSample = 1 << 15;

enum class Method { kTeams, kOneBlock, kManyBlocks, kBracketThenOneBlock, kBracketThenManyBlocks };

inline Method method_for(Count rows, Count length) {
  if (length <= kShortMax) return Method::kTeams;
  if (length <= kOneBlockMax) return Method::kOneBlock;
  if (rows == 1 && length < kLoneBracketMin) return Method::kManyBlocks;
  return length < kVeryLongMin ? Method::kBracketThenOneBlock : Method::kBracketThenManyBlocks;
}

inline unsigned sample_size_for(Method method) {
  return method == Method::kBracketThenManyBlocks ? kLargeSample
         : method == Method::kBracketThenOneBlock ? kSmallSample
                                                  : 0;
}

// Each end of the window has a bracket of two pivots. From the largest item down, a row falls into:
//
//   gap 0, dropped | pivot 0 | gap 1, buffered | pivot 1 | gap 2, kept | pivot 2 | gap 3, buffered | pivot 3 | dropped
constexpr int kPivots = 2 * kEnds;

// How items fell around the pivots. An item equal to several counts at the first. Gap 3 is not counted here.
template <class Number>
struct Tally {
  static constexpr int kCounts = 2 * kPivots;
  Number counts[kCounts];

  __device__ Number& in_gap(int gap) { return counts[gap]; }
  __device__ Number& nans() { return counts[kPivots - 1]; }
  __device__ Number& at_pivot(int pivot) { return counts[kPivots + pivot]; }

  template <class Other>
  __device__ Tally operator+(const Tally<Other>& other) const {
    Tally sum;
#pragma unroll
    for (int i = 0; i < kCounts; ++i) sum.counts[i] = counts[i] + other.counts[i];
    return sum;
  }
};

// One row's pivots, and how its items fell around them. It must start zeroed.
struct alignas(16) Brackets {
  Turns turns;
  Posted<Count> chosen_keys[kPivots];
  Tally<Count> tally;
  Count buffered;  // The items in gaps 1 and 3.

  // A pivot that was chosen above the one before it falls to that one.
  __device__ Count pivot_key(int pivot) const {
    Count key = chosen_keys[0].read();
    for (int later = 1; later <= pivot; ++later) key = smaller(key, chosen_keys[later].read());
    return key;
  }
};

// What the stages of one row's radix select by many blocks leave for each other. It must start zeroed.
template <class F>
struct alignas(16) Stages {
  Turns turns;
  Posted<Count> highest_key;
  Posted<Count> complement_of_lowest_key;
  Posted<Search> searches[kLevels<F>][kEnds];  // Before each digit.
  Posted<Count> histograms[kLevels<F>][kEnds][kBins];
  Posted<Integer128> sums[kBlocksMax];
};

// Arrays with an entry or a stretch for each row. Those that the method does not use are empty.
template <class F>
class Workspace {
 public:
  using Bits = typename F::Bits;

  // `brackets` is the most that the window can need apart from each other, 1 or 2.
  Workspace(void* memory, Count rows, Count length, int brackets) : memory_(static_cast<char*>(memory)) {
    const Method method = method_for(rows, length);
    const bool is_very_long = method == Method::kBracketThenManyBlocks;
    const bool is_bracketed = sample_size_for(method) > 0;
    // The widest bracket is expected to hold 1/36 of the row with the large sample, and 1/17 with the small one.
    constexpr Count kPerLoad = Span<F>::kPerLoad;
    capacity_ = is_bracketed ? brackets * (length / (is_very_long ? 16 : 12)) / kPerLoad * kPerLoad : 0;
    blocks_max_ = static_cast<unsigned>(smaller<Count>(kBlocksMax, Span<F>(nullptr, length).tiles()));

    brackets_at_ = is_very_long || method == Method::kManyBlocks ? rows * sizeof(Stages<F>) : 0;
    sums_at_ = brackets_at_ + (is_bracketed ? rows * sizeof(Brackets) : 0);
    samples_at_ = sums_at_ + (is_bracketed ? rows * blocks_max_ * sizeof(Sum) : 0);
    buffers_at_ = samples_at_ + (is_very_long ? rows * kLargeSample * sizeof(Bits) : 0);
    bytes_ = buffers_at_ + rows * capacity_ * sizeof(Bits);
  }

  Count bytes() const { return bytes_; }
  unsigned blocks_max() const { return blocks_max_; }
  __device__ bool is_bracketed() const { return capacity_ > 0; }
  __device__ Count capacity() const { return capacity_; }

  __device__ Stages<F>& stages(Count row) const { return array<Stages<F>>(0)[row]; }
  __device__ Brackets& brackets(Count row) const { return array<Brackets>(brackets_at_)[row]; }
  // Each block's sum of the items in the gap between the brackets.
  __device__ Sum* middle_sums(Count row) const { return array<Sum>(sums_at_) + row * blocks_max_; }
  __device__ Bits* sample(Count row) const { return array<Bits>(samples_at_) + row * kLargeSample; }
  // The items strictly inside either bracket, in no particular order.
  __device__ Bits* buffer(Count row) const { return array<Bits>(buffers_at_) + row * capacity_; }

 private:
  template <class T>
  __device__ T* array(Count offset) const {
    return reinterpret_cast<T*>(memory_ + offset);
  }

  char* memory_;
  Count brackets_at_, sums_at_, samples_at_, buffers_at_, bytes_;
  Count capacity_;
  unsigned blocks_max_;
};

}  // namespace fusedloss
