// The choice of method for one cloud, from rough costs in cycles.
#pragma once

#include "split.h"
#include "tiles_backward.h"
#include "wide.h"
#include "winners.h"

namespace hj {
namespace {

inline double tiles_cycles(const Layer& layer) {
  const double width = layer.width(), reduce = layer.smooth ? 10 : 3;
  const double panel = layer.all_neurons() * (width + reduce) + layer.heads * 60 + width * kPanel * 0.4;
  return ceil_div(layer.points, kPanel) * panel;
}

inline double rows_cycles(const Layer& layer) {
  const double neuron = 0.65 * ceil_div(layer.dim, kLanes) + 2 + 0.3 * layer.times;
  return layer.points *
         (round_up(layer.all_neurons(), kQuad) * neuron + layer.heads * (layer.smooth ? 70 : 25));
}

inline bool suits_tiles(const Layer& layer) {
  return layer.allows(kTiles) && layer.width() <= kTileMaxWidth &&
         (!layer.allows(kRows) || tiles_cycles(layer) < rows_cycles(layer));
}

inline double brute_cycles(const Layer& layer) {
  const double reading = 0.4 * layer.width() * (layer.points + layer.all_neurons());
  return reading + (suits_tiles(layer) ? tiles_cycles(layer) : rows_cycles(layer));
}

inline void brute_forward(const Layer& layer, Team team) {
  if (is_wide(layer, team)) return Wide(layer, team).forward();
  const bool tiles = suits_tiles(layer);
  split_forward(layer, team, tiles ? kChained : kFolded, tiles ? tiles_forward : rows_forward);
}

inline void brute_backward(const Layer& layer, Team team) {
  if (is_wide(layer, team)) return Wide(layer, team).backward();
  split_backward(layer, team, [](const Layer& part) { tiles_backward(part), rows_backward(part); });
}

inline void forward(const Layer& layer, Team team) {
  brute_forward(layer, team.sized_for(brute_cycles(layer)));
}

inline void backward(const Layer& layer, Team team) {
  if (!layer.smooth) return winners_backward(layer, team);
  brute_backward(layer, team.sized_for(3 * brute_cycles(layer)));
}

}  // namespace
}  // namespace hj
