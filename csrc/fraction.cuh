// What a caller meant by a fraction of the items, given that it has been rounded to binary on its way here.
// fusedloss/selection/fraction.py is the twin of this file, and gives the reasons.
#pragma once

#include <cmath>

#include "formats.cuh"

namespace fusedloss {

struct Fraction {
  double given;  // NaN unless it is from 0 to 1.
  double meant;
  double error;  // The relative error that may be left in it.

  // 0.07 * 100 is 7.000000000000001, which must not reach for an eighth item.
  __device__ double items_in(double n) const {
    const double product = meant * n;
    return fabs(product - rint(product)) <= product * error ? rint(product) : product;
  }
};

__host__ __device__ inline bool has_binary_places(double number, int places) {
  const double scaled = number * (1 << places);
  return scaled == floor(scaled);
}

__host__ __device__ inline bool has_significant_bits(double number, int bits) {
  int exponent;
  return has_binary_places(frexp(number, &exponent), bits);
}

__host__ __device__ inline double rounded_to_three_digits(double number) {
  double scale = 1000;
  while (number * scale <= 100 && scale < 1e22) scale *= 10;
  return rint(number * scale) / scale;
}

__host__ __device__ inline Fraction read_fraction(double alpha) {
  constexpr double kFloat64Error = 1e-14, kFloat32Error = 0x1p-24;
  if (!(alpha >= 0 && alpha <= 1)) return {NAN, NAN, 0};

  const bool was_float32 = has_significant_bits(alpha, 24) && !has_significant_bits(alpha, 12);
  const double short_decimal = has_binary_places(alpha, 20) ? 0 : rounded_to_three_digits(alpha);
  const bool is_short = was_float32 && fabs(short_decimal - alpha) <= alpha * kFloat32Error;
  if (is_short) return {alpha, short_decimal, kFloat64Error};

  const double decimal = rint(alpha * 1e4) / 1e4;
  const double distance = fabs(decimal - alpha);
  const bool is_near = distance > 0 && distance <= kFloat32Error * (alpha < 0.5 ? 0.5 : 1);
  if (has_significant_bits(1 - alpha, 24) && decimal > 0 && is_near) {
    return {alpha, decimal, decimal == short_decimal ? kFloat64Error : distance / decimal + kFloat32Error};
  }
  return {alpha, alpha, was_float32 ? kFloat32Error : kFloat64Error};
}

}  // namespace fusedloss
