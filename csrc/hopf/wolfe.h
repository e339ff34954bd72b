// Full gains with one 2-norm: Wolfe's active-set method for the nearest point of a polytope, with a linear
// term.
#pragma once

#include <vector>

#include "algebra.h"

namespace hj {
namespace {

// Maximises gain(w) - penalty(|atoms^T w - target|), over weights in the cube or on the faces of a norm
// kLargest. Face i < m has the weight +1 on row i and gains above[i]. Face m + i has -1 and gains below[i].
//
// The weights that are free span an affine set, whose directions are kept as R^T Q with orthonormal rows in
// Q. On it the residual is nearest + tilt / tau, where tau is the penalty's slope over the residual's length.
class Wolfe {
 public:
  Wolfe(const Matrix& atoms, bool cube)
      : atoms_(atoms),
        rows_(atoms.rows),
        dim_(atoms.columns),
        most_(least(dim_, 2 * rows_) + 1),
        cube_(cube),
        lengths_(rows_),
        products_(rows_),
        weights(rows_),
        multiplier(dim_),
        nearest_(dim_),
        q_(most_ * dim_),
        r_(most_ * most_),
        along_(most_),
        tilt_(most_),
        step_(most_),
        spare_(most_) {
    for (Size i = 0; i < rows_; ++i) lengths_[i] = norm<kTwo>(row(atoms, i), dim_);
  }

  // Starts from the vertex with the largest gain.
  void start(const double* above, const double* below) {
    free_.clear(), zero<double>(weights, rows_);
    anchor_ = {best_face(above, below), 1, 0};
    for (Size i = 0; cube_ && i < rows_; ++i) weights[i] = above[i] >= below[i] ? 1 : -1;
  }

  // Whether the last answer is the better start, for the penalty t |residual|^2 / 2. At late times the
  // feet of all points lie at a few neighbouring vertices of J, which take many steps to reach from one face.
  bool can_resume(const double* above, const double* below, double t) {
    // A regular fresh start keeps the rounding of Q and R from adding up.
    if (cube_ || count() != dim_ || ++resumed_ % 64 == 0) return false;
    above_ = above, below_ = below, measure();
    const Size face = best_face(above, below);
    const double length = lengths_[row_of(face)];
    return gain_ - t * dot(along_, along_, dim_) / 2 > gain(face) - t * length * length / 2;
  }

  // Goes on from the present weights. tau(|nearest|, |tilt|, gain at the nearest point) defines the penalty.
  // It is 0 where the gain has no bound on the affine set, and infinite where the residual should vanish.
  template <class Tau>
  void solve(const double* above, const double* below, const double* target, const Tau& tau) {
    above_ = above, below_ = below, target_ = target;
    for (Size step = 0; step < 50 + 20 * least(rows_, 50 * most_); ++step) {
      while (!settle(tau)) continue;
      if (!admit()) break;
    }
    if (vanishes_ && !dependent()) {
      measure();
      for (Size j = 0; j < count(); ++j) step_[j] = -along_[j];
      back_substitute(count());
      for (Size j = 0; j < count(); ++j) {
        anchor_.weight -= step_[j];
        free_[j].weight = lesser(greater(free_[j].weight + step_[j], -cube_), 1);
      }
      anchor_.weight = greater(anchor_.weight, 0);
    }
    spread();
  }

 private:
  struct Free {
    Size face;
    double weight, length;
  };

  Size count() const { return free_.size(); }
  double& r(Size i, Size j) { return r_[j * most_ + i]; }
  Size row_of(Size face) const { return face < rows_ ? face : face - rows_; }
  double side_of(Size face) const { return face < rows_ ? 1 : -1; }
  double entry(const double* above, const double* below, Size face) const {
    return face < rows_ ? above[face] : below[face - rows_];
  }
  double gain(Size face) const { return entry(above_, below_, face); }
  Size best_face(const double* above, const double* below) const {
    Size best = 0;
    for (Size i = 0; i < rows_; ++i)
      for (Size face : {i, rows_ + i})
        if (entry(above, below, face) > entry(above, below, best)) best = face;
    return best;
  }
  bool dependent() {
    return count() && std::fabs(r(count() - 1, count() - 1)) <= 1e-12 * free_.back().length;
  }

