// A view of one batch's inputs, results and gradients, or of some of its points, heads or neurons.
#pragma once

#include "elementary.h"
#include "parallel.h"

namespace hj {
namespace {

// The two orders in which a score is summed. At small eps a backward pass must repeat the forward's to the
// last bit, so the state records it, as the sign of the sum.
enum Order {
  kSequential,  // One coordinate after another: tiles, columns, pruning.
  kByVectors,   // A vector of coordinates at a time, then across lanes: rows, wide, screening.
};

template <class T>
HJ_INLINE void advance(T*& pointer, Size count) {
  if (pointer) pointer += count;
}

// What turns the scores of one point and head into weights: weight = factor * 2^((score - shift) * rate).
struct Softmax {
  Real shift, factor;
};

// With weights w and changes u of the scores, a weight changes by w (u - mean) / eps, where mean = sum w u is
// the change of the value. So kCurvature must see all the neurons of a head before it can add to a gradient.
// Other backward passes have only the second stage.
enum Stage { kMeans = 1, kProducts = 2, kBothStages = 3 };

// A part that is null is zero.
struct Direction {
  const Real *x, *t, *p, *theta, *gamma;
  Real eps;
};

struct Layer {
  Size points, heads, neurons, dim, times;
  const Real *x, *t, *p, *theta, *gamma;

  bool smooth;
  Real eps;
  Real rate;  // 1 / (eps ln 2)
  Real cut;   // A score this far below the largest is negligible.

  // Point b and head h are at b * stride + h. A result or gradient that is not wanted is null.
  Size stride;
  Real *value, *state;
  Size* index;
  const Real* grad;

  // Every pass but kValue is a backward pass: it rebuilds the weights from the state, and adds to these.
  Pass pass;
  Stage stage;
  Real *grad_x, *grad_t, *grad_p, *grad_theta, *grad_gamma;
  bool has_grad_eps;
  double* eps_sum;  // Of w (score - shift) rate in kGradient, and of (change of w) ln w in kCurvature.
  Int range;        // Weights below 2^-range are zero, since subnormal numbers are slow.

  Direction along;  // For kCurvature, which adds the means to `value`.

  // kLaplacian adds w (p - centre) to grad_x, and w (p - centre)^2 to squares. All three are shaped like x.
  const Real* centre;
  Real* squares;

  const Call* call;
  std::atomic<unsigned>* used;

  bool backward() const { return pass != kValue; }
  Size width() const { return dim + times; }
  Size all_neurons() const { return heads * neurons; }
  bool allows(Method method) const { return call->allowed & method; }

  void report(Method method) const {
    if (!(used->load(std::memory_order_relaxed) & method)) *used |= method;
  }

  // Every loop that can run for long calls this.
  HJ_INLINE void stop_if_interrupted() const {
    if (__builtin_expect(call->signals != nullptr, false) && call->signals->interrupted())
      throw Interrupted();
  }

  Layer some_points(Range r) const {
    Layer part = *this;
    part.points = r.count;
    advance(part.x, r.first * dim), advance(part.grad_x, r.first * dim);
    advance(part.t, r.first * times), advance(part.grad_t, r.first * times);
    advance(part.along.x, r.first * dim), advance(part.along.t, r.first * times);
    advance(part.centre, r.first * dim), advance(part.squares, r.first * dim);
    part.skip_results(r.first * stride);
    return part;
  }

  Layer some_heads(Range r) const {
    Layer part = *this;
    part.heads = r.count;
    part.skip_neurons(r.first * neurons);
    part.skip_results(r.first);
    return part;
  }

  // Only for a layer with one head.
  Layer some_neurons(Range r) const {
    Layer part = *this;
    part.neurons = r.count;
    part.skip_neurons(r.first);
    return part;
  }

  // The scores change by the sum of the scores of two layers: with the direction's points and gamma (term 0),
  // and with its p and theta (term 1). In each, x, p and gamma may be null.
  Layer change_term(int term) const {
    Layer part = *this;
    if (term == 0) {
      part.x = along.x, part.t = along.t, part.gamma = along.gamma;
    } else {
      part.p = along.p, part.theta = along.theta, part.gamma = nullptr;
    }
    if (!part.t || !part.theta) part.times = 0;
    return part;
  }

  // A gradient is weights times a factor, so it changes with both. This layer has the factors' changes as its
  // inputs, and only the gradients that they reach.
  Layer changed_factors() const {
    Layer part = *this;
    part.x = along.x, part.t = along.t, part.p = along.p, part.theta = along.theta;
    if (!along.p) part.grad_x = nullptr;
    if (!along.theta) part.grad_t = nullptr;
    if (!along.x) part.grad_p = nullptr;
    if (!along.t) part.grad_theta = nullptr;
    part.grad_gamma = nullptr;
    return part;
  }

