// The main pass over long rows: one read that splits the items by the pivots of both ends.
#pragma once

#include "pivots.cuh"

namespace fusedloss {

// One warp's items on their way to the buffer, in shared memory. It keeps atomics on the buffer's length rare.
template <class F>
class Tray {
 public:
  using Bits = typename F::Bits;
  static constexpr unsigned kFull = 512 / sizeof(Bits);

  __device__ void open() {
    if (lane_index() == 0) length_ = 0;
    __syncwarp();
  }

  __device__ void push(Bits bits) { items_[atomicAdd(&length_, 1u)] = bits; }

  // The whole warp calls this. What does not fit in the buffer is counted and dropped.
  __device__ void flush_if_at_least(unsigned minimum, const Workspace<F>& workspace, unsigned row) {
    __syncwarp();
    const unsigned length = length_;
    __syncwarp();
    if (length < minimum) return;
    Count start = 0;
    if (lane_index() == 0) start = atomicAdd(&workspace.brackets(row).buffered, Count{length});
    start = __shfl_sync(kWholeWarp, start, 0);
#pragma unroll 1
    for (unsigned i = lane_index(); i < length && start + i < workspace.capacity(); i += kWarpSize) {
      workspace.buffer(row)[start + i] = items_[i];
    }
    open();
  }

 private:
  unsigned length_;
  Bits items_[kFull + Span<F>::kPerTile / kWarps];  // Nearly full, and then a whole tile inside the brackets.
};

// Ties with a pivot are only counted, so saturated or masked data does not fill the buffer.
template <class F>
__device__ __forceinline__ void partition_share(Span<F> items, Share share, const Workspace<F>& workspace, unsigned row,
                                                Tray<F>& tray) {
  using Real = typename F::Real;
  tray.open();

  Real pivots[kPivots];
#pragma unroll
  for (int i = 0; i < kPivots; ++i) pivots[i] = item_of<F>(workspace.brackets(row).pivot_key(i));
  Tally<unsigned> tally = {};
  OrderedSum<F> middle_sum;

  const auto classify = [&](typename F::Bits bits) {
    const Real item = F::decode(bits);
    const auto is_in_gap = [&](int gap) { return pivots[gap] < item && item < pivots[gap - 1]; };
    const bool is_above = item > pivots[0], is_middle = is_in_gap(2);
    if (is_above) ++tally.in_gap(0);
    if (is_middle) {
      ++tally.in_gap(2);
      middle_sum.add(item);
    }
    // Nearly all items leave here, which keeps the pass within the instructions that its memory traffic hides.
    if (is_above || is_middle || item < pivots[3]) return;
    if (is_in_gap(1) || is_in_gap(3)) {
      tally.in_gap(1) += is_in_gap(1);
      tray.push(bits);
    } else {
#pragma unroll
      for (int i = 0; i < kPivots; ++i) tally.at_pivot(i) += item == pivots[i];
      tally.nans() += item != item;
    }
  };
  const auto close_tile = [&](unsigned least_to_flush) {
    middle_sum.close_tile();
    tray.flush_if_at_least(least_to_flush, workspace, row);
  };
  items.sweep(share, classify, [&] { close_tile(Tray<F>::kFull); });
  close_tile(1);

#pragma unroll
  for (int i = 1; i < kPivots; ++i) tally.at_pivot(i) = pivots[i] == pivots[i - 1] ? 0 : tally.at_pivot(i);
  const Sum sum = block_sum(middle_sum.total());
  if (threadIdx.x == 0) workspace.middle_sums(row)[share.index] = sum;
  const Tally<Count> total = block_sum(Tally<Count>{} + tally);
  if (threadIdx.x != 0) return;
#pragma unroll
  for (int i = 0; i < Tally<Count>::kCounts; ++i) atomicAdd(&workspace.brackets(row).tally.counts[i], total.counts[i]);
}

// `blocks` turns share each row. With the large sample a turn for each end comes first, and chooses its pivots.
template <class F>
FUSEDLOSS_KERNEL partition(Batch<F> batch, Workspace<F> workspace, unsigned pivot_turns, unsigned blocks) {
  // Side by side they would not fit in the 48 KB that a block may declare.
  __shared__ union {
    Radix<F> radix;
    Tray<F> trays[kWarps];
  } memory;
  const unsigned row = blockIdx.x % batch.rows;
  Brackets& brackets = workspace.brackets(row);
  const unsigned turn = brackets.turns.take();
  if (turn < pivot_turns) {
    choose_pivots(batch, row, turn, Span<F>(workspace.sample(row), kLargeSample), memory.radix, brackets);
    brackets.turns.finish();
  } else {
    brackets.turns.wait_for_turns_before(pivot_turns);
    const Share share = Share::among(turn - pivot_turns, blocks);
    partition_share(batch.row(row), share, workspace, row, memory.trays[warp_index()]);
  }
}

}  // namespace fusedloss
