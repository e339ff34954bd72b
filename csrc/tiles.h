// Brute force for many points: each vector lane holds one point, and the neurons are read in place.
//
// A panel is two vectors of points. Its scores against a chunk of neurons go to a buffer in the first-level
// cache, and are reduced from there. No reduction crosses lanes, and neither the dimension nor the neurons
// are padded.
#pragma once

#include "layer.h"
#include "products.h"
#include "transpose.h"

namespace hj {
namespace {

constexpr Size kTileMaxWidth = 16384;  // A few panels of such points take megabytes.
constexpr Size kTileDepth =
    256;  // Coordinates in one chain of additions. Their panel fits the first-level cache.
constexpr Size kTileChunk = 6144 / HJ_BYTES;  // Neurons whose scores fill 12 KB.

// The coordinates x and -t as rows. `id` gives the points' numbers, unless they are consecutive from `first`.
struct Points {
  const Real* rows;
  Size stride, count, first;
  const Int* id;

  Size number(Size b) const { return id ? id[b] : first + b; }
  Points part(Size b, Size size) const {
    return {rows + b, stride, least(size, count - b), first + b, id ? id + b : nullptr};
  }
};

// A layer's neurons, or those that `id` lists.
struct Neurons {
  Matrix p, theta;
  const Real* gamma;
  Size count;
  const Int* id;

  Size number(Size i) const { return id ? id[i] : i; }
};

inline Neurons neurons_of(const Layer& layer) {
  return {{layer.p, layer.dim, 1}, {layer.theta, layer.times, 1}, layer.gamma, layer.all_neurons(), nullptr};
}

inline Points pack_points(const Layer& layer, Range range, Real* rows, Size stride) {
  const Size padded = round_up(range.count, kPanel), dim = layer.dim;
  transpose(rows, stride, layer.x + range.first * dim, range.count, dim, padded);
  if (layer.times)
    transpose(rows + dim * stride, stride, layer.t + range.first * layer.times, range.count, layer.times,
              padded, -1);
  return {rows, stride, range.count, range.first, nullptr};
}

// Calls finish(first, tile) on each register tile of scores, summed over at most kTileDepth coordinates.
template <class Finish>
HJ_INLINE void score_tiles(const Layer& layer, const Points& panel, const Neurons& neurons, Range chunk,
                           Finish finish) {
  const Size times = layer.times, stride = panel.stride, depth = least(layer.dim, kTileDepth);
  const Real *rows = panel.rows, *time_rows = rows + layer.dim * stride, *gamma = neurons.gamma + chunk.first;
  const Matrix p = neurons.p.from_row(chunk.first), theta = neurons.theta.from_row(chunk.first);
  each_group(chunk.count, [&](Size first, auto size) __attribute__((always_inline)) {
    Vec tile[decltype(size)::value][2];
    if (__builtin_expect(times, 0)) {
      start_tile(tile, theta.from_row(first), time_rows, gamma + first);
      multiply(tile, theta.from_row(first).from_column(1), time_rows + stride, stride, times - 1);
      multiply(tile, p.from_row(first), rows, stride, depth);
    } else {
      start_tile(tile, p.from_row(first), rows, gamma + first);
      multiply(tile, p.from_row(first).from_column(1), rows + stride, stride, depth - 1);
    }
    finish(first, tile);
  });
}

template <int Rows>
HJ_INLINE void store_tile(Real* to, Size stride, const Vec (&tile)[Rows][2]) {
  HJ_UNROLL for (int i = 0; i < Rows; ++i, to += stride) store(to, tile[i][0]),
      store(to + kLanes, tile[i][1]);
}

// out[i, l] is the score of neuron chunk.first + i at point l of the panel.
inline void score_panel(const Layer& layer, const Points& panel, const Neurons& neurons, Range chunk,
                        Real* __restrict out, Size out_stride) {
  score_tiles(layer, panel, neurons, chunk, [&](Size first, const auto& tile) __attribute__((always_inline)) {
    store_tile(out + first * out_stride, out_stride, tile);
  });
  for (Size k = kTileDepth; k < layer.dim; k += kTileDepth)
    add_panel_product(out, out_stride, chunk.count, kPanel, neurons.p.from_row(chunk.first).from_column(k),
                      panel.rows + k * panel.stride, panel.stride, least(kTileDepth, layer.dim - k));
}

// Some columns of the neurons, and the rows of a panel that they multiply.
struct Product {
  Matrix neurons;
  const Real* rows;
  Size stride, depth;
};

// As score_panel, for any sum of products, less a gamma that may be null.
inline void sum_products(const Real* gamma, const Product* products, int count, Size neurons,
                         Real* __restrict out, Size out_stride) {
  each_group(neurons, [&](Size first, auto size) __attribute__((always_inline)) {
    constexpr int kRows = size;
    Vec tile[kRows][2];
    HJ_UNROLL for (int i = 0; i < kRows; ++i) tile[i][0] = tile[i][1] = splat(gamma ? -gamma[first + i] : 0);
    for (const Product* a = products; a < products + count; ++a)
      multiply(tile, a->neurons.from_row(first), a->rows, a->stride, least(a->depth, kTileDepth));
    store_tile(out + first * out_stride, out_stride, tile);
  });
  for (const Product* a = products; a < products + count; ++a)
    for (Size k = kTileDepth; k < a->depth; k += kTileDepth)
      add_panel_product(out, out_stride, neurons, kPanel, a->neurons.from_column(k), a->rows + k * a->stride,
                        a->stride, least(kTileDepth, a->depth - k));
}

// What a search for the largest score records of its place: nothing, its neuron, or its register tile's
// first.
enum Locate { kNothing, kNeuron, kFirstOfGroup };

// The largest of some scores, for one vector of points.
struct Largest {
  Vec score = splat(-kInfinity), nan{};
  Ints index{};  // Of the first that equals it, if `take` was asked to locate it.

