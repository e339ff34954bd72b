// One build of the solver: for each point, the least of several programs, or the first that is at most 0.
// setup.py compiles this file for each instruction set, with the entry point's name in HJ_ENTRY.
#include <vector>

#include "results.h"

namespace hj {
namespace {

// A thread's last solution for a single point. Along an optimal path, what is left of it stays optimal.
struct Remembered {
  const Program* program = nullptr;
  Kind target_kind;
  Size weighted;
  std::vector<Vec> plan, weights;
};

double from_target(const Problem& problem, double value) {
  if (problem.program.squared) value = value < 0 ? -kInfinity : std::sqrt(2 * value);
  return value - problem.shifted(0);
}

// The weights that solve one program bound all others with the same kind of target, at the cost of a product.
// So most alternatives are dismissed without being solved.
class Searcher {
  struct Candidate {
    double lower, allowed;
    bool solved;
    Size tried;  // How many of the solutions so far have been used to bound it.
  };

 public:
  Searcher(const Search& search, Size rows)
      : search_(search),
        any_(*search.alternatives->program),
        rows_(rows),
        x_(any_.dim),
        results_(results_size(search)),
        candidates_(search.count),
        sources_(search.count),
        weights_(search.count * rows) {}

  // Returns whether the gap is within the tolerance.
  bool run(Size point, Remembered* remembered) {
    for (Size i = 0; i < any_.dim; ++i) x_[i] = read(search_, point * any_.dim + i);
    const double* extra = search_.extra ? search_.extra + point * search_.extra_stride : nullptr;
    point_ = point, offsets_ = extra && search_.extra_stride > 1 ? extra + 1 : nullptr, solutions_ = 0;
    zero<double>(results_ + search_.first, search_.width);
    results_[kUpper] = kInfinity, results_[kAllowed] = 0, results_[kIndex] = search_.count;
    const double cutoff = search_.earliest ? 0 : extra ? *extra : kInfinity;
    ceiling_ = cutoff, undecided_ = false;
    for (Size a = 0; a < search_.count; ++a) candidates_[a] = {-kInfinity, 0, false, 0};
    for (Size a; (a = next(remembered)) >= 0;)
      candidates_[a].tried < solutions_ ? bound(a) : settle(a, remembered);

    double lower = kInfinity, lowest_allows = 0;
    for (Size a = 0; a < search_.count; ++a)
      if (candidates_[a].lower < lower) lower = candidates_[a].lower, lowest_allows = candidates_[a].allowed;
    results_[kLower] = min(lower, results_[kUpper]);
    // The winner may be exact and allow no gap, while the lower bound comes from a larger problem.
    results_[kAllowed] = max(lowest_allows, results_[kAllowed]);
    if (undecided_) results_[kAllowed] = Limits::quiet_NaN();
    for (Size i = 0; i < search_.width; ++i) write(search_, point * search_.width + i, results_[search_.first + i]);
    return !undecided_ && (search_.earliest || lower > cutoff || results_[kUpper] - lower <= results_[kAllowed]);
  }

 private:
  // The next alternative that may still win, or -1.
  Size next(const Remembered* remembered) const {
    Size best = -1;
    for (Size a = 0; a < search_.count; ++a) {
      if (candidates_[a].solved || candidates_[a].lower > ceiling_) continue;
      if (search_.earliest) return a;
      if (best < 0 || candidates_[a].lower <= candidates_[best].lower) best = a;
    }
    if (remembered && !solutions_)
      for (Size a = 0; a < search_.count; ++a)
        if (search_.alternatives[a].program == remembered->program && !candidates_[a].solved) best = a;
    return best;
  }

  void bound(Size a) {
    constexpr Size kMostTries = 8;
    Problem problem(search_.alternatives[a], x_, point_, offsets_);
    Candidate& candidate = candidates_[a];
    const auto raise = [&](double value) {
      candidate.lower = max(candidate.lower, to_target(problem, value - problem.rounding()));
    };
    raise(problem.floor());
    for (Size s = solutions_ - 1; s >= most(candidate.tried, solutions_ - kMostTries); --s) {
      const Program &source = *sources_[s], &own = problem.program;
      if (candidate.lower > ceiling_ || problem.needs_multipliers()) break;
      if (source.target_kind == own.target_kind && source.rows == own.rows && source.weighted == own.weighted)
        raise(problem.lower(weights_ + s * rows_, 1, nullptr));
    }
    candidate.tried = solutions_;
  }

