// A list of the few pairs of a point and a neuron that matter: their scores, and their backward passes.
#pragma once

#include "rows.h"

namespace hj {
namespace {

// Each method takes a layer with one head, at most kBlock points, and the neurons that the pairs number.
class Pairs {
 public:
  static constexpr Size kBlock = 128;

  Buffer<Int> list;
  Buffer<> scores;
  Size count = 0;

  explicit Pairs(Size capacity) : list(capacity), scores(capacity) {}

  // The share of all pairs below which a list is quicker than matrix products.
  static double break_even(const Layer& layer) {
    const double products = layer.pass == kCurvature ? 4 : 2, vectors = double(layer.dim) / kLanes;
    return (1 + products * 0.55 * vectors) / (14 * products + products * 1.75 * vectors);
  }

  static Int of(Size point, Size neuron) { return neuron * kBlock + point; }
  Size point(Size j) const { return point_of(list[j]); }
  Size neuron(Size j) const { return neuron_of(list[j]); }

  // Computes the scores, to the last bit as score_rows gives them.
  void score(const Layer& layer) {
    fill_last_vector();
    for (Size j = 0; j < count; j += kLanes) store(scores + j, products(layer, j) + biases(layer, j));
  }

  // The scores must be those of a forward pass that summed in this order.
  void backward(const Layer& layer, Order order) {
    weigh(layer, order);
    Buffer<> changes(layer.pass == kCurvature ? count : 0);
    if (layer.pass == kCurvature) change_weights(layer, changes);
    if (layer.stage == kMeans) return;

    // The rows that a segment of the list reads stay in the cache.
    for (Size first = 0; first < count; first += kSegment) {
      const Range segment{first, least(kSegment, count - first)};
      if (layer.grad_x || layer.grad_t) add_sums<true>(layer, segment, changes);
      if (layer.grad_p || layer.grad_theta || layer.grad_gamma) add_sums<false>(layer, segment, changes);
    }
  }

 private:
  static constexpr Size kSegment = 2048;

  static Size point_of(Int pair) { return pair & (kBlock - 1); }
  static Size neuron_of(Int pair) { return unsigned(pair) / kBlock; }

  void fill_last_vector() {
    for (Size j = count; count && j % kLanes; ++j) list[j] = list[count - 1];
  }

  // <x, p> for a vector of pairs.
  HJ_INLINE Vec products(const Layer& layer, Size j) const {
    const Size dim = layer.dim;
    Vec product{};
    for (Size k = 0; k < dim; k += kSpan) {
      Vec quads[kLanes / kQuad];
      for (int q = 0; q < kLanes / kQuad; ++q) {
        const Real *x[kQuad], *p[kQuad];
        HJ_UNROLL for (int i = 0; i < kQuad; ++i) {
          x[i] = layer.x + point(j + q * kQuad + i) * dim + k;
          p[i] = layer.p + neuron(j + q * kQuad + i) * dim + k;
        }
        Vec sums[kQuad] = {};
        each_vector(least(kSpan, dim - k), [&](auto fetch) __attribute__((always_inline)) {
          HJ_UNROLL for (int i = 0; i < kQuad; ++i) sums[i] = mul_add(fetch(x[i]), fetch(p[i]), sums[i]);
        });
        quads[q] = fold_all<kQuad>(sums);
      }
      product += fold_all<kLanes / kQuad, kQuad>(quads);
    }
    return product;
  }

  HJ_INLINE Vec biases(const Layer& layer, Size j) const {
    const Size times = layer.times;
    Vec bias = layer.gamma ? -gather([&](int l) { return layer.gamma[neuron(j + l)]; }) : Vec{};
    for (Size k = 0; k < times; ++k)
      bias = mul_add(gather([&](int l) { return layer.theta[neuron(j + l) * times + k]; }),
                     -gather([&](int l) { return layer.t[point(j + l) * times + k]; }), bias);
    return bias;
  }

  // Drops the pairs that are below the cut, and turns the scores of the others into weights.
  void weigh(const Layer& layer, Order order) {
    Softmax softmax[kBlock];
    for (Size b = 0; b < layer.points; ++b) softmax[b] = layer.softmax(b * layer.stride, order);
    fill_last_vector();
    const Exp2 exp2(layer.range);
    Size kept = 0;
    double total = 0;
    for (Size j = 0; j < count; j += kLanes) {
      const Vec shift = gather([&](int l) { return softmax[point(j + l)].shift; });
      const Vec factor = gather([&](int l) { return softmax[point(j + l)].factor; });
      const Vec s = keep_first(load(scores + j), count - j, -kInfinity);
      const unsigned bits = at_least(s, shift - layer.cut) & first_lanes(count - j);
      Vec sum{};
      compress(scores + kept, layer.weights(exp2, s, shift, factor, sum), bits);
      compress(list + kept, load(list + j), bits);
      kept += __builtin_popcount(bits), total += sum_of(sum);
    }
    count = kept;
    fill_last_vector();
    if (layer.pass == kGradient) *layer.eps_sum += total;
  }