  // Writes the net weight of each row.
  void spread() {
    if (cube_) {
      for (const Free& f : free_) weights[f.face] = f.weight;
      return;
    }
    zero<double>(weights, rows_);
    weights[row_of(anchor_.face)] = side_of(anchor_.face) * anchor_.weight;
    for (const Free& f : free_) weights[row_of(f.face)] += side_of(f.face) * f.weight;
  }

  // Splits the residual into `along_` the affine set and `nearest_` to the target. Sets the sizes of its
  // terms.
  void measure() {
    for (Size i = 0; i < dim_; ++i) nearest_[i] = target_ ? -target_[i] : 0;
    terms_ = norm<kTwo>(nearest_, dim_), gain_ = 0;
    const auto include = [&](Size face, double weight) {
      add(nearest_, weight * side_of(face), row(atoms_, row_of(face)), dim_);
      terms_ += std::fabs(weight) * lengths_[row_of(face)], gain_ += weight * gain(face);
    };
    if (cube_) {
      spread();
      for (Size i = 0; i < rows_; ++i) include(i, weights[i]);
    } else {
      include(anchor_.face, anchor_.weight);
      for (const Free& f : free_) include(f.face, f.weight);
    }
    project_out({q_, count(), dim_, false}, nearest_, along_, spare_);
  }

  // step = R^-1 step, on the first `size` directions.
  void back_substitute(Size size) {
    for (Size j = size - 1; j >= 0; --j) add(step_, -(step_[j] /= r(j, j)), &r(0, j), j);
  }

  // One step towards the best point of the affine set. Returns whether it got there.
  template <class Tau>
  bool settle(const Tau& rule) {
    const Size size = count();
    const auto rise = [&](Size j) { return gain(free_[j].face) - (cube_ ? 0 : gain(anchor_.face)); };
    if (dependent()) {  // Along one direction the residual is constant, so only the gain counts.
      r(size - 1, size - 1) = 0, zero<double>(q_ + (size - 1) * dim_, dim_);
      for (Size j = 0; j < size - 1; ++j) step_[j] = -r(j, size - 1);
      back_substitute(size - 1), step_[size - 1] = 1;
      double slope = 0;
      for (Size j = 0; j < size; ++j) slope += step_[j] * rise(j);
      if (slope < 0) scale(step_, -1, size);
      if (move(kInfinity)) remove(size - 1);  // Only NaN stops nowhere.
      return false;
    }
    measure();
    for (Size j = 0; j < size; ++j) tilt_[j] = (rise(j) - dot(&r(0, j), tilt_, j)) / r(j, j);
    double distance = norm<kTwo>(nearest_, dim_);
    if (distance <= 8 * kEps * terms_) distance = 0, zero<double>(nearest_, dim_);
    const double tilt = norm<kTwo>(tilt_, size);
    double tau = rule(distance, tilt, gain_ - dot(tilt_, along_, size));
    // At the kink of the penalty, a small residual keeps every step a strict gain, so that none repeats.
    if ((vanishes_ = tau == kInfinity)) tau = tilt > 0 && terms_ > 0 ? 1e9 * tilt / terms_ : 1;
    for (Size j = 0; j < size; ++j) step_[j] = tilt_[j] - tau * along_[j];
    back_substitute(size);
    if (!move(1 / tau)) return false;
    combine({q_, size, dim_, false}, tilt_, multiplier);
    add(multiplier, tau, nearest_, dim_);
    return true;
  }

