// Screen, then verify: bound every score from bytes, and compute in float32 only those that may matter.
#pragma once

#include "bounds.h"
#include "rows.h"
#include "winners.h"

#if HJ_SCREEN

namespace hj {
namespace {

// Costs in cycles, for each point of a layer with one head.
struct ScreenCosts {
  double bounds;  // Rounding, and bounding all scores.
  double pair;    // Verifying one score.
  double brute;
  double relative_error;  // An estimate of the bound's width, divided by |x| |p|.

  template <class Dot>
  ScreenCosts(const Layer& layer, Dot, double brute_cycles) : brute(brute_cycles / layer.points) {
    const double dim = layer.dim, rounding = 0.3 * dim + 8 * dim / kLanes + 20;
    const double vector = ceil_div(layer.dim, 4) * Dot::kCycles + (layer.smooth ? 5 : 3) + layer.times;
    bounds = layer.neurons * (vector / kLanes + 1.3 * rounding / layer.points) + rounding + 150;
    pair = (layer.smooth ? 14 : 10) + dim * (HJ_BYTES == 64 ? 0.15 : 0.2);
    const auto spacing = [dim](Grid grid) {
      return std::fmax(3.0 / grid.largest, 1.2 * std::sqrt(std::fmin(dim / 2, 64)) / grid.longest);
    };
    relative_error = 0.33 * (spacing(Dot::kPoints) + spacing(Dot::kNeurons));
  }

  // How many scores a point can verify before brute force would have been as quick.
  double affordable() const { return (brute - bounds) / pair; }
};

// Scores a few points against a sample of the neurons, and counts those that the screen would let through.
inline double expected_survivors(const Layer& layer, Team team, double relative_error) {
  constexpr Size kPoints = 3, kChunk = 32;
  const Size wanted = least(most(layer.points * layer.neurons / (400 * team.size), 2 * kChunk), 4096);
  const Size chunks = least(wanted, layer.neurons) / kChunk, sampled = chunks * kChunk;
  const auto chunk_at = [&](Size c) { return c * (layer.neurons / chunks); };
  const auto point_at = [&](Size j) { return sample_position(j, kPoints, layer.points); };
  const auto norm = [&](const Real* row) {
    Vec squares{};
    each_vector(layer.dim, [&](auto fetch) { squares = mul_add(fetch(row), fetch(row), squares); });
    return std::sqrt(sum_of(squares));
  };
  Buffer<> scores(kPoints * sampled);
  for (Size c = 0; c < chunks; ++c)
    for (Size j = 0; j < kPoints; ++j)
      score_rows(layer, {point_at(j), 1}, {chunk_at(c), kChunk}, scores + j * sampled + c * kChunk, 0);
  Size near_best = 0;
  for (Size j = 0; j < kPoints; ++j) {
    const Real* row = scores + j * sampled;
    Vec tops = splat(-kInfinity);
    for (Size i = 0; i < sampled; i += kLanes) tops = max(load(row + i), tops);
    const Real top = max_of(tops);
    if (top == -kInfinity) continue;
    const Size best = first_at_least(row, top), neuron = chunk_at(best / kChunk) + best % kChunk;
    const Real error =
        relative_error * norm(layer.x + point_at(j) * layer.dim) * norm(layer.p + neuron * layer.dim);
    for (Size i = 0; i < sampled; i += kLanes)
      near_best += __builtin_popcount(at_least(load(row + i), splat(top - layer.cut - error)));
    --near_best;
  }
  return 1 + double(near_best) / kPoints * layer.neurons / sampled;
}

// One thread's screen of a block of points at a time.
template <class Dot>
class Screen {
 public:
  static constexpr Size kBlock = 128;                 // Points.
  static constexpr Size kGroups = 8208 / kByteGroup;  // Groups of neurons whose tiles are kept at once.

