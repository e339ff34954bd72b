// The backward passes of log-sum-exp on tiles: rebuild a block of weights, then multiply it by points and
// neurons. Each matrix here is [neurons, points].
#pragma once

#include "pairs.h"
#include "sampling.h"
#include "tiles.h"

namespace hj {
namespace {

class TilesBackward {
 public:
  static constexpr Size kBlock = Pairs::kBlock;     // Points.
  static constexpr Size kStride = kBlock + kPanel;  // Not a power of two, which would crowd a few cache sets.

  // Rows of x and p fill vectors, so their gradients need no transposing.
  static bool has_long_rows(const Layer& layer) { return layer.dim >= most(32, kPanel); }

  // Whether it can pay to list the weights that reach the cut, one head at a time.
  static bool may_list(const Layer& layer) {
    return layer.allows(kPairs) && has_long_rows(layer) && layer.neurons >= 48;
  }

  explicit TilesBackward(const Layer& layer)
      : long_rows_(has_long_rows(layer)),
        sums_x_(layer.pass == kLaplacian || (layer.grad_x && !long_rows_)),
        chunk_(long_rows_ ? kLongChunk : kLongChunk / 2),
        held_(layer.stage == kBothStages && layer.neurons > chunk_ ? least(layer.neurons, kSpan) : chunk_),
        weights_(held_ * kStride),
        changes_(layer.pass == kCurvature ? held_ * kStride : 0),
        t_sums_(layer.times * kStride),
        x_sums_(sums_x_ ? layer.dim * kStride : 0),
        squares_(layer.pass == kLaplacian ? layer.dim * kStride : 0),
        more_rows_(layer.pass != kGradient ? layer.width() * kStride : 0) {
    for (Real& entry : minus_one_) entry = -1;
  }

  // Adds the sums of at most kBlock points.
  void add(const Layer& layer, const Points& points, const Neurons& neurons) {
    const Size dim = layer.dim, times = layer.times, padded = round_up(points.count, kPanel);
    const auto each_sum = [&](auto visit) {
      if (sums_x_) visit(x_sums_, layer.grad_x, dim, 1);
      if (layer.squares) visit(squares_, layer.squares, dim, 1);
      if (layer.grad_t) visit(t_sums_, layer.grad_t, times, -1);
    };
    each_sum([&](Real* sums, Real*, Size width, Real) {
      for (Size k = 0; k < width; ++k) zero(sums + k * kStride, padded);
    });

    Buffer<> listed(layer.pass == kCurvature && neurons.id ? neurons.count * (layer.width() + 1) : 0);
    inputs_ = {points, neurons}, loaded_head_ = -1;
    if (layer.pass == kCurvature) pack_direction(layer, listed);
    if (layer.pass == kLaplacian) pack(more_rows_, layer.centre, dim, 1);

    // A span has whole heads if it can hold one.
    const Size per_head = least(neurons.count, layer.neurons);
    const Size span = per_head > kSpan ? kSpan : most(chunk_ / per_head, 1) * per_head;
    layer.in_stages(per_head <= kSpan, [&](const Layer& stage) {
      each_range({0, neurons.count}, span, [&](Range some) { add_span(stage, some); });
    });

    each_sum([&](const Real* sums, Real* out, Size width, Real sign) {
      if (!points.id)
        return add_transposed(out + points.first * width, sums, kStride, width, points.count, sign);
      for (Size b = 0; b < points.count; ++b) {
        Real* row = out + points.number(b) * width;
        for (Size k = 0; k < width; ++k) row[k] += sign * sums[k * kStride + b];
      }
    });
  }

 private:
  static constexpr Size kLongChunk = 96;
  static constexpr Size kSpan =
      kLongChunk * 192 / sizeof(Real);  // Neurons whose weights and changes take 5 MB.

  struct Factors {
    Points points;
    Neurons neurons;
  };

  template <class Visit>
  static HJ_INLINE void each_range(Range whole, Size step, Visit visit) {
    for (Size i = 0; i < whole.count; i += step) visit(Range{whole.first + i, least(step, whole.count - i)});
  }

  // Transposes the block's rows of a matrix that has a row for each point.
  void pack(Real* to, const Real* from, Size width, Real sign) const {
    const Points& points = inputs_.points;
    const Size padded = round_up(points.count, kPanel);
    if (!from) return;
    if (!points.id)
      return transpose(to, kStride, from + points.first * width, points.count, width, padded, sign);
    for (Size k = 0; k < width; ++k)
      for (Size b = 0; b < padded; ++b)
        to[k * kStride + b] = b < points.count ? sign * from[points.id[b] * width + k] : 0;
  }

