// The size switches, and the memory through which the kernels of a long selection pass on their results.
//
// What one block reads from another of the same launch is a Posted value. All else is read in a later launch.
#pragma once

#include "radix.cuh"
#include "sums.cuh"
#include "turns.cuh"

namespace fusedloss {

constexpr Count kOneBlockMax = 1 << 15;
constexpr Count kBracketMin = 1 << 22;  // Below it the items stay in L2, so reading them again is cheap.
constexpr Count kLengthMax = Count{1} << 40;
constexpr unsigned kSampleSize = 1 << 15;
constexpr int kBlocksMax = kThreads;  // The concluding block gives each block's sums a thread.

// How the items fell around the pivots. An item equal to both counts as at the high one.
struct Tally {
  Count above;
  Count at_high;
  Count between;
  Count at_low;
  Count nans;
};

struct BracketSums {
  Sum above;
  Sum between;

  __device__ BracketSums operator+(const BracketSums& other) const {
    return {above + other.above, between + other.between};
  }
};

// All that one selection keeps besides items. The first stream operation zeroes it.
template <class F>
struct alignas(16) State {
  Turns bracket_turns;
  Posted<Count> high_key;
  Posted<Count> low_key;
  Tally tally;
  BracketSums bracket_sums[kBlocksMax];

  Turns radix_turns;
  Posted<Count> highest_candidate_key;
  Posted<Search> searches[kLevels<F>];  // Before each digit.
  Posted<Count> histograms[kLevels<F>][kBins];
  Posted<Integer128> candidate_sums[kBlocksMax];
};

template <class F>
struct Workspace {
  using Bits = typename F::Bits;

  State<F>* state;
  Bits* sample;
  Bits* buffer;    // The items strictly between the pivots, in no particular order.
  Count capacity;  // Of the buffer. It is 0 if the input is too short for a bracket.

  // Twice what the widest bracket is expected to hold.
  static Count capacity_for(Count length) { return length < kBracketMin ? 0 : length / 16; }

  static Count bytes_for(Count length) {
    if (length <= kOneBlockMax) return 0;
    const Count capacity = capacity_for(length);
    return sizeof(State<F>) + (capacity ? kSampleSize + capacity : 0) * sizeof(Bits);
  }

  static Workspace carve(void* memory, Count length) {
    State<F>* state = static_cast<State<F>*>(memory);
    const Count capacity = capacity_for(length);
    if (capacity == 0) return {state, nullptr, nullptr, 0};
    Bits* sample = reinterpret_cast<Bits*>(state + 1);
    return {state, sample, sample + kSampleSize, capacity};
  }
};

}  // namespace fusedloss