  Screen(const Layer& layer, const ByteNeurons& neurons, double affordable)
      : neurons_(neurons),
        groups_(ceil_div(layer.neurons, kByteGroup)),
        span_(ceil_div(groups_, ceil_div(groups_, kGroups))),
        panel_count_(ceil_div(least(kBlock, layer.points), kPanel)),
        runs_(ceil_div(neurons.steps, Dot::kRun)),
        affordable_(affordable),
        scratch_(4 * neurons.steps * kPanel),
        times_(panel_count_ * layer.times * kPanel),
        scores_(capacity()),
        words_(panel_count_ * neurons.steps * kPanel),
        kept_groups_(panel_count_ * (span_ + 1)),
        pairs_(capacity()),
        starts_(panel_count_ * 2 * runs_),
        tiles_(panel_count_ * (span_ + 1)) {
    for (Size j = 0; j < panel_count_; ++j) {
      BytePanel& panel = panels_[j];
      panel.words = words_ + j * neurons.steps * kPanel;
      panel.starts = starts_ + j * 2 * runs_;
      panel.times = times_ + j * layer.times * kPanel;
      panel.tiles = tiles_ + j * (span_ + 1);
      panel.groups = kept_groups_ + j * (span_ + 1);
    }
  }

  // False, with nothing written, if the block is better left to brute force.
  bool forward(const Layer& block) {
    if (!fill(block)) return false;
    RunningRow running[kBlock];
    for (Size b = 0; b < block.points; ++b) running[b].reset();
    for (Size first = 0; first < groups_; first += span_) {
      const Range span = sweep(block, first);
      verify_likeliest(block, span);
      const Size count = collect(block, span);
      if (count < 0) return false;
      verify(block, span, count);
      reduce(block, span, count, running);
    }
    for (Size b = 0; b < block.points; ++b) running[b].emit(block, b * block.stride, kByVectors);
    block.report(kScreen);
    return true;
  }

  void backward(const Layer& block) {
    if (!block.any_in(kByVectors)) return;
    if (!fill(block)) return by_rows(block, kByVectors);
    Softmax softmax[kBlock];
    for (Size b = 0; b < block.points; ++b) {
      softmax[b] = block.softmax(b * block.stride, kByVectors);
      raise_floor(b, softmax[b].shift - block.cut);
    }
    for (Size first = 0; first < groups_; first += span_) {
      const Range span = sweep(block, first);
      const Size count = collect(block, span);
      if (count < 0) {
        by_rows(block.some_neurons(span), kByVectors);
        continue;
      }
      verify(block, span, count);
      add_gradients(block, span, count, softmax);
      block.report(kScreen);
    }
  }

 private:
  // A pair is a point of the block and a neuron of the span.
  static Size point_of(Int pair) { return pair & (kBlock - 1); }
  static Size neuron_of(Int pair, Range span) { return span.first + unsigned(pair) / kBlock; }

  Size capacity() const { return panel_count_ * kPanel * (span_ / 3 + 2) * kByteGroup; }

  // Once the bounds are computed, verifying this many pairs is still about as quick as brute force.
  Size pair_limit(const Layer& block, Range span) const {
    return least(1.5 * affordable_ * block.points * span.count / block.neurons,
                 capacity() - kPanel * kByteGroup);
  }

  void raise_floor(Size b, Real floor) {
    Vec& floors = panels_[b / kPanel].floor[b / kLanes % 2];
    if (floor > floors[b % kLanes]) floors[b % kLanes] = floor;
  }

  bool fill(const Layer& block) {
    for (Size b = 0; b < block.points; b += kPanel)
      if (!panels_[b / kPanel].template fill<Dot>(block, {b, least(kPanel, block.points - b)}, neurons_,
                                                  scratch_))
        return false;
    return true;
  }

  // Returns the neurons of the span that starts at this group. A chunk of it stays in the second-level cache.
  Range sweep(const Layer& block, Size first) {
    const Size end = least(groups_, first + span_), panels = ceil_div(block.points, kPanel);
    const Size chunk = ceil_div(96 << 10, neurons_.steps * kByteGroup * sizeof(Int));
    block.stop_if_interrupted();
    for (Size j = 0; j < panels; ++j) panels_[j].restart();
    for (Size group = first; group < end; group += chunk)
      for (Size j = 0; j < panels; ++j)
        panels_[j].template sweep<Dot>(block, neurons_, {group, least(chunk, end - group)});
    return {first * kByteGroup, least(end * kByteGroup, block.neurons) - first * kByteGroup};
  }

