// Brute force for few points, few neurons or long rows: each vector lane holds one neuron.
#pragma once

#include "layer.h"
#include "products.h"

namespace hj {
namespace {

// A long dot product is summed in two stages: a span of coordinates fits the first-level cache, and a stretch
// is eight spans.
constexpr Size kSpan = 2048 / sizeof(Real), kStretch = 8 * kSpan;
constexpr Size kRowBlock = 48, kRowChunk = 128;  // Points and neurons scored at once.
constexpr Size kColumnsMaxWidth = 64;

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
        dots(k == first ? sum : more, points.count, x + k, dim, layer.p + (chunk.first + start + i) * dim + k,
             dim, least(kLanes, count - i), least(kSpan, end - k));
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
    const Vec gamma = load_first(layer.gamma + first, lanes);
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
    for (Size b = 0; b < points.count; ++b) {
      Vec sums[4] = {bias[0], bias[1], bias[2], bias[3]};
      const auto add = [&](const Real* point, const Real* column, Size depth) __attribute__((always_inline)) {
        for (Size k = 0; k < depth; ++k)
          HJ_UNROLL for (int j = 0; j < 4; ++j) sums[j] =
              mul_add(load(column + k * kSlice + j * kLanes), splat(point[k]), sums[j]);
      };
      add(layer.t + (points.first + b) * times, columns + dim * kSlice, times);
      add(layer.x + (points.first + b) * dim, columns, dim);
      HJ_UNROLL for (int j = 0; j < 4; ++j) store(scores + b * stride + i + j * kLanes, sums[j]);
    }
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

// Turns the scores of point b into weights, and adds the gradient of its times.
inline void compute_row_weights(const Layer& layer, Size b, Range chunk, Real* scores, Order order) {
  Vec mean{};
  each_head(chunk, layer.neurons, [&](Size head, Size, Size offset, Size count) {
    const Softmax softmax = layer.softmax(b * layer.stride + head, order);
    for (Size i = 0; i < count; i += kLanes) {
      Real* at = scores + offset + i;
      const Vec s = load(at);
      const Vec w = layer.weights(keep_first(s, count - i, -kInfinity), splat(softmax.shift),
                                  splat(softmax.factor), mean);
      store(at, lane_numbers() < Int(least(count - i, kLanes)) ? w : s);
    }
  });
  *layer.mean_exponent += sum_of(mean);

  for (Size k = 0, times = layer.times; layer.grad_t && k < times; ++k) {
    double sum = 0;
    for (Size i = 0; i < chunk.count; ++i) sum += scores[i] * layer.theta[(chunk.first + i) * times + k];
    layer.grad_t[b * times + k] -= sum;
  }
}

// Adds the gradients of gamma and theta, from weights [points, chunk] in rows of whole vectors. The points
// are summed first: added to a total one by one, they would drift.
inline void add_bias_gradients(const Layer& layer, Range points, Range chunk, const Real* weights,
                               Size stride) {
  const auto subtract = [&](Real* out, Size out_stride, const Real* factors, Size factor_stride) {
    for (Size i = 0; i < chunk.count; i += kLanes) {
      const Size lanes = least(kLanes, chunk.count - i);
      Vec sum{};
      for (Size b = 0; b < points.count; ++b)
        sum = mul_add(load(weights + b * stride + i), splat(factors[b * factor_stride]), sum);
      Real* to = out + (chunk.first + i) * out_stride;
      if (lanes == kLanes && out_stride == 1) {
        store(to, load(to) - sum);
      } else {
        for (Size l = 0; l < lanes; ++l) to[l * out_stride] -= sum[l];
      }
    }
  };
  const Real one = 1;
  if (layer.grad_gamma) subtract(layer.grad_gamma, 1, &one, 0);
  for (Size k = 0, times = layer.times; layer.grad_theta && k < times; ++k)
    subtract(layer.grad_theta + k, times, layer.t + points.first * times + k, times);
}

// Adds the gradients of x and p in some columns, from weights [points, chunk].
inline void add_row_gradients(const Layer& layer, Range points, Range chunk, Range columns, Matrix weights) {
  const Size dim = layer.dim, x = points.first * dim + columns.first, p = chunk.first * dim + columns.first;
  if (layer.grad_x)
    add_product(layer.grad_x + x, points.count, weights, layer.p + p, chunk.count, columns.count, dim);
  if (layer.grad_p)
    add_product(layer.grad_p + p, chunk.count, weights.transposed(), layer.x + x, points.count, columns.count,
                dim);
}

// A forward pass, or the backward pass of the points whose scores were summed in this order.
inline void by_rows(const Layer& layer, Order order) {
  alignas(64) Real scores[kRowBlock * (kRowChunk + kLanes)];
  RunningRow running[kRowBlock];
  const Size block = least(kRowBlock, layer.points), total = layer.all_neurons();
  const Size step = layer.dim <= 32 && block <= kRowBlock / 4 ? 4 * kRowChunk : kRowChunk,
             stride = step + kLanes;
  for (Size first = 0; first < layer.points; first += block) {
    const Range points{first, least(block, layer.points - first)};
    if (layer.grad && !layer.some_points(points).any_in(order)) continue;
    layer.report(order == kByVectors ? kRows : kColumns);
    for (Size i = 0; i < total; i += step) {
      const Range chunk{i, least(step, total - i)};
      layer.stop_if_interrupted();
      (order == kByVectors ? score_rows : score_columns)(layer, points, chunk, scores, stride);
      if (layer.grad) {
        for (Size b = 0; b < points.count; ++b)
          compute_row_weights(layer, first + b, chunk, scores + b * stride, order);
        add_bias_gradients(layer, points, chunk, scores, stride);
        add_row_gradients(layer, points, chunk, {0, layer.dim}, {scores, stride, 1});
      } else {
        for (Size b = 0; b < points.count; ++b)
          reduce_row(layer, first + b, chunk, scores + b * stride, running[b], order);
      }
    }
  }
}

}  // namespace
}  // namespace hj
