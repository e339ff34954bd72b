// A squared 1- or infinity-norm in H, by a search over the radius of the controls.
#pragma once

#include <utility>

#include "algebra.h"

namespace hj {
namespace {

// The norm of the residual at z - core control.
inline double level(const Pair& pair, const Reduced& point, double* products) {
  const Size rows = pair.core.rows;
  multiply(pair.core, point.control, products);
  double largest = -kInfinity;
  for (Size i = 0; i < rows; ++i)
    largest =
        greater(largest, products[i] = greater(point.above[i] - products[i], point.below[i] + products[i]));
  return pair.initial.order == kLargest ? largest : norm(pair.initial.order, products, rows);
}

// The least level is a convex function of the radius r, and the weights at each r give a tangent to it. The
// search minimises phi(level) + r^2 / 2t under the nearest tangent on each side, until that model is exact.
template <class Method>
class OverRadii {
  struct Tangent {
    double height, price;  // The level is at least height - price r.
    double* weights;
  };

 public:
  explicit OverRadii(const Pair& pair)
      : pair_(pair),
        rows_(pair.core.rows),
        method_(pair),
        memory_(2 * rows_),
        work_(most(rows_, pair.core.columns)) {}

  void solve(const Reduced& point) {
    const double t = point.time;
    // The radius at which a tangent alone has its minimum.
    const auto best = [&](const Tangent& a) {
      return pair_.initial.squared ? t * a.price * greater(a.height, 0) / (1 + t * a.price * a.price)
                                   : t * a.price;
    };
    Tangent inner{0, 0, memory_}, outer{-kInfinity, 0, memory_ + rows_};
    double radius = 0, model = -kInfinity;
    for (int step = 0; step < 100; ++step) {
      Reduced fixed = point;
      fixed.time = radius, method_.solve(fixed);
      Tangent found = tangent(point);
      const double noise = 16 * kEps * (std::fabs(found.height) + found.price * radius);
      const bool exact = found.height - found.price * radius <= model + noise;
      if (exact && pair_.initial.order != kTwo) break;
      Tangent& replaced = best(found) >= radius ? inner : outer;
      copy(point.weights, replaced.weights, rows_), replaced.height = found.height,
                                                    replaced.price = found.price;
      if (exact) break;
      const double crossing = (inner.height - outer.height) / (inner.price - outer.price);
      radius = lesser(greater(crossing, best(outer)), best(inner));
      model = greater(inner.height - inner.price * radius, outer.height - outer.price * radius);
    }
    // At a kink, mix the two tangents into the one whose own minimum is here.
    const double value = pair_.initial.squared ? greater(level(pair_, point, work_), 0) : 1;
    const double short_by = t * value * inner.price - radius, long_by = radius - t * value * outer.price;
    const bool mixed = outer.height > -kInfinity && short_by > 0;
    const double share = !mixed ? 0 : long_by > 0 ? short_by / (short_by + long_by) : 1;
    for (Size i = 0; i < rows_; ++i) point.weights[i] = (1 - share) * inner.weights[i];
    if (share > 0) add(point.weights, share, outer.weights, rows_);
  }

 private:
  Tangent tangent(const Reduced& point) {
    double height = 0, unused = 1;
    for (Size i = 0; i < rows_; ++i)
      if (const double w = point.weights[i]; w != 0)
        height += w > 0 ? w * point.above[i] : -w * point.below[i], unused -= std::fabs(w);
    if (pair_.initial.order == kLargest && pair_.floor > -kInfinity) height += unused * pair_.floor;
    combine(pair_.core, point.weights, work_);
    return {height, norm(pair_.hamiltonian.order, work_, pair_.core.columns), nullptr};
  }

  const Pair& pair_;
  const Size rows_;
  Method method_;
  Buffer<> memory_, work_;
};

}  // namespace
}  // namespace hj
