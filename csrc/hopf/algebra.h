// Products and norms of arrays of any length, and the reduced problem that each method solves.
#pragma once

#include "../parallel.h"
#include "pair.h"

namespace hj {
namespace {

constexpr double kEps = Limits::epsilon();

// Calls step(read) for each vector's worth of `count` entries. read(array) gives zeros past the end.
template <class Step>
HJ_INLINE void for_vectors(Size count, const Step& step) {
  Size i = 0;
  for (; i + kLanes <= count; i += kLanes) step([i](const double* a) { return load(a + i); });
  if (i < count) step([i, count](const double* a) { return load_first(a + i, count - i); });
}

HJ_INLINE double dot(const double* a, const double* b, Size count) {
  Vec sum{};
  for_vectors(count, [&](auto read) { sum = mul_add(read(a), read(b), sum); });
  return sum_of(sum);
}

// out += factor a, or with `Sizes`, |factor a|.
template <bool Sizes = false>
HJ_INLINE void add(double* out, double factor, const double* a, Size count) {
  const Vec f = splat(Sizes ? std::fabs(factor) : factor);
  Size i = 0;
  for (; i + kLanes <= count; i += kLanes)
    store(out + i, mul_add(f, Sizes ? abs(load(a + i)) : load(a + i), load(out + i)));
  for (; i < count; ++i) out[i] += f[0] * (Sizes ? std::fabs(a[i]) : a[i]);
}

HJ_INLINE void scale(double* a, double factor, Size count) {
  for (Size i = 0; i < count; ++i) a[i] *= factor;
}

HJ_INLINE void copy(const double* from, double* to, Size count) { std::memcpy(to, from, count * sizeof *to); }
HJ_INLINE double greater(double a, double b) { return a > b ? a : b; }
HJ_INLINE double lesser(double a, double b) { return a < b ? a : b; }
HJ_INLINE double sign(double a) { return (a > 0) - (a < 0); }

constexpr Order dual(Order order) { return order == kOne ? kLargest : order == kTwo ? kTwo : kOne; }

template <Order kOrder>
struct NormSum {
  Vec sum{};
  HJ_INLINE void include(Vec v) {
    sum = kOrder == kOne ? sum + abs(v) : kOrder == kTwo ? mul_add(v, v, sum) : max(sum, abs(v));
  }
  HJ_INLINE double result() const {
    return kOrder == kOne ? sum_of(sum) : kOrder == kTwo ? std::sqrt(sum_of(sum)) : max_of(sum);
  }
};

template <Order kOrder>
double norm(const double* a, Size count) {
  NormSum<kOrder> total;
  for_vectors(count, [&](auto read) { total.include(read(a)); });
  return total.result();
}

inline double norm(Order order, const double* a, Size count) {
  return order == kOne   ? norm<kOne>(a, count)
         : order == kTwo ? norm<kTwo>(a, count)
                         : norm<kLargest>(a, count);
}

HJ_INLINE const double* row(const Matrix& a, Size i) { return a.data + i * a.columns; }

// out = a v, or with `Sizes`, |a| v.
template <bool Sizes = false>
void multiply(const Matrix& a, const double* v, double* out) {
  if (a.diagonal) {
    for (Size i = 0; i < a.rows; ++i) out[i] = (Sizes ? std::fabs(a.data[i]) : a.data[i]) * v[i];
    return;
  }
  for (Size i = 0; i < a.rows; i += kLanes) {
    Vec sums[kLanes] = {};
    const double* rows[kLanes];
    HJ_UNROLL for (int l = 0; l < kLanes; ++l) rows[l] = row(a, least(i + l, a.rows - 1));
    for_vectors(a.columns, [&](auto read) {
      const Vec factors = read(v);
      HJ_UNROLL for (int l = 0; l < kLanes; ++l) sums[l] =
          mul_add(Sizes ? abs(read(rows[l])) : read(rows[l]), factors, sums[l]);
    });
    store(out + i, fold_all<kLanes>(sums));  // A buffer has room for this.
  }
}

// out = a^T w, or with `Sizes`, |a|^T |w|.
template <bool Sizes = false>
void combine(const Matrix& a, const double* w, double* out) {
  if (a.diagonal) {
    for (Size i = 0; i < a.rows; ++i) out[i] = Sizes ? std::fabs(a.data[i] * w[i]) : a.data[i] * w[i];
    return;
  }
  zero(out, a.columns);
  for (Size i = 0; i < a.rows; ++i)
    if (w[i] != 0) add<Sizes>(out, w[i], row(a, i), a.columns);
}

// Removes from v its part along the orthonormal rows of `basis`, whose coordinates go to `along`. A second
// pass leaves what remains orthogonal to its own precision.
inline void project_out(const Matrix& basis, double* v, double* along, double* spare) {
  zero(along, basis.rows);
  for (int pass = 0; pass < 2; ++pass) {
    multiply(basis, v, spare);
    for (Size i = 0; i < basis.rows; ++i)
      add(v, -spare[i], row(basis, i), basis.columns), along[i] += spare[i];
  }
}

// One point's problem: the least norm of z - core control, for a control that the time allows or prices.
// A method fills in the control, and weights of dual norm at most 1 that prove it optimal.
struct Reduced {
  const double *above, *below;  // z - upper and lower - z. In a 1- or 2-norm they are z and -z.
  double time;
  double *weights, *control;
};

}  // namespace
}  // namespace hj
