// Few scores of very long rows: the threads share the coordinates, so that x and p are each read once.
#pragma once

#include "rows_backward.h"

namespace hj {
namespace {

// All scores are kept, once for each stretch: under a sixteenth of the size of x and p.
inline bool is_wide(const Layer& layer, Team team) {
  return layer.allows(kWide) && layer.dim > team.size * kStretch &&
         layer.points * round_up(layer.all_neurons(), kLanes) <= 1 << 16;
}

class Wide {
 public:
  Wide(const Layer& layer, Team team)
      : layer_(layer),
        team_(team),
        all_{0, layer.all_neurons()},
        stretches_(ceil_div(layer.dim, kStretch)),
        stride_(round_up(all_.count, kLanes)),
        size_(layer.points * stride_),
        scores_(size_) {
    layer.report(kWide);
    zero<Real>(scores_, size_);
    add_products(layer, scores_);
    add_biases(layer, {0, layer.points}, all_, scores_, stride_);
  }

  void forward() const {
    RunningRow running{};
    for (Size b = 0; b < layer_.points; ++b)
      reduce_row(layer_, b, all_, scores_ + b * stride_, running, kByVectors);
  }

  // The gradients of x and p are cleared here, a span at a time, so that they pass through the cache once.
  void backward() const {
    const Layer& layer = layer_;
    Buffer<> changes(layer.pass == kCurvature ? size_ : 0);
    const RowBlock block{layer, {0, layer.points}, all_, scores_, changes, stride_};
    if (layer.pass == kCurvature)
      block.score_changes([&](const Layer& term) { add_products(term, changes); });
    block.weigh(kByVectors);
    team_.split(layer.dim, kSpan, [&](Range columns) {
      for (Size k = columns.first, end = k + columns.count; k < end; k += kSpan) {
        const Range span{k, least(kSpan, end - k)};
        layer.stop_if_interrupted();
        for (Size b = 0; layer.grad_x && b < layer.points; ++b)
          zero(layer.grad_x + b * layer.dim + k, span.count);
        for (Size i = 0; layer.grad_p && i < all_.count; ++i)
          zero(layer.grad_p + i * layer.dim + k, span.count);
        block.add_products(span);
      }
    });
  }

 private:
  // Adds <x, p>, one stretch after another.
  void add_products(const Layer& layer, Real* out) const {
    Buffer<> parts(stretches_ * size_);
    team_.run(stretches_, [&](Size s) {
      layer.stop_if_interrupted();
      for (Size b = 0; b < layer.points; b += kRowBlock)
        stretch_products(layer, {b, least(kRowBlock, layer.points - b)}, all_, s * kStretch,
                         parts + s * size_ + b * stride_, stride_, false);
    });
    for (Size s = 0; s < stretches_; ++s)
      for (Size i = 0; i < size_; i += kLanes) store(out + i, load(out + i) + load(parts + s * size_ + i));
  }

  const Layer& layer_;
  const Team team_;
  const Range all_;
  const Size stretches_, stride_, size_;
  Buffer<> scores_;
};

}  // namespace
}  // namespace hj
