// The choice of method for one cloud, from rough costs in cycles.
#pragma once

#include "prune.h"
#include "screen.h"
#include "split.h"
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

// The two below take one head, forwards or backwards. They return false, with nothing done, if they would not
// pay.

inline bool try_pruning(const Layer& layer, Team team) {
  if (!Pruner::applies(layer, team) || (layer.grad && layer.any_in(kFolded))) return false;
  const Pruner pruner(layer);
  if (!pruner.pays(layer, team)) return false;
  const Size ranges = Pruner::ranges(layer, team);
  if (layer.grad) {
    backward_by_points(layer, team, [&](const Layer& part) { pruner.backward(part); });
  } else {
    team.run(ranges, [&](Size j) { pruner.forward(layer.some_points(share(layer.points, j, ranges))); });
  }
  return true;
}

#if HJ_SCREEN

inline bool screen_applies(const Layer& layer, Team team) {
  return layer.allows(kScreen) && layer.dim >= 8 && layer.dim <= kStretch && layer.neurons >= 64 &&
         layer.neurons < 1 << 30 && layer.cut < kTame && layer.points >= kPanel * team.size &&
         with_dot(*layer.call, [&](auto dot) {
           const ScreenCosts costs(layer, dot, brute_cycles(layer));
           return costs.bounds + 2 * costs.pair < 0.8 * costs.brute;
         });
}

// After a block that the screen gives up on, it sits out four times as many as the last time.
template <class Dot>
void screen_forward(const Layer& layer, const ByteNeurons& neurons, double affordable) {
  Screen<Dot> screen(layer, neurons, affordable);
  const Size block = round_up(ceil_div(layer.points, ceil_div(layer.points, screen.kBlock)), kPanel);
  for (Size b = 0, penalty = 1; b < layer.points;) {
    Range range{b, least(block, layer.points - b)};
    if (screen.forward(layer.some_points(range))) {
      penalty = most(1, penalty / 2);
    } else {
      range.count = least(penalty * block, layer.points - b);
      penalty *= 4;
      brute_forward(layer.some_points(range), {nullptr, 1});
    }
    b += range.count;
  }
}

template <class Dot>
void screen_backward(const Layer& layer, const ByteNeurons& neurons, double affordable) {
  Screen<Dot> screen(layer, neurons, affordable);
  for (Size b = 0; b < layer.points; b += screen.kBlock)
    screen.backward(layer.some_points({b, least(screen.kBlock, layer.points - b)}));
  tiles_backward(layer);
}

inline bool try_screening(const Layer& layer, Team team) {
  if (!screen_applies(layer, team) || (layer.grad && !layer.any_in(kFolded))) return false;
  return with_dot(*layer.call, [&](auto dot) {
    using Dot = decltype(dot);
    const ScreenCosts costs(layer, dot, brute_cycles(layer));
    const double affordable = costs.affordable();
    if (expected_survivors(layer, team, costs.relative_error) > affordable || !tame_biases(layer))
      return false;
    const ByteNeurons neurons(layer, team, Dot::kNeurons, Dot::kRun);
    if (!neurons.tame) return false;
    if (layer.grad) {
      backward_by_points(layer, team,
                         [&](const Layer& part) { screen_backward<Dot>(part, neurons, affordable); });
    } else {
      const Size ranges = point_ranges(layer, team.size, 4 * Screen<Dot>::kBlock);
      team.run(ranges, [&](Size j) {
        screen_forward<Dot>(layer.some_points(share(layer.points, j, ranges, kPanel)), neurons, affordable);
      });
    }
    return true;
  });
}

#else

inline bool screen_applies(const Layer&, Team) { return false; }
inline bool try_screening(const Layer&, Team) { return false; }

#endif

// A forward pass, or a backward pass if the layer has a `grad`.
inline void solve(const Layer& layer, Team team) {
  if (layer.grad && !layer.smooth) return winners_backward(layer, team);
  const auto brute = layer.grad ? brute_backward : brute_forward;
  team = team.sized_for(brute_cycles(layer) * (layer.grad ? 3 : 1));

  // Heads that are enough to go round go to a thread each, unless they would all add to the points'
  // gradients.
  const bool apart = !layer.grad && (layer.heads >= 4 * team.size || layer.heads % team.size == 0);
  const Team crew = apart ? team.alone() : team;
  const Layer first = layer.some_heads({0, 1});
  if (!Pruner::applies(first, crew) && !screen_applies(first, crew)) return brute(layer, team);
  (apart ? team : team.alone()).run(layer.heads, [&](Size h) {
    const Layer head = layer.some_heads({h, 1});
    if (!try_pruning(head, crew) && !try_screening(head, crew)) brute(head, crew);
  });
}

}  // namespace
}  // namespace hj
