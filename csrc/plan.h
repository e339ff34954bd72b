// The choice of method for one batch, from rough costs in cycles.
#pragma once

#include "prune.h"
#include "screen.h"
#include "split.h"
#include "wide.h"
#include "winners.h"

namespace hj {
namespace {

inline double tiles_cycles(const Layer& layer) {
  const double width = layer.width(),
               neuron = width + (layer.smooth                       ? 11
                                 : layer.heads == 1 && !layer.index ? 1.6
                                                                    : 3),
               head = layer.smooth ? 200 : 100;
  return ceil_div(layer.points, kPanel) *
         (layer.all_neurons() * neuron + layer.heads * head + 0.6 * width * kPanel);
}

// The cost of reducing across the lanes of a vector, once for each point and head.
inline double crossing_cycles(const Layer& layer) {
  return double(layer.points) * layer.heads * (layer.smooth ? 95 : 35);
}

inline double rows_cycles(const Layer& layer) {
  const double score = 0.65 * ceil_div(layer.dim, kLanes) + (layer.smooth ? 4.5 : 3.5) + 0.3 * layer.times;
  return round_up(layer.all_neurons(), kQuad) * (7 + 0.1 * layer.dim + layer.points * score) +
         crossing_cycles(layer);
}

inline double columns_cycles(const Layer& layer) {
  const double width = layer.width(), score = (0.8 * width + (layer.smooth ? 10 : 3)) / kLanes;
  return round_up(layer.all_neurons(), 4 * kLanes) * (1.5 + 0.33 * width + layer.points * score) +
         crossing_cycles(layer);
}

struct MethodCost {
  Method method;
  double cycles;
};

// The cheapest brute-force method in the set `among`. If none applies it is rows, which take any shape.
inline MethodCost cheapest_method(const Layer& layer, unsigned among) {
  MethodCost best{kRows, among & kRows ? rows_cycles(layer) : kInfinity};
  if (among & kTiles && layer.width() <= kTileMaxWidth && tiles_cycles(layer) < best.cycles)
    best = {kTiles, tiles_cycles(layer)};
  if (among & kColumns && layer.width() <= kColumnsMaxWidth && columns_cycles(layer) < best.cycles)
    best = {kColumns, columns_cycles(layer)};
  return best;
}

inline double brute_cycles(const Layer& layer) {
  const double reading = 0.2 * layer.width() * (layer.points + layer.all_neurons());
  return reading + cheapest_method(layer, kTiles | kRows | kColumns).cycles;
}

inline void brute_forward(const Layer& layer, Team team) {
  const Method method = cheapest_method(layer, layer.call->allowed).method;
  const Order order = method == kRows ? kByVectors : kSequential;
  split_forward(layer, team, order, method == kTiles ? kPanel : 3, [&](const Layer& part) {
    if (method != kTiles) return rows_forward(part, order);
    is_narrow(part) ? narrow_forward(part) : tiles_forward(part);
  });
}

inline void sequential_backward(const Layer& layer) {
  const bool columns = cheapest_method(layer, layer.call->allowed & ~kRows).method == kColumns;
  columns ? rows_backward(layer, kSequential) : tiles_backward(layer);
}

inline void brute_backward(const Layer& layer, Team team) {
  split_backward(layer, team,
                 [](const Layer& part) { sequential_backward(part), rows_backward(part, kByVectors); });
}

// try_pruning and try_screening take one head, forwards or backwards. If they expect to be slower than brute
// force, they do nothing and return false.

inline bool try_pruning(const Layer& layer, Team team) {
  if (!Pruner::applies(layer, team) || (layer.backward() && layer.any_in(kByVectors))) return false;
  const Pruner pruner(layer);
  if (!pruner.is_faster(layer, team)) return false;
  const Size ranges = Pruner::ranges(layer, team);
  if (layer.backward()) {
    backward_by_points(layer, team, [&](const Layer& part) { pruner.backward(part); });
  } else {
    team.run(ranges, [&](Size j) { pruner.forward(layer.some_points(share(layer.points, j, ranges))); });
  }
  return true;
}

#if HJ_SCREEN

inline bool screen_applies(const Layer& layer, Team team) {
  return layer.allows(kScreen) && layer.dim >= 8 && layer.dim <= kStretch && layer.neurons >= 64 &&
         layer.neurons < 1 << 30 && layer.cut < kSafeSize && layer.points >= kPanel * team.size &&
         with_dot(
             *layer.call,
             [&](auto dot) {
               const ScreenCosts costs(layer, dot, brute_cycles(layer));
               return costs.bounds + 2 * costs.pair < 0.8 * costs.brute;
             });
}

// Where screening fails on a block, brute force takes over: for four times as many blocks at each failure.
template <class Dot>
void screen_forward(const Layer& layer, const ByteNeurons& neurons, double affordable) {
  Screen<Dot> screen(layer, neurons, affordable);
  const Size block = round_up(ceil_div(layer.points, ceil_div(layer.points, screen.kBlock)), kPanel);
  for (Size b = 0, blocks_to_skip = 1; b < layer.points;) {
    Range range{b, least(block, layer.points - b)};
    if (screen.forward(layer.some_points(range))) {
      blocks_to_skip = most(1, blocks_to_skip / 2);
    } else {
      range.count = least(blocks_to_skip * block, layer.points - b);
      blocks_to_skip *= 4;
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
  sequential_backward(layer);
}

inline bool try_screening(const Layer& layer, Team team) {
  if (!screen_applies(layer, team) || (layer.backward() && !layer.any_in(kByVectors))) return false;
  return with_dot(*layer.call, [&](auto dot) {
    using Dot = decltype(dot);
    const ScreenCosts costs(layer, dot, brute_cycles(layer));
    const double affordable = costs.affordable();
    if (expected_survivors(layer, team, costs.relative_error) > affordable || !biases_are_safe(layer))
      return false;
    const ByteNeurons neurons(layer, team, Dot::kNeurons, Dot::kRun);
    if (!neurons.safe) return false;
    if (layer.backward()) {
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

// Any pass. In a backward pass, all sums but the gradients of x and p must start at zero.
inline void run_pass(const Layer& layer, Team team) {
  if (layer.backward() && !layer.smooth) return winners_backward(layer, team);
  const auto brute = layer.backward() ? brute_backward : brute_forward;
  team = team.sized_for(brute_cycles(layer) * (layer.backward() ? 3 : 1));
  if (is_wide(layer, team) &&
      (layer.backward() ? !layer.any_in(kSequential)
                        : cheapest_method(layer, layer.call->allowed).method == kRows))
    return layer.backward() ? Wide(layer, team).backward() : Wide(layer, team).forward();
  fill(team, layer.grad_x, layer.points * layer.dim, 0);
  fill(team, layer.grad_p, layer.all_neurons() * layer.dim, 0);

  // Each thread takes whole heads if they divide evenly. Not in a backward pass, where all heads add to the
  // same gradients of x and t.
  const bool by_heads = !layer.backward() && (layer.heads >= 4 * team.size || layer.heads % team.size == 0);
  const Team inner = by_heads ? team.alone() : team;
  const Layer first = layer.some_heads({0, 1});
  if (layer.points < kPanel || (!Pruner::applies(first, inner) && !screen_applies(first, inner)))
    return brute(layer, team);
  (by_heads ? team : team.alone()).run(layer.heads, [&](Size h) {
    const Layer head = layer.some_heads({h, 1});
    if (!try_pruning(head, inner) && !try_screening(head, inner)) brute(head, inner);
  });
}

}  // namespace
}  // namespace hj
