// The player whose set is a ball. The formulas are those of `Ball` in hjtorch/_minimax/players.py.
#pragma once

#include "players.h"

namespace hj {
namespace {

// (limit, point) lies in the second-order cone, as does (head, dual). W is Nesterov and Todd's.
class Ball final : public Player {
  struct Block {
    Vec limit, head, head_step, head_aim;
    Vec slack_depth, dual_depth;  // The first entry's square less those of the others.
    Vec height, weight, radial;   // W = weight (I - radial axis axis^T).
  };

 public:
  // Without limits, the radius is 1.
  explicit Ball(Layout layout)
      : Player(layout, 4 * layout.length() + 2 * layout.size + layout.blocks * sizeof(Block) / sizeof(Vec)),
        size_(layout.size) {
    const Size length = layout.length();
    dual_ = spare_, dual_step_ = dual_ + length, aim_ = dual_step_ + length, axis_ = aim_ + length;
    scaled_ = axis_ + length, work_ = scaled_ + size_, blocks_ = reinterpret_cast<Block*>(work_ + size_);
    degree = layout.blocks * (layout.single ? 1 : kWidth);
  }

  void start(const Vec* gradient, Number barrier) override {
    copy(gradient, dual_, layout_.length());
    for (Size b = 0, j = 0; b < layout_.blocks; ++b, j += size_) {
      blocks_[b].limit = layout_.limits ? layout_.limits[b] : splat(1);
      blocks_[b].head = sqrt(dot(dual_ + j, dual_ + j)) + barrier / blocks_[b].limit;
    }
  }

  Number linearise() override {
    Vec sum{};
    for (Size b = 0, j = 0; b < layout_.blocks; ++b, j += size_) {
      Block& c = blocks_[b];
      c.slack_depth = depth(c.limit, point + j), c.dual_depth = depth(c.head, dual_ + j);
      const Vec slack_scale = 1 / sqrt(c.slack_depth), dual_scale = 1 / sqrt(c.dual_depth);
      const Vec product = c.limit * c.head + dot(point + j, dual_ + j);
      const Vec scale = 1 / sqrt(2 + 2 * max(product * slack_scale * dual_scale, splat(1)));
      for (Size i = j; i < j + size_; ++i) axis_[i] = (point[i] * slack_scale - dual_[i] * dual_scale) * scale;
      const Vec squares = dot(axis_ + j, axis_ + j);
      c.height = sqrt(1 + squares), c.radial = 2 / (1 + 2 * squares);
      c.weight = c.slack_depth * slack_scale * dual_scale;
      sum += product;
    }
    corrects_ = false;
    return layout_.total(sum);
  }

  void weigh(const Vec* a, Vec* out) const override {
    for (Size b = 0, j = 0; b < layout_.blocks; ++b, j += size_) weigh(b, a + j, out + j);
  }

  void push(const Vec* gradient, Number barrier) override {
    for (Size b = 0, j = 0; b < layout_.blocks; ++b, j += size_) {
      if (corrects_) {
        correct(b, splat(barrier));
      } else {
        const Vec share = barrier / blocks_[b].slack_depth;
        blocks_[b].head_aim = share * blocks_[b].limit;
        for (Size i = j; i < j + size_; ++i) aim_[i] = -share * point[i];
      }
      for (Size i = 0; i < size_; ++i) work_[i] = gradient[j + i] - aim_[j + i];
      weigh(b, work_, step + j);
    }
  }

  Number propose(const Vec* gradient, const Vec* change) override {
    Vec worst{};
    for (Size b = 0, j = 0; b < layout_.blocks; ++b, j += size_) {
      Block& c = blocks_[b];
      weigh(b, change + j, work_);
      for (Size i = j; i < j + size_; ++i) {
        step[i] = -(step[i] + work_[i - j]), dual_step_[i] = gradient[i] + change[i] - dual_[i];
        work_[i - j] = gradient[i] + change[i] - aim_[i];
      }
      c.head_step = c.head_aim - c.height * c.radial * dot(axis_ + j, work_) - c.head;
      worst = max(worst, max(reciprocal(c.limit, point + j, Vec{}, step + j, c.slack_depth),
                             reciprocal(c.head, dual_ + j, c.head_step, dual_step_ + j, c.dual_depth)));
    }
    corrects_ = true;
    return largest_entry(worst);
  }

  void advance(Number share) override {
    move(share);
    for (Size j = 0; j < layout_.length(); ++j) dual_[j] += share * dual_step_[j];
    for (Size b = 0; b < layout_.blocks; ++b) blocks_[b].head += share * blocks_[b].head_step;
  }

  void multipliers(Vec* out) const override {
    for (Size b = 0; b < layout_.blocks; ++b) out[b] = blocks_[b].head;
  }

 private:
  Vec dot(const Vec* a, const Vec* b) const { return layout_.dot(a, b); }
  Vec depth(Vec head, const Vec* v) const { return max(head * head - dot(v, v), kEpsilon * head * head); }

  HJ_INLINE void weigh(Size b, const Vec* a, Vec* out) const {
    const Vec *axis = axis_ + b * size_, along = -blocks_[b].radial * dot(axis, a);
    for (Size i = 0; i < size_; ++i) out[i] = blocks_[b].weight * mul_add(along, axis[i], a[i]);
  }

  // Of the longest share of a step that stays in the cone.
  HJ_INLINE Vec reciprocal(Vec head, const Vec* v, Vec head_step, const Vec* step, Vec depth) const {
    const Vec slope = head * head_step - dot(v, step), curvature = head_step * head_step - dot(step, step);
    return (sqrt(max(slope * slope - depth * curvature, Vec{})) - slope) / depth;
  }

  // Sets the aim with Mehrotra's correction, in the space where the slack and the dual are both `scaled_`.
  HJ_INLINE void correct(Size b, Vec barrier) {
    Block& c = blocks_[b];
    const Vec *axis = axis_ + b * size_, root = sqrt(c.weight), inverse = 1 / root, lean = 1 / (1 + c.height);
    const auto boost = [&](Vec head, const Vec* v, double sign, Vec* out) {
      const Vec along = dot(axis, v), scale = sign > 0 ? root : inverse, shift = sign * head + along * lean;
      for (Size i = 0; i < size_; ++i) out[i] = scale * mul_add(shift, axis[i], v[i]);
      return scale * (c.height * head + sign * along);
    };
    Vec *first = work_, *aim = aim_ + b * size_;
    const Vec scaled_head = boost(c.head, dual_ + b * size_, 1, scaled_);
    const Vec first_head = boost(Vec{}, step + b * size_, -1, first), second_head = -scaled_head - first_head;
    Vec product{};
    for (Size i = 0; i < size_; ++i) {
      const Vec second = -scaled_[i] - first[i];
      product = mul_add(first[i], second, product), aim[i] = -first_head * second - second_head * first[i];
    }
    product = layout_.sum(product) + first_head * second_head;
    const Vec head = (scaled_head * (barrier - product) - dot(scaled_, aim)) / (c.weight * c.dual_depth);
    const Vec divisor = 1 / scaled_head;
    for (Size i = 0; i < size_; ++i) aim[i] = (aim[i] - head * scaled_[i]) * divisor;
    c.head_aim = boost(head, aim, -1, aim);
  }

  const Size size_;
  Vec *dual_, *dual_step_, *aim_, *axis_, *scaled_, *work_;
  Block* blocks_;
  bool corrects_;
};

}  // namespace
}  // namespace hj
