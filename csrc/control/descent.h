// Coordinate descent, for a box of controls and a ball as the target.
//
// Far from the target nearly every control is at a limit, and a few sweeps close the gap for the price of one or
// two Newton steps. Most nodes of a grid are that far. Elsewhere the sweeps stall, and are given up.
#pragma once

#include "certificate.h"

namespace hj {
namespace {

// Whether the first bounds put the centre of the target well out of reach. With more than a few states, the
// sweeps stall even then.
inline bool suits_descent(const Certificate& best) {
  const Program& program = best.problem.program;
  return program.control_kind == kBox && program.target_kind == kBall && program.rank <= 8 &&
         all(best.lower > best.upper / 5);
}

// Starts from the plan 0, which must be the last one tried. Returns whether `finished()` came to hold.
template <class Finished>
bool descend(Certificate& best, const Finished& finished) {
  constexpr int kMostSweeps = 12;
  Problem& problem = best.problem;
  const Rows& gains = problem.gains;
  const Size length = gains.length, rank = gains.count;
  Buffer<Vec> memory(2 * length + problem.rows + vectors_for(rank));
  Vec *plan = memory, *inverse_squares = plan + length, *weights = inverse_squares + length;
  Vec* shortfall = weights + problem.rows;  // From the end point to the centre, in the orthonormal basis.
  for (Size j = 0; j < length; ++j) {
    Vec squares{};
    for (Size i = 0; i < rank; ++i) squares = mul_add(gains[i][j], gains[i][j], squares);
    plan[j] = Vec{}, inverse_squares[j] = squares > 1e-290 ? 1 / squares : Vec{};
  }
  problem.mask(inverse_squares);

  const Number* limits = numbers(problem.controls.limits);
  for (int sweep = 0; !all(finished()); ++sweep) {
    const Number gap = best.upper - best.lower;
    products(problem.basis, problem.target_gradient, shortfall);
    for (Size k = length * kWidth - 1; k >= 0; --k) {  // The earliest controls move the end point furthest.
      Number move{}, &entry = numbers(plan)[k];
      for (Size i = 0; i < rank; ++i) move += numbers(gains[i])[k] * numbers(shortfall)[i];
      const Number* limit = limits + k + k / kWidth * kWidth;
      const Number next = max(min(entry + move * numbers(inverse_squares)[k], limit[0]), -limit[kWidth]);
      if (all(next == entry)) continue;
      for (Size i = 0; i < rank; ++i) numbers(shortfall)[i] -= (next - entry) * numbers(gains[i])[k];
      entry = next;
    }
    best.try_plan(plan);
    problem.best_weights(weights);
    best.try_weights(weights, nullptr);
    if (!all(finished() | (best.upper - best.lower < gap * (sweep < kMostSweeps ? 0.8 : 0)))) return false;
  }
  problem.lower(best.weights, number(1), nullptr);
  for (Size j = 0; j < length; ++j) {
    best.multipliers[2 * j] = max(-problem.control_gradient[j], Vec{});
    best.multipliers[2 * j + 1] = max(problem.control_gradient[j], Vec{});
  }
  return true;
}

}  // namespace
}  // namespace hj
