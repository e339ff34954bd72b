// One player's part in the interior-point method, for sets with linear constraints. The formulas are those of
// hjtorch/_minimax/players.py.
#pragma once

#include "problem.h"

namespace hj {
namespace {

class Player {
 public:
  // Chooses multipliers that balance the gradient.
  virtual void start(const Vec* gradient, Number barrier) = 0;
  // Computes W, and returns the product of the slacks and the multipliers.
  virtual Number linearise() = 0;
  // out = W a.
  virtual void weigh(const Vec* a, Vec* out) const = 0;
  // step = W (gradient + the push towards the central path), with Mehrotra's correction for the last step.
  virtual void push(const Vec* gradient, Number barrier) = 0;
  // step = -(step + W change). Returns the reciprocal of the longest share of it that stays inside the set.
  virtual Number propose(const Vec* gradient, const Vec* change) = 0;
  virtual void advance(Number share) = 0;
  // One for each limit.
  virtual void multipliers(Vec* out) const = 0;

  Vec *point, *step;
  double degree;

 protected:
  // Subclasses get `spare` vectors after the step.
  Player(Layout layout, Size spare) : layout_(layout), memory_(2 * layout.length() + spare) {
    point = memory_, step = point + layout.length(), spare_ = step + layout.length();
    for (Size j = 0; j < layout.length(); ++j) point[j] = Vec{};
  }

  void move(Number share) {
    for (Size j = 0; j < layout_.length(); ++j) point[j] = mul_add(splat(share), step[j], point[j]);
  }

  const Layout layout_;
  Buffer<Vec> memory_;
  Vec* spare_;
};

// One linear constraint in each lane.
struct Face {
  Vec multiplier, multiplier_step, aim, inverse_slack, inverse_multiplier;

  // Returns the product of the slack and the multiplier.
  Vec linearise(Vec slack) {
    const Vec product = slack * multiplier, inverse = 1 / product;
    inverse_slack = multiplier * inverse, inverse_multiplier = slack * inverse, aim = Vec{};
    return product;
  }

  Vec stiffness() const { return multiplier * inverse_slack; }

  // Between steps, `aim` holds Mehrotra's correction.
  Vec push(Number barrier) { return aim = mul_add(splat(barrier), inverse_slack, aim); }

  // The multiplier after a step that raises the constrained function by `rise`.
  Vec balance(Vec rise) const { return mul_add(stiffness(), rise, aim); }

  Vec propose(Vec rise, Vec next) {
    const Vec share = rise * inverse_slack;
    multiplier_step = next - multiplier, aim = share * multiplier_step;
    return max(share, -multiplier_step * inverse_multiplier);
  }
};

class Faces : public Player {
 public:
  void advance(Number share) final {
    move(share);
    for (Size f = 0; f < count_; ++f)
      faces_[f].multiplier = mul_add(splat(share), faces_[f].multiplier_step, faces_[f].multiplier);
  }

  void multipliers(Vec* out) const final {
    for (Size f = 0; f < count_; ++f) out[f] = faces_[f].multiplier;
  }

 protected:
  Faces(Layout layout, Size spare)
      : Player(layout, spare + layout.blocks * layout.faces * sizeof(Face) / sizeof(Vec)),
        count_(layout.blocks * layout.faces),
        faces_(reinterpret_cast<Face*>(spare_ + spare)) {
    degree = count_ * kWidth;
  }

  static Vec slack(Vec limit, Vec height) { return max(limit - height, kEpsilon * limit); }

  const Size count_;
  Face* const faces_;
};

class Box final : public Faces {
 public:
  // Without limits, this is the cube [-1, 1].
  explicit Box(Layout layout) : Faces(layout, layout.length()), weights_(spare_) {}

  void start(const Vec* gradient, Number barrier) override {
    with_limits([&](Size j, Vec upper, Vec lower) {
      faces_[2 * j].multiplier = max(-gradient[j], Vec{}) + barrier / upper;
      faces_[2 * j + 1].multiplier = max(gradient[j], Vec{}) + barrier / lower;
    });
  }

  Number linearise() override {
    Vec sum{};
    with_limits([&](Size j, Vec upper, Vec lower) {
      Face &above = faces_[2 * j], &below = faces_[2 * j + 1];
      sum += above.linearise(slack(upper, point[j])) + below.linearise(slack(lower, -point[j]));
      weights_[j] = 1 / (above.stiffness() + below.stiffness());
    });
    return sum_entries(sum);
  }