  // Moves the weights by up to `length` steps. If one reaches a bound first, it is fixed there: false.
  bool move(double length) {
    const Size size = count();
    Size blocker = -1;
    double total = 0;
    const auto test = [&](Size j, double room, double speed) {
      if (speed > 0 && room < length * speed) length = greater(room, 0) / speed, blocker = j;
    };
    for (Size j = 0; j < size; ++j) {
      total += step_[j], test(j, free_[j].weight + cube_, -step_[j]);
      if (cube_) test(j, 1 - free_[j].weight, step_[j]);
    }
    if (!cube_) test(size, anchor_.weight, total);
    if (!(length < kInfinity)) return true;
    for (Size j = 0; j < size; ++j) free_[j].weight += length * step_[j];
    anchor_.weight -= length * total;
    if (blocker == size) {  // The first free face becomes the anchor, from which the directions start.
      for (Size j = 1; j < size; ++j) r(0, j) -= r(0, 0);
      anchor_ = free_[blocker = 0];
    } else if (blocker >= 0 && cube_) {
      weights[free_[blocker].face] = sign(step_[blocker]);
    }
    if (blocker >= 0) remove(blocker);
    return blocker < 0;
  }

  // Deletes a direction, and restores the triangle by rotations.
  void remove(Size place) {
    free_.erase(free_.begin() + place);
    for (Size j = place; j < count(); ++j) copy(&r(0, j + 1), &r(0, j), j + 2);
    for (Size j = place; j < count(); ++j) {
      const double length = std::sqrt(r(j, j) * r(j, j) + r(j + 1, j) * r(j + 1, j));
      if (length == 0) continue;
      const double c = r(j, j) / length, s = r(j + 1, j) / length;
      const auto rotate = [=](auto& a, auto& b) {
        const auto first = a;
        a = c * first + s * b, b = c * b - s * first;
      };
      for (Size k = j; k < count(); ++k) rotate(r(j, k), r(j + 1, k));
      double *upper = q_ + j * dim_, *lower = upper + dim_;
      Size i = 0;
      for (Vec a, b; i + kLanes <= dim_; i += kLanes)
        a = load(upper + i), b = load(lower + i), rotate(a, b), store(upper + i, a), store(lower + i, b);
      for (; i < dim_; ++i) rotate(upper[i], lower[i]);
    }
  }

  // Frees the weight that the multiplier favours most. Returns false if none gains more than rounding.
  bool admit() {
    multiply(atoms_, multiplier, products_);
    const double pull = norm<kTwo>(multiplier, dim_);
    const auto noise = [&](Size face) {
      return 4 * kEps * (std::fabs(gain(face)) + pull * lengths_[row_of(face)]);
    };
    const auto score = [&](Size face) { return gain(face) - side_of(face) * products_[row_of(face)]; };
    Size best = -1;
    if (cube_) {
      for (const Free& f : free_) weights[f.face] = 0;
      double most = 0;
      for (Size i = 0; i < rows_; ++i)
        if (const double wrong = -weights[i] * score(i) - noise(i); wrong > most * lengths_[i])
          most = wrong / lengths_[i], best = i;
    } else {
      // The free faces should tie, so the highest of them allows for their rounding.
      double most = score(anchor_.face) + noise(anchor_.face);
      for (const Free& f : free_) most = greater(most, score(f.face) + noise(f.face));
      for (Size i = 0; i < rows_; ++i) {
        const double up = above_[i] - products_[i], down = below_[i] + products_[i];
        if (greater(up, down) <= most) continue;
        if (const Size face = up >= down ? i : rows_ + i; score(face) - noise(face) > most)
          most = score(face) - noise(face), best = face;
      }
    }
    if (best < 0) return false;
    const Size size = count();
    double* direction = q_ + size * dim_;
    zero(direction, dim_), add(direction, side_of(best), row(atoms_, row_of(best)), dim_);
    if (!cube_) add(direction, -side_of(anchor_.face), row(atoms_, row_of(anchor_.face)), dim_);
    free_.push_back({best, cube_ ? weights[best] : 0, norm<kTwo>(direction, dim_)});
    project_out({q_, size, dim_, false}, direction, along_, spare_);
    copy(along_, &r(0, size), size);
    r(size, size) = size < dim_ ? norm<kTwo>(direction, dim_) : 0;
    scale(direction, 1 / r(size, size), dim_);
    return true;
  }