  // If only some neurons take part, their rows are copied to `listed`.
  void pack_direction(const Layer& layer, Real* listed) {
    const Neurons& neurons = inputs_.neurons;
    const auto rows = [&](const Real* from, Size width) -> const Real* {
      if (!from || !neurons.id) return from;
      for (Size i = 0; i < neurons.count; ++i)
        for (Size k = 0; k < width; ++k) *listed++ = from[neurons.id[i] * width + k];
      return listed - neurons.count * width;
    };
    const Direction& along = layer.along;
    const Size dim = layer.dim, times = layer.times;
    pack(more_rows_, along.x, dim, 1), pack(more_rows_ + dim * kStride, along.t, times, -1);
    direction_ = inputs_;
    direction_.points.rows = more_rows_, direction_.points.stride = kStride;
    direction_.neurons = {{rows(along.p, dim), dim, 1},
                          {rows(along.theta, times), times, 1},
                          rows(along.gamma, 1),
                          neurons.count,
                          neurons.id};
  }

  void add_span(const Layer& layer, Range span) {
    if (layer.heads == 1 && may_list(layer) && add_as_pairs(layer, span)) return;
    each_range(span, layer.stage == kBothStages ? held_ : chunk_, [&](Range held) {
      each_range(held, chunk_, [&](Range chunk) {
        Real* weights = weights_ + (chunk.first - held.first) * kStride;
        layer.stop_if_interrupted();
        compute_weights(layer, chunk, weights);
        if (layer.pass == kGradient) add_products(layer, inputs_, chunk, weights);
        if (layer.pass == kLaplacian) add_moments(layer, chunk);
        if (layer.pass == kCurvature) compute_changes(layer, chunk, weights, changes_ + (weights - weights_));
      });
      if (layer.pass != kCurvature || layer.stage == kMeans) return;
      const Layer changed_factors = layer.changed_factors();
      each_range(held, chunk_, [&](Range chunk) {
        const Size offset = (chunk.first - held.first) * kStride;
        change_weights(layer, chunk, weights_ + offset, changes_ + offset);
        add_products(layer, inputs_, chunk, changes_ + offset);
        add_products(changed_factors, direction_, chunk, weights_ + offset);
      });
    });
  }

  // Lists the scores that reach the cut. As soon as they prove too many, it returns false, with nothing
  // added.
  bool add_as_pairs(const Layer& layer, Range span) {
    const Points& points = inputs_.points;
    load_softmax(layer, 0);
    if (!is_safe(factor_, points.count)) return false;
    const double density = Pairs::break_even(layer), total = points.count * span.count;
    Pairs pairs(1.6 * density * total + 2 * kPanel * chunk_);
    Int* const list = pairs.list;
    Real *const listed = pairs.scores, *const scores = weights_;
    Size count = 0, seen = 0;
    for (Size first = 0; first < span.count; first += chunk_) {
      const Range chunk{span.first + first, least(chunk_, span.count - first)};
      layer.stop_if_interrupted();
      for (Size b = 0; b < points.count; b += kPanel) {
        score_panel(layer, points.part(b, kPanel), inputs_.neurons, chunk, scores, kPanel);
        const Vec floor[2] = {load(shift_ + b) - layer.cut, load(shift_ + b + kLanes) - layer.cut};
        const unsigned lanes[2] = {first_lanes(points.count - b),
                                   first_lanes(most(points.count - b - kLanes, 0))};
        Ints pair = lane_numbers() + Pairs::of(b, first);
        for (Size i = 0; i < chunk.count; ++i, pair += Pairs::of(0, 1))
          HJ_UNROLL for (int half = 0; half < 2; ++half) {
            const Vec s = load(scores + i * kPanel + half * kLanes);
            const unsigned bits = at_least(s, floor[half]) & lanes[half];
            compress(list + count, (Vec)(pair + half * kLanes), bits), compress(listed + count, s, bits);
            count += __builtin_popcount(bits);
          }
        seen += chunk.count * least(kPanel, points.count - b);
        // The more scores there would be to compute again, the more pairs are allowed.
        if (count > density * (seen * (1 + 0.5 * seen / total) + total / 32)) return false;
      }
    }
    pairs.count = count;
    pairs.backward(layer.some_points({points.first, points.count}).some_neurons(span), kSequential);
    layer.report(kPairs);
    return true;
  }

  void load_softmax(const Layer& layer, Size head) {
    const Points& points = inputs_.points;
    if (std::exchange(loaded_head_, head) == head) return;
    for (Size b = 0; b < round_up(points.count, kPanel); ++b) {
      const Softmax softmax = b < points.count
                                  ? layer.softmax(points.number(b) * layer.stride + head, kSequential)
                                  : Softmax{kInfinity, 0};
      shift_[b] = softmax.shift, factor_[b] = softmax.factor;
    }
  }

