// Brute force for few points, few neurons or long rows: each vector lane holds one neuron.
#pragma once

#include "layer.h"
#include "products.h"
#include "transpose.h"

namespace hj {
namespace {

// A long dot product is summed in two stages: a span of coordinates fits the first-level cache, and a stretch
// is eight spans.
constexpr Size kSpan = 2048 / sizeof(Real), kStretch = 8 * kSpan;
constexpr Size kRowBlock = 48, kRowChunk = 128;  // Points and neurons scored at once.
constexpr Size kRowScores = kRowBlock * (kRowChunk + kLanes);
constexpr Size kColumnsMaxWidth = 64;

// Few points leave room for the scores of more neurons.
inline Size row_chunk(const Layer& layer) {
  return layer.dim <= 32 && layer.points <= kRowBlock / 4 ? 4 * kRowChunk : kRowChunk;
}

// out[b, i] = <x[b], p[i]> over one stretch, or += if `add`. The rows of `out` hold whole vectors.
inline void stretch_products(const Layer& layer, Range points, Range chunk, Size first, Real* out,
                             Size stride, bool add) {
  const Size dim = layer.dim, end = least(dim, first + kStretch);
  const Real* x = layer.x + points.first * dim;
  // A span of many points is reused for many neurons. With few points, reading p in memory order is faster.
  const Size step = points.count > 6 ? kRowChunk : kLanes;
  Vec sums[kRowChunk / kLanes][kRowBlock], more[kRowBlock];
  for (Size start = 0; start < chunk.count; start += step) {
    const Size count = least(step, chunk.count - start);
    for (Size k = first; k < end; k += kSpan) {
      for (Size i = 0; i < count; i += kLanes) {
        Vec* sum = sums[i / kLanes];
        (dim > kStretch ? dots<true> : dots<false>)(k == first ? sum : more, points.count, x + k, dim,
                                                    layer.p + (chunk.first + start + i) * dim + k, dim,
                                                    least(kLanes, count - i), least(kSpan, end - k));
        for (Size b = 0; k > first && b < points.count; ++b) sum[b] += more[b];
        for (Size b = 0; k + kSpan >= end && b < points.count; ++b) {
          Real* to = out + b * stride + start + i;
          store(to, add ? load(to) + sum[b] : sum[b]);
        }
      }
    }
  }
}

// Turns products into scores.
inline void add_biases(const Layer& layer, Range points, Range chunk, Real* scores, Size stride) {
  const Size times = layer.times;
  for (Size i = 0; i < chunk.count; i += kLanes) {
    const Size first = chunk.first + i, lanes = least(kLanes, chunk.count - i);
    const Vec gamma = layer.gamma ? load_first(layer.gamma + first, lanes) : Vec{};
    for (Size b = 0; b < points.count; ++b) {
      Vec bias = -gamma;
      for (Size k = 0; k < times; ++k) {
        Vec theta = load_first(layer.theta + first, times == 1 ? lanes : 0);
        for (Size l = 0; times > 1 && l < lanes; ++l) theta[l] = layer.theta[(first + l) * times + k];
        bias = mul_add(theta, splat(-layer.t[(points.first + b) * times + k]), bias);
      }
      store(scores + b * stride + i, load(scores + b * stride + i) + bias);
    }
  }
}

inline void score_rows(const Layer& layer, Range points, Range chunk, Real* scores, Size stride) {
  for (Size k = 0; k < layer.dim; k += kStretch)
    stretch_products(layer, points, chunk, k, scores, stride, k > 0);
  add_biases(layer, points, chunk, scores, stride);
}

// The same scores for short rows, summed in the order that the tiles use: the neurons are transposed, and the
// points broadcast.
inline void score_columns(const Layer& layer, Range points, Range chunk, Real* scores, Size stride) {
  constexpr Size kSlice = 4 * kLanes;
  alignas(64) Real columns[kColumnsMaxWidth * kSlice];
  const Size dim = layer.dim, times = layer.times;
  for (Size i = 0; i < chunk.count; i += kSlice) {
    const Size first = chunk.first + i, count = least(kSlice, chunk.count - i);
    transpose(columns, kSlice, layer.p + first * dim, count, dim, kSlice);
    if (times)
      transpose(columns + dim * kSlice, kSlice, layer.theta + first * times, count, times, kSlice, -1);
    Vec bias[4];
    HJ_UNROLL for (int j = 0; j < 4; ++j) bias[j] =
        -(count == kSlice
              ? load(layer.gamma + first + j * kLanes)
              : load_first(layer.gamma + first + j * kLanes, least(most(count - j * kLanes, 0), kLanes)));
    each_block<2>(0, points.count, [&](Size b, auto size) __attribute__((always_inline)) {
      constexpr int kCount = size;
      Vec sums[kCount][4];
      HJ_UNROLL for (int r = 0; r < kCount; ++r) HJ_UNROLL for (int j = 0; j < 4; ++j) sums[r][j] = bias[j];
      const auto add = [&](const Real* point, const Real* column, Size depth) __attribute__((always_inline)) {
        for (Size k = 0; k < depth; ++k) HJ_UNROLL for (int j = 0; j < 4; ++j) {
            const Vec v = held(load(column + k * kSlice + j * kLanes));
            HJ_UNROLL for (int r = 0; r < kCount; ++r) sums[r][j] =
                mul_add(v, splat(point[r * depth + k]), sums[r][j]);
          }
      };
      add(layer.t + (points.first + b) * times, columns + dim * kSlice, times);
      add(layer.x + (points.first + b) * dim, columns, dim);
      HJ_UNROLL for (int r = 0; r < kCount; ++r) HJ_UNROLL for (int j = 0; j < 4; ++j)
          store(scores + (b + r) * stride + i + j * kLanes, sums[r][j]);
    });
  }
}

// The reduction so far of one point. Once `top` is NaN it stays so.
struct RunningRow {
  Real top;
  double sum;
  Size index;

