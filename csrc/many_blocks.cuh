// The radix select of a long input: a launch for each digit, one for the sum, and one to conclude.
//
// The candidates are the bracket's buffer, or all items, or none if the bracket settled the threshold. That is decided
// on the device, so the host queues the same launches in every case.
#pragma once

#include "bracket.cuh"

namespace fusedloss {

template <class F>
struct Candidates {
  Span<F> items;
  Count rank;  // The threshold's, among them.

  __device__ bool has_work_for_block() const { return blockIdx.x < items.tiles(); }
};

template <class F>
__device__ Candidates<F> find_candidates(const Problem<F>& problem, const Workspace<F>& workspace) {
  const Count rank = tail_size(problem).rank;
  const Verdict verdict = judge_bracket(workspace, rank);
  if (verdict.place == Place::kAnyItem) return {problem.items, rank};
  const Count length = verdict.place == Place::kBuffer ? workspace.state->tally.between : 0;
  return {Span<F>(workspace.buffer, length), rank - verdict.above};
}

// The search with `level` digits known. Every block picks the newest digit for itself, which saves a launch.
template <class F>
__device__ Search resume_search(State<F>& state, Count rank, int level) {
  Search search = Search::for_rank(rank);
  if (level > 0) {
    const Count* histogram = state.histograms[level - 1];
    search = pick_digit<F>(state.searches[level - 1], level - 1, [&](unsigned bin) { return __ldg(histogram + bin); });
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) state.searches[level] = search;
  return search;
}

template <class F>
FUSEDLOSS_KERNEL count_level(Problem<F> problem, Workspace<F> workspace, int level) {
  __shared__ unsigned bins[kBins];
  const Candidates<F> candidates = find_candidates(problem, workspace);
  if (!candidates.has_work_for_block()) return;
  State<F>& state = *workspace.state;

  const Search search = resume_search(state, candidates.rank, level);
  Count highest = count_digits(candidates.items, Share::of_grid(), search, level, bins);
  for (unsigned bin = threadIdx.x; bin < kBins; bin += kThreads) {
    if (bins[bin]) atomicAdd(&state.histograms[level][bin], Count{bins[bin]});
  }
  if (level > 0) return;
  highest = block_reduce(highest, [](Count a, Count b) { return a > b ? a : b; });
  if (threadIdx.x == 0) atomicMax(&state.highest_candidate_key, highest);
}

// The largest magnitude among the candidates in the tail. It is infinite if one of them is, or is NaN.
template <class F>
__device__ double tail_bound(const State<F>& state, double threshold) {
  if (state.highest_candidate_key > F::kHighestKey) return INFINITY;
  return fmax(fabs(threshold), fabs(static_cast<double>(item_of<F>(state.highest_candidate_key))));
}

// The buffer's order differs from run to run, so this sum is in fixed point.
template <class F>
FUSEDLOSS_KERNEL sum_candidates(Problem<F> problem, Workspace<F> workspace) {
  using Real = typename F::Real;
  const Candidates<F> candidates = find_candidates(problem, workspace);
  if (!candidates.has_work_for_block()) return;
  State<F>& state = *workspace.state;

  const Real threshold = item_of<F>(resume_search(state, candidates.rank, kLevels<F>).prefix);
  const double bound = tail_bound(state, threshold);
  if (bound == INFINITY) return;
  const FixedPoint fixed_point(bound);
  FixedPoint::Integer sum = {};
  candidates.items.sweep(Share::of_grid(), [&](typename F::Bits bits) {
    const Real item = F::decode(bits);
    if (item > threshold) sum = sum + fixed_point.encode(item);
  });
  sum = block_sum(sum);
  if (threadIdx.x == 0) state.sums[blockIdx.x].candidates = sum;
}

template <class F>
__device__ Boundary assemble_boundary(const Workspace<F>& workspace, Count rank, const Sums& sums) {
  const State<F>& state = *workspace.state;
  const Tally& tally = state.tally;
  const Verdict verdict = judge_bracket(workspace, rank);
  if (verdict.place == Place::kNowhere || state.highest_candidate_key > F::kHighestKey) return Boundary::nan();

  double sum_outside = 0;
  if (verdict.place != Place::kAnyItem) {
    const double high = item_of<F>(state.high_key);
    if (verdict.place == Place::kHighPivot) return Boundary::at(high, verdict.above, tally.at_high, sums.above);
    // The high pivot may be an infinity that no item holds.
    sum_outside = sums.above + (tally.at_high ? high * static_cast<double>(tally.at_high) : 0.0);
  }
  if (verdict.place == Place::kLowPivot) {
    return Boundary::at(item_of<F>(state.low_key), verdict.above, tally.at_low, sum_outside + sums.between);
  }

  const Search search = state.searches[kLevels<F>];
  const double threshold = item_of<F>(search.prefix);
  const double bound = tail_bound(state, threshold);
  // An infinite bound is either an item of +inf or an infinite threshold, for which the sum is not used.
  const double sum_inside = bound == INFINITY ? bound : FixedPoint(bound).decode(sums.candidates);
  return Boundary::at(threshold, rank - search.rank, search.matching, sum_outside + sum_inside);
}

// One block.
template <class F>
FUSEDLOSS_KERNEL finish(Problem<F> problem, Workspace<F> workspace) {
  const Sums sums = block_sum(workspace.state->sums[threadIdx.x]);
  if (threadIdx.x != 0) return;
  const TailSize size = tail_size(problem);
  conclude(problem, size, assemble_boundary(workspace, size.rank, sums));
}

}  // namespace fusedloss
