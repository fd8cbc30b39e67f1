// Which ranks a selection keeps. fusedloss/selection/window.py is the twin of this file.
#pragma once

#include "fraction.cuh"
#include "select.h"

namespace fusedloss {

// The ranks `dropped + 1` to `last` of a row of n unmasked items, 1 being its largest item.
struct Kept {
  double n;
  double dropped;
  double last;
  double k;  // Their total weight. NaN if a fraction is out of range.

  // The ranks of the two ends, or 0 for an open end: one at which nothing is dropped, so that an infinity will do.
  __device__ Count high_rank() const { return dropped == 0 ? 0 : static_cast<Count>(dropped) + 1; }
  __device__ Count low_rank() const { return last == n && k == last - dropped ? 0 : static_cast<Count>(last); }
};

// A fraction that the host has read, or that the device must.
class FractionArgument {
 public:
  explicit FractionArgument(const fusedloss_fraction& given)
      : on_host_(read_fraction(given.value)), address_(given.address), format_(given.format) {}

  __device__ Fraction get() const { return address_ ? read_fraction(load()) : on_host_; }

 private:
  template <class F>
  __device__ double load_as() const {
    return F::decode(*static_cast<const typename F::Bits*>(address_));
  }

  __device__ double load() const {
    switch (format_) {
      case FUSEDLOSS_FLOAT16: return load_as<Float16>();
      case FUSEDLOSS_BFLOAT16: return load_as<BFloat16>();
      case FUSEDLOSS_FLOAT32: return load_as<Float32>();
      default: return load_as<Float64>();
    }
  }

  Fraction on_host_;
  const void* address_;
  int format_;
};

struct Fractions {
  Fraction upper;
  Fraction lower;
};

class Window {
 public:
  explicit Window(const fusedloss_window& given)
      : upper_(given.upper),
        lower_(given.lower),
        item_limit_(static_cast<double>(given.k)),
        kind_(given.kind),
        exact_(given.exact),
        mean_(given.mean || given.kind != FUSEDLOSS_TAIL) {}

  __device__ bool is_tail() const { return kind_ == FUSEDLOSS_TAIL; }
  __device__ bool takes_mean() const { return mean_; }
  __device__ Fractions fractions() const { return {upper_.get(), lower_.get()}; }

  // The ranks exist even if a fraction is out of range.
  __device__ Kept kept_of(double n, const Fractions& fractions) const {
    if (kind_ == FUSEDLOSS_MEDIAN) {
      const double dropped = fmax(0.0, floor((n - 1) / 2));
      return {n, dropped, n - dropped, n - 2 * dropped};
    }
    return kind_ == FUSEDLOSS_TRIM ? trimmed(n, fractions) : tail(n, fractions.upper);
  }

 private:
  __device__ Kept tail(double n, const Fraction& alpha) const {
    if (item_limit_ > 0) return {n, 0, fmin(n, item_limit_), fmin(n, item_limit_)};
    if (!(alpha.given > 0)) return {n, 0, n, NAN};
    const double size = alpha.items_in(n);
    return {n, 0, ceil(size), exact_ ? size : ceil(size)};
  }

  __device__ static Kept trimmed(double n, const Fractions& fractions) {
    if (!(fractions.upper.given + fractions.lower.given < 1)) return {n, 0, n, NAN};
    if (n == 0) return {};
    // Fractions whose sum is within rounding of 1 must still leave an item.
    const double dropped = fmin(floor(fractions.upper.items_in(n)), n - 1);
    const double last = fmax(n - floor(fractions.lower.items_in(n)), dropped + 1);
    return {n, dropped, last, last - dropped};
  }

  FractionArgument upper_;
  FractionArgument lower_;
  double item_limit_;
  int kind_;
  bool exact_;
  bool mean_;
};

}  // namespace fusedloss