  // Scores each point's likeliest winner exactly. That raises the floor, so that fewer other neurons reach
  // it.
  void verify_likeliest(const Layer& block, Range span) {
    Size count = 0;
    for (Size b = 0; b < block.points; ++b) {
      const BytePanel& panel = panels_[b / kPanel];
      const Size half = b / kLanes % 2, lane = b % kLanes;
      const Real top = panel.top[half][lane];
      if (top < panel.floor[half][lane]) continue;
      const Size tile = panel.top_tile[half][lane];
      Size i = 0;
      HJ_UNROLL for (Size j = kByteGroup - 1; j >= 0; --j) i =
          panel.tiles[tile].upper[j][half][lane] == top ? j : i;
      pairs_[count++] = (panel.groups[tile] * kByteGroup + i - span.first) * kBlock + b;
    }
    verify(block, span, count);
    for (Size j = 0; j < count; ++j) raise_floor(point_of(pairs_[j]), scores_[j] - block.cut);
  }

  // Lists the pairs that reach the floor: a few neurons at a time, so that their rows are reused from the
  // cache. Returns their number, or -1 if they are too many.
  Size collect(const Layer& block, Range span) {
    const Size step = block.smooth ? 24 : span.count;
    Vec floors[kBlock / kPanel][2];
    for (Size j = 0; j * kPanel < block.points; ++j) {
      const BytePanel& panel = panels_[j];
      floors[j][0] = panel.floor[0], floors[j][1] = panel.floor[1];
      if (block.smooth) panel.tighten(block, span.count, floors[j]);
    }
    const Size limit = pair_limit(block, span);
    Size count = 0, next[kBlock / kPanel] = {};
    for (Size end = step; end < span.count + step; end += step) {
      for (Size j = 0; j * kPanel < block.points; ++j) {
        const BytePanel& panel = panels_[j];
        const Vec floor[2] = {floors[j][0], floors[j][1]};
        Int* const pairs = pairs_;
        for (Size& k = next[j]; k < panel.kept; ++k) {
          const Size first = panel.groups[k] * kByteGroup - span.first;
          if (first >= end) break;
          const Tile& tile = panel.tiles[k];
          if (!(at_least(tile.top[0], floor[0]) | at_least(tile.top[1], floor[1]))) continue;
          Ints pair = lane_numbers() + Int(first * kBlock + j * kPanel);
          HJ_UNROLL for (int i = 0; i < kByteGroup; ++i, pair += Int(kBlock))
              HJ_UNROLL for (int half = 0; half < 2; ++half) {
            const unsigned bits = at_least(tile.upper[i][half], floor[half]);
            compress(pairs + count, (Vec)(pair + half * kLanes), bits);
            count += __builtin_popcount(bits);
          }
          if (count > limit) return -1;
        }
      }
    }
    return count;
  }

  // The pairs' scores, to the last bit as score_rows gives them.
  void verify(const Layer& block, Range span, Size count) {
    const Size dim = block.dim, times = block.times;
    Int* const pairs = pairs_;
    for (Size j = count; count && j % kLanes; ++j) pairs[j] = pairs[count - 1];
    for (Size j = 0; j < count; j += kLanes) {
      Vec product{};
      for (Size k = 0; k < dim; k += kSpan) {
        Vec quads[kLanes / kQuad];
        for (int q = 0; q < kLanes / kQuad; ++q) {
          const Real *x[kQuad], *p[kQuad];
          HJ_UNROLL for (int i = 0; i < kQuad; ++i) {
            const Int pair = pairs[j + q * kQuad + i];
            x[i] = block.x + point_of(pair) * dim + k, p[i] = block.p + neuron_of(pair, span) * dim + k;
          }
          Vec sums[kQuad] = {};
          each_vector(
              least(kSpan, dim - k), [&](auto fetch) __attribute__((always_inline)) {
                HJ_UNROLL for (int i = 0; i < kQuad; ++i) sums[i] =
                    mul_add(fetch(x[i]), fetch(p[i]), sums[i]);
              });
          quads[q] = fold_all<kQuad>(sums);
        }
        product += fold_all<kLanes / kQuad, kQuad>(quads);
      }
      Vec bias = -gather([&](int l) { return block.gamma[neuron_of(pairs[j + l], span)]; });
      for (Size k = 0; k < times; ++k)
        bias = mul_add(gather([&](int l) { return block.theta[neuron_of(pairs[j + l], span) * times + k]; }),
                       -gather([&](int l) { return block.t[point_of(pairs[j + l]) * times + k]; }), bias);
      store(scores_ + j, product + bias);
    }
  }

