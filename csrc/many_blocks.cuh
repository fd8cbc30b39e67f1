// The radix select of a long input, in one launch: a stage of blocks for each digit, then one block that concludes.
//
// The candidates are the bracket's buffer, or all items, or none if the bracket settled the threshold. That is decided
// on the device, so the host queues the same launch in every case.
#pragma once

#include "bracket.cuh"

namespace fusedloss {

template <class F>
struct Candidates {
  Span<F> items;
  Count rank;  // The threshold's, among them.
};

template <class F>
__device__ Candidates<F> find_candidates(const Problem<F>& problem, const Workspace<F>& workspace, Count rank) {
  const Verdict verdict = judge_bracket(workspace, rank);
  if (verdict.place == Place::kAnyItem) return {problem.items, rank};
  const Count length = verdict.place == Place::kBuffer ? workspace.state->tally.between : 0;
  return {Span<F>(workspace.buffer, length), rank - verdict.above};
}

// The search with `level` digits known. Every block picks the newest digit for itself, which saves a stage.
template <class F>
__device__ Search resume_search(const State<F>& state, Count rank, int level) {
  if (level == 0) return Search::for_rank(rank);
  const Posted<Count>* histogram = state.histograms[level - 1];
  const Search earlier = state.searches[level - 1].read();
  return pick_digit<F>(earlier, level - 1, [&](unsigned bin) { return histogram[bin].read(); });
}

// The highest key that differs from `key` in the last digit alone.
template <class F>
__device__ typename F::Key top_of_last_digit(Count key) {
  return static_cast<typename F::Key>(key) | undecided_bits<F>(kLevels<F> - 1);
}

template <class F>
__device__ FixedPoint<F> fixed_point_above(const State<F>& state, typename F::Key key) {
  return FixedPoint<F>(key, static_cast<typename F::Key>(state.highest_candidate_key.read()));
}

// Counts one digit. The first level also finds the highest key. The last also sums the candidates that are above the
// threshold whatever its last digit is, in fixed point because the buffer's order differs from run to run.
template <class F>
__device__ __forceinline__ void count_level(State<F>& state, Candidates<F> candidates, Share share, int level) {
  using Key = typename F::Key;
  __shared__ unsigned bins[kBins];
  const Search search = resume_search(state, candidates.rank, level);
  if (share.index == 0 && threadIdx.x == 0) state.searches[level].write(search);

  if (level < kLevels<F> - 1) {
    Key highest = 0;
    count_digits(candidates.items, share, search, level, bins, [&](Key key) {
      if (key > highest) highest = key;
    });
    if (level == 0) {
      highest = block_reduce(highest, [](Key a, Key b) { return a > b ? a : b; });
      if (threadIdx.x == 0) state.highest_candidate_key.raise_to(highest);
    }
  } else {
    const Key top = top_of_last_digit<F>(search.prefix);
    const FixedPoint<F> fixed_point = fixed_point_above(state, top);
    Integer128 sum = {};
    count_digits(candidates.items, share, search, level, bins, [&](Key key) {
      if (key > top) sum = sum + fixed_point.encode(key);
    });
    sum = block_sum(sum);
    if (threadIdx.x == 0) state.candidate_sums[share.index].write(sum);
  }
  for (unsigned bin = threadIdx.x; bin < kBins; bin += kThreads) {
    if (bins[bin]) state.histograms[level][bin].add(bins[bin]);
  }
}

// The sum of the candidates above the threshold. Only thread 0 gets it.
template <class F>
__device__ Sum sum_candidates_above(const State<F>& state, Count threshold_key) {
  const auto top = top_of_last_digit<F>(threshold_key);
  // The items in one bin of the last digit are equal, so their count gives their sum.
  Sum in_bins = {};
  for (unsigned step = threadIdx.x; step < top - threshold_key; step += kThreads) {
    const Count key = top - step;
    const Count copies = state.histograms[kLevels<F> - 1][key & undecided_bits<F>(kLevels<F> - 1)].read();
    in_bins = in_bins + Sum::of_copies(item_of<F>(key), static_cast<double>(copies));
  }
  const Integer128 beyond_bins = block_sum(state.candidate_sums[threadIdx.x].read());
  in_bins = block_sum(in_bins);
  if (state.highest_candidate_key.read() == F::kHighestKey) return Sum::of_copies(INFINITY, 1);
  return in_bins + fixed_point_above(state, top).decode(beyond_bins);
}

// The whole block calls this, and only thread 0 gets the right sum.
template <class F>
__device__ Boundary assemble_boundary(const Workspace<F>& workspace, Count rank) {
  const State<F>& state = *workspace.state;
  const Tally& tally = state.tally;
  const Verdict verdict = judge_bracket(workspace, rank);
  if (verdict.place == Place::kNowhere || state.highest_candidate_key.read() > F::kHighestKey) return Boundary::nan();

  Sum above_candidates = {};
  if (verdict.place != Place::kAnyItem) {
    const BracketSums sums = block_sum(state.bracket_sums[threadIdx.x]);
    const double high = item_of<F>(state.high_key.read());
    if (verdict.place == Place::kHighPivot) return Boundary::at(high, verdict.above, tally.at_high, sums.above);
    above_candidates = sums.above + Sum::of_copies(high, static_cast<double>(tally.at_high));
    if (verdict.place == Place::kLowPivot) {
      const double low = item_of<F>(state.low_key.read());
      return Boundary::at(low, verdict.above, tally.at_low, above_candidates + sums.between);
    }
  }

  const Search search = resume_search(state, rank - verdict.above, kLevels<F>);
  const Sum sum_above = above_candidates + sum_candidates_above(state, search.prefix);
  return Boundary::at(item_of<F>(search.prefix), rank - search.rank, search.matching, sum_above);
}

// `blocks` turns for each level, and one more.
template <class F>
FUSEDLOSS_KERNEL select_among_candidates(Problem<F> problem, Workspace<F> workspace, unsigned blocks) {
  Turns& turns = workspace.state->radix_turns;
  const unsigned turn = turns.take();
  const int level = turn / blocks;
  const Share share = {turn % blocks, blocks};
  const Count rank = tail_size(problem).rank;
  const Candidates<F> candidates = find_candidates(problem, workspace, rank);

  turns.wait_for_turns_before(level * blocks);
  if (level < kLevels<F>) {
    if (share.index < candidates.items.tiles()) count_level(*workspace.state, candidates, share, level);
    turns.finish();
  } else {
    const Boundary boundary = assemble_boundary(workspace, rank);
    if (threadIdx.x == 0) conclude(problem, boundary);
  }
}

}  // namespace fusedloss
