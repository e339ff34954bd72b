// What the methods that skip neurons ask of the data before they start.
#pragma once

#include "layer.h"
#include "products.h"

namespace hj {
namespace {

// Their bounds assume that nothing overflows. Products of numbers up to this size, and sums of those, do not.
constexpr Real kTame = HJ_BITS == 32 ? 1e15 : 1e150;

inline bool tame(const Real* data, Size count) {
  unsigned fine = kAllLanes;
  each_vector(count, [&](auto fetch) { fine &= at_least(splat(kTame), abs(fetch(data))); });
  return fine == kAllLanes;
}

// Any large gamma is fine, +inf included: it only takes a neuron out of the running.
inline bool tame_biases(const Layer& layer) {
  unsigned fine = kAllLanes;
  each_vector(layer.neurons,
              [&](auto fetch) { fine &= at_least(fetch(layer.gamma), splat(-kTame * kTame)); });
  return fine == kAllLanes && tame(layer.theta, layer.neurons * layer.times);
}

// One place in the j-th of `count` equal parts, staggered so that the places do not line up on a grid of
// points.
inline Size sample_position(Size j, Size count, Size total) {
  return Size((j + (j * 37 + 11) % 61 / 61.0) * total / count);
}

}  // namespace
}  // namespace hj
