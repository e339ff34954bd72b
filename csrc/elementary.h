// The exponential and logarithm of a vector, on the ranges that log-sum-exp needs.
#pragma once

#include "vector.h"

namespace hj {
namespace {

constexpr double kLn2 = 0.693147180559945309417;
constexpr int kMantissa = Limits::digits - 1, kExponentBias = Limits::max_exponent - 1;

// Adding this rounds a small number to an integer, which is left in the low bits.
constexpr Real kRounder = Real(Int(3) << (kMantissa - 1));

// The coefficients of 2^f on [-1/2, 1/2]: minimax in float32 (relative error 1e-7), Taylor's in float64.
struct Exp2Series {
  static constexpr int kDegree = HJ_BITS == 32 ? 5 : 12;
  Real terms[13] = {1, 0.693147003f, 0.240222420f, 0.0555073374f, 0.00967151267f, 0.00132647264f};
  constexpr Exp2Series() {
    for (int k = 1; HJ_BITS == 64 && k <= kDegree; ++k) terms[k] = terms[k - 1] * kLn2 / k;
  }
};

// 2^y for y <= 0: exactly 1 at 0, and exactly 0 on underflow and at NaN, which is what -inf - -inf gives.
HJ_INLINE Vec exp2(Vec y) {
  constexpr Exp2Series series;
  y = max(y, splat(-kExponentBias));
  const Vec biased = y + (kRounder + kExponentBias);
  const Vec f = y - (biased - (kRounder + kExponentBias));
  Vec sum = splat(series.terms[series.kDegree]);
  HJ_UNROLL for (int k = series.kDegree - 1; k >= 0; --k) sum = mul_add(sum, f, splat(series.terms[k]));
  return sum * (Vec)((Ints)biased << kMantissa);
}

// ln a for a positive, normal a. With a = 2^e f and f near 1, it is e ln 2 + 2 artanh((f - 1) / (f + 1)).
HJ_INLINE Vec log(Vec a) {
  const Ints exponent = ((Ints)a - (Ints)splat(0.70710678f)) >> kMantissa;
  const Vec f = (Vec)((Ints)a - (exponent << kMantissa));
  const Vec z = (f - 1) / (f + 1);
  Vec sum{};
  HJ_UNROLL for (int k = HJ_BITS == 32 ? 9 : 21; k > 0; k -= 2) sum = mul_add(sum, z * z, splat(Real(2) / k));
  return mul_add((Vec)((Ints)splat(kRounder) + exponent) - kRounder, splat(kLn2), sum * z);
}

}  // namespace
}  // namespace hj