  void reset() { *this = {-kInfinity, 0, 0}; }

  HJ_INLINE void raise(const Layer& layer, Real best) {
    if (sum != 0) sum *= exp2(splat((top - best) * layer.rate))[0];
    top = best;
  }

  // Takes in the scores of the neurons from `first` on. It reads to the end of their last vector.
  HJ_INLINE void absorb(const Layer& layer, const Real* scores, Size count, Size first) {
    const Size whole = (count - 1) / kLanes * kLanes;
    const Vec last = keep_first(load(scores + whole), count - whole, -kInfinity);
    Vec tops = last, nan = mark_nan(Vec{}, last, last);
    for (Size i = 0; i < whole; i += kLanes) {
      const Vec s = load(scores + i);
      tops = max(s, tops), nan = mark_nan(nan, s, s);
    }
    const Real best = max_of(tops);
    if (at_least(nan, nan) != kAllLanes) top = Limits::quiet_NaN();
    if (best > top) {
      raise(layer, best);
      if (layer.index) index = first + first_at_least(scores, best);
    }
    if (layer.smooth) {
      Vec terms = exp2((last - top) * layer.rate);
      for (Size i = 0; i < whole; i += kLanes) terms += exp2((load(scores + i) - top) * layer.rate);
      sum += sum_of(terms);
    }
  }

  HJ_INLINE void emit(const Layer& layer, Size at, Order order) const {
    layer.value[at] = layer.smooth ? layer.smooth_value(splat(top), splat(sum))[0] : top;
    if (layer.index) layer.index[at] = index;
    if (layer.state) layer.save_state(at, top, sum, order);
  }
};

// Takes point b through a chunk of scores, and writes the results of each head that ends there.
inline void reduce_row(const Layer& layer, Size b, Range chunk, const Real* scores, RunningRow& running,
                       Order order) {
  each_head(chunk, layer.neurons, [&](Size head, Size first, Size offset, Size count) {
    if (first == 0) running.reset();
    running.absorb(layer, scores + offset, count, first);
    if (first + count == layer.neurons) running.emit(layer, b * layer.stride + head, order);
  });
}

inline void rows_forward(const Layer& layer, Order order) {
  alignas(64) Real scores[kRowScores];
  RunningRow running[kRowBlock];
  const Size total = layer.all_neurons(), step = row_chunk(layer), stride = step + kLanes;
  layer.report(order == kByVectors ? kRows : kColumns);
  for (Size first = 0; first < layer.points; first += kRowBlock) {
    const Range points{first, least(kRowBlock, layer.points - first)};
    for (Size i = 0; i < total; i += step) {
      const Range chunk{i, least(step, total - i)};
      layer.stop_if_interrupted();
      (order == kByVectors ? score_rows : score_columns)(layer, points, chunk, scores, stride);
      for (Size b = 0; b < points.count; ++b)
        reduce_row(layer, first + b, chunk, scores + b * stride, running[b], order);
    }
  }
}

}  // namespace
}  // namespace hj
