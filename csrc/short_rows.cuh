// The selection of short rows. A team of 1 to 32 lanes holds a row's keys in registers and sorts them.
#pragma once

#include "cut.cuh"

namespace fusedloss {

constexpr int kKeysPerLane = 16;
constexpr Count kShortMax = kKeysPerLane * kWarpSize;
constexpr int kShortRowThreads = 256;

inline unsigned team_size_for(Count length) {
  unsigned lanes = 1;
  while (lanes * kKeysPerLane < length) lanes *= 2;
  return lanes;
}

// One lane's part of a row. All lanes of a warp call each method together.
template <class F>
class HeldRow {
 public:
  using Key = typename F::Key;

  // Spare places hold 0, which is below the key of any item.
  __device__ HeldRow(Span<F> items, unsigned lanes) : lanes_(lanes), lane_(threadIdx.x & (lanes - 1)) {
#pragma unroll
    for (int i = 0; i < kKeysPerLane; ++i) {
      const unsigned index = i * lanes + lane_;
      keys_[i] = index < items.length() ? F::key_of(items[index]) : 0;
    }
  }

  // A bitonic sort that leaves the largest keys in the first lane. To merge two sorted runs it orders each key with its
  // mirror image, and then with the keys at half the distance, a quarter of it, and so on.
  __device__ __forceinline__ void sort() {
    sort_within_lane<kKeysPerLane>();
#pragma unroll 1
    for (unsigned run = 1; run < lanes_; run *= 2) {
#pragma unroll
      for (int i = 0; i < kKeysPerLane / 2; ++i) {
        Key &key = keys_[i], &mirror = keys_[kKeysPerLane - 1 - i];
        const Key for_key = shuffle_xor(mirror, 2 * run - 1), for_mirror = shuffle_xor(key, 2 * run - 1);
        key = one_of(key, for_key, run);
        mirror = one_of(mirror, for_mirror, run);
      }
#pragma unroll 1
      for (unsigned distance = run / 2; distance > 0; distance /= 2) {
#pragma unroll
        for (Key& key : keys_) key = one_of(key, shuffle_xor(key, distance), distance);
      }
      halve_within_lane<kKeysPerLane / 2>();
    }
  }

  // After the sort. Rank 0 gives the same as rank 1.
  __device__ __forceinline__ Key key_of_rank(unsigned rank) const {
    const unsigned position = rank ? rank - 1 : 0;
    // The least of the keys up to that place. An index would move them all to local memory.
    Key key = keys_[0];
#pragma unroll
    for (unsigned i = 1; i < kKeysPerLane; ++i) key = i <= position % kKeysPerLane ? smaller(key, keys_[i]) : key;
    return __shfl_sync(kWholeWarp, key, lane_index() - lane_ + position / kKeysPerLane);
  }

  __device__ __forceinline__ Boundary boundary_between(Key high, Key low) const {
    Totals totals = {};
    OrderedSum<F> sum;
#pragma unroll
    for (const Key key : keys_) {
      const bool is_between = low < key && key < high;
      totals.above_high += key > high;
      totals.at_high += key == high;
      totals.between += is_between;
      totals.at_low += key == low;
      sum.add(is_between ? item_of<F>(key) : 0);
    }
    sum.close_tile();
    totals.sum = sum.total();
    for (unsigned distance = lanes_ / 2; distance > 0; distance /= 2) totals = totals + shuffle_xor(totals, distance);
    return {key_of_rank(1) > F::kHighestKey,
            item_of<F>(high),
            item_of<F>(low),
            static_cast<double>(totals.above_high),
            static_cast<double>(totals.at_high),
            static_cast<double>(totals.between),
            static_cast<double>(totals.at_low),
            totals.sum};
  }

  __device__ bool is_first_lane() const { return lane_ == 0; }

 private:
  struct Totals {
    Sum sum;
    unsigned above_high, at_high, between, at_low;

    __device__ Totals operator+(const Totals& other) const {
      return {sum + other.sum, above_high + other.above_high, at_high + other.at_high, between + other.between,
              at_low + other.at_low};
    }
  };

  // Of two lanes whose highest differing bit is `bit`, the earlier keeps the larger key.
  __device__ Key one_of(Key mine, Key theirs, unsigned bit) const {
    return lane_ & bit ? smaller(mine, theirs) : larger(mine, theirs);
  }

  // Orders each key with the one whose place differs in the bits of kFlip.
  template <int kFlip>
  __device__ __forceinline__ void order_within_lane() {
#pragma unroll
    for (int i = 0; i < kKeysPerLane; ++i) {
      if (i > (i ^ kFlip)) continue;
      const Key first = keys_[i], second = keys_[i ^ kFlip];
      keys_[i] = larger(first, second);
      keys_[i ^ kFlip] = smaller(first, second);
    }
  }

  template <int kDistance>
  __device__ __forceinline__ void halve_within_lane() {
    if constexpr (kDistance > 0) {
      order_within_lane<kDistance>();
      halve_within_lane<kDistance / 2>();
    }
  }

  // Sorts each run of kRun keys.
  template <int kRun>
  __device__ __forceinline__ void sort_within_lane() {
    if constexpr (kRun > 1) {
      sort_within_lane<kRun / 2>();
      order_within_lane<kRun - 1>();
      halve_within_lane<kRun / 4>();
    }
  }

  Key keys_[kKeysPerLane];
  unsigned lanes_;
  unsigned lane_;
};

template <class F>
__global__ void __launch_bounds__(kShortRowThreads) select_in_teams(Batch<F> batch, unsigned lanes) {
  using Key = typename F::Key;
  __shared__ Fractions fractions;
  if (threadIdx.x == 0) {
    const Fractions read = batch.window.fractions();
    fractions = read;
  }

  // A team past the last row repeats it, because the shuffles need every lane.
  const Count team = Count{blockIdx.x} * (kShortRowThreads / lanes) + threadIdx.x / lanes;
  const Count row = smaller<Count>(team, batch.rows - 1);
  HeldRow<F> held(batch.row(row), lanes);
  held.sort();
  __syncthreads();

  const Kept kept = batch.kept_in(row, fractions);
  const Key first_kept = held.key_of_rank(static_cast<unsigned>(kept.dropped) + 1);
  const Key last_kept = held.key_of_rank(static_cast<unsigned>(kept.last));
  const Key high = kept.dropped > 0 ? first_kept : F::kHighestKey;
  const Boundary boundary = held.boundary_between(high, larger(last_kept, F::kLowestKey));
  if (team == row && held.is_first_lane()) conclude(batch, row, kept, boundary);
}

}  // namespace fusedloss