  void weigh(const Vec* a, Vec* out) const override {
    for (Size j = 0; j < layout_.length(); ++j) out[j] = weights_[j] * a[j];
  }

  void push(const Vec* gradient, Number barrier) override {
    for (Size j = 0; j < layout_.length(); ++j)
      step[j] = weights_[j] * (gradient[j] + faces_[2 * j].push(barrier) - faces_[2 * j + 1].push(barrier));
  }

  Number propose(const Vec*, const Vec* change) override {
    Vec worst{};
    for (Size j = 0; j < layout_.length(); ++j) {
      Face &above = faces_[2 * j], &below = faces_[2 * j + 1];
      const Vec rise = step[j] = -mul_add(weights_[j], change[j], step[j]);
      worst = max(worst, max(above.propose(rise, above.balance(rise)), below.propose(-rise, below.balance(-rise))));
    }
    return largest_entry(worst);
  }

 private:
  template <class Visit>
  HJ_INLINE void with_limits(Visit visit) const {
    for (Size j = 0; j < layout_.length(); ++j)
      layout_.limits ? visit(j, layout_.limits[2 * j], layout_.limits[2 * j + 1]) : visit(j, splat(1), splat(1));
  }

  Vec* const weights_;
};

class Polytope final : public Faces {
 public:
  Polytope(Layout layout, const double* normals)
      : Faces(layout, layout.length() * layout.size + layout.size + layout.faces),
        size_(layout.size),
        normals_(normals),
        work_(spare_),
        next_(work_ + size_),
        factors_(next_ + layout.faces) {}

  void start(const Vec* gradient, Number barrier) override {
    for (Size b = 0; b < layout_.blocks; ++b) {
      Vec highest{};
      for (Size f = 0; f < layout_.faces; ++f) highest = max(highest, next_[f] = rise(f, gradient + b * size_));
      for (Size f = 0; f < layout_.faces; ++f) face(b, f).multiplier = highest - next_[f] + barrier / limit(b, f);
    }
  }

  // W is the inverse of C^T stiffness C. Each block stores its Cholesky factor, with the diagonal inverted.
  Number linearise() override {
    Vec sum{};
    for (Size b = 0; b < layout_.blocks; ++b) {
      for (Size f = 0; f < layout_.faces; ++f)
        sum += face(b, f).linearise(slack(limit(b, f), rise(f, point + b * size_)));
      Vec* root = factors_ + b * size_ * size_;
      for (Size i = 0; i < size_; ++i) {
        for (Size f = 0; f < layout_.faces; ++f) next_[f] = face(b, f).stiffness() * normals_[f * size_ + i];
        for (Size j = 0; j <= i; ++j) {
          Vec entry = combination(j) * (j < i ? 1 : 1 + 4 * size_ * kEpsilon);
          for (Size l = 0; l < j; ++l) entry -= root[i * size_ + l] * root[j * size_ + l];
          root[i * size_ + j] = j < i ? entry * root[j * size_ + j] : 1 / sqrt(abs(entry));
        }
      }
    }
    return sum_entries(sum);
  }

  void weigh(const Vec* a, Vec* out) const override {
    for (Size b = 0; b < layout_.blocks; ++b) solve(b, a + b * size_, out + b * size_);
  }

  void push(const Vec* gradient, Number barrier) override {
    for (Size b = 0; b < layout_.blocks; ++b) {
      for (Size f = 0; f < layout_.faces; ++f) next_[f] = face(b, f).push(barrier);
      for (Size i = 0; i < size_; ++i) work_[i] = gradient[b * size_ + i] + combination(i);
      solve(b, work_, step + b * size_);
    }
  }

  Number propose(const Vec* gradient, const Vec* change) override {
    Vec worst{};
    for (Size b = 0, j = 0; b < layout_.blocks; ++b, j += size_) {
      solve(b, change + j, work_);
      for (Size i = 0; i < size_; ++i) step[j + i] = -(step[j + i] + work_[i]);
      // The stiffness magnifies the rounding of the step, so the multipliers are refined once.
      for (Size f = 0; f < layout_.faces; ++f) next_[f] = face(b, f).balance(rise(f, step + j));
      for (Size i = 0; i < size_; ++i) work_[i] = gradient[j + i] + change[j + i] + combination(i);
      solve(b, work_, work_);
      for (Size f = 0; f < layout_.faces; ++f) {
        const Vec next = next_[f] - face(b, f).stiffness() * rise(f, work_);
        worst = max(worst, face(b, f).propose(rise(f, step + j), next));
      }
    }
    return largest_entry(worst);
  }