  void compute_weights(const Layer& layer, Range chunk, Real* weights) {
    const Points& points = inputs_.points;
    for (Size b = 0; b < points.count; b += kPanel)
      score_panel(layer, points.part(b, kPanel), inputs_.neurons, chunk, weights + b, kStride);
    each_head(chunk, layer.neurons, [&](Size head, Size, Size offset, Size count) {
      load_softmax(layer, head);
      const bool for_eps = layer.pass == kGradient && layer.has_grad_eps;
      for_eps ? weigh<true>(layer, weights + offset * kStride, count)
              : weigh<false>(layer, weights + offset * kStride, count);
    });
  }

  // Turns the scores of `count` neurons of one head into weights.
  template <bool SumsExponents>
  void weigh(const Layer& layer, Real* scores, Size count) const {
    const Exp2 exp2(layer.range);
    const Vec rate = splat(layer.rate);
    Vec total{};
    for (Size b = 0; b < inputs_.points.count; b += kLanes) {
      const Vec shift = load(shift_ + b), factor = load(factor_ + b);
      Vec sum{};
      const auto exponent = [=](Size i) { return (load(scores + i * kStride + b) - shift) * rate; };
      exp2.each<kLongChunk>(count, exponent, [&](Size i, Vec series, Vec power) {
        const Vec weight = series * power * factor;
        if (SumsExponents) sum = mul_add(weight, exp2.clamp(exponent(i)), sum);
        store(scores + i * kStride + b, weight);
      });
      total += sum;
    }
    if (SumsExponents) *layer.eps_sum += sum_of(total);
  }

  // The changes of the scores. In the first stage it also adds their means.
  void compute_changes(const Layer& layer, Range chunk, const Real* weights, Real* changes) const {
    const Points& points = inputs_.points;
    const Direction& along = layer.along;
    const Size dim = layer.dim;
    for (Size b = 0; b < points.count; b += kPanel) {
      Product products[4];
      int count = 0;
      const auto add = [&](const Factors& left, const Factors& right, bool has_time, bool has_space) {
        const Points panel = left.points.part(b, kPanel);
        const Matrix theta = right.neurons.theta, p = right.neurons.p;
        if (has_time)
          products[count++] = {theta.from_row(chunk.first), panel.rows + dim * panel.stride, panel.stride,
                               layer.times};
        if (has_space) products[count++] = {p.from_row(chunk.first), panel.rows, panel.stride, dim};
      };
      add(direction_, inputs_, along.t, along.x), add(inputs_, direction_, along.theta, along.p);
      sum_products(along.gamma ? direction_.neurons.gamma + chunk.first : nullptr, products, count,
                   chunk.count, changes + b, kStride);
    }
    each_head(chunk, layer.neurons, [&](Size head, Size, Size offset, Size count) {
      for (Size b = 0; b < points.count; b += kLanes) {
        const Size first = offset * kStride + b, end = first + count * kStride;
        for (Size at = first; along.eps != 0 && at < end; at += kStride)
          store(changes + at, layer.with_eps(load(changes + at), load(weights + at)));
        Vec sums[4] = {};
        each_block<4>(0, count, [&](Size i, auto size) __attribute__((always_inline)) {
          constexpr int kCount = size;
          HJ_UNROLL for (int j = 0; j < kCount; ++j) {
            const Size at = first + (i + j) * kStride;
            sums[j] = mul_add(load(weights + at), load(changes + at), sums[j]);
          }
        });
        const Vec mean = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        for (Size l = 0; layer.stage & kMeans && l < least(kLanes, points.count - b); ++l)
          layer.value[points.number(b + l) * layer.stride + head] += mean[l];
      }
    });
  }

  void change_weights(const Layer& layer, Range chunk, Real* weights, Real* changes) const {
    const Points& points = inputs_.points;
    double total = 0;
    each_head(chunk, layer.neurons, [&](Size head, Size, Size offset, Size count) {
      for (Size b = 0; b < points.count; b += kLanes) {
        const auto at = [&](int l) {
          return points.number(least(b + l, points.count - 1)) * layer.stride + head;
        };
        const Vec gain = gather([&](int l) { return layer.gain(at(l)); });
        const Vec mean = gather([&](int l) { return layer.value[at(l)]; });
        const Vec sum = layer.change_weights(weights + offset * kStride + b, changes + offset * kStride + b,
                                             count, kStride, gain, mean);
        if (layer.has_grad_eps) total += sum_of(keep_first(sum, points.count - b, 0));
      }
    });
    *layer.eps_sum += total;
  }

