// The register-blocked matrix products that the methods are built from.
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

// The same from `first` to `end`, in blocks of Size and then one by one.
template <int Block, class Visit>
HJ_INLINE void each_block(Size first, Size end, Visit visit) {
  for (; first + Block <= end; first += Block) visit(first, std::integral_constant<int, Block>());
  for (; first < end; ++first) visit(first, std::integral_constant<int, 1>());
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

// tile[i] = a[i, 0] * panel[0] - gamma[i]
template <int Rows>
HJ_INLINE void start_tile(Vec (&tile)[Rows][2], Matrix a, const Real* panel, const Real* gamma) {
  const Vec left = load(panel), right = load(panel + kLanes);
  HJ_UNROLL for (int i = 0; i < Rows; ++i) {
    const Vec factor = splat(a.data[i * a.row]), bias = splat(gamma[i]);
    tile[i][0] = mul_sub(factor, left, bias), tile[i][1] = mul_sub(factor, right, bias);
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

// Lane l of out[j] is the dot product of a[j] and b[l], for l < count <= kLanes. Prefetch is for very long
// rows, of which more are read at once than the hardware prefetcher follows.
template <int Rows, bool Prefetch>
HJ_INLINE void few_dots(Vec* out, const Real* a, Size a_stride, const Real* b, Size b_stride, Size count,
                        Size length) {
  Vec quads[Rows][kLanes / kQuad] = {};
  for (int q = 0; q < kLanes / kQuad && q * kQuad < count; ++q) {
    const Real* rows[kQuad];
    HJ_UNROLL for (int i = 0; i < kQuad; ++i) rows[i] = b + least(q * kQuad + i, count - 1) * b_stride;
    Vec sums[Rows][kQuad] = {};
    Size ahead = 512 / sizeof(Real);
    each_vector(length, [&](auto fetch) __attribute__((always_inline)) {
      if (Prefetch) {
        HJ_UNROLL for (int i = 0; i < kQuad; ++i) __builtin_prefetch(rows[i] + ahead);
        HJ_UNROLL for (int j = 0; j < Rows; ++j) __builtin_prefetch(a + j * a_stride + ahead);
        ahead += kLanes;
      }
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
template <bool Prefetch = false>
void dots(Vec* out, Size rows, const Real* a, Size a_stride, const Real* b, Size b_stride, Size count,
          Size length) {
  Size j = 0;
  for (; j + 3 <= rows; j += 3)
    few_dots<3, Prefetch>(out + j, a + j * a_stride, a_stride, b, b_stride, count, length);
  if (rows - j == 2) few_dots<2, Prefetch>(out + j, a + j * a_stride, a_stride, b, b_stride, count, length);
  if (rows - j == 1) few_dots<1, Prefetch>(out + j, a + j * a_stride, a_stride, b, b_stride, count, length);
}

struct WeightedRow {
  const Real* row;
  Real weight;
};

// Covers some columns by calls visit(first, vectors, fetch, add): as many as Most vectors at once, then
// fewer. fetch(at) loads a vector, and add(at, v) adds to one. Both stop at the last column.
template <int Most, class Visit>
HJ_INLINE void each_block_of_columns(Size first, Size end, Visit visit) {
  for (; first + Most * kLanes <= end; first += Most * kLanes)
    visit(
        first, std::integral_constant<int, Most>(), [](const Real* at) { return load(at); },
        [](Real* at, Vec v) { store(at, load(at) + v); });
  if constexpr (Most > 1) {
    each_block_of_columns<Most / 2>(first, end, visit);
  } else if (const Size rest = end - first) {
    visit(
        first, std::integral_constant<int, 1>(), [rest](const Real* at) { return load_first(at, rest); },
        [rest](Real* at, Vec v) {
          for (Size l = 0; l < rest; ++l) at[l] += v[l];
        });
  }
}

// out += sum of weight * row. The rows are summed first: added to `out` one by one, they would drift.
inline void add_rows(Real* out, const WeightedRow* rows, Size count, Size width) {
  each_block_of_columns<8>(0, width,
                           [&](Size k, auto size, auto fetch, auto add) __attribute__((always_inline)) {
                             constexpr int kCount = size;
                             Vec sums[kCount] = {};
                             for (const WeightedRow* r = rows; r < rows + count; ++r)
                               HJ_UNROLL for (int j = 0; j < kCount; ++j) sums[j] =
                                   mul_add(splat(r->weight), fetch(r->row + k + j * kLanes), sums[j]);
                             HJ_UNROLL for (int j = 0; j < kCount; ++j) add(out + k + j * kLanes, sums[j]);
                           });
}

HJ_INLINE void add_moments(Vec& offset, Vec& square, Vec weight, Vec difference) {
  const Vec weighted = weight * difference;
  offset += weighted, square = mul_add(weighted, difference, square);
}

// offsets += sum of weight * (row - centre), and squares += sum of weight * (row - centre)^2, in each column.
inline void add_row_moments(Real* offsets, Real* squares, const Real* centre, const WeightedRow* rows,
                            Size count, Size width) {
  each_block_of_columns<4>(
      0, width, [&](Size k, auto size, auto fetch, auto add) __attribute__((always_inline)) {
        constexpr int kCount = size;
        Vec centres[kCount], first[kCount] = {}, second[kCount] = {};
        HJ_UNROLL for (int j = 0; j < kCount; ++j) centres[j] = fetch(centre + k + j * kLanes);
        for (const WeightedRow* r = rows; r < rows + count; ++r)
          HJ_UNROLL for (int j = 0; j < kCount; ++j)
              add_moments(first[j], second[j], splat(r->weight), fetch(r->row + k + j * kLanes) - centres[j]);
        HJ_UNROLL for (int j = 0; j < kCount; ++j) add(offsets + k + j * kLanes, first[j]),
            add(squares + k + j * kLanes, second[j]);
      });
}

}  // namespace
}  // namespace hj
