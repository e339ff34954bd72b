// Sharing a layer among threads: by points, by heads, or by neurons with a merge.
#pragma once

#include "rows.h"
#include "tiles.h"

namespace hj {
namespace {

// Runs `method`, whose scores are summed in `order`, on `parts` ranges of one head's neurons, and merges
// them.
template <class Forward>
void forward_by_neurons(const Layer& layer, Team team, Size parts, Order order, const Forward& method) {
  const Size points = layer.points, size = round_up(points, 16);
  Buffer<> values(parts * size), states(2 * parts * size);
  Buffer<Size> indices(parts * size);
  team.run(parts, [&](Size j) {
    Layer part = layer.some_neurons(share(layer.neurons, j, parts));
    part.stride = 1;
    part.value = values + j * size;
    if (layer.smooth) part.state = states + 2 * j * size;
    if (layer.index) part.index = indices + j * size;
    method(part);
  });
  for (Size b = 0; b < points; ++b) {
    RunningRow merged{-kInfinity, 0, 0};
    for (Size j = 0, at = b; j < parts; ++j, at += size) {
      const Real top = layer.smooth ? states[2 * at] : values[at];
      if (!(top > merged.top || top != top)) continue;
      merged.top = top;
      if (layer.index) merged.index = share(layer.neurons, j, parts).first + indices[at];
    }
    for (Size j = 0, at = b; layer.smooth && j < parts; ++j, at += size)
      merged.sum +=
          std::fabs(states[2 * at + 1]) * exp2(splat((states[2 * at] - merged.top) * layer.rate))[0];
    merged.emit(layer, b * layer.stride, order);
  }
}

// How many ranges to split the points into. Several for each thread balance the load, but every range reads
// all neurons, so it should have at least `enough` points.
inline Size point_ranges(const Layer& layer, Size threads, Size enough) {
  return threads == 1 ? 1 : threads * least(most(layer.points / (enough * threads), 1), 8);
}

template <class Forward>
void split_forward(const Layer& layer, Team team, Order order, Size unit, const Forward& method) {
  constexpr Size kMaxNeurons = 1 << 30;  // A lane holds a 32-bit index.
  const Size parts = most(team.size, ceil_div(layer.neurons, kMaxNeurons));

  const bool fits = layer.neurons <= kMaxNeurons;
  if (parts == 1) {
    method(layer);
  } else if (fits && layer.points >= least(layer.all_neurons(), 128 * parts) &&
             layer.points >= unit * parts) {
    const Size ranges = point_ranges(layer, parts, 128);
    team.run(ranges, [&](Size j) { method(layer.some_points(share(layer.points, j, ranges, unit))); });
  } else if (fits && (layer.heads >= 4 * parts || layer.heads % parts == 0)) {
    team.run(parts, [&](Size j) { method(layer.some_heads(share(layer.heads, j, parts))); });
  } else {
    for (Size h = 0; h < layer.heads; ++h)
      forward_by_neurons(layer.some_heads({h, 1}), team, least(parts, layer.neurons), order, method);
  }
}

// A gradient that all parts add to. Each but the first has a copy of its own, and they are summed in order.
class SharedSum {
 public:
  SharedSum(Real* total, Size size, Size parts)
      : total_(total),
        size_(total ? size : 0),
        stride_(round_up(size_, 32)),
        parts_(parts),
        copies_((parts - 1) * stride_) {}

  Real* start(Size part) const {
    if (part == 0 || !total_) return total_;
    zero(copies_ + (part - 1) * stride_, size_);
    return copies_ + (part - 1) * stride_;
  }

  void finish(Team team) const {
    if (!total_) return;
    team.sized_for(size_ * parts_ / 2).split(size_, kLanes, [&](Range range) {
      for (Size k = range.first, end = k + range.count; k < end; k += kLanes) {
        Vec sum{};
        for (Size j = 0; j < parts_ - 1; ++j)
          sum += load_first(copies_ + j * stride_ + k, least(kLanes, end - k));
        if (k + kLanes <= end) {
          store(total_ + k, load(total_ + k) + sum);
        } else {
          for (Size l = 0; k + l < end; ++l) total_[k + l] += sum[l];
        }
      }
    });
  }

