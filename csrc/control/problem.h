// One program at one state, and the bounds on its value that any plan and any weights prove.
#pragma once

#include "dense.h"
#include "program.h"

namespace hj {
namespace {

// `blocks` blocks of `size` vectors. Each lane is a copy of a set, unless one `single` copy fills the lanes.
struct Layout {
  Size blocks, size, faces;
  bool single;
  const Vec* limits;  // [blocks][faces]

  Size length() const { return blocks * size; }
  // From the lanes' partial sums to each copy's sum.
  Vec sum(Vec v) const { return single ? splat(sum_entries(v)) : v; }
  // The sum over the copies.
  Number total(Vec v) const { return single ? numbers(&v)[0] : sum_entries(v); }
  Vec dot(const Vec* a, const Vec* b) const {
    Vec v{};
    for (Size i = 0; i < size; ++i) v = mul_add(a[i], b[i], v);
    return sum(v);
  }
};

HJ_INLINE Vec height(const double* normal, const Vec* point, Size size) {
  Vec v{};
  for (Size i = 0; i < size; ++i) v = mul_add(splat(normal[i]), point[i], v);
  return v;
}

inline Layout controls_of(const Program& p, Size left) {
  const Vec* limits = reinterpret_cast<const Vec*>(numbers(p.limits) + left * p.limits_stride);
  if (!p.single) return {vectors_for(left), p.size, p.faces, false, limits};
  const Size size = vectors_for(p.size);
  return {left, size, p.control_kind == kBox ? 2 * size : 1, true, limits};
}

// Values here are those of the saddle-point problem, before the constant is added and the sum is squared.
class Problem {
 public:
  Problem(Alternative alternative, const Number* x, Size point, const double* offsets)
      : program(*alternative.program),
        left(alternative.left),
        controls(controls_of(program, left)),
        rows(vectors_for(program.rows)),
        basis(own(program.basis, point, rows, rows)),
        gains(own(program.gains, point, controls.length(), controls_of(program, program.steps).length())),
        scalars_(numbers(program.scalars) + left * (kMagnitudes + program.dim)),
        memory_(controls.length() + 2 * rows + vectors_for(most(program.rank, program.dim))) {
    control_gradient = memory_, target_gradient = control_gradient + controls.length();
    start_ = target_gradient + rows, reduced_ = start_ + rows;
    combine(transition(), x, reduced_);
    combine({program.matrix, program.dim, rows}, numbers(reduced_), start_);
    for (Size j = 0; j < rows; ++j) start_[j] += load(numbers(program.offset) + (left * rows + j) * kWidth);
    for (Size j = 0; offsets && j < rows; ++j) start_[j] += load(offsets + j * kLanes);
    terms_ = scalars_[kReach];
    for (Size i = 0; i < program.dim; ++i) terms_ += scalars_[kMagnitudes + i] * abs(x[i]);
  }

  // The value of a plan, or infinity if it is not feasible. Sets `target_gradient`.
  Number upper(const Vec* plan) {
    products(gains, plan, reduced_);
    combine(basis, numbers(reduced_), target_gradient);
    Vec sums{}, largest = splat(-kInfinity);
    for (Size j = 0; j < rows; ++j) {
      const Vec residual = target_gradient[j] + start_[j];
      target_gradient[j] = -residual;
      sums += program.target_kind == kBox ? abs(residual) : weighted(j) ? Vec{} : residual * residual;
      largest = max(weighted(j) ? residual : largest, largest), sums += 0 * residual;  // That passes NaN on.
    }
    Number value = sum_entries(sums);
    if (program.target_kind == kSimplex) value = largest_entry(largest) + value / 2;
    if (program.target_kind == kBall) value = sqrt(value);
    return excess(plan) <= 8 * kEpsilon ? value : number(kInfinity);
  }

  // The factor that takes weights to the boundary of their set.
  Number normaliser(const Vec* weights) const {
    Vec v{};
    for (Size j = 0; j < rows; ++j) {
      if (program.target_kind == kBox) v = max(v, abs(weights[j]));
      if (program.target_kind == kBall) v += weights[j] * weights[j];
      if (program.target_kind == kSimplex) v += weighted(j) ? weights[j] : Vec{};
    }
    const Number gauge = program.target_kind == kBox ? largest_entry(v) : sum_entries(v);
    return 1 / (program.target_kind == kBall ? sqrt(gauge) : gauge);
  }

  // Weights that attain the target's value at the last plan, up to a factor.
  void best_weights(Vec* out) const {
    Vec largest = splat(-kInfinity);
    for (Size j = 0; j < rows; ++j) largest = max(weighted(j) ? -target_gradient[j] : largest, largest);
    largest = splat(largest_entry(largest));
    for (Size j = 0; j < rows; ++j) {
      const Vec row = -target_gradient[j], one = splat(1);
      if (program.target_kind == kBall) out[j] = row;
      if (program.target_kind == kBox) out[j] = row > 0 ? one : row < 0 ? -one : Vec{};
      if (program.target_kind == kSimplex) out[j] = weighted(j) & (row == largest) ? one : Vec{};
    }
  }

