// Brute force for many points: each vector lane holds one point, and the neurons are read in place.
//
// A panel is two vectors of points. Its scores against a chunk of neurons go to a buffer in the first-level
// cache, and are reduced from there. No reduction crosses lanes, and neither the dimension nor the neurons
// are padded.
#pragma once

#include "layer.h"
#include "products.h"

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

// out[i, l] is the score of neuron chunk.first + i at point l of the panel.
inline void score_panel(const Layer& layer, const Points& panel, const Neurons& neurons, Range chunk,
                        Real* __restrict out, Size out_stride) {
  const Size dim = layer.dim, times = layer.times, stride = panel.stride;
  const Real *rows = panel.rows, *gamma = neurons.gamma + chunk.first;
  const Matrix p = neurons.p.from_row(chunk.first);
  each_group(
      chunk.count, [&](Size first, auto size) __attribute__((always_inline)) {
        constexpr int kRows = size;
        Vec tile[kRows][2];
        HJ_UNROLL for (int i = 0; i < kRows; ++i) tile[i][0] = tile[i][1] = -splat(gamma[first + i]);
        if (times)
          multiply(tile, neurons.theta.from_row(chunk.first + first), rows + dim * stride, stride, times);
        if (dim < 1) __builtin_unreachable();
        multiply(tile, p.from_row(first), rows, stride, least(dim, kTileDepth));
        Real* to = out + first * out_stride;
        HJ_UNROLL for (int i = 0; i < kRows; ++i, to += out_stride) store(to, tile[i][0]),
            store(to + kLanes, tile[i][1]);
      });
  for (Size k = kTileDepth; k < dim; k += kTileDepth)
    add_panel_product(out, out_stride, chunk.count, kPanel, p.from_column(k), rows + k * stride, stride,
                      least(kTileDepth, dim - k));
}

// The reduction so far of one vector of points. Once `top` is NaN it stays so.
struct Running {
  Vec top, sum, lost;  // `lost` is Kahan's compensation.
  Ints index;

  void reset() { *this = {splat(-kInfinity), Vec{}, Vec{}, Ints{}}; }

  // Takes in `count` vectors of scores, a panel apart, of the neurons from `first` on.
  HJ_INLINE void absorb(const Layer& layer, const Real* scores, Size count, Size first) {
    const auto score = [scores](Size i) { return load(scores + i * kPanel); };
    Vec best = splat(-kInfinity), nan{};
    Size i = 0;
    for (; i + 4 <= count; i += 4) {
      const Vec a = score(i), b = score(i + 1), c = score(i + 2), d = score(i + 3);
      best = max(max(max(a, b), max(c, d)), best);
      nan = mark_nan(mark_nan(nan, a, b), c, d);
    }
    for (; i < count; ++i) best = max(score(i), best), nan = mark_nan(nan, score(i), score(i));

    const Vec before = top;
    top = nan == nan ? max(best, top) : nan;
    if (layer.smooth) {
      const Vec shift = top, rate = splat(layer.rate);
      Vec terms{};
      _Pragma("GCC unroll 2") for (i = 0; i < count; ++i) terms += exp2((score(i) - shift) * rate);
      if (first == 0) {
        sum = terms;
      } else {
        const Vec scale = exp2((before - shift) * rate), old = sum * scale;
        terms = mul_add(lost, scale, terms);
        sum = old + terms;
        lost = terms - (sum - old);
      }
    } else if (layer.index && at_least(before, best) != kAllLanes) {
      // Of the neurons that equal the best, the first has the most neurons after it.
      Ints left = Ints{} + Int(count), found{};
      _Pragma("GCC unroll 4") for (i = 0; i < count; ++i, left -= 1) {
        const Ints here = (score(i) == best) & left;
        found = found > here ? found : here;
      }
      index = top > before ? Int(first + count) - found : index;
    }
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

// Takes one panel through one chunk of neurons, and writes the results of each head that ends there.
inline void reduce_panel(const Layer& layer, const Points& panel, const Neurons& neurons, Range chunk,
                         Running (&running)[2]) {
  alignas(64) Real scores[kTileChunk * kPanel];
  const Size per_head = layer.heads == 1 ? neurons.count : layer.neurons;
  score_panel(layer, panel, neurons, chunk, scores, kPanel);
  each_head(chunk, per_head, [&](Size head, Size first, Size offset, Size count) {
    for (Size half = 0; half < 2 && half * kLanes < panel.count; ++half) {
      if (first == 0) running[half].reset();
      running[half].absorb(layer, scores + offset * kPanel + half * kLanes, count, first);
      if (first + count == per_head)
        running[half].emit(layer, panel.part(half * kLanes, kLanes), neurons, head);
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
