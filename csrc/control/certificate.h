// The best bounds so far on one problem, as in hjtorch/_minimax/proof.py.
#pragma once

#include "problem.h"

namespace hj {
namespace {

// The best plan and weights that have been seen for a problem, and the bounds that they prove.
class Certificate {
 public:
  Certificate(Problem& problem, double tolerance)
      : problem(problem),
        lower(number(problem.floor())),
        tolerance_(tolerance),
        memory_(problem.controls.length() + problem.rows + problem.controls.blocks * problem.controls.faces) {
    plan = memory_, weights = plan + problem.controls.length(), multipliers = weights + problem.rows;
    for (Vec* v = plan; v < multipliers + problem.controls.blocks * problem.controls.faces; ++v) *v = Vec{};
  }

  Number try_plan(const Vec* candidate) {
    const Number value = problem.upper(candidate);
    const auto better = value < upper;
    upper = better ? value : upper;
    for (Size j = 0; j < problem.controls.length(); ++j) plan[j] = better ? candidate[j] : plan[j];
    return value;
  }

  void try_weights(const Vec* candidate, const Vec* candidate_multipliers) {
    const Number factor = problem.normaliser(candidate);
    const Number value = problem.lower(candidate, factor, candidate_multipliers);
    const auto better = value > lower;
    lower = better ? value : lower;
    for (Size j = 0; j < problem.rows; ++j) weights[j] = better ? factor * candidate[j] : weights[j];
  }

  // The gap that the tolerance allows, and the smaller one that the method aims for.
  Number allowed() const { return tolerance_ * max(abs(problem.shifted(upper)), problem.size()); }
  Number aim() const {
    const Number scale = max(abs(problem.shifted(upper)), problem.size() / 100);
    return max(tolerance_ / 100 * scale, 2 * problem.rounding());
  }
  auto closed() const { return (upper < kInfinity) & (upper - lower <= aim()); }

  Problem& problem;
  Number upper = number(kInfinity), lower;
  Vec *plan, *weights, *multipliers;

 private:
  double tolerance_;
  Buffer<Vec> memory_;
};

}  // namespace
}  // namespace hj