  void settle(Size a, Remembered* remembered) {
    Problem problem(search_.alternatives[a], x_, point_, offsets_);
    Certificate best(problem, search_.tolerance);
    const double rounding = problem.rounding(), ceiling = from_target(problem, ceiling_) + 2 * rounding;
    candidates_[a].solved = true;
    if (!std::isfinite(rounding)) {
      undecided_ = true;
      return;
    }
    if (remembered) recall(*remembered, best);
    if (!best.closed()) solve(best, ceiling, search_.earliest ? ceiling - 3 * rounding : -kInfinity);

    const auto [upper, lower, allowed] = Bounds(best);
    candidates_[a].lower = max(candidates_[a].lower, lower), candidates_[a].allowed = allowed;
    sources_[solutions_] = &problem.program;
    copy(best.weights, weights_ + solutions_++ * rows_, problem.rows);
    if (search_.earliest ? lower > 0 : !(upper < results_[kUpper])) return;
    results_[kUpper] = upper, results_[kAllowed] = allowed, results_[kIndex] = a;
    if (search_.earliest) {
      undecided_ |= !(upper <= 0 || upper - lower <= allowed);
      for (Size later = a; later < search_.count; ++later) candidates_[later].solved = true;
      return;
    }
    ceiling_ = min(ceiling_, to_target(problem, best.upper - 2 * best.aim()));
    record(best, search_, results_);
    if (remembered) remember(best, *remembered);
  }

  static void recall(const Remembered& last, Certificate& best) {
    const Problem& problem = best.problem;
    const Size length = problem.controls.length();
    // The program may be a new one at an old address.
    if (last.program != &problem.program || last.target_kind != problem.program.target_kind ||
        last.weighted != problem.program.weighted || Size(last.weights.size()) != problem.rows ||
        Size(last.plan.size()) < length)
      return;
    Buffer<Vec> plan(length);
    copy(last.plan.data(), plan, length);
    problem.mask(plan);
    best.try_plan(plan);
    best.try_weights(last.weights.data(), nullptr);
  }

  static void remember(const Certificate& best, Remembered& last) {
    const Program& program = best.problem.program;
    last.program = &program, last.target_kind = program.target_kind, last.weighted = program.weighted;
    last.plan.assign(best.plan, best.plan + best.problem.controls.length());
    last.weights.assign(best.weights, best.weights + best.problem.rows);
  }

  const Search& search_;
  const Program& any_;  // All programs have the same states and controls.
  const Size rows_;
  Buffer<> x_, results_;
  Buffer<Candidate> candidates_;
  Buffer<const Program*> sources_;
  Buffer<Vec> weights_;
  Size point_, solutions_;
  const double* offsets_;
  double ceiling_;  // An alternative whose lower bound is above this cannot win.
  bool undecided_;
};

}  // namespace

Size HJ_ENTRY(const Search& search) {
  Size rows = 0;
  for (Size a = 0; a < search.count; ++a) rows = most(rows, vectors_for(search.alternatives[a].program->rows));
  const Program& any = *search.alternatives->program;
  thread_local Remembered last;
  // A remembered solution has no multipliers.
  const Size before_plan = kCostate + 2 * any.dim + most(search.alternatives->left, 1) * any.inputs;
  const bool warm = search.points == 1 && !search.earliest && search.first + search.width <= before_plan;
  Remembered* remembered = warm ? &last : nullptr;

  std::atomic<Size> open{0};
  share_points(search, 1, [&](Range part) {
    Searcher searcher(search, rows);
    for (Size point = part.first; point < part.first + part.count; ++point)
      if (!searcher.run(point, remembered)) ++open;
  });
  return open;
}

}  // namespace hj