  const Matrix atoms_;
  const Size rows_, dim_, most_;
  const bool cube_;
  Buffer<> lengths_, products_;

 public:
  Buffer<> weights, multiplier;  // The answer, and the penalty's gradient at its residual.

 private:
  Buffer<> nearest_, q_, r_, along_, tilt_, step_, spare_;
  std::vector<Free> free_;
  Free anchor_;  // Without a cube, the face whose weight makes the sum 1.
  const double *above_, *below_, *target_;
  double terms_, gain_;
  bool vanishes_;
  Size resumed_ = 0;
};

// A 2-norm in H: the atoms are the rows of the gains, and the multiplier is the control.
class RoundControl {
 public:
  explicit RoundControl(const Pair& pair) : pair_(pair), wolfe_(pair.core, pair.initial.order == kOne) {}

  void solve(const Reduced& point) {
    const double t = point.time;
    const bool quadratic = pair_.hamiltonian.squared && !pair_.initial.squared;
    if (!(quadratic && wolfe_.can_resume(point.above, point.below, t)))
      wolfe_.start(point.above, point.below);
    wolfe_.solve(point.above, point.below, nullptr, [&](double distance, double tilt, double gain) {
      if (!pair_.hamiltonian.squared) return tilt >= t ? 0 : std::sqrt((t - tilt) * (t + tilt)) / distance;
      return pair_.initial.squared ? greater(gain, 0) * t / (1 + t * distance * distance) : t;
    });
    copy(wolfe_.weights, point.weights, pair_.core.rows);
    copy(wolfe_.multiplier, point.control, pair_.core.columns);
  }

 private:
  const Pair& pair_;
  Wolfe wolfe_;
};

// A 2-norm in J: the atoms are the columns of the gains, and the multiplier is the residual. The time is the
// radius of the controls.
class RoundInitial {
 public:
  explicit RoundInitial(const Pair& pair)
      : rows_(pair.core.rows),
        columns_(pair.core.columns),
        transposed_(rows_ * columns_),
        target_(rows_),
        above_(columns_),
        below_(columns_),
        wolfe_(transpose(pair.core), pair.hamiltonian.order == kOne) {}

  void solve(const Reduced& point) {
    multiply({transposed_, columns_, rows_, false}, point.above, above_);
    for (Size j = 0; j < columns_; ++j) below_[j] = -above_[j];
    wolfe_.start(above_, below_);
    zero<double>(above_, columns_), zero<double>(below_, columns_);
    const double radius = greater(point.time, 1e-100);
    for (Size i = 0; i < rows_; ++i) target_[i] = point.above[i] / radius;
    wolfe_.solve(above_, below_, target_, [](double, double, double) { return 1.0; });
    const double length = norm<kTwo>(wolfe_.multiplier, rows_);
    for (Size i = 0; i < rows_; ++i) point.weights[i] = length > 0 ? -wolfe_.multiplier[i] / length : 0;
    for (Size j = 0; j < columns_; ++j) point.control[j] = point.time * wolfe_.weights[j];
  }

 private:
  Matrix transpose(const Matrix& a) {
    for (Size i = 0; i < rows_; ++i)
      for (Size j = 0; j < columns_; ++j) transposed_[j * rows_ + i] = row(a, i)[j];
    return {transposed_, columns_, rows_, false};
  }

  const Size rows_, columns_;
  Buffer<> transposed_, target_, above_, below_;
  Wolfe wolfe_;
};

}  // namespace
}  // namespace hj