  // Adds weights times factors to each gradient that the layer has.
  void add_products(const Layer& layer, const Factors& factors, Range chunk, const Real* weights) const {
    const auto& [points, neurons] = factors;
    const Size dim = layer.dim, times = layer.times, i = chunk.first;
    if (long_rows_) {
      const Matrix w{weights, kStride, 1};
      const Size b = points.first * dim;
      if (layer.grad_x)
        add_product(layer.grad_x + b, points.count, w.transposed(), layer.p + i * dim, chunk.count, dim, dim);
      if (layer.grad_p)
        add_product(layer.grad_p + i * dim, chunk.count, w, layer.x + b, points.count, dim, dim);
    } else {
      if (layer.grad_x) sum_over_neurons(x_sums_, dim, neurons.p.from_row(i), chunk, weights);
      if (layer.grad_p) sum_over_points(layer.grad_p, dim, points.rows, points.stride, chunk, weights);
    }
    if (layer.grad_t) sum_over_neurons(t_sums_, times, neurons.theta.from_row(i), chunk, weights);
    if (layer.grad_theta)
      sum_over_points(layer.grad_theta, times, points.rows + dim * points.stride, points.stride, chunk,
                      weights);
    if (layer.grad_gamma) sum_over_points(layer.grad_gamma, 1, minus_one_, 0, chunk, weights);
  }

  // sums[k, b] += sum over i of parameters[i, k] * weights[i, b]
  void sum_over_neurons(Real* sums, Size width, Matrix parameters, Range chunk, const Real* weights) const {
    for (Size b = 0; b < inputs_.points.count; b += kPanel)
      add_panel_product(sums + b, kStride, width, kPanel, parameters.transposed(), weights + b, kStride,
                        chunk.count);
  }

  // out[i, k] += sum over b of weights[i, b] * rows[k, b]
  void sum_over_points(Real* out, Size width, const Real* rows, Size stride, Range chunk,
                       const Real* weights) const {
    constexpr Size kAtOnce = 12;
    Vec sums[kAtOnce];
    for (Size i = 0; i < chunk.count; i += kLanes) {
      const Size lanes = least(kLanes, chunk.count - i);
      for (Size k = 0; k < width; k += kAtOnce) {
        const Size count = least(kAtOnce, width - k);
        dots(sums, count, rows + k * stride, stride, weights + i * kStride, kStride, lanes,
             inputs_.points.count);
        for (Size l = 0; l < lanes; ++l) {
          Real* to = out + inputs_.neurons.number(chunk.first + i + l) * width + k;
          for (Size j = 0; j < count; ++j) to[j] += sums[j][l];
        }
      }
    }
  }

  // The two moments of p about the centres.
  void add_moments(const Layer& layer, Range chunk) const {
    const Matrix p = inputs_.neurons.p.from_row(chunk.first);
    const Real* const weights = weights_;
    for (Size b = 0; b < inputs_.points.count; b += kLanes) {
      each_block<4>(0, layer.dim, [&](Size k, auto size) __attribute__((always_inline)) {
        constexpr int kCount = size;
        Vec centres[kCount], offsets[kCount] = {}, squares[kCount] = {};
        HJ_UNROLL for (int j = 0; j < kCount; ++j) centres[j] = load(more_rows_ + (k + j) * kStride + b);
        for (Size i = 0; i < chunk.count; ++i)
          HJ_UNROLL for (int j = 0; j < kCount; ++j)
              hj::add_moments(offsets[j], squares[j], load(weights + i * kStride + b),
                              splat(p.data[i * p.row + (k + j) * p.column]) - centres[j]);
        HJ_UNROLL for (int j = 0; j < kCount; ++j) {
          const Size at = (k + j) * kStride + b;
          store(x_sums_ + at, load(x_sums_ + at) + offsets[j]),
              store(squares_ + at, load(squares_ + at) + squares[j]);
        }
      });
    }
  }

  const bool long_rows_, sums_x_;
  const Size chunk_, held_;  // Neurons multiplied at once, and those whose weights are kept.
  Buffer<> weights_, changes_, t_sums_, x_sums_, squares_;
  Buffer<> more_rows_;  // The points' part of the direction, or their centres.
  Factors inputs_, direction_;
  Size loaded_head_;
  alignas(64) Real shift_[kBlock], factor_[kBlock], minus_one_[kBlock];
};

inline void tiles_backward(const Layer& layer) {
  if (!layer.any_in(kSequential)) return;
  TilesBackward backward(layer);
  Buffer<> rows(layer.width() * backward.kStride);
  const Size heads = backward.may_list(layer) ? 1 : layer.heads;
  layer.report(kTiles);
  for (Size b = 0; b < layer.points; b += backward.kBlock) {
    const Range block{b, least(backward.kBlock, layer.points - b)};
    if (!layer.some_points(block).any_in(kSequential)) continue;
    const Points points = pack_points(layer, block, rows, backward.kStride);
    for (Size h = 0; h < layer.heads; h += heads) {
      const Layer some = layer.some_heads({h, heads});
      backward.add(some, points, neurons_of(some));
    }
  }
}

}  // namespace
}  // namespace hj