  void change_weights(const Layer& layer, Real* changes) {
    zero(changes, round_up(count, kLanes));
    for (int k = 0; k < 2; ++k) {
      const Layer term = layer.change_term(k);
      for (Size j = 0; j < count; j += kLanes) {
        Vec change = load(changes + j) + biases(term, j);
        if (term.x && term.p) change += products(term, j);
        store(changes + j, k ? layer.with_eps(change, load(scores + j)) : change);
      }
    }
    if (layer.stage & kMeans) {
      double means[kBlock] = {};
      for (Size j = 0; j < count; ++j) means[point(j)] += scores[j] * changes[j];
      for (Size b = 0; b < layer.points; ++b) layer.value[b * layer.stride] += means[b];
    }
    for (Size j = 0; layer.stage & kProducts && j < count; j += kLanes) {
      const Vec gain = gather([&](int l) { return layer.grad[point(j + l) * layer.stride]; });
      const Vec mean = gather([&](int l) { return layer.value[point(j + l) * layer.stride]; });
      const Vec sum = layer.change_weights(scores + j, changes + j, 1, kLanes, gain, mean);
      *layer.eps_sum += sum_of(keep_first(sum, count - j, 0));
    }
  }

  // Adds to the sums of each point, or of each neuron, over its pairs in the segment.
  template <bool ByPoint>
  void add_sums(const Layer& layer, Range segment, const Real* changes) const {
    const Int* const pairs = list + segment.first;
    const Size size = segment.count;
    const auto owner = [pairs](Size j) { return ByPoint ? point_of(pairs[j]) : neuron_of(pairs[j]); };
    const auto other = [pairs](Size j) { return ByPoint ? neuron_of(pairs[j]) : point_of(pairs[j]); };
    Size low = ByPoint ? 0 : owner(0), high = ByPoint ? layer.points - 1 : low;
    for (Size j = 0; !ByPoint && j < size; ++j) low = least(low, owner(j)), high = most(high, owner(j));

    // A counting sort: owner low + o has the places from starts[o] to starts[o + 1].
    const Size owners = high - low + 1;
    Buffer<Int> starts(owners + 1);
    Int places[kSegment];
    zero<Int>(starts, owners + 1);
    for (Size j = 0; j < size; ++j) places[j] = starts[owner(j) - low + 1]++;
    for (Size o = 0; o < owners; ++o) starts[o + 1] += starts[o];
    for (Size j = 0; j < size; ++j) places[j] += starts[owner(j) - low];

    // Lists the weights with the other side's rows, and for kCurvature the changes of those rows too.
    const Real *weights = scores + segment.first,
               *leading = layer.pass == kCurvature ? changes + segment.first : weights;
    WeightedRow rows[2 * kSegment];
    const auto each_owner = [&](const Real* inputs, const Real* input_changes, Size width, Real sign,
                                auto add) {
      const Size terms = input_changes ? 2 : 1;
      for (Size j = 0; j < size; ++j) {
        WeightedRow* const to = rows + places[j] * terms;
        to[0] = {inputs + other(j) * width, sign * leading[j]};
        if (input_changes) to[1] = {input_changes + other(j) * width, sign * weights[j]};
      }
      for (Size o = 0; o < owners; ++o)
        if (const Size pairs = starts[o + 1] - starts[o])
          add((low + o) * width, rows + starts[o] * terms, pairs * terms);
    };
    const Size dim = layer.dim, times = layer.times;
    const Direction& along = layer.along;
    if (Real* out = ByPoint ? layer.grad_x : layer.grad_p)
      each_owner(ByPoint ? layer.p : layer.x, ByPoint ? along.p : along.x, dim, 1,
                 [&](Size at, auto... some) {
                   if (layer.pass != kLaplacian) return add_rows(out + at, some..., dim);
                   add_row_moments(out + at, layer.squares + at, layer.centre + at, some..., dim);
                 });
    if (Real* out = ByPoint ? layer.grad_t : layer.grad_theta)
      each_owner(ByPoint ? layer.theta : layer.t, ByPoint ? along.theta : along.t, times, -1,
                 [&](Size at, auto... some) { add_rows(out + at, some..., times); });
    if (ByPoint || !layer.grad_gamma) return;
    Buffer<> sums(owners);
    zero<Real>(sums, owners);
    for (Size j = 0; j < size; ++j) sums[owner(j) - low] += leading[j];
    for (Size o = 0; o < owners; ++o) layer.grad_gamma[low + o] -= sums[o];
  }
};

}  // namespace
}  // namespace hj
