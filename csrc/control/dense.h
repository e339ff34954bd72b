// Products and factors of small matrices, whose rows are whole vectors.
#pragma once

#include "lanes.h"

namespace hj {
namespace {

// `count` rows of `length` vectors each.
struct Rows {
  const Vec* data;
  Size count, length, stride;

  Rows(const void* data, Size count, Size length, Size stride)
      : data(static_cast<const Vec*>(data)), count(count), length(length), stride(stride) {}
  Rows(const void* data, Size count, Size length) : Rows(data, count, length, length) {}
  const Vec* operator[](Size i) const { return data + i * stride; }
  // Past the end, this repeats the last row.
  const Vec* clamped(Size i) const { return (*this)[least(i, count - 1)]; }
};

template <int Width>
HJ_INLINE void combine_columns(const Rows& a, const Number* factors, Size first, Vec* out) {
  Vec sums[Width] = {};
  for (Size i = 0; i < a.count; ++i) {
    const Vec factor = splat(factors[i]), *row = a[i] + first;
    HJ_UNROLL for (int j = 0; j < Width; ++j) sums[j] = mul_add(factor, row[j], sums[j]);
  }
  HJ_UNROLL for (int j = 0; j < Width; ++j) out[first + j] = sums[j];
}

// out = sum_i factors[i] a[i].
HJ_INLINE void combine(const Rows& a, const Number* factors, Vec* out) {
  Size j = 0;
  for (; j + 8 <= a.length; j += 8) combine_columns<8>(a, factors, j, out);
  if (a.length & 4) combine_columns<4>(a, factors, j, out), j += 4;
  if ((a.length & 3) == 3) combine_columns<3>(a, factors, j, out);
  if ((a.length & 3) == 2) combine_columns<2>(a, factors, j, out);
  if ((a.length & 3) == 1) combine_columns<1>(a, factors, j, out);
}

// For each of Count vectors, its products with kLanes rows of `a` from `first` on.
template <int Count>
HJ_INLINE void product_tile(const Rows& a, Size first, const Vec* b, Size b_stride, Vec* out, Size out_stride) {
  Vec sums[Count][kLanes] = {};
  const Vec* rows[kLanes];
  HJ_UNROLL for (int l = 0; l < kLanes; ++l) rows[l] = a.clamped(first + l);
  for (Size j = 0; j < a.length; ++j) {
    Vec others[Count];
    HJ_UNROLL for (int c = 0; c < Count; ++c) others[c] = held(b[c * b_stride + j]);
    HJ_UNROLL for (int l = 0; l < kLanes; ++l) {
      const Vec entry = Count > 1 ? held(rows[l][j]) : rows[l][j];
      HJ_UNROLL for (int c = 0; c < Count; ++c) sums[c][l] = mul_add(entry, others[c], sums[c][l]);
    }
  }
  HJ_UNROLL for (int c = 0; c < Count; ++c) {
    if constexpr (kWidth == 1) {
      HJ_UNROLL for (int l = 0; l < kLanes; ++l) if (first + l < a.count) out[c * out_stride + l] = sums[c][l];
    } else {
      out[c * out_stride] = keep_first(fold_all<kLanes>(sums[c]), a.count - first, 0);
    }
  }
}

// out[i] = <a[i], b>, padded with zeros.
HJ_INLINE void products(const Rows& a, const Vec* b, Vec* out) {
  for (Size i = 0; i < a.count; i += kLanes) product_tile<1>(a, i, b, 0, out + i / kWidth, 0);
}

// A symmetric matrix that is positive semidefinite up to rounding, and its factors U^T D U.
class Factors {
 public:
  explicit Factors(Size size) : size_(size), length_(vectors_for(size)), memory_((2 * size + 2) * length_) {
    upper_ = memory_, lower_ = upper_ + size * length_;
    inverses = lower_ + size * length_, added_ = inverses + length_;
    for (Size j = 0; j < (size + 1) * length_; ++j) lower_[j] = Vec{};
  }

  // Sets rows `first` on, from their diagonal entries on, to the products of `weighted` with the rows of a.
  void set_rows(Size first, const Rows& weighted, const Rows& a) {
    for (Size j = first / kWidth * kWidth; j < size_; j += kLanes) {
      Vec* out = upper_ + first * length_ + j / kWidth;
      if (weighted.count == 3) product_tile<3>(a, j, weighted.data, weighted.stride, out, length_);
      if (weighted.count == 2) product_tile<2>(a, j, weighted.data, weighted.stride, out, length_);
      if (weighted.count == 1) product_tile<1>(a, j, weighted.data, weighted.stride, out, length_);
    }
  }

  // Factors the matrix plus a diagonal. Its own diagonal is raised by more than rounding can take from it.
  void factor(const Number* diagonal) {
    Number* added = numbers(added_);
    for (Size i = 0; i < size_; ++i)
      added[i] = 4 * kEpsilon * size_ * abs(row(i)[i]) + (diagonal ? diagonal[i] : number(1e-200));
    for (Size i = 0; i < size_; ++i) {
      Vec* own = upper_ + i * length_;
      const Number inverse = numbers(inverses)[i] = 1 / abs(numbers(own)[i] + added[i]);
      for (Size later = i + 1; later < size_; ++later) {
        Vec* other = upper_ + later * length_;
        const Vec share = splat(-(numbers(lower_ + later * length_)[i] = numbers(own)[later] * inverse));
        for (Size j = later / kWidth; j < length_; ++j) other[j] = mul_add(share, own[j], other[j]);
      }
      for (Size j = i / kWidth; j < length_; ++j) own[j] *= inverse;
      own[i / kWidth] = among(i + 1, i / kWidth) ? Vec{} : own[i / kWidth];
    }
  }

  // Row i of U. Only the entries after its unit diagonal are stored.
  const Number* row(Size i) const { return numbers(upper_ + i * length_); }

  // b = U^-T b.
  void forward(Vec* b) const {
    for (Size i = 0; i + 1 < size_; ++i) {
      const Vec entry = splat(-numbers(b)[i]);
      for (Size j = (i + 1) / kWidth; j < length_; ++j) b[j] = mul_add(entry, upper_[i * length_ + j], b[j]);
    }
  }

  // b = U^-1 D^-1 b.
  void backward(Vec* b) const {
    for (Size j = 0; j < length_; ++j) b[j] *= inverses[j];
    for (Size i = size_ - 1; i > 0; --i) {
      const Vec entry = splat(-numbers(b)[i]);
      for (Size j = 0; j < vectors_for(i); ++j) b[j] = mul_add(entry, lower_[i * length_ + j], b[j]);
    }
  }

  Vec* inverses;  // The diagonal of D^-1.

 private:
  Size size_, length_;
  Buffer<Vec> memory_;
  Vec *upper_, *lower_, *added_;
};

}  // namespace
}  // namespace hj