  // Takes in the scores at(0) to at(Count - 1), whose indices start at `first`.
  template <int Count, Locate Where = kNothing, class At>
  HJ_INLINE void take(At at, Size first = 0) {
    Vec best = at(0), marks = mark_nan(nan, best, at(Count - 1));
    Ints place{};
    HJ_UNROLL for (int i = 1; i < Count; ++i) {
      if (i % 2 == 0) marks = mark_nan(marks, at(i - 1), at(i));
      if (Where == kNeuron) {
        const Ints here = (at(i) > best) & i;
        place = place > here ? place : here;
      }
      best = max(at(i), best);
    }
    if (Where != kNothing) index = best > score ? place + Int(first) : index;
    score = max(best, score), nan = marks;
  }
};

// In each lane, the first i < count with at(i) == value, or the last i if there is none.
template <class At>
HJ_INLINE Ints first_equal(Vec value, Size count, At at) {
  Ints after = Ints{} + Int(count - 1), found{};  // The first has the most vectors after it.
  _Pragma("GCC unroll 4") for (Size i = 0; i < count; ++i, after -= 1) {
    const Ints here = (at(i) == value) & after;
    found = found > here ? found : here;
  }
  return Int(count - 1) - found;
}

// The reduction so far of one vector of points. Once `top` is NaN it stays so.
struct Running {
  Vec top, sum, lost;  // `lost` is Kahan's compensation.
  Ints index;

  void reset() { *this = {splat(-kInfinity), Vec{}, Vec{}, Ints{}}; }

  // Takes in `count` vectors of scores, a panel apart, of the neurons from `first` on. The winner is searched
  // for unless the largest has been `located`.
  HJ_INLINE void absorb(const Layer& layer, const Real* scores, Size count, Size first,
                        const Largest& largest, bool located) {
    const auto score = [scores](Size i) { return load(scores + i * kPanel); };
    const Vec before = top, best = largest.score;
    top = largest.nan == largest.nan ? max(best, top) : largest.nan;
    if (layer.smooth) {
      const Vec shift = top, rate = splat(layer.rate);
      Vec terms{}, other{};  // They take turns, so that an addition need not wait for the one before.
      Exp2().each<kTileChunk>(
          count, [&](Size i) { return (score(i) - shift) * rate; },
          [&](Size, Vec series, Vec power) { terms = std::exchange(other, mul_add(series, power, terms)); });
      terms += other;
      if (first == 0) {
        sum = terms;
      } else {
        const Vec scale = exp2((before - shift) * rate), old = sum * scale;
        terms = mul_add(lost, scale, terms);
        sum = old + terms;
        lost = terms - (sum - old);
      }
    } else if (located) {
      index = top > before ? Int(first) + largest.index : index;
    } else if (layer.index && at_least(before, best) != kAllLanes) {
      index = top > before ? Int(first) + first_equal(best, count, score) : index;
    }
  }

  // From the first neuron of the winner's group to the winner. The group's scores are computed again, and
  // summed as score_tiles sums them.
  void search_group(const Layer& layer, const Points& points, const Neurons& neurons) {
    const Ints last = Ints{} + Int(neurons.count - kGroup), start = index < last ? index : last;
    Vec scores[kGroup];
    HJ_UNROLL for (int i = 0; i < kGroup; ++i) scores[i] =
        -gather([&](int l) { return neurons.gamma[start[l] + i]; });
    const auto add = [&](Matrix a, const Real* rows, Size depth) {
      Size offsets[kLanes];
      HJ_UNROLL for (int l = 0; l < kLanes; ++l) offsets[l] = start[l] * a.row;
      for (Size k = 0; k < depth; ++k) HJ_UNROLL for (int i = 0; i < kGroup; ++i) {
          const Real* entries = a.from_row(i).from_column(k).data;
          scores[i] = mul_add(gather([&](int l) { return entries[offsets[l]]; }),
                              load(rows + k * points.stride), scores[i]);
        }
    };
    add(neurons.theta, points.rows + layer.dim * points.stride, layer.times);
    add(neurons.p, points.rows, layer.dim);
    index = start + first_equal(top, kGroup, [&](Size i) { return scores[i]; });
  }

