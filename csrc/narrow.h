// Max-plus in up to three coordinates. Storing a score would cost as much as computing it, so the scores are
// summed as in tiles.h but reduced in registers. The inputs must be safe (sampling.h), so that no score is
// NaN.
#pragma once

#include "sampling.h"
#include "tiles.h"

namespace hj {
namespace {

constexpr Size kNarrowBlock = 256;  // Points reduced at once.

inline bool is_narrow(const Layer& layer) { return !layer.smooth && layer.heads == 1 && layer.width() <= 3; }

template <int Width, bool Indexed>
void reduce_narrow(const Layer& layer, const Points& points, const Neurons& neurons) {
  // The times are added first, as in score_panel.
  const Real *rows[Width], *columns[Width], *gamma = neurons.gamma;
  Size strides[Width];
  HJ_UNROLL for (int k = 0; k < Width; ++k) {
    const bool time = k < layer.times;
    const Matrix column = time ? neurons.theta.from_column(k) : neurons.p.from_column(k - layer.times);
    rows[k] = points.rows + (time ? layer.dim + k : k - layer.times) * points.stride;
    columns[k] = column.data, strides[k] = column.row;
  }
  const Size count = neurons.count;
  for (Size b = 0; b < points.count; b += kPanel) {
    Vec x[2][Width], top[2] = {splat(-kInfinity), splat(-kInfinity)};
    Ints index[2] = {}, number{};
    HJ_UNROLL for (int k = 0; k < Width; ++k) x[0][k] = load(rows[k] + b),
                                              x[1][k] = load(rows[k] + b + kLanes);
    const auto absorb = [&](Size i, Size j) __attribute__((always_inline)) {
      HJ_UNROLL for (int half = 0; half < 2; ++half) {
        Vec first = mul_sub(splat(columns[0][i * strides[0]]), x[half][0], splat(gamma[i]));
        Vec second = mul_sub(splat(columns[0][j * strides[0]]), x[half][0], splat(gamma[j]));
        HJ_UNROLL for (int k = 1; k < Width; ++k) {
          first = mul_add(splat(columns[k][i * strides[k]]), x[half][k], first);
          second = mul_add(splat(columns[k][j * strides[k]]), x[half][k], second);
        }
        const Vec best = max(first, second);
        if (Indexed) index[half] = best > top[half] ? number - (second > first) : index[half];
        top[half] = max(best, top[half]);
      }
      number += 2;
    };
    _Pragma("GCC unroll 2") for (Size i = 0; i + 1 < count; i += 2) absorb(i, i + 1);
    if (count % 2) absorb(count - 1, count - 1);
    HJ_UNROLL for (int half = 0; half < 2; ++half) {
      const Running result{top[half], Vec{}, Vec{}, index[half]};
      if (b + half * kLanes < points.count)
        result.emit(layer, points.part(b + half * kLanes, kLanes), neurons, 0);
    }
  }
}

inline void reduce_narrow(const Layer& layer, const Points& points, const Neurons& neurons) {
  using Reduce = void (*)(const Layer&, const Points&, const Neurons&);
  constexpr Reduce versions[3][2] = {{reduce_narrow<1, false>, reduce_narrow<1, true>},
                                     {reduce_narrow<2, false>, reduce_narrow<2, true>},
                                     {reduce_narrow<3, false>, reduce_narrow<3, true>}};
  layer.stop_if_interrupted();
  versions[layer.width() - 1][layer.index != nullptr](layer, points, neurons);
}

inline void narrow_forward(const Layer& layer) {
  alignas(64) Real rows[3 * kNarrowBlock];
  if (!neurons_are_safe(layer)) return tiles_forward(layer);
  layer.report(kTiles);
  for (Size b = 0; b < layer.points; b += kNarrowBlock) {
    const Layer block = layer.some_points({b, least(kNarrowBlock, layer.points - b)});
    if (points_are_safe(block)) {
      reduce_narrow(block, pack_points(block, {0, block.points}, rows, kNarrowBlock), neurons_of(layer));
    } else {
      tiles_forward(block);
    }
  }
}

}  // namespace
}  // namespace hj
