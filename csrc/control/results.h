// From a certificate to a point's row of the table in hjtorch/_minimax/program.py.
#pragma once

#include "interior.h"

namespace hj {
namespace {

// From the saddle-point problem's value to the target's.
inline Number to_target(const Problem& problem, Number value) {
  value = problem.shifted(value);
  return !problem.program.squared ? value : value < 0 ? Number{} : value * value / 2;
}

struct Bounds {
  Number upper, lower, allowed;

  explicit Bounds(const Certificate& best) {
    const Number rounding = best.problem.rounding();
    upper = to_target(best.problem, best.upper + rounding);
    lower = min(to_target(best.problem, best.lower - rounding), upper);
    allowed = upper - to_target(best.problem, best.upper + rounding - best.allowed());
  }
};

// Entry i of the step that has `later` steps after it, where each step has `size` entries.
inline Number entry(const Problem& problem, const Vec* blocks, Size size, Size later, Size i) {
  return numbers(blocks)[problem.controls.single ? i : (later / kWidth * size + i) * kWidth + later % kWidth];
}

// Writes the columns after the bounds, as far as the search wants them.
inline void record(const Certificate& best, const Search& search, Number* results) {
  const Problem& problem = best.problem;
  const Program& p = problem.program;
  Number *out = results + kCostate, *const end = results + search.first + search.width;
  if (out >= end) return;
  if (search.first < kCostate + 2 * p.dim) {
    const Size length = vectors_for(p.dim);
    Buffer<Vec> costate(2 * length);
    products({p.matrix, p.dim, problem.rows}, best.weights, costate);
    for (Size j = 0; p.squared && j < length; ++j) costate[j] *= problem.shifted(best.upper);
    products(problem.transition(), costate, costate + length);
    for (Size i = 0; i < p.dim; ++i) out[i] = numbers(costate)[i], out[p.dim + i] = numbers(costate + length)[i];
  }
  out += 2 * p.dim;
  for (Size later = most(problem.left, 1) - 1; later >= 0 && out < end; --later)
    for (Size i = 0; i < p.inputs && out < end; ++i, ++out) {
      *out = number(p.center[i]);
      for (Size j = 0; j < p.size && problem.left; ++j)
        *out += p.axes[i * p.size + j] * entry(problem, best.plan, p.size, later, j);
    }
  if (out >= end) return;
  for (Size later = 0; later < problem.left; ++later)
    for (Size j = 0; j < p.size; ++j) *out++ = entry(problem, best.plan, p.size, later, j);
  for (Size i = 0; i < p.rows; ++i) *out++ = numbers(best.weights)[i];
  for (Size later = 0; later < problem.left; ++later)
    for (Size f = 0; f < p.faces; ++f) {
      // A single box has the multipliers of its upper and lower limits in alternate vectors.
      const bool paired = p.single && p.control_kind == kBox;
      const Size i = paired ? (f / 2 / kWidth * 2 + f % 2) * kWidth + f / 2 % kWidth : f;
      *out++ = entry(problem, best.multipliers, p.faces, later, i);
    }
}

inline Size results_size(const Search& search) {
  return most(search.first + search.width, kCostate + 2 * search.alternatives->program->dim);
}

inline double read(const Search& search, Size i) {
  return search.item_size == 4 ? static_cast<const float*>(search.x)[i] : static_cast<const double*>(search.x)[i];
}

inline void write(const Search& search, Size i, double value) {
  if (search.item_size == 4) static_cast<float*>(search.results)[i] = value;
  if (search.item_size == 8) static_cast<double*>(search.results)[i] = value;
}

// Calls job(range) on threads, for ranges of points that start on multiples of `unit`.
template <class Job>
void share_points(const Search& search, Size unit, const Job& job) {
  const Program& any = *search.alternatives->program;
  const double cycles = 3000 + (300 + 2.0 * any.rank * any.rank) * (any.steps * any.size + any.rows);
  Team{&search.threads, search.threads.threads}.sized_for(cycles * search.points).split(search.points, unit, job);
}

}  // namespace
}  // namespace hj
