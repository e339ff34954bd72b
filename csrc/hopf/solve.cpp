// One build of the solver: it reduces each point, calls a method, and proves the answer on the caller's own
// matrices. setup.py compiles this file for each instruction set, with the entry point's name in HJ_ENTRY.
#include "diagonal.h"
#include "radius.h"
#include "simplex.h"
#include "wolfe.h"

namespace hj {
namespace {

// The formulas are those of hjtorch/pde/_norms/bounds.py.
class Point {
 public:
  Point(const Pair& pair, const Points& points)
      : pair_(pair),
        points_(points),
        a_(pair.initial.matrix),
        m_(pair.hamiltonian.matrix),
        dim_(a_.columns),
        most_(most(most(dim_, m_.rows), a_.rows) + 1),
        results_(3 + 2 * dim_ + a_.rows + m_.rows),
        start_(dim_),
        above_(a_.rows + 1),
        below_(a_.rows + 1),
        z_(a_.rows),
        weights_(a_.rows + 1),
        control_(m_.rows + 1),
        rest_(pair.left.rows ? a_.rows : 0),
        first_(most_),
        second_(most_),
        third_(most_) {
    momentum_ = results_ + 2, foot_ = momentum_ + dim_ + 1, w_ = foot_ + dim_, u_ = w_ + a_.rows;
  }

  // Returns whether the point was solved, or is not finite.
  template <class Item, class Method>
  bool run(Size index, Method& method) {
    const Item* x = static_cast<const Item*>(points_.x) + index * dim_;
    Item* out = static_cast<Item*>(points_.results) + index * points_.width;
    const double t = time_ = points_.times ? points_.times[index] : points_.time;
    double nothing = 0 * t;
    for (Size i = 0; i < dim_; ++i)
      start_[i] = (x[i] - pair_.center[i]) - t * pair_.drift[i], nothing += 0 * x[i];
    if (nothing != 0 || t < 0) {
      for (Size i = 0; i < points_.width; ++i) out[i] = Limits::quiet_NaN();
      return !(t < 0);
    }
    reduce();
    method.solve({above_, below_, t, weights_, control_});
    restore();
    const bool solved = prove();
    for (Size i = 0; i < dim_; ++i) foot_[i] = (x[i] - t * pair_.drift[i]) - foot_[i];
    for (Size i = 0; i < points_.width; ++i) out[i] = results_[points_.first + i];
    return solved;
  }

 private:
  void reduce() {
    multiply(a_, start_, z_);
    for (Size i = 0; i < a_.rows; ++i) above_[i] = z_[i] - pair_.upper[i], below_[i] = pair_.lower[i] - z_[i];
    if (const Size rank = pair_.left.rows) {
      copy(above_, rest_, a_.rows);
      project_out(pair_.left, rest_, above_, first_);
      const double length = norm<kTwo>(rest_, a_.rows);
      above_[rank] = length > 4 * kEps * norm<kTwo>(above_, rank) ? length : 0;
      for (Size i = 0; i <= rank; ++i) below_[i] = -above_[i];
    }
  }

  // The weights and the control in the caller's coordinates, each within its set.
  void restore() {
    if (const Size rank = pair_.left.rows) {
      combine(pair_.left, weights_, w_);
      if (above_[rank] > 0) add(w_, weights_[rank] / above_[rank], rest_, a_.rows);
    } else {
      copy(weights_, w_, a_.rows);
    }
    pair_.right.rows ? combine(pair_.right, control_, u_) : copy(control_, u_, m_.rows);
    const double total = norm(dual(pair_.initial.order), w_, a_.rows);
    if (total > 1 || (pair_.floor == -kInfinity && total > 0)) scale(w_, 1 / total, a_.rows);
    size_ = norm(dual(pair_.hamiltonian.order), u_, m_.rows);
    if (!pair_.hamiltonian.squared && size_ > time_) scale(u_, time_ / size_, m_.rows);
  }

  double phi(double level) const {
    return !pair_.initial.squared ? level : level > 0 ? level * level / 2 : 0;
  }
  double psi(double price) const { return pair_.hamiltonian.squared ? price * price / 2 : price; }

  // The norm in J of y + slack, with `slack` an allowance for each row's rounding or null.
  double level(const double* y, const double* slack, double* work) const {
    double largest = -kInfinity;
    for (Size i = 0; i < a_.rows; ++i) {
      const double excess = greater(y[i] - pair_.upper[i], pair_.lower[i] - y[i]);
      largest = greater(largest, work[i] = slack ? excess + slack[i] : excess);
    }
    return pair_.initial.order == kLargest ? largest : norm(pair_.initial.order, work, a_.rows);
  }

