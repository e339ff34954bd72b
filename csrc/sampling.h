// Checks and samples of the data, which pruning and screening take before they start.
#pragma once

#include "layer.h"
#include "products.h"
#include "transpose.h"

namespace hj {
namespace {

// The bounds of both methods assume that nothing overflows. Products of numbers up to this size, and sums of
// those, do not.
constexpr Real kSafeSize = HJ_BITS == 32 ? 1e15 : 1e150;

inline bool is_safe(const Real* data, Size count) {
  unsigned fine = kAllLanes;
  each_vector(count, [&](auto fetch) { fine &= at_least(splat(kSafeSize), abs(fetch(data))); });
  return fine == kAllLanes;
}

// Any large gamma is safe, +inf included: it only stops a neuron from winning.
inline bool biases_are_safe(const Layer& layer) {
  unsigned fine = kAllLanes;
  each_vector(layer.neurons,
              [&](auto fetch) { fine &= at_least(fetch(layer.gamma), splat(-kSafeSize * kSafeSize)); });
  return fine == kAllLanes && is_safe(layer.theta, layer.neurons * layer.times);
}

inline bool neurons_are_safe(const Layer& layer) {
  return is_safe(layer.p, layer.neurons * layer.dim) && biases_are_safe(layer);
}

inline bool points_are_safe(const Layer& layer) {
  return is_safe(layer.x, layer.points * layer.dim) && is_safe(layer.t, layer.points * layer.times);
}

// One place in the j-th of `count` equal parts, staggered so that the places do not line up on a grid of
// points.
inline Size sample_position(Size j, Size count, Size total) {
  return Size((j + (j * 37 + 11) % 61 / 61.0) * total / count);
}

}  // namespace
}  // namespace hj
