// Mehrotra's predictor-corrector method for one problem, as in hjtorch/_minimax/interior.py.
#pragma once

#include "ball.h"
#include "descent.h"

namespace hj {
namespace {

// The Newton system of both players, reduced to the rank of the problem.
class Newton {
 public:
  Newton(const Problem& problem, Player& control, Player& target)
      : problem_(problem),
        control_(control),
        target_(target),
        rank_(problem.program.rank),
        length_(vectors_for(rank_)),
        moves_(rank_),
        both_(rank_),
        memory_(2 * length_ + rank_ * problem.rows + 3 * (problem.controls.length() + problem.rows)) {
    first_ = memory_, second_ = first_ + length_, mapped_ = second_ + length_;
    work_ = mapped_ + rank_ * problem.rows;
  }

  void factor() {
    gram(problem_.gains, control_, moves_);
    moves_.factor(nullptr);
    for (Size i = 0; i < rank_; ++i) {
      Vec* out = mapped_ + i * problem_.rows;
      combine({problem_.basis[i + 1], rank_ - i - 1, problem_.rows}, moves_.row(i) + i + 1, out);
      for (Size j = 0; j < problem_.rows; ++j) out[j] += problem_.basis[i][j];
    }
    gram({mapped_, rank_, problem_.rows}, target_, both_);
    both_.factor(numbers(moves_.inverses));
  }

  // Gives both players their steps. Returns the reciprocal of the longest share of them that is feasible.
  Number propose(Number control_barrier, Number target_barrier) {
    const Rows mapped{mapped_, rank_, problem_.rows};
    control_.push(problem_.control_gradient, control_barrier);
    target_.push(problem_.target_gradient, target_barrier);
    problem_.mask(control_.step);
    products(problem_.gains, control_.step, first_);
    products(mapped, target_.step, second_);
    moves_.forward(first_);
    for (Size j = 0; j < length_; ++j) second_[j] = moves_.inverses[j] * first_[j] - second_[j];
    both_.forward(second_);
    both_.backward(second_);
    for (Size j = 0; j < length_; ++j) first_[j] = second_[j] - first_[j];
    moves_.backward(first_);
    Vec *control_change = work_, *target_change = work_ + problem_.controls.length();
    combine(problem_.gains, numbers(first_), control_change);
    combine(mapped, numbers(second_), target_change);
    problem_.mask(control_change);
    const Number for_target = target_.propose(problem_.target_gradient, target_change);
    return max(for_target, control_.propose(problem_.control_gradient, control_change));
  }

  // Moves the gradients by a share of their last change.
  void advance_gradients(Number share) const {
    for (Size j = 0; j < problem_.controls.length() + problem_.rows; ++j)
      problem_.control_gradient[j] = mul_add(splat(share), work_[j], problem_.control_gradient[j]);
  }

 private:
  // a W a^T, three rows at a time.
  HJ_INLINE void gram(const Rows& a, const Player& player, Factors& out) {
    for (Size i = 0; i < rank_; i += 3) {
      const Size count = least(3, rank_ - i);
      for (Size c = 0; c < count; ++c) {
        player.weigh(a[i + c], work_ + c * a.length);
        if (&player == &control_) problem_.mask(work_ + c * a.length);
      }
      out.set_rows(i, {work_, count, a.length}, a);
    }
  }

  const Problem& problem_;
  Player &control_, &target_;
  const Size rank_, length_;
  Factors moves_, both_;
  Buffer<Vec> memory_;
  Vec *first_, *second_, *mapped_, *work_;
};

// Iterates until the gap is closed, the lower bound is above `ceiling`, or the upper bound is below `enough`.
inline void iterate(Certificate& best, Player& control, Player& target, double ceiling, double enough) {
  // A stall is an iteration in which only rounding keeps the gap open.
  constexpr double kMostIterations = 100, kMostStalls = 6;
  Problem& problem = best.problem;
  const Number gap = best.try_plan(control.point);
  problem.best_weights(target.step);
  best.try_weights(target.step, best.multipliers);
  const auto finished = [&] { return best.closed() | (best.lower > ceiling) | (best.upper <= enough); };
  if (suits_descent(best)) {
    if (descend(best, finished)) return;
    problem.upper(control.point);
  }
  best.try_weights(target.point, best.multipliers);
  Vec sum{};
  for (Size j = 0; j < problem.controls.length(); ++j) sum += abs(problem.control_gradient[j]);
  for (Size j = 0; j < problem.rows; ++j) sum += problem.target_gradient[j] * target.point[j];

  // The target's few constraints together weigh as much as the control's many.
  const double weight = std::fmax(control.degree / target.degree, 1);
  const double degree = control.degree + weight * target.degree;
  Number barrier = max(gap + sum_entries(sum), best.aim()) / degree, stalls{};
  control.start(problem.control_gradient, barrier);
  target.start(problem.target_gradient, barrier * weight);
  Newton newton(problem, control, target);
  for (int iteration = 0; iteration < kMostIterations; ++iteration) {
    const auto done = finished();
    if (all(done)) break;
    const Number complementarity = control.linearise() + target.linearise(), aim = best.aim();
    stalls = complementarity < aim ? stalls + 1 : stalls;
    if (all(done | !(complementarity > 0) | (stalls > kMostStalls))) break;
    newton.factor();
    const Number rest = 1 - 1 / max(newton.propose(Number{}, Number{}), number(1));
    barrier = max(rest * rest * complementarity, aim / 100) / degree;
    const Number fraction = min(max(1 - rest / 10, number(0.99)), number(0.9999));
    const Number share = fraction / max(newton.propose(barrier, barrier * weight), fraction);
    control.advance(share), target.advance(share);
    // The bounds cost two products, so they wait until they may end the search.
    if (ceiling == kInfinity && all(done | ((1 - share) * complementarity + barrier * degree > 1000 * aim))) {
      newton.advance_gradients(share);
      continue;
    }
    if (problem.needs_multipliers()) control.multipliers(best.multipliers);
    best.try_plan(control.point);
    best.try_weights(target.point, best.multipliers);
  }
  control.multipliers(best.multipliers);
}

inline void solve(Certificate& best, double ceiling, double enough) {
  const Problem& problem = best.problem;
  const Program& program = problem.program;
  const auto against = [&](Player&& control) {
    const auto play = [&](Player&& target) { iterate(best, control, target, ceiling, enough); };
    if (program.target_kind == kBox) play(Box({1, problem.rows, 2 * problem.rows, true, nullptr}));
    if (program.target_kind == kBall) play(Ball({1, problem.rows, 1, true, nullptr}));
    if (program.target_kind == kSimplex) play(Simplex(problem.rows, program.weighted));
  };
  if (program.control_kind == kBox) against(Box(problem.controls));
  if (program.control_kind == kBall) against(Ball(problem.controls));
  if (program.control_kind == kPolytope) against(Polytope(problem.controls, program.normals));
}

}  // namespace
}  // namespace hj