  HJ_INLINE void emit(const Layer& layer, const Points& points, const Neurons& neurons, Size head) const {
    const Vec value = layer.smooth ? layer.smooth_value(top, sum) : top;
    const Size count = points.count, stride = layer.stride;
    const auto each = [&](auto write) {
      if (points.id) {
        for (Size l = 0; l < count; ++l) write(points.id[l] * stride + head, l);
      } else {
        for (Size l = 0, at = points.first * stride + head; l < count; ++l, at += stride) write(at, l);
      }
    };
    if (count == kLanes && stride == 1 && !points.id) {
      store(layer.value + points.first, value);
    } else {
      each([&, to = layer.value](Size at, Size l) { to[at] = value[l]; });
    }
    if (layer.index) each([&, to = layer.index](Size at, Size l) { to[at] = neurons.number(index[l]); });
    if (layer.state) each([&](Size at, Size l) { layer.save_state(at, top[l], sum[l], kSequential); });
  }
};

// As score_panel for one head and at most kTileDepth coordinates. It finds the largest scores while they are
// in registers.
template <bool Store, Locate Where>
__attribute__((noinline)) void score_and_compare(const Layer& layer, const Points& panel,
                                                 const Neurons& neurons, Range chunk, Real* __restrict out,
                                                 Largest* __restrict largest) {
  score_tiles(layer, panel, neurons, chunk, [&](Size first, const auto& tile) __attribute__((always_inline)) {
    if (Store) store_tile(out + first * kPanel, kPanel, tile);
    HJ_UNROLL for (int half = 0; half < 2; ++half) largest[half].take<sizeof tile / sizeof *tile, Where>(
        [&](int i) { return tile[i][half]; }, first);
  });
}

// Takes one panel through one chunk of neurons, and writes the results of each head that ends there.
inline void reduce_panel(const Layer& layer, const Points& panel, const Neurons& neurons, Range chunk,
                         Running (&running)[2]) {
  alignas(64) Real scores[kTileChunk * kPanel];
  const Size per_head = layer.heads == 1 ? neurons.count : layer.neurons;
  const bool compared = layer.heads == 1 && layer.dim <= kTileDepth;
  const bool located = compared && layer.index;
  // With many neurons, scoring the winner's group again costs less than following the winner in every group.
  const bool by_groups = located && neurons.count >= 48 * (layer.width() + 1);
  Largest largest[2];
  if (!compared) {
    score_panel(layer, panel, neurons, chunk, scores, kPanel);
  } else if (by_groups) {
    score_and_compare<false, kFirstOfGroup>(layer, panel, neurons, chunk, scores, largest);
  } else if (located) {
    score_and_compare<false, kNeuron>(layer, panel, neurons, chunk, scores, largest);
  } else if (layer.smooth) {
    score_and_compare<true, kNothing>(layer, panel, neurons, chunk, scores, largest);
  } else {
    score_and_compare<false, kNothing>(layer, panel, neurons, chunk, scores, largest);
  }
  each_head(chunk, per_head, [&](Size head, Size first, Size offset, Size count) {
    for (Size half = 0; half < 2 && half * kLanes < panel.count; ++half) {
      const Real* const own = scores + offset * kPanel + half * kLanes;
      if (!compared) {
        Largest found;
        each_block<4>(0, count, [&](Size i, auto size) __attribute__((always_inline)) {
          found.take<decltype(size)::value>([&](int j) { return load(own + (i + j) * kPanel); });
        });
        largest[half].score = found.score, largest[half].nan = found.nan;
      }
      if (first == 0) running[half].reset();
      running[half].absorb(layer, own, count, first, largest[half], located);
      if (first + count < per_head) continue;
      const Points points = panel.part(half * kLanes, kLanes);
      if (by_groups) running[half].search_group(layer, points, neurons);
      running[half].emit(layer, points, neurons, head);
    }
  });
}

inline void tiles_forward(const Layer& layer) {
  // A block of panels and a chunk of neurons share the second-level cache.
  constexpr Size kMaxPanels = 16, kCached = (128 << 10) / sizeof(Real);
  const Size width = layer.width(), panel_size = width * kPanel;
  const Size block = least(most(kCached / panel_size, 4), least(kMaxPanels, ceil_div(layer.points, kPanel)));
  const Size chunk = least(round_up(most(kCached / width, 48), kGroup), kTileChunk);
  const Neurons neurons = neurons_of(layer);
  Buffer<> packed(block * panel_size);
  Points panels[kMaxPanels];
  Running running[kMaxPanels][2];
  layer.report(kTiles);
  for (Size b = 0; b < layer.points;) {
    Size count = 0;
    for (; count < block && b < layer.points; ++count, b += kPanel)
      panels[count] =
          pack_points(layer, {b, least(kPanel, layer.points - b)}, packed + count * panel_size, kPanel);
    for (Size i = 0; i < neurons.count; i += chunk) {
      layer.stop_if_interrupted();
      for (Size j = 0; j < count; ++j)
        reduce_panel(layer, panels[j], neurons, {i, least(chunk, neurons.count - i)}, running[j]);
    }
  }
}

}  // namespace
}  // namespace hj
