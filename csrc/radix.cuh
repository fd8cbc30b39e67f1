// The steps of a radix select, which fixes the threshold's key one digit at a time from the most significant.
#pragma once

#include "span.cuh"

namespace fusedloss {

constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;

template <class F>
constexpr int kLevels = (F::kBits + kDigitBits - 1) / kDigitBits;

// What is known after some digits. After the last, `prefix` is the threshold's key and `matching` counts its ties.
struct Search {
  Count prefix;    // The digits found so far, in place, with zeros below them.
  Count rank;      // The threshold's rank among the keys that begin with them.
  Count matching;  // How many keys do.

  __device__ static Search for_rank(Count rank) { return {0, rank, 0}; }
};

template <class F>
__device__ int digit_shift(int level) {
  const int shift = F::kBits - (level + 1) * kDigitBits;
  return shift > 0 ? shift : 0;
}

// The bits of a key that the digits before `level` leave open.
template <class F>
__device__ typename F::Key undecided_bits(int level) {
  using Key = typename F::Key;
  return level == 0 ? ~Key{0} : (Key{1} << digit_shift<F>(level - 1)) - 1;
}

// Counts, in shared `bins`, the digit at `level` of the keys that match the search. `visit` sees every key.
template <class F, class Visit>
__device__ __forceinline__ void count_digits(Span<F> items, Share share, Search search, int level, unsigned* bins,
                                             Visit visit) {
  using Key = typename F::Key;
  for (unsigned bin = threadIdx.x; bin < kBins; bin += kThreads) bins[bin] = 0;
  __syncthreads();

  const Key prefix = static_cast<Key>(search.prefix);
  const Key undecided = undecided_bits<F>(level);
  const int shift = digit_shift<F>(level);
  items.sweep(share, [&](typename F::Bits bits) {
    const Key key = F::key_of(bits);
    visit(key);
    if ((key & ~undecided) == prefix) atomicAdd(&bins[(key & undecided) >> shift], 1u);
  });
  __syncthreads();
}

// Extends the search by the digit whose bin holds its rank. Every thread gets the result.
template <class F, class CountOfBin>
__device__ Search pick_digit(Search search, int level, CountOfBin count_of_bin) {
  __shared__ Search picked;
  constexpr int kBinsPerThread = kBins / kThreads;
  const unsigned top_bin = kBins - 1 - threadIdx.x * kBinsPerThread;
  Count counts[kBinsPerThread];
  Count total = 0;
#pragma unroll
  for (int i = 0; i < kBinsPerThread; ++i) {
    counts[i] = count_of_bin(top_bin - i);
    total += counts[i];
  }

  Count higher = block_sum_before(total);
#pragma unroll
  for (int i = 0; i < kBinsPerThread; ++i) {
    if (higher < search.rank && search.rank <= higher + counts[i]) {
      picked = {search.prefix | Count{top_bin - i} << digit_shift<F>(level), search.rank - higher, counts[i]};
    }
    higher += counts[i];
  }
  __syncthreads();
  return picked;
}

// The whole search, by one block with kBins shared `bins`. `rank` is from 1 to the number of items.
template <class F>
__device__ __forceinline__ Search search_in_block(Span<F> items, Count rank, unsigned* bins) {
  Search search = Search::for_rank(rank);
#pragma unroll 1
  for (int level = 0; level < kLevels<F>; ++level) {
    count_digits(items, Share::alone(), search, level, bins, [](typename F::Key) {});
    search = pick_digit<F>(search, level, [&](unsigned bin) { return bins[bin]; });
  }
  return search;
}

}  // namespace fusedloss
