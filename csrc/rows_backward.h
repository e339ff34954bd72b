// The backward passes of log-sum-exp on rows. Each matrix here is [points, chunk], in rows of whole vectors.
#pragma once

#include "rows.h"

namespace hj {
namespace {

// Adds the gradients of gamma, theta and t. The points are summed first: added to a total one by one, they
// would drift.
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
  for (Size b = 0, times = layer.times; layer.grad_t && b < points.count; ++b) {
    for (Size k = 0; k < times; ++k) {
      double sum = 0;
      for (Size i = 0; i < chunk.count; ++i)
        sum += weights[b * stride + i] * layer.theta[(chunk.first + i) * times + k];
      layer.grad_t[(points.first + b) * times + k] -= sum;
    }
  }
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

// The scores of some points against a chunk of neurons, and for kCurvature their changes.
struct RowBlock {
  const Layer& layer;
  Range points, chunk;
  Real *scores, *changes;
  Size stride;

  // add_products(term) must add <x, p> of that layer to the changes.
  template <class AddProducts>
  void score_changes(AddProducts add_products) const {
    zero(changes, points.count * stride);
    for (int k = 0; k < 2; ++k) {
      const Layer term = layer.change_term(k);
      if (term.x && term.p) add_products(term);
      if (term.gamma || term.times) add_biases(term, points, chunk, changes, stride);
    }
  }

  // Turns the scores into weights and their changes into those of the weights. Adds every sum that does not
  // run along the rows of x and p.
  void weigh(Order order) const {
    const Exp2 exp2(layer.range);
    const auto to_weights = [&](Size at, Size offset, Size count) {
      const Softmax softmax = layer.softmax(at, order);
      Vec sum{};
      for (Size i = offset, end = offset + count; i < end; i += kLanes) {
        const Vec s = keep_first(load(scores + i), end - i, -kInfinity);
        store_first(scores + i, layer.weights(exp2, s, splat(softmax.shift), splat(softmax.factor), sum),
                    end - i);
      }
      if (layer.pass == kGradient) *layer.eps_sum += sum_of(sum);
    };
    each_point_and_head(to_weights);
    if (layer.pass == kGradient) add_bias_gradients(layer, points, chunk, scores, stride);
    if (layer.pass != kCurvature) return;
    each_point_and_head([&](Size at, Size offset, Size count) { change_weights(at, offset, count); });
    add_bias_gradients(layer, points, chunk, changes, stride);
    add_bias_gradients(layer.changed_factors(), points, chunk, scores, stride);
  }

  // The other sums, in some columns of x and p.
  void add_products(Range columns) const {
    if (layer.pass == kLaplacian) return add_moments(columns);
    if (layer.pass == kGradient) return add_row_gradients(layer, points, chunk, columns, {scores, stride, 1});
    add_row_gradients(layer, points, chunk, columns, {changes, stride, 1});
    add_row_gradients(layer.changed_factors(), points, chunk, columns, {scores, stride, 1});
  }

 private:
  // Calls visit(place among the results, offset in the matrices, count).
  template <class Visit>
  HJ_INLINE void each_point_and_head(Visit visit) const {
    for (Size b = 0; b < points.count; ++b)
      each_head(chunk, layer.neurons, [&](Size head, Size, Size offset, Size count) {
        visit((points.first + b) * layer.stride + head, b * stride + offset, count);
      });
  }

  // What follows the first `count` entries belongs to the next head.
  static HJ_INLINE void store_first(Real* at, Vec v, Size count) {
    store(at, count >= kLanes ? v : lane_numbers() < Int(count) ? v : load(at));
  }

  void change_weights(Size at, Size first, Size count) const {
    Vec mean{};
    for (Size i = first, end = first + count; i < end; i += kLanes) {
      const Vec w = load(scores + i), change = layer.with_eps(load(changes + i), w);
      if (layer.along.eps != 0) store_first(changes + i, change, end - i);
      mean += end - i >= kLanes ? w * change : keep_first(w * change, end - i, 0);
    }
    if (layer.stage & kMeans) layer.value[at] += sum_of(mean);
    if (layer.stage == kMeans) return;
    const Size vectors = ceil_div(count, kLanes), last = first + (vectors - 1) * kLanes,
               rest = first + count - last;
    const Vec next_weights = load(scores + last), next_changes = load(changes + last);
    store(scores + last, keep_first(next_weights, rest, 0)),
        store(changes + last, keep_first(next_changes, rest, 0));
    *layer.eps_sum += sum_of(layer.change_weights(scores + first, changes + first, vectors, kLanes,
                                                  splat(layer.gain(at)), splat(layer.value[at])));
    store(scores + last, lane_numbers() < Int(rest) ? load(scores + last) : next_weights);
    store(changes + last, lane_numbers() < Int(rest) ? load(changes + last) : next_changes);
  }

  void add_moments(Range columns) const {
    WeightedRow rows[kRowChunk];
    for (Size first = 0; first < chunk.count; first += kRowChunk) {
      for (Size b = 0; b < points.count; ++b) {
        const Size at = (points.first + b) * layer.dim + columns.first;
        Size count = 0;
        for (Size i = first; i < least(chunk.count, first + kRowChunk); ++i) {
          rows[count] = {layer.p + (chunk.first + i) * layer.dim + columns.first, scores[b * stride + i]};
          count += rows[count].weight != 0;
        }
        add_row_moments(layer.grad_x + at, layer.squares + at, layer.centre + at, rows, count, columns.count);
      }
    }
  }
};

// For the points whose scores were summed in this order.
inline void rows_backward(const Layer& whole, Order order) {
  alignas(64) Real scores[kRowScores], changes[kRowScores];
  const Size total = whole.all_neurons(), longest = row_chunk(whole), stride = longest + kLanes;
  const bool holds_all = whole.neurons <= longest;
  const Size step = holds_all ? longest / whole.neurons * whole.neurons : longest;
  for (Size first = 0; first < whole.points; first += kRowBlock) {
    const Range points{first, least(kRowBlock, whole.points - first)};
    if (!whole.some_points(points).any_in(order)) continue;
    whole.report(order == kByVectors ? kRows : kColumns);
    whole.in_stages(holds_all, [&](const Layer& layer) {
      for (Size i = 0; i < total; i += step) {
        const RowBlock block{layer, points, {i, least(step, total - i)}, scores, changes, stride};
        layer.stop_if_interrupted();
        (order == kByVectors ? score_rows : score_columns)(layer, points, block.chunk, scores, stride);
        if (layer.pass == kCurvature)
          block.score_changes([&](const Layer& term) {
            for (Size k = 0; k < layer.dim; k += kStretch)
              stretch_products(term, points, block.chunk, k, changes, stride, true);
          });
        block.weigh(order);
        block.add_products({0, layer.dim});
      }
    });
  }
}

}  // namespace
}  // namespace hj
