// Screen, then verify: bound every score from bytes, and compute in float32 only those that may matter.
#pragma once

#include "bounds.h"
#include "pairs.h"
#include "rows_backward.h"

#if HJ_SCREEN

namespace hj {
namespace {

// Costs in cycles, for each point of a layer with one head.
struct ScreenCosts {
  double bounds;  // Rounding, and bounding all scores.
  double pair;    // Verifying one score.
  double sift;    // Of log-sum-exp, going through all the bounds again if none can be set aside.
  double brute;
  double relative_error;  // An estimate of the bound's width, divided by |x| |p|.

  template <class Dot>
  ScreenCosts(const Layer& layer, Dot, double brute_cycles) : brute(brute_cycles / layer.points) {
    const double dim = layer.dim, rounding = 0.3 * dim + 8 * dim / kLanes + 20;
    const double vector = ceil_div(layer.dim, 4) * Dot::kCycles + (layer.smooth ? 5 : 3) + layer.times;
    bounds = layer.neurons * (vector / kLanes + 1.3 * rounding / layer.points) + rounding + 150;
    pair = (layer.smooth ? 14 : 10) + dim * (HJ_BYTES == 64 ? 0.15 : 0.2);
    sift = layer.smooth ? layer.neurons * 16.0 / kLanes : 0;
    const auto spacing = [dim](Grid grid) {
      return std::fmax(3.0 / grid.largest, 1.2 * std::sqrt(std::fmin(dim / 2, 64)) / grid.longest);
    };
    relative_error = 0.33 * (spacing(Dot::kPoints) + spacing(Dot::kNeurons));
  }

  // How many scores a point can verify before brute force would have been as quick.
  // Each of them keeps up to a tile of bounds to be sifted.
  double affordable() const {
    return std::fmax((brute - bounds - sift) / pair, (brute - bounds) / (pair + (sift > 0) * 100));
  }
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
  static constexpr Size kBlock = Pairs::kBlock;       // Points.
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
      if (!collect(block, span)) return false;
      pairs_.score(block.some_neurons(span));
      reduce(block, span, running);
    }
    for (Size b = 0; b < block.points; ++b) running[b].emit(block, b * block.stride, kByVectors);
    block.report(kScreen);
    return true;
  }

  void backward(const Layer& whole) {
    if (!whole.any_in(kByVectors)) return;
    whole.in_stages(groups_ == span_, [&](const Layer& block) {
      if (!fill(block)) return rows_backward(block, kByVectors);
      for (Size b = 0; b < block.points; ++b)
        raise_floor(b, block.softmax(b * block.stride, kByVectors).shift - block.cut);
      for (Size first = 0; first < groups_; first += span_) {
        const Range span = sweep(block, first);
        const Layer part = block.some_neurons(span);
        if (collect(block, span)) {
          pairs_.score(part);
          pairs_.backward(part, kByVectors);
          block.report(kScreen);
        } else {
          rows_backward(part, kByVectors);
        }
      }
    });
  }

 private:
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
    pairs_.count = 0;
    for (Size b = 0; b < block.points; ++b) {
      const BytePanel& panel = panels_[b / kPanel];
      const Size half = b / kLanes % 2, lane = b % kLanes;
      const Real top = panel.top[half][lane];
      if (top < panel.floor[half][lane]) continue;
      const Size tile = panel.top_tile[half][lane];
      Size i = 0;
      HJ_UNROLL for (Size j = kByteGroup - 1; j >= 0; --j) i =
          panel.tiles[tile].upper[j][half][lane] == top ? j : i;
      pairs_.list[pairs_.count++] = Pairs::of(b, panel.groups[tile] * kByteGroup + i - span.first);
    }
    pairs_.score(block.some_neurons(span));
    for (Size j = 0; j < pairs_.count; ++j) raise_floor(pairs_.point(j), pairs_.scores[j] - block.cut);
  }

  // Lists the pairs that reach the floor: a few neurons at a time, so that their rows are reused from the
  // cache. False if they are too many.
  bool collect(const Layer& block, Range span) {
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
        Int* const pairs = pairs_.list;
        for (Size& k = next[j]; k < panel.kept; ++k) {
          const Size first = panel.groups[k] * kByteGroup - span.first;
          if (first >= end) break;
          const Tile& tile = panel.tiles[k];
          if (!(at_least(tile.top[0], floor[0]) | at_least(tile.top[1], floor[1]))) continue;
          Ints pair = lane_numbers() + Pairs::of(j * kPanel, first);
          HJ_UNROLL for (int i = 0; i < kByteGroup; ++i, pair += Int(kBlock))
              HJ_UNROLL for (int half = 0; half < 2; ++half) {
            const unsigned bits = at_least(tile.upper[i][half], floor[half]);
            compress(pairs + count, (Vec)(pair + half * kLanes), bits);
            count += __builtin_popcount(bits);
          }
          if (count > limit) return false;
        }
      }
    }
    pairs_.count = count;
    return true;
  }

  // A point's pairs come in the order of their neurons, so the lowest index wins a tie.
  void reduce(const Layer& block, Range span, RunningRow* running) {
    const Size count = pairs_.count;
    Real* const scores = pairs_.scores;
    for (Size j = 0; j < count; ++j) {
      RunningRow& point = running[pairs_.point(j)];
      if (scores[j] > point.top) point.raise(block, scores[j]), point.index = span.first + pairs_.neuron(j);
    }
    if (!block.smooth) return;
    for (Size j = 0; j < count; j += kLanes) {
      const Vec top = gather([&](int l) { return running[pairs_.point(j + l)].top; });
      store(scores + j, exp2((load(scores + j) - top) * block.rate));
    }
    for (Size j = 0; j < count; ++j) running[pairs_.point(j)].sum += scores[j];
  }

  const ByteNeurons& neurons_;
  const Size groups_, span_, panel_count_, runs_;
  const double affordable_;
  Buffer<> scratch_, times_;
  Buffer<Int> words_, kept_groups_;
  Pairs pairs_;
  Buffer<Ints> starts_;
  Buffer<Tile> tiles_;
  BytePanel panels_[kBlock / kPanel];
};

}  // namespace
}  // namespace hj

#endif