  // A point's pairs come in the order of their neurons, so the lowest index wins a tie.
  void reduce(const Layer& block, Range span, Size count, RunningRow* running) {
    for (Size j = 0; j < count; ++j) {
      RunningRow& point = running[point_of(pairs_[j])];
      if (scores_[j] > point.top) point.raise(block, scores_[j]), point.index = neuron_of(pairs_[j], span);
    }
    if (!block.smooth) return;
    for (Size j = 0; j < count; j += kLanes) {
      const Vec top = gather([&](int l) { return running[point_of(pairs_[j + l])].top; });
      store(scores_ + j, exp2((load(scores_ + j) - top) * block.rate));
    }
    for (Size j = 0; j < count; ++j) running[point_of(pairs_[j])].sum += scores_[j];
  }

  void add_gradients(const Layer& block, Range span, Size count, const Softmax* softmax) {
    const Size dim = block.dim, times = block.times;
    Buffer<Int> latest(span.count), previous(count);  // A linked list of each neuron's pairs.
    for (Size j = 0; j < count; ++j) latest[neuron_of(pairs_[j], span) - span.first] = -1;
    for (Size j = 0; j < count; j += kLanes) {
      const Vec shift = gather([&](int l) { return softmax[point_of(pairs_[j + l])].shift; });
      const Vec factor = gather([&](int l) { return softmax[point_of(pairs_[j + l])].factor; });
      const Vec scores = keep_first(load(scores_ + j), count - j, -kInfinity);
      Vec mean{};
      const Vec weights = block.weights(scores, shift, factor, mean);
      *block.mean_exponent += sum_of(mean);
      store(scores_ + j, weights);
      for (unsigned bits = at_least(scores, shift - block.cut) & first_lanes(count - j); bits;
           bits &= bits - 1) {
        const int l = __builtin_ctz(bits);
        const Size b = point_of(pairs_[j + l]), i = neuron_of(pairs_[j + l], span);
        const Real w = weights[l];
        if (block.grad_x) add_scaled(block.grad_x + b * dim, w, block.p + i * dim, dim);
        if (block.grad_t) add_scaled(block.grad_t + b * times, -w, block.theta + i * times, times);
        previous[j + l] = std::exchange(latest[i - span.first], j + l);
      }
    }

    // A neuron's terms are summed over the block first: added to its total one by one, they would drift.
    Buffer<> sums(most(dim, times));
    for (Size j = 0; j < count; ++j) {
      const Size i = neuron_of(pairs_[j], span);
      if (latest[i - span.first] != j) continue;
      const auto add = [&](Real* out, const Real* rows, Size stride, Size width, Real sign) {
        if (!out) return;
        const bool several = previous[j] >= 0;
        Real* const to = several ? sums : out + i * width;
        if (several) zero(to, width);
        for (Size k = j; k >= 0; k = previous[k])
          add_scaled(to, sign * scores_[k], rows + point_of(pairs_[k]) * stride, width);
        if (several) add_scaled<Real>(out + i * width, 1, to, width);
      };
      const Real one = 1;
      add(block.grad_p, block.x, dim, dim, 1);
      add(block.grad_theta, block.t, times, times, -1);
      add(block.grad_gamma, &one, 0, 1, -1);
    }
  }

  const ByteNeurons& neurons_;
  const Size groups_, span_, panel_count_, runs_;
  const double affordable_;
  Buffer<> scratch_, times_, scores_;
  Buffer<Int> words_, kept_groups_, pairs_;
  Buffer<Ints> starts_;
  Buffer<Tile> tiles_;
  BytePanel panels_[kBlock / kPanel];
};

}  // namespace
}  // namespace hj

#endif
