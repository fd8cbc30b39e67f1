// The last step for middling and long rows: a radix select among the candidates, by one block or by many.
//
// The candidates are the buffer, or all items if there are no brackets or they failed. That is decided on the device,
// so the host queues the same launch in every case.
#pragma once

#include "workspace.cuh"

namespace fusedloss {

// The lowest and the highest of some keys.
template <class F>
struct Extent {
  typename F::Key lowest;
  typename F::Key highest;

  __device__ static Extent empty() { return {~typename F::Key{0}, 0}; }

  __device__ Extent operator+(const Extent& other) const {
    return {smaller(lowest, other.lowest), larger(highest, other.highest)};
  }
};

// One row's selection. It lives in shared memory, and the whole block calls the public methods together.
//
// The first level also finds the candidates' extent. The last also sums those that are between the ends whatever their
// last digits are, in fixed point because the buffer's order differs from run to run.
template <class F>
class Candidates {
 public:
  using Key = typename F::Key;
  static constexpr int kLastLevel = kLevels<F> - 1;

  Radix<F> radix;

  __device__ __forceinline__ void find(const Batch<F>& batch, const Workspace<F>& workspace, Count row) {
    if (threadIdx.x == 0) {
      const Kept kept = batch.kept_in(row);
      kept_ = kept;
      in_buffer_ = workspace.is_bracketed() && take_buffer(workspace, row);
      if (!in_buffer_) take_all(batch.row(row));
    }
    __syncthreads();
  }

  __device__ Span<F> items() const { return {data_, length_}; }

  // Counts a digit before the last, and returns the extent of this thread's keys.
  __device__ __forceinline__ Extent<F> count_level(Share share, int level) {
    Extent<F> extent = Extent<F>::empty();
    if (level > 0 && !radix.is_searching()) return extent;
    radix.count_digits(items(), share, level, [&](Key key) { extent = extent + Extent<F>{key, key}; });
    return extent;
  }

  // Counts the last digit, and returns this thread's sum.
  __device__ __forceinline__ Integer128 count_last_level(Share share, Extent<F> extent) {
    const Key floor = summed_above(), ceiling = summed_below();
    const FixedPoint<F> fixed_point = fixed_point_for(extent);
    Integer128 sum = {};
    radix.count_digits(items(), share, kLastLevel, [&](Key key) {
      if (floor < key && key < ceiling) sum = sum + fixed_point.encode(key);
    });
    return sum;
  }

  // After the last digit has been picked from `count_of(histogram, bin)`. The threads' `sum`s add up to the row's.
  // `blocks` is how many shared the row in the main pass.
  template <class CountOf>
  __device__ __forceinline__ void finish(const Batch<F>& batch, const Workspace<F>& workspace, Count row,
                                         unsigned blocks, Extent<F> extent, Integer128 sum, CountOf count_of) const {
    sum = block_sum(sum);
    Sum between = sum_in_last_bins(count_of);
    if (in_buffer_) between = between + sum_unbuffered(workspace, row, blocks);
    between = block_sum(between);
    if (threadIdx.x != 0) return;

    const Search high = radix.searches[kHigh], low = radix.searches[kLow];
    between = between + fixed_point_for(extent).decode(sum);
    // An open end that no pass has counted has the items at +inf below it.
    if (!in_buffer_ && !high.is_needed() && extent.highest == F::kHighestKey) between = Sum::of_copies(INFINITY, 1);
    const Count above_high = ranks_[kHigh] - high.rank, above_low = ranks_[kLow] - low.rank;
    const bool has_nan = extent.highest > F::kHighestKey || (in_buffer_ && workspace.brackets(row).tally.nans());
    conclude(batch, row, kept_,
             {has_nan, item_of<F>(high.prefix), item_of<F>(low.prefix), static_cast<double>(above_high),
              static_cast<double>(high.matching),
              static_cast<double>(high.prefix == low.prefix ? 0 : above_low - above_high - high.matching),
              static_cast<double>(low.matching), between});
  }

 private:
  // The low end is searched for even if it is open, as the items at -inf must be counted.
  __device__ void take_all(Span<F> row) {
    data_ = row.data();
    length_ = row.length();
    ranks_[kHigh] = kept_.high_rank();
    ranks_[kLow] = larger<Count>(static_cast<Count>(kept_.last), 1);
    radix.searches[kHigh] = ranks_[kHigh] ? Search::for_rank(ranks_[kHigh]) : Search::known(F::kHighestKey, 0);
    radix.searches[kLow] = Search::for_rank(ranks_[kLow]);
  }

