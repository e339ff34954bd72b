// Between rows as the tensors hold them, and rows that have one point or neuron in each lane.
#pragma once

#include "vector.h"

namespace hj {
namespace {

// A vector is made of pieces of 16 bytes, within which shuffles are cheap.
constexpr int kPiece = 16 / sizeof(Real);

// Piece j comes from `from + j * stride`.
HJ_INLINE Vec load_pieces(const Real* from, Size stride) {
#if HJ_BYTES == 16
  return load(from);
#else
  const auto two = [stride](const Real* at) {
    return _mm256_insertf128_ps(_mm256_castps128_ps256(load<__m128>(at)), load<__m128>(at + stride), 1);
  };
#if HJ_BYTES == 32
  return (Vec)two(from);
#else
  return (Vec)_mm512_insertf32x8(_mm512_castps256_ps512(two(from)), two(from + 2 * stride), 1);
#endif
#endif
}

template <int Half>
struct Zip {
  static constexpr int lane(int l) {
    return l % 2 * kLanes + l / kPiece * kPiece + Half * kPiece / 2 + l % kPiece / 2;
  }
};

// Lane i of v[k] is from[i * stride + k].
HJ_INLINE void load_columns(Vec (&v)[kPiece], const Real* from, Size stride) {
  Vec zipped[kPiece];
  HJ_UNROLL for (int j = 0; j < kPiece; ++j) v[j] = load_pieces(from + j * stride, kPiece * stride);
  HJ_UNROLL for (int round = 1; round < kPiece; round *= 2) {
    HJ_UNROLL for (int j = 0; j < kPiece / 2; ++j) {
      zipped[2 * j] = shuffle<Zip<0>>(v[j], v[j + kPiece / 2]);
      zipped[2 * j + 1] = shuffle<Zip<1>>(v[j], v[j + kPiece / 2]);
    }
    HJ_UNROLL for (int j = 0; j < kPiece; ++j) v[j] = zipped[j];
  }
}

// to[k, i] = sign * from[i, k]. The rows of `from` are contiguous; those of `to` are padded with zeros to
// `padded`, a multiple of kLanes.
inline void transpose(Real* to, Size stride, const Real* from, Size rows, Size columns, Size padded,
                      Real sign = 1) {
  const Size whole = rows / kLanes * kLanes;
  for (Size i = 0; i < whole; i += kLanes) {
    const Real* block = from + i * columns;
    Vec v[kPiece];
    Size k = 0;
    for (; k + kPiece <= columns; k += kPiece) {
      load_columns(v, block + k, columns);
      HJ_UNROLL for (int j = 0; j < kPiece; ++j) store(to + (k + j) * stride + i, v[j] * sign);
    }
    if (columns == 1) {
      store(to + i, load(block) * sign);
    } else if (k < columns && i + kLanes < rows) {  // The last piece of each row runs into the next row.
      load_columns(v, block + k, columns);
      HJ_UNROLL for (int j = 0; j < kPiece - 1; ++j) if (k + j < columns)
          store(to + (k + j) * stride + i, v[j] * sign);
    } else {
      for (; k < columns; ++k)
        store(to + k * stride + i, gather([&](int l) { return block[l * columns + k]; }) * sign);
    }
  }
  for (Size k = 0; whole < padded && k < columns; ++k) {
    for (Size i = whole; i < padded; i += kLanes) store(to + k * stride + i, Vec{});
    for (Size i = whole; i < rows; ++i) to[k * stride + i] = sign * from[i * columns + k];
  }
}

// to[i, k] += sign * from[k, i]. The rows of `to` are contiguous; those of `from` are padded to whole
// vectors.
inline void add_transposed(Real* to, const Real* from, Size stride, Size columns, Size rows, Real sign) {
  Size k = 0;
  for (; k + kLanes <= columns; k += kLanes) {
    for (Size i = 0; i < rows; i += kPiece) {
      Vec v[kPiece];
      load_columns(v, from + k * stride + i, stride);
      HJ_UNROLL for (int j = 0; j < kPiece; ++j) if (Real* at = to + (i + j) * columns + k; i + j < rows)
          store(at, load(at) + v[j] * sign);
    }
  }
  for (; k < columns; ++k)
    for (Size i = 0; i < rows; ++i) to[i * columns + k] += sign * from[k * stride + i];
}

}  // namespace
}  // namespace hj