 private:
  Real* const total_;
  const Size size_, stride_, parts_;
  Buffer<> copies_;
};

// Runs `method` on the layers part(j), which share either their neurons or their points.
template <class Part, class Backward>
void backward_in_parts(const Layer& layer, Team team, Size parts, bool by_points, const Part& part,
                       const Backward& method) {
  if (parts == 1) return method(layer);
  const Size rows = by_points ? layer.all_neurons() : layer.points;
  const SharedSum space(by_points ? layer.grad_p : layer.grad_x, rows * layer.dim, parts);
  const SharedSum time(by_points ? layer.grad_theta : layer.grad_t, rows * layer.times, parts);
  const SharedSum bias(by_points ? layer.grad_gamma : nullptr, rows, parts);
  const SharedSum squares(by_points ? nullptr : layer.squares, rows * layer.dim, parts);
  const bool share_means = !by_points && layer.heads == 1 && layer.stage == kMeans;
  const SharedSum means(share_means ? layer.value : nullptr, (rows - 1) * layer.stride + 1, parts);
  Buffer<double> eps_sums(parts);
  team.run(parts, [&](Size j) {
    Layer some = part(j);
    double eps_sum = 0;
    some.eps_sum = &eps_sum;
    (by_points ? some.grad_p : some.grad_x) = space.start(j);
    (by_points ? some.grad_theta : some.grad_t) = time.start(j);
    if (by_points) some.grad_gamma = bias.start(j);
    if (!by_points) some.squares = squares.start(j);
    if (share_means) some.value = means.start(j);
    method(some);
    eps_sums[j] = eps_sum;
  });
  space.finish(team), time.finish(team), bias.finish(team), squares.finish(team), means.finish(team);
  for (Size j = 0; j < parts; ++j) *layer.eps_sum += eps_sums[j];
}

// Up to `wanted` parts. Each copies `rows` rows of gradient, and the copies must fit in 64 MB or in the size
// of the inputs.
inline Size affordable_parts(const Layer& layer, Size wanted, Size rows) {
  const Size spare =
      most((64 << 20) / sizeof(Real) / (layer.width() + 1), layer.points + layer.all_neurons());
  return least(wanted, 1 + spare / rows);
}

template <class Backward>
void backward_by_points(const Layer& layer, Team team, const Backward& method) {
  // Very many points are split even for one thread, to keep each float32 sum short.
  const Size wanted = round_up(ceil_div(layer.points, 1 << 17), team.size);
  const Size parts =
      least(affordable_parts(layer, wanted, layer.all_neurons()), ceil_div(layer.points, kPanel));
  const auto part = [&](Size j) { return layer.some_points(share(layer.points, j, parts, kPanel)); };
  backward_in_parts(layer, team, parts, true, part, method);
}

// Splits whichever are more, the points or the neurons, since each part copies the gradient of the others.
template <class Backward>
void split_backward(const Layer& layer, Team team, const Backward& method) {
  if (layer.points >= layer.all_neurons()) return backward_by_points(layer, team, method);
  const Size parts = affordable_parts(layer, team.size, layer.points);
  if (layer.heads >= 4 * parts || layer.heads % parts == 0) {
    const auto part = [&](Size j) { return layer.some_heads(share(layer.heads, j, parts)); };
    return backward_in_parts(layer, team, parts, false, part, method);
  }
  for (Size h = 0; h < layer.heads; ++h) {
    const Size count = least(parts, layer.neurons);
    layer.some_heads({h, 1}).in_stages(count == 1, [&](const Layer& head) {
      const auto part = [&](Size j) { return head.some_neurons(share(head.neurons, j, count)); };
      backward_in_parts(head, team, count, false, part, method);
    });
  }
}

}  // namespace
}  // namespace hj
