// The backward pass of log-sum-exp on tiles: rebuild a block of weights, then multiply it by points and
// neurons.
#pragma once

#include "tiles.h"

namespace hj {
namespace {

class TilesBackward {
 public:
  static constexpr Size kBlock = 128;               // Points.
  static constexpr Size kStride = kBlock + kPanel;  // Not a power of two, which would crowd a few cache sets.

  explicit TilesBackward(const Layer& layer)
      : layer_(layer),
        long_rows_(layer.dim >= most(32, kPanel)),
        chunk_(long_rows_ ? 96 : 48),
        weights_(chunk_ * kStride),
        point_sums_((long_rows_ ? layer.times : layer.width()) * kStride) {
    for (Real& entry : minus_one_) entry = -1;
  }

  // Adds the gradients of at most kBlock points.
  void add(const Points& points, const Neurons& neurons) {
    const Layer& layer = layer_;
    const Size dim = layer.dim, times = layer.times;
    Real *t_sums = point_sums_, *x_sums = point_sums_ + times * kStride;
    const bool sum_x = layer.grad_x && !long_rows_;
    for (Size k = 0; k < (sum_x ? times + dim : times); ++k)
      zero(t_sums + k * kStride, round_up(points.count, kPanel));

    for (Size i = 0; i < neurons.count; i += chunk_) {
      const Range chunk{i, least(chunk_, neurons.count - i)};
      layer.stop_if_interrupted();
      compute_weights(points, neurons, chunk);
      if (long_rows_) {
        const Matrix w{weights_, kStride, 1};
        const Size b = points.first * dim;
        if (layer.grad_x)
          add_product(layer.grad_x + b, points.count, w.transposed(), layer.p + i * dim, chunk.count, dim,
                      dim);
        if (layer.grad_p)
          add_product(layer.grad_p + i * dim, chunk.count, w, layer.x + b, points.count, dim, dim);
      } else {
        if (sum_x) sum_over_neurons(x_sums, dim, neurons.p.from_row(i), chunk.count, points.count);
        if (layer.grad_p) sum_over_points(layer.grad_p, dim, points.rows, points, neurons, chunk);
      }
      if (layer.grad_t) sum_over_neurons(t_sums, times, neurons.theta.from_row(i), chunk.count, points.count);
      if (layer.grad_theta)
        sum_over_points(layer.grad_theta, times, points.rows + dim * points.stride, points, neurons, chunk);
      if (layer.grad_gamma) sum_over_points(layer.grad_gamma, 1, minus_one_, points, neurons, chunk);
    }

    for (Size k = 0; sum_x && k < dim; ++k)
      for (Size b = 0; b < points.count; ++b)
        layer.grad_x[points.number(b) * dim + k] += x_sums[k * kStride + b];
    for (Size k = 0; layer.grad_t && k < times; ++k)
      for (Size b = 0; b < points.count; ++b)
        layer.grad_t[points.number(b) * times + k] -= t_sums[k * kStride + b];
  }

 private:
  void compute_weights(const Points& points, const Neurons& neurons, Range chunk) {
    const Layer layer = layer_;
    const Size padded = round_up(points.count, kPanel);
    for (Size b = 0; b < padded; b += kPanel)
      score_panel(layer, points.part(b, kPanel), neurons, chunk, weights_ + b, kStride);
    Vec mean{};
    each_head(chunk, layer.neurons, [&](Size head, Size first, Size offset, Size count) {
      for (Size b = 0; first == 0 && b < padded; ++b) {
        const Softmax softmax = b < points.count
                                    ? layer.softmax(points.number(b) * layer.stride + head, kSequential)
                                    : Softmax{kInfinity, 0};
        shift_[b] = softmax.shift, factor_[b] = softmax.factor;
      }
      for (Size b = 0; b < points.count; b += kLanes) {
        const Vec shift = load(shift_ + b), factor = load(factor_ + b);
        Real* w = weights_ + offset * kStride + b;
        Vec part{};
        for (Size i = 0; i < count; ++i, w += kStride) store(w, layer.weights(load(w), shift, factor, part));
        mean += part;
      }
    });
    *layer.mean_exponent += sum_of(mean);
  }

  // sums[k, b] += sum over i of parameters[i, k] * weights[i, b]
  void sum_over_neurons(Real* sums, Size width, Matrix parameters, Size neurons, Size points) const {
    for (Size b = 0; b < points; b += kPanel)
      add_panel_product(sums + b, kStride, width, kPanel, parameters.transposed(), weights_ + b, kStride,
                        neurons);
  }

  // out[i, k] += sum over b of weights[i, b] * rows[k, b]
  void sum_over_points(Real* out, Size width, const Real* rows, const Points& points, const Neurons& neurons,
                       Range chunk) const {
    constexpr Size kAtOnce = 12;
    Vec sums[kAtOnce];
    for (Size i = 0; i < chunk.count; i += kLanes) {
      const Size lanes = least(kLanes, chunk.count - i);
      for (Size k = 0; k < width; k += kAtOnce) {
        const Size count = least(kAtOnce, width - k);
        dots(sums, count, rows + k * points.stride, points.stride, weights_ + i * kStride, kStride, lanes,
             points.count);
        for (Size l = 0; l < lanes; ++l) {
          Real* to = out + neurons.number(chunk.first + i + l) * width + k;
          for (Size j = 0; j < count; ++j) to[j] += sums[j][l];
        }
      }
    }
  }

  const Layer& layer_;
  const bool long_rows_;  // Rows of x and p fill vectors, so their gradients need no transposing.
  const Size chunk_;
  Buffer<> weights_, point_sums_;
  alignas(64) Real shift_[kBlock], factor_[kBlock], minus_one_[kBlock];
};

inline void tiles_backward(const Layer& layer) {
  if (!layer.any_in(kSequential)) return;
  TilesBackward backward(layer);
  Buffer<> rows(layer.width() * backward.kStride);
  layer.report(kTiles);
  for (Size b = 0; b < layer.points; b += backward.kBlock) {
    const Range block{b, least(backward.kBlock, layer.points - b)};
    if (layer.some_points(block).any_in(kSequential))
      backward.add(pack_points(layer, block, rows, backward.kStride), neurons_of(layer));
  }
}

}  // namespace
}  // namespace hj