  // The least value against `factor` times these weights. Sets `control_gradient` for the weights themselves.
  // A polytope whose vertices are not listed needs multipliers for its faces.
  Number lower(const Vec* weights, Number factor, const Vec* multipliers) {
    products(basis, weights, reduced_);
    combine(gains, numbers(reduced_), control_gradient);
    mask(control_gradient);
    Vec value{}, squares{};
    for (Size j = 0; j < rows; ++j) {
      value = mul_add(weights[j], start_[j], value);
      if (program.target_kind == kSimplex) squares += weighted(j) ? Vec{} : weights[j] * weights[j];
    }
    return factor * (sum_entries(value - squares * (factor / 2)) - support(multipliers));
  }

  // A norm is never below 0, which weights of 0 prove.
  double floor() const { return program.target_kind == kSimplex ? -kInfinity : 0; }
  bool needs_multipliers() const { return program.control_kind == kPolytope && !program.vertex_count; }

  // Zeroes the lanes of steps that are past.
  void mask(Vec* plan) const {
    if (controls.single || left % kWidth == 0) return;
    for (Size j = controls.length() - controls.size; j < controls.length(); ++j)
      plan[j] = keep_first(plan[j], left % kWidth, 0);
  }

  Rows transition() const {
    const Size length = vectors_for(program.dim);
    return {numbers(program.transition) + left * program.dim * length * kWidth, program.dim, length};
  }

  Number rounding() const { return 4 * kEpsilon * terms_; }
  Number shifted(Number value) const { return value + scalars_[kConstant]; }
  Number size() const { return max(min(scalars_[kSize], terms_), scalars_[kShare] * terms_); }

  const Program& program;
  const Size left;
  const Layout controls;
  const Size rows;  // In vectors.
  const Rows basis, gains;
  Vec *control_gradient, *target_gradient;  // Of each player's cost. The second follows the first.

 private:
  Rows own(const void* data, Size point, Size length, Size stride) const {
    const Size first = program.per_point * point * program.rank * stride;
    return {static_cast<const Vec*>(data) + first, program.rank, length, stride};
  }

  Ints weighted(Size j) const { return among(program.weighted, j); }

  Number excess(const Vec* plan) const {
    const Size size = controls.size;
    Vec worst{};
    for (Size b = 0; b < controls.blocks; ++b) {
      const Vec *w = plan + b * size, *limits = controls.limits + b * controls.faces;
      if (program.control_kind == kBox) {
        for (Size i = 0; i < size; ++i) worst = max(worst, max(w[i] - limits[2 * i], -w[i] - limits[2 * i + 1]));
      } else if (program.control_kind == kBall) {
        worst = max(worst, controls.dot(w, w) - limits[0] * limits[0]);
      } else {
        for (Size f = 0; f < controls.faces; ++f)
          worst = max(worst, (height(program.normals + f * size, w, size) - limits[f]) / 8);
      }
    }
    return largest_entry(worst);
  }

  // At least the most by which a feasible plan can lower <control_gradient, plan> below 0.
  Number support(const Vec* multipliers) const {
    const Size size = controls.size, faces = controls.faces;
    if (needs_multipliers() && !multipliers) return number(kInfinity);
    Vec sum{};
    for (Size b = 0; b < controls.blocks; ++b) {
      const Vec *g = control_gradient + b * size, *limits = controls.limits + b * faces;
      Vec block{};
      if (program.control_kind == kBox) {
        for (Size i = 0; i < size; ++i) block += max(-g[i] * limits[2 * i], g[i] * limits[2 * i + 1]);
      } else if (program.control_kind == kBall) {
        block = limits[0] * sqrt(controls.dot(g, g));
      } else if (program.vertex_count) {
        for (Size v = 0; v < program.vertex_count; ++v)
          block = max(block, -height(program.vertices + v * size, g, size));
      } else {
        const Vec* z = multipliers + b * faces;
        for (Size i = 0; i < size; ++i) {
          Vec unbalanced = g[i];
          for (Size f = 0; f < faces; ++f) unbalanced += program.normals[f * size + i] * max(z[f], Vec{});
          block += unbalanced * unbalanced;
        }
        block = double(faces) * sqrt(block);  // No point of the polytope is longer than it has faces.
        for (Size f = 0; f < faces; ++f) block += limits[f] * max(z[f], Vec{});
      }
      sum += block;
    }
    return program.control_kind == kBall ? controls.total(sum) : sum_entries(sum);
  }

  const Number* scalars_;
  Buffer<Vec> memory_;
  Vec *start_, *reduced_;
  Number terms_;
};

}  // namespace
}  // namespace hj