  // Calls run(layer) once for each stage, or just once if it holds all the weights of a head at a time.
  template <class Run>
  void in_stages(bool holds_all, const Run& run) const {
    if (stage != kBothStages || holds_all) return run(*this);
    Layer means = *this, products = *this;
    means.stage = kMeans, products.stage = kProducts;
    means.grad_x = means.grad_t = means.grad_p = means.grad_theta = means.grad_gamma = nullptr;
    run(means), run(products);
  }

  // Log-sum-exp from the largest score and the sum of the terms.
  HJ_INLINE Vec smooth_value(Vec top, Vec sum) const {
    return abs(top) < kInfinity ? mul_add(splat(eps), log(sum), top) : top;
  }

  HJ_INLINE void save_state(Size at, Real top, Real sum, Order order) const {
    state[2 * at] = top;
    state[2 * at + 1] = std::copysign(sum, order == kSequential ? Real(1) : Real(-1));
  }

  HJ_INLINE Order order(Size at) const { return std::signbit(state[2 * at + 1]) ? kByVectors : kSequential; }

  bool any_in(Order wanted) const {
    for (Size b = 0; b < points; ++b)
      for (Size h = 0; h < heads; ++h)
        if (order(b * stride + h) == wanted) return true;
    return false;
  }

  // All weights are zero if every neuron is ignored, or if the forward pass summed this point's scores in the
  // other order, so that another method handles it. In kGradient they include the value's gradient.
  HJ_INLINE Softmax softmax(Size at, Order wanted) const {
    const Real shift = state[2 * at];
    if (order(at) != wanted || shift == -kInfinity) return {kInfinity, 0};
    const Real gain = grad && pass == kGradient ? grad[at] : 1;
    return {shift, shift < kInfinity ? gain / std::fabs(state[2 * at + 1]) : Limits::quiet_NaN()};
  }

  // Also adds weight * exponent to `sum`.
  HJ_INLINE Vec weights(const Exp2& exp2, Vec scores, Vec shift, Vec factor, Vec& sum) const {
    const Vec exponent = exp2.clamp((scores - shift) * rate), w = exp2(exponent) * factor;
    sum = mul_add(w, exponent, sum);
    return w;
  }

  // Takes the change of eps into that of the scores: raising eps is like lowering each score by ln w.
  HJ_INLINE Vec with_eps(Vec change, Vec w) const {
    return along.eps == 0 ? change : mul_add(splat(-along.eps), log(w), change);
  }

  // The value's gradient, unless every neuron is ignored.
  HJ_INLINE Real gain(Size at) const { return state[2 * at] == -kInfinity ? 0 : grad[at]; }

  // Multiplies `count` vectors of weights by the gain, and turns the changes of their scores into the changes
  // of those products. Returns their terms of `eps_sum`.
  HJ_INLINE Vec change_weights(Real* weights, Real* changes, Size count, Size step, Vec gain,
                               Vec mean) const {
    const Vec inverse = splat(rate * Real(kLn2));
    const bool for_eps = has_grad_eps;
    Vec sum{};
    for (Size at = 0; at < count * step; at += step) {
      const Vec w = load(weights + at), product = w * gain,
                change = product * (load(changes + at) - mean) * inverse;
      if (__builtin_expect(for_eps, false)) sum = mul_add(change, log(w), sum);
      store(weights + at, product), store(changes + at, change);
    }
    return sum;
  }

 private:
  void skip_results(Size count) {
    advance(value, count), advance(state, 2 * count), advance(index, count), advance(grad, count);
  }

  void skip_neurons(Size count) {
    advance(p, count * dim), advance(grad_p, count * dim);
    advance(theta, count * times), advance(grad_theta, count * times);
    advance(gamma, count), advance(grad_gamma, count);
    advance(along.p, count * dim), advance(along.theta, count * times), advance(along.gamma, count);
  }
};

// Neurons are numbered through all heads. Calls visit(head, first within the head, offset in `chunk`, count).
template <class Visit>
HJ_INLINE void each_head(Range chunk, Size neurons, Visit visit) {
  Size head = chunk.first < neurons ? 0 : chunk.first / neurons, first = chunk.first - head * neurons;
  for (Size offset = 0; offset < chunk.count; ++head, first = 0) {
    const Size count = least(neurons - first, chunk.count - offset);
    visit(head, first, offset, count);
    offset += count;
  }
}

}  // namespace
}  // namespace hj