  // False if an end is outside its bracket, or the buffer overflowed.
  __device__ bool take_buffer(const Workspace<F>& workspace, Count row) {
    Brackets& brackets = workspace.brackets(row);
    data_ = workspace.buffer(row);
    length_ = brackets.tally.nans() ? 0 : brackets.buffered;
    if (brackets.tally.nans()) {
      ranks_[kHigh] = ranks_[kLow] = 0;
      radix.searches[kHigh] = radix.searches[kLow] = Search::known(F::kHighestKey, 0);
      return true;
    }
    return length_ <= workspace.capacity() && locate(brackets, kHigh, kept_.high_rank(), F::kHighestKey) &&
           locate(brackets, kLow, kept_.low_rank(), F::kLowestKey);
  }

  // Walks down the row to the item of `rank`, or to `open_key` if the rank is 0.
  __device__ bool locate(Brackets& brackets, int end, Count rank, Count open_key) {
    Count above = 0, unbuffered_above = 0;
#pragma unroll
    for (int i = 0; i < kPivots; ++i) {
      const bool is_buffered = i % 2;
      const Count in_gap = i < kPivots - 1 ? brackets.tally.in_gap(i) : brackets.buffered - brackets.tally.in_gap(1);
      above += in_gap;
      if (rank != 0 && rank <= above) {
        ranks_[end] = rank;
        radix.searches[end] = Search::for_rank(rank - unbuffered_above);
        return is_buffered;
      }
      const Count key = brackets.pivot_key(i), ties = brackets.tally.at_pivot(i);
      if (rank != 0 ? rank <= above + ties : key == open_key) {
        ranks_[end] = above;
        radix.searches[end] = Search::known(key, ties);
        return true;
      }
      above += ties;
      unbuffered_above += is_buffered ? ties : in_gap + ties;
    }
    return false;
  }

  __device__ Key key_at(int end) const { return static_cast<Key>(radix.searches[end].prefix); }
  __device__ Key last_digit_of(int end) const {
    return radix.searches[end].is_needed() ? undecided_bits<F>(kLastLevel) : 0;
  }

  // The last level sums the keys strictly between these two.
  __device__ Key summed_above() const { return key_at(kLow) | last_digit_of(kLow); }
  __device__ Key summed_below() const { return key_at(kHigh) & ~last_digit_of(kHigh); }

  // Its unit follows the kept items, as the dropped ones may be of any size.
  __device__ FixedPoint<F> fixed_point_for(Extent<F> extent) const {
    return {larger(summed_above(), extent.lowest), smaller(summed_below(), extent.highest)};
  }

  // The items in one bin of the last digit are equal, so their count gives their sum.
  template <class CountOf>
  __device__ __forceinline__ Sum sum_in_last_bins(CountOf count_of) const {
    Sum sum = {};
#pragma unroll 1
    for (int end = 0; end < kEnds; ++end) {
      if (!radix.has_histogram(end, kLastLevel)) continue;
#pragma unroll 1
      for (unsigned bin = threadIdx.x; bin <= last_digit_of(end); bin += blockDim.x) {
        const Key key = (key_at(end) & ~last_digit_of(end)) | bin;
        const Count copies = key_at(kLow) < key && key < key_at(kHigh) ? count_of(end, bin) : 0;
        if (copies) sum = sum + Sum::of_copies(item_of<F>(key), static_cast<double>(copies));
      }
    }
    return sum;
  }

  // This thread's part of the items between the ends that the main pass only counted or summed.
  __device__ Sum sum_unbuffered(const Workspace<F>& workspace, Count row, unsigned blocks) const {
    Brackets& brackets = workspace.brackets(row);
    const Key high = key_at(kHigh), low = key_at(kLow);
    const bool keeps_middle = high >= brackets.pivot_key(1) && low <= brackets.pivot_key(2);
    const Sum sum = keeps_middle && threadIdx.x < blocks ? workspace.middle_sums(row)[threadIdx.x] : Sum{};
    if (threadIdx.x >= kPivots) return sum;
    const Count key = brackets.pivot_key(threadIdx.x);
    const Count copies = low < key && key < high ? brackets.tally.at_pivot(threadIdx.x) : 0;
    return sum + Sum::of_copies(item_of<F>(key), static_cast<double>(copies));
  }

  Kept kept_;
  const typename F::Bits* data_;
  Count length_;
  Count ranks_[kEnds];  // Less its search's rank, each is the number of the row's items above that end.
  bool in_buffer_;
};

}  // namespace fusedloss
