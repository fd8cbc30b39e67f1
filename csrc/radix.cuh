// The steps of a radix select, which fixes a key one digit at a time from the most significant.
// It runs two searches at once, for the two ends of a window or of a bracket, so that they share each read.
#pragma once

#include "span.cuh"

namespace fusedloss {

constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;

template <class F>
constexpr int kLevels = (F::kBits + kDigitBits - 1) / kDigitBits;

constexpr int kHigh = 0, kLow = 1, kEnds = 2;

// What is known after some digits. After the last, `prefix` is the key and `matching` counts its ties.
struct Search {
  Count prefix;    // The digits found so far, in place, with zeros below them.
  Count rank;      // The key's rank among those that begin with them, or 0 if the key was known from the start.
  Count matching;  // How many keys do.

  __device__ static Search for_rank(Count rank) { return {0, rank, 0}; }
  __device__ static Search known(Count key, Count ties) { return {key, 0, ties}; }
  __device__ bool is_needed() const { return rank != 0; }
};

template <class F>
__device__ int digit_shift(int level) {
  return larger(F::kBits - (level + 1) * kDigitBits, 0);
}

// The bits of a key that the digits before `level` leave open.
template <class F>
__device__ typename F::Key undecided_bits(int level) {
  using Key = typename F::Key;
  return level == 0 ? ~Key{0} : (Key{1} << digit_shift<F>(level - 1)) - 1;
}

// It lives in shared memory. One thread sets the searches, and after a barrier the whole block calls the methods.
template <class F>
struct Radix {
  using Key = typename F::Key;

  Search searches[kEnds];
  unsigned bins[kEnds][kBins];

  __device__ bool is_searching() const { return searches[kHigh].is_needed() || searches[kLow].is_needed(); }

  // While their digits agree, as a median's nearly always do, both searches use the high one's histogram.
  __device__ int histogram_of(int end, int level) const {
    if (end == kHigh || !searches[kHigh].is_needed()) return end;
    const auto difference = static_cast<Key>(searches[kHigh].prefix ^ searches[kLow].prefix);
    return difference & ~undecided_bits<F>(level) ? kLow : kHigh;
  }

  __device__ bool has_histogram(int end, int level) const {
    return searches[end].is_needed() && histogram_of(end, level) == end;
  }

  // Counts in `bins` the digit at `level` of the keys that match each search. `visit` sees every key.
  template <class Items, class Visit>
  __device__ __forceinline__ void count_digits(const Items& items, Share share, int level, Visit visit) {
    const bool counts_high = has_histogram(kHigh, level), counts_low = has_histogram(kLow, level);
    for (unsigned bin = threadIdx.x; bin < kBins; bin += share.threads) bins[kHigh][bin] = bins[kLow][bin] = 0;
    __syncthreads();

    const Key high = static_cast<Key>(searches[kHigh].prefix), low = static_cast<Key>(searches[kLow].prefix);
    const Key undecided = undecided_bits<F>(level);
    const int shift = digit_shift<F>(level);
    items.sweep(share, [&](typename F::Bits bits) {
      const Key key = F::key_of(bits);
      visit(key);
      const bool is_high = counts_high && (key & ~undecided) == high;
      const bool is_low = counts_low && (key & ~undecided) == low;
      if (is_high || is_low) atomicAdd(&bins[is_low ? kLow : kHigh][(key & undecided) >> shift], 1u);
    });
    __syncthreads();
  }

  // Extends each search by the digit whose bin holds its rank. `count_of(histogram, bin)` gives the counts.
  template <class CountOf>
  __device__ __forceinline__ void pick_digits(int level, CountOf count_of) {
    const unsigned width = kBins / blockDim.x;
    const unsigned top_bin = kBins - 1 - threadIdx.x * width;
#pragma unroll 1
    for (int end = 0; end < kEnds; ++end) {
      const Search search = searches[end];
      if (!search.is_needed()) continue;
      const int histogram = histogram_of(end, level);
      // Each thread starts at another place in its bins, which spreads a warp over the banks of shared memory.
      Count total = 0;
#pragma unroll 4
      for (unsigned i = 0; i < width; ++i) total += count_of(histogram, top_bin - ((threadIdx.x + i) & (width - 1)));

      Count higher = block_sum_before(total);
      if (higher < search.rank && search.rank <= higher + total) {
        unsigned bin = top_bin;
        while (higher + count_of(histogram, bin) < search.rank) higher += count_of(histogram, bin--);
        const Count prefix = search.prefix | Count{bin} << digit_shift<F>(level);
        searches[end] = {prefix, search.rank - higher, count_of(histogram, bin)};
      }
      __syncthreads();
    }
  }

  __device__ __forceinline__ void pick_digits(int level) {
    pick_digits(level, [&](int histogram, unsigned bin) { return bins[histogram][bin]; });
  }
};

}  // namespace fusedloss