  bool prove() {
    const Order order = pair_.initial.order;
    const double t = time_,
                 precision = kEps * (8 + (dim_ + m_.rows + (order == kLargest ? 0 : a_.rows)) / 8.0);

    // The lower bound, from the weights or, if they do no better, from none.
    double height = 0, unused = 1, terms = 0;
    for (Size i = 0; i < a_.rows; ++i)
      if (const double w = w_[i]; w != 0) {
        const double term = w * (z_[i] - (w > 0 ? pair_.upper : pair_.lower)[i]);
        height += term, terms += std::fabs(term), unused -= std::fabs(w);
      }
    if (order == kLargest && pair_.floor > -kInfinity && unused > 64 * kEps)
      height += unused * pair_.floor, terms += unused * std::fabs(pair_.floor);
    combine(a_, w_, momentum_), multiply(m_, momentum_, first_);
    double price = norm(pair_.hamiltonian.order, first_, m_.rows), factor = 1;
    if (pair_.initial.squared)
      factor = greater(pair_.hamiltonian.squared ? height / (1 + t * price * price) : height - t * price, 0);
    double lower = factor * height - t * psi(factor * price) - (pair_.initial.squared ? phi(factor) : 0);
    if (!(lower > pair_.floor)) factor = 0, lower = pair_.floor;
    if (factor != 1) scale(w_, factor, a_.rows), scale(momentum_, factor, dim_), price *= factor;
    combine<true>(a_, w_, second_), multiply<true>(m_, second_, first_);
    double rounding =
        t * (psi(price + precision * norm(pair_.hamiltonian.order, first_, m_.rows)) - psi(price));
    for (Size i = 0; i < dim_; ++i) third_[i] = std::fabs(start_[i]) + 2 * t * std::fabs(pair_.drift[i]);
    rounding += precision * (factor * terms + dot(second_, third_, dim_) + t * psi(price));

    // The upper bound, from the foot that the control reaches.
    combine<true>(m_, u_, second_), add(third_, 1, second_, dim_), scale(third_, precision, dim_);
    multiply<true>(a_, third_, second_);
    combine(m_, u_, foot_);
    for (Size i = 0; i < dim_; ++i) third_[i] = start_[i] - foot_[i];
    multiply(a_, third_, first_);
    const double cost = pair_.hamiltonian.squared && size_ > 0 ? size_ * size_ / (2 * t) : 0;
    const double reached = phi(level(first_, nullptr, third_)), upper = reached + cost;
    rounding += phi(level(first_, second_, third_)) - reached;
    rounding += precision * (std::fabs(reached) + cost + std::fabs(pair_.radius) + t * std::fabs(pair_.rate));

    results_[0] = lower - pair_.radius - t * pair_.rate, results_[1] = std::fabs(upper - lower) + rounding;
    momentum_[dim_] = -(psi(price) + dot(pair_.drift, momentum_, dim_) + pair_.rate);
    if (std::fabs(upper - lower) <= greater(points_.tolerance, 32 * rounding)) return std::isfinite(rounding);
    // At the minimum of J the terms are 0, but a method still rounds at the scale of the controls that it
    // tries.
    const double gain =
        norm<kLargest>(pair_.core.data, pair_.core.rows * (pair_.core.diagonal ? 1 : pair_.core.columns));
    if (upper - lower <= phi(1e-12 * t * gain * (pair_.hamiltonian.squared ? gain : 1))) return true;
    const double size =
        std::fabs(dot(momentum_, foot_, dim_)) + 1e-3 * (phi(level(z_, nullptr, third_)) - lower);
    return points_.tolerance == 0 && upper - lower <= 1e-6 * size;
  }

  const Pair& pair_;
  const Points& points_;
  const Matrix a_, m_;
  const Size dim_, most_;
  Buffer<> results_, start_, above_, below_, z_, weights_, control_, rest_, first_, second_, third_;
  double *momentum_, *foot_, *w_, *u_;
  double time_, size_;
};

template <class Method>
Size run(const Pair& pair, const Points& points) {
  const Matrix &a = pair.initial.matrix, &core = pair.core;
  const double cycles = 1000 + 50.0 * a.columns + (core.diagonal ? 0 : 20.0 * core.rows * core.columns);
  std::atomic<Size> failed{0};
  Team{&points.threads, points.threads.threads}
      .sized_for(cycles * points.count)
      .split(points.count, 1, [&](Range part) {
        Point point(pair, points);
        Method method(pair);
        for (Size i = part.first; i < part.first + part.count; ++i)
          if (!(points.item_size == 4 ? point.run<float>(i, method) : point.run<double>(i, method))) ++failed;
      });
  return failed;
}

template <Order kInitial>
Size run_diagonal(const Pair& pair, const Points& points) {
  if (pair.hamiltonian.order == kOne) return run<Diagonal<kInitial, kOne>>(pair, points);
  if (pair.hamiltonian.order == kTwo) return run<Diagonal<kInitial, kTwo>>(pair, points);
  return run<Diagonal<kInitial, kLargest>>(pair, points);
}

template <class Method>
Size run_at_radii(const Pair& pair, const Points& points) {
  return pair.hamiltonian.squared ? run<OverRadii<Method>>(pair, points) : run<Method>(pair, points);
}

}  // namespace

Size HJ_ENTRY(const Pair& pair, const Points& points) {
  const Order order = pair.initial.order;
  if (pair.core.diagonal)
    return (order == kOne   ? run_diagonal<kOne>
            : order == kTwo ? run_diagonal<kTwo>
                            : run_diagonal<kLargest>)(pair, points);
  if (pair.hamiltonian.order == kTwo) return run<RoundControl>(pair, points);
  return order == kTwo ? run_at_radii<RoundInitial>(pair, points) : run_at_radii<Simplex>(pair, points);
}

}  // namespace hj
