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

  // Backward passes add to these.
  Real *grad_x, *grad_t, *grad_p, *grad_theta, *grad_gamma;
  double* mean_exponent;  // The sum of weight * (score - shift) * rate, for the gradient of eps.

  const Call* call;
  std::atomic<unsigned>* used;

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
  // other order, so that another method handles it.
  HJ_INLINE Softmax softmax(Size at, Order wanted) const {
    const Real shift = state[2 * at];
    if (order(at) != wanted || shift == -kInfinity) return {kInfinity, 0};
    return {shift, shift < kInfinity ? grad[at] / std::fabs(state[2 * at + 1]) : Limits::quiet_NaN()};
  }

  // Also adds weight * exponent to `mean`. Weights that could be subnormal, and so slow, are zero.
  HJ_INLINE Vec weights(Vec scores, Vec shift, Vec factor, Vec& mean) const {
    const Vec floor = splat(-kExponentBias / 2), exponent = max((scores - shift) * rate, floor);
    const Vec w = (exponent > floor ? exp2(exponent) : Vec{}) * factor;
    mean = mul_add(w, exponent, mean);
    return w;
  }

 private:
  void skip_results(Size count) {
    advance(value, count), advance(state, 2 * count), advance(index, count), advance(grad, count);
  }

  void skip_neurons(Size count) {
    advance(p, count * dim), advance(grad_p, count * dim);
    advance(theta, count * times), advance(grad_theta, count * times);
    advance(gamma, count), advance(grad_gamma, count);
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
