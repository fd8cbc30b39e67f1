// The arguments of a selection, as every kernel gets them.
#pragma once

#include "span.cuh"
#include "window.cuh"

namespace fusedloss {

template <class F>
struct Batch {
  const typename F::Bits* items;
  const double* counts;
  Count length;
  unsigned rows;
  Window window;
  typename F::Real* values;
  double* cuts;

  __host__ __device__ Span<F> row(Count index) const { return {items + index * length, length}; }

  __device__ Kept kept_in(Count row, const Fractions& fractions) const {
    const double all = static_cast<double>(length);
    // A wrong count must not send a search past the row's end.
    return window.kept_of(counts ? fmin(fmax(floor(counts[row]), 0.0), all) : all, fractions);
  }

  __device__ Kept kept_in(Count row) const { return kept_in(row, window.fractions()); }
};

}  // namespace fusedloss
