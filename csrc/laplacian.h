// The Laplacian of log-sum-exp: the variance of p under the weights, over eps.
//
// E p^2 - (E p)^2 would cancel where one weight is nearly 1, and where the p are close together. So one pass
// finds the momentum E p, and the next takes both moments about it. The first moment is then the momentum's
// rounding error, and subtracting its square removes that error from the second.
#pragma once

#include "plan.h"

namespace hj {
namespace {

// For a layer with one head.
inline void head_laplacian(const Layer& layer, Team team) {
  const Size points = layer.points, dim = layer.dim;
  Buffer<> values(points), state(2 * points), momentum(points * dim), offsets(points * dim),
      squares(points * dim);
  double unused = 0;
  Layer part = layer;
  part.stride = 1, part.state = state, part.eps_sum = &unused;

  part.pass = kValue, part.value = values;
  run_pass(part, team);
  part.pass = kGradient, part.grad_x = momentum;
  run_pass(part, team);
  // The result is as small as the second largest weight, so smaller weights count than in a gradient.
  part.range = kExponentBias * 4 / 5;
  part.pass = kLaplacian, part.centre = momentum, part.grad_x = offsets, part.squares = squares;
  fill(team, squares, points * dim, 0);
  run_pass(part, team);

  for (Size k = 0; k < points * dim; k += kLanes)
    store(squares + k, max(Vec{}, mul_add(-load(offsets + k), load(offsets + k), load(squares + k))));
  for (Size b = 0; b < points; ++b) {
    double variance = 0;
    for (Size k = 0; k < dim; k += kSpan) {
      Vec sum{};
      each_vector(least(kSpan, dim - k), [&](auto fetch) { sum += fetch(squares + b * dim + k); });
      variance += sum_of(sum);
    }
    layer.value[b * layer.stride] = variance / layer.eps;
  }
}

// Takes a head and a range of points at a time, to bound the scratch space.
inline void laplacian(const Layer& layer, Team team) {
  team = team.sized_for(5 * brute_cycles(layer));
  const Size longest = most(16, (1 << 19) / (layer.dim + 1));
  const bool by_points = layer.points >= 128 * team.size, by_heads = layer.heads >= 4 * team.size;
  const Size ranges = round_up(ceil_div(layer.points, longest), by_points && !by_heads ? team.size : 1);
  const Team outer = by_points || by_heads ? team : team.alone();
  outer.run(layer.heads * ranges, [&](Size j) {
    const Layer part = layer.some_heads({j / ranges, 1}).some_points(share(layer.points, j % ranges, ranges));
    head_laplacian(part, outer.size > 1 ? team.alone() : team);
  });
}

}  // namespace
}  // namespace hj
