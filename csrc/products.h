// The register-blocked matrix products, and the transposition, that the methods are built from.
#pragma once

#include "vector.h"

namespace hj {
namespace {

constexpr int kPanel = 2 * kLanes;                // Columns of a register tile,
constexpr int kGroup = kRegisters == 32 ? 8 : 6;  // and its rows.
constexpr int kQuad = least(4, kLanes);

struct Matrix {
  const Real* data;
  Size row, column;  // Strides.

  Matrix from_row(Size i) const { return {data + i * row, row, column}; }
  Matrix from_column(Size k) const { return {data + k * column, row, column}; }
  Matrix transposed() const { return {data, column, row}; }
};

// Covers `count` rows by calls visit(first, size), where size is a compile-time constant.
template <class Visit>
HJ_INLINE void each_group(Size count, Visit visit) {
  Size i = 0;
  for (; i + kGroup <= count; i += kGroup) visit(i, std::integral_constant<int, kGroup>());
  if (i + 4 <= count) visit(i, std::integral_constant<int, 4>()), i += 4;
  if (i + 2 <= count) visit(i, std::integral_constant<int, 2>()), i += 2;
  if (i < count) visit(i, std::integral_constant<int, 1>());
}

// tile[i] += a[i, k] * panel[k], for one k after another.
template <int Rows>
HJ_INLINE void multiply(Vec (&tile)[Rows][2], Matrix a, const Real* panel, Size stride, Size depth) {
  for (const Real* column = a.data; depth > 0; --depth, column += a.column, panel += stride) {
    const Vec left = load(panel), right = load(panel + kLanes);
    HJ_UNROLL for (int i = 0; i < Rows; ++i) {
      const Vec factor = splat(column[i * a.row]);
      tile[i][0] = mul_add(factor, left, tile[i][0]);
      tile[i][1] = mul_add(factor, right, tile[i][1]);
    }
  }
}

// out[i] += sum over k of a[i, k] * panel[k], in the first `columns` columns.
inline void add_panel_product(Real* out, Size out_stride, Size rows, Size columns, Matrix a,
                              const Real* panel, Size stride, Size depth) {
  each_group(rows, [&](Size first, auto size) {
    constexpr int kRows = size;
    Vec tile[kRows][2] = {};
    multiply(tile, a.from_row(first), panel, stride, depth);
    Real* to = out + first * out_stride;
    if (columns >= kPanel) {
      HJ_UNROLL for (int i = 0; i < kRows; ++i, to += out_stride) {
        store(to, load(to) + tile[i][0]);
        store(to + kLanes, load(to + kLanes) + tile[i][1]);
      }
    } else {
      Real sums[kRows][kPanel];
      HJ_UNROLL for (int i = 0; i < kRows; ++i) store(sums[i], tile[i][0]),
          store(sums[i] + kLanes, tile[i][1]);
      for (Size k = 0; k < columns; ++k)
        HJ_UNROLL for (int i = 0; i < kRows; ++i) to[i * out_stride + k] += sums[i][k];
    }
  });
}

// The hardware prefetcher does not predict the large stride from one panel to the next.
HJ_INLINE void prefetch_panel(const Real* at) {
  HJ_UNROLL for (int offset = 0; offset < 2 * HJ_BYTES; offset += 64)
      __builtin_prefetch(at + offset / sizeof(Real), 0, 2);
}

// out += a b, where the rows of out and b are `stride` apart.
inline void add_product(Real* out, Size rows, Matrix a, const Real* b, Size depth, Size columns,
                        Size stride) {
  constexpr Size kDepth = 128;
  alignas(64) Real panel[kDepth * kPanel];
  for (Size first = 0; first < depth; first += kDepth) {
    const Size count = least(kDepth, depth - first);
    for (Size k = 0; k < columns; k += kPanel) {
      const Size left = least(kLanes, columns - k), right = least(kLanes, columns - k - left);
      for (Size j = 0; j < count; ++j) {
        const Real* from = b + (first + j) * stride + k;
        prefetch_panel(from + 2 * kPanel);
        store(panel + j * kPanel, load_first(from, left));
        store(panel + j * kPanel + kLanes, load_first(from + left, right));
      }
      for (Size i = 0; k + 2 * kPanel < columns && i < rows; ++i)
        prefetch_panel(out + i * stride + k + 2 * kPanel);
      add_panel_product(out + k, stride, rows, columns - k, a.from_column(first), panel, kPanel, count);
    }
  }
}

// Calls step(fetch) for each vector of `length` entries, where fetch(row) loads that vector of a row.
template <class Step>
HJ_INLINE void each_vector(Size length, Step step) {
  Size k = 0;
  for (; k + kLanes <= length; k += kLanes) step([k](const Real* row) { return load(row + k); });
  if (k < length) step([k, length](const Real* row) { return load_first(row + k, length - k); });
}

// Lane l of out[j] is the dot product of a[j] and b[l], for l < count <= kLanes.
template <int Rows>
HJ_INLINE void dots(Vec* out, const Real* a, Size a_stride, const Real* b, Size b_stride, Size count,
                    Size length) {
  Vec quads[Rows][kLanes / kQuad] = {};
  for (int q = 0; q < kLanes / kQuad && q * kQuad < count; ++q) {
    const Real* rows[kQuad];
    HJ_UNROLL for (int i = 0; i < kQuad; ++i) rows[i] = b + least(q * kQuad + i, count - 1) * b_stride;
    Vec sums[Rows][kQuad] = {};
    each_vector(
        length, [&](auto fetch) __attribute__((always_inline)) {
          Vec left[Rows];
          HJ_UNROLL for (int j = 0; j < Rows; ++j) left[j] = fetch(a + j * a_stride);
          HJ_UNROLL for (int i = 0; i < kQuad; ++i) {
            const Vec row = Rows > 1 ? held(fetch(rows[i])) : fetch(rows[i]);
            HJ_UNROLL for (int j = 0; j < Rows; ++j) sums[j][i] = mul_add(left[j], row, sums[j][i]);
          }
        });
    HJ_UNROLL for (int j = 0; j < Rows; ++j) quads[j][q] = fold_all<kQuad>(sums[j]);
  }
  HJ_UNROLL for (int j = 0; j < Rows; ++j) out[j] = fold_all<kLanes / kQuad, kQuad>(quads[j]);
}

// The same for any number of rows of a.
inline void dots(Vec* out, Size rows, const Real* a, Size a_stride, const Real* b, Size b_stride, Size count,
                 Size length) {
  Size j = 0;
  for (; j + 3 <= rows; j += 3) dots<3>(out + j, a + j * a_stride, a_stride, b, b_stride, count, length);
  if (rows - j == 2) dots<2>(out + j, a + j * a_stride, a_stride, b, b_stride, count, length);
  if (rows - j == 1) dots<1>(out + j, a + j * a_stride, a_stride, b, b_stride, count, length);
}

typedef Real Short __attribute__((vector_size(16)));
constexpr int kShort = 16 / sizeof(Real);

template <int Half>
struct Zip {
  static constexpr int lane(int l) { return l % 2 * kShort + Half * kShort / 2 + l / 2; }
};

// to[k, i] = sign * from[i, k]. The rows of `from` are contiguous; those of `to` are padded with zeros to
// `padded`.
inline void transpose(Real* to, Size stride, const Real* from, Size rows, Size columns, Size padded,
                      Real sign = 1) {
  const Size whole = rows / kShort * kShort;
  Size k = 0;
  for (Size i = 0; i < whole; i += kShort) {
    const Real* block = from + i * columns;
    for (k = 0; k + kShort <= columns; k += kShort) {
      Short v[kShort], zipped[kShort];
      HJ_UNROLL for (int j = 0; j < kShort; ++j) v[j] = load<Short>(block + j * columns + k);
      HJ_UNROLL for (int round = 1; round < kShort; round *= 2) {
        HJ_UNROLL for (int j = 0; j < kShort / 2; ++j) {
          zipped[2 * j] = shuffle<Zip<0>>(v[j], v[j + kShort / 2]);
          zipped[2 * j + 1] = shuffle<Zip<1>>(v[j], v[j + kShort / 2]);
        }
        HJ_UNROLL for (int j = 0; j < kShort; ++j) v[j] = zipped[j];
      }
      HJ_UNROLL for (int j = 0; j < kShort; ++j) store(to + (k + j) * stride + i, v[j] * sign);
    }
  }
  if (columns == 1) {
    for (Size i = 0; i < whole; i += kShort) store(to + i, load<Short>(from + i) * sign);
    k = 1;
  }
  for (; k < columns; ++k) {
    for (Size i = 0; i < whole; i += kShort) {
      Short v;
      HJ_UNROLL for (int j = 0; j < kShort; ++j) v[j] = from[(i + j) * columns + k];
      store(to + k * stride + i, v * sign);
    }
  }
  for (k = 0; whole < padded && k < columns; ++k) {
    for (Size i = whole; i < padded; i += kShort) store(to + k * stride + i, Short{});
    for (Size i = whole; i < rows; ++i) to[k * stride + i] = sign * from[i * columns + k];
  }
}

}  // namespace
}  // namespace hj
