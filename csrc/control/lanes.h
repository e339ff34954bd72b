// What the lanes of a vector hold. The solver is written once, and compiled for both choices.
//
// For one point, the lanes hold neighbouring entries of its arrays. With HJ_ACROSS, each lane belongs to another
// point, and a vector is one entry. That keeps the lanes full on problems of a few states and steps.
#pragma once

#include "../parallel.h"

namespace hj {
namespace {

constexpr double kEpsilon = Limits::epsilon();

#if defined(HJ_ACROSS)
using Number = Vec;        // One for each point.
constexpr int kWidth = 1;  // The entries in a vector.
HJ_INLINE Vec splat(Vec a) { return a; }
HJ_INLINE Number sum_entries(Vec v) { return v; }
HJ_INLINE Number largest_entry(Vec v) { return v; }
HJ_INLINE Ints positions() { return Ints{}; }
HJ_INLINE bool all(Ints truths) { return at_least(truths ? splat(1) : Vec{}, splat(1)) == kAllLanes; }
#else
using Number = double;
constexpr int kWidth = kLanes;
HJ_INLINE Number sum_entries(Vec v) { return sum_of(v); }
HJ_INLINE Number largest_entry(Vec v) { return max_of(v); }
HJ_INLINE Ints positions() { return lane_numbers(); }
HJ_INLINE bool all(bool truth) { return truth; }
// As for vectors, these return b where either is NaN.
HJ_INLINE double max(double a, double b) { return a > b ? a : b; }
HJ_INLINE double min(double a, double b) { return a < b ? a : b; }
HJ_INLINE double abs(double a) { return std::fabs(a); }
HJ_INLINE double sqrt(double a) { return std::sqrt(a); }
#endif

HJ_INLINE Vec sqrt(Vec v) {
#if defined(HJ_X86)
  return HJ_X86(sqrt)(v);
#else
  return gather([v](int lane) { return std::sqrt(v[lane]); });
#endif
}

HJ_INLINE Number number(double a) { return a - Number{}; }
HJ_INLINE Number* numbers(Vec* v) { return reinterpret_cast<Number*>(v); }
HJ_INLINE const Number* numbers(const void* v) { return static_cast<const Number*>(v); }
constexpr Size vectors_for(Size count) { return ceil_div(count, kWidth); }
// Which entries of vector j of an array are among its first `count`.
HJ_INLINE Ints among(Size count, Size j) { return positions() < Int(count - j * kWidth); }

HJ_INLINE void copy(const Vec* from, Vec* to, Size length) {
  for (Size j = 0; j < length; ++j) to[j] = from[j];
}

}  // namespace
}  // namespace hj
