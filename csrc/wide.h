// Few scores of very long rows: the threads share the coordinates, so that x and p are each read once.
#pragma once

#include "rows.h"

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
        scores_(stretches_ * layer.points * stride_) {
    const Size size = layer.points * stride_;
    layer.report(kWide);
    team.run(stretches_, [&](Size s) {
      for (Size b = 0; b < layer.points; b += kRowBlock)
        stretch_products(layer, {b, least(kRowBlock, layer.points - b)}, all_, s * kStretch,
                         scores_ + s * size + b * stride_, stride_, false);
    });
    for (Size s = 1; s < stretches_; ++s)
      for (Size i = 0; i < size; i += kLanes)
        store(scores_ + i, load(scores_ + i) + load(scores_ + s * size + i));
    add_biases(layer, {0, layer.points}, all_, scores_, stride_);
  }

  void forward() const {
    RunningRow running{};
    for (Size b = 0; b < layer_.points; ++b) reduce_row(layer_, b, all_, scores_ + b * stride_, running);
  }

  void backward() const {
    for (Size b = 0; b < layer_.points; ++b) weigh_row(layer_, b, all_, scores_ + b * stride_);
    team_.split(layer_.dim, kSpan, [&](Range columns) {
      spread_weights(layer_, {0, layer_.points}, all_, columns, {scores_, stride_, 1});
    });
  }

 private:
  const Layer& layer_;
  const Team team_;
  const Range all_;
  const Size stretches_, stride_;
  Buffer<> scores_;
};

}  // namespace
}  // namespace hj
