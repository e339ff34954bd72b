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

// 2^y for y <= 0: exactly 1 at 0, and exactly 0 at -range and below, and at NaN, which is what -inf - -inf
// gives. The range is a whole number up to kExponentBias, and changes no other result.
class Exp2 {
 public:
  // The whole part of y, as a power of 2 that is too small by the factor in `terms_`; and the rest of y.
  struct Parts {
    Vec power, fraction;
  };

  HJ_INLINE explicit Exp2(Int range = kExponentBias)
      : floor_(splat(-range)), rounder_(splat(kRounder + range)) {
    constexpr Exp2Series series;
    const Vec factor = (Vec)((Ints{} + (2 * kExponentBias - range)) << kMantissa);
    HJ_UNROLL for (int k = 0; k <= kDegree; ++k) terms_[k] = series.terms[k] * factor;
  }

  HJ_INLINE Vec clamp(Vec y) const { return max(y, floor_); }

  HJ_INLINE Parts split(Vec y) const {
    y = clamp(y);
    const Vec rounded = y + rounder_;
    return {(Vec)((Ints)rounded << kMantissa), y - (rounded - rounder_)};
  }

  HJ_INLINE Vec series(Vec fraction) const {
    Vec sum = terms_[kDegree];
    HJ_UNROLL for (int k = kDegree - 1; k >= 0; --k) sum = mul_add(sum, fraction, terms_[k]);
    return sum;
  }

  HJ_INLINE Vec operator()(Vec y) const {
    const Parts parts = split(y);
    return series(parts.fraction) * parts.power;
  }

  // Calls use(i, a, b) for each i < count <= Most, where a b is 2^exponent(i). The splitting runs some
  // vectors ahead of the series, since the processor does not look far enough ahead to overlap them itself.
  template <Size Most, class Exponent, class Use>
  HJ_INLINE void each(Size count, Exponent exponent, Use use) const {
    Parts parts[Most];
    const Size ahead = least(count, 8);
    for (Size i = 0; i < ahead; ++i) parts[i] = split(exponent(i));
    _Pragma("GCC unroll 2") for (Size i = ahead; i < count; ++i) {
      parts[i] = split(exponent(i));
      use(i - ahead, series(parts[i - ahead].fraction), parts[i - ahead].power);
    }
    for (Size i = count - ahead; i < count; ++i) use(i, series(parts[i].fraction), parts[i].power);
  }

 private:
  static constexpr int kDegree = Exp2Series::kDegree;
  Vec floor_, rounder_, terms_[kDegree + 1];
};

HJ_INLINE Vec exp2(Vec y) { return Exp2()(y); }

// ln a for a positive, normal a, and some finite number at 0. With a = 2^e f and f near 1, it is e ln 2 + 2
// artanh((f - 1) / (f + 1)).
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