 private:
  Face& face(Size b, Size f) const { return faces_[b * layout_.faces + f]; }
  Vec limit(Size b, Size f) const { return layout_.limits[b * layout_.faces + f]; }
  Vec rise(Size f, const Vec* v) const { return height(normals_ + f * size_, v, size_); }

  // Entry i of C^T next_.
  Vec combination(Size i) const {
    Vec sum{};
    for (Size f = 0; f < layout_.faces; ++f) sum = mul_add(splat(normals_[f * size_ + i]), next_[f], sum);
    return sum;
  }

  void solve(Size b, const Vec* a, Vec* out) const {
    const Vec* root = factors_ + b * size_ * size_;
    for (Size i = 0; i < size_; ++i) {
      Vec entry = a[i];
      for (Size l = 0; l < i; ++l) entry -= root[i * size_ + l] * out[l];
      out[i] = entry * root[i * size_ + i];
    }
    for (Size i = size_ - 1; i >= 0; --i) {
      Vec entry = out[i];
      for (Size l = size_ - 1; l > i; --l) entry -= root[l * size_ + i] * out[l];
      out[i] = entry * root[i * size_ + i];
    }
  }

  const Size size_;
  const double* const normals_;
  Vec *const work_, *const next_, *const factors_;
};

// `count` weights that sum to 1, and then free entries, each at the cost of half its square.
class Simplex final : public Faces {
 public:
  Simplex(Size length, Size count)
      : Faces({1, length, vectors_for(count), true, nullptr}, 2 * length), weighted_(count) {
    degree = count, weights_ = spare_, work_ = weights_ + count_;
    for (Size j = 0; j < count_; ++j) point[j] = select(j, splat(1.0 / count), Vec{});
  }

  void start(const Vec* gradient, Number barrier) override {
    Vec lowest = splat(kInfinity);
    for (Size j = 0; j < count_; ++j) lowest = min(lowest, select(j, gradient[j], lowest));
    lowest = splat(-largest_entry(-lowest));
    for (Size j = 0; j < count_; ++j)
      faces_[j].multiplier = select(j, gradient[j] - lowest + barrier * degree, splat(1));
  }

  Number linearise() override {
    Vec sum{}, total{};
    for (Size j = 0; j < count_; ++j) {
      sum += select(j, faces_[j].linearise(select(j, point[j], splat(1))), Vec{});
      total += weights_[j] = select(j, point[j] * faces_[j].inverse_multiplier, Vec{});
    }
    inverse_total_ = 1 / sum_entries(total);
    return sum_entries(sum);
  }

  // Large weights would magnify the rounding of the mean, so it is removed twice.
  void weigh(const Vec* a, Vec* out) const override {
    const Vec base = mean_above(a, Vec{}), mean = mean_above(a, base);
    for (Size j = 0; j < count_; ++j) out[j] = select(j, weights_[j] * (a[j] - base - mean), a[j]);
    copy(a + count_, out + count_, layout_.size - count_);
  }

  void push(const Vec* gradient, Number barrier) override {
    for (Size j = 0; j < layout_.size; ++j)
      work_[j] = gradient[j] + (j < count_ ? select(j, -faces_[j].push(barrier), point[j]) : point[j]);
    weigh(work_, step);
  }

  Number propose(const Vec*, const Vec* change) override {
    weigh(change, work_);
    for (Size j = 0; j < layout_.size; ++j) step[j] = -(step[j] + work_[j]);
    Vec worst{};
    for (Size j = 0; j < count_; ++j) {
      const Vec rise = select(j, -step[j], Vec{});
      worst = max(worst, faces_[j].propose(rise, select(j, faces_[j].balance(rise), splat(1))));
    }
    return largest_entry(worst);
  }

 private:
  Vec mean_above(const Vec* a, Vec base) const {
    Vec sum{};
    for (Size j = 0; j < count_; ++j) sum = mul_add(weights_[j], a[j] - base, sum);
    return splat(sum_entries(sum) * inverse_total_);
  }

  Vec select(Size j, Vec weighted, Vec free) const {
    return among(weighted_, j) ? weighted : free;
  }

  const Size weighted_;
  Vec *weights_, *work_;
  Number inverse_total_;
};

}  // namespace
}  // namespace hj
