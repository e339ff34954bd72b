// Pruning by region, for few coordinates. docs/cpu.md derives the bound.
//
// The points are split in two repeatedly. Each part drops the neurons that, everywhere in its bounding box,
// score well below the winner at the box's centre. A part that is too small to split again is scored by
// tiles, against the neurons that remain.
#pragma once

#include <algorithm>

#include "narrow.h"
#include "sampling.h"
#include "tiles_backward.h"

namespace hj {
namespace {

constexpr Size kPruneMaxWidth = 8;

// Points or neurons as columns: a row for each coordinate, for neurons a row of gamma, and a last row of
// their indices.
struct Table {
  Real* data;
  Size rows, stride, count;

  static Size stride_for(Size count) { return round_up(count + kPanel, 2 * kPanel) + kPanel; }
  Real* row(Size k) const { return data + k * stride; }
  Int* indices() const { return reinterpret_cast<Int*>(row(rows - 1)); }
  Table columns(Size first, Size size) const { return {data + first, rows, stride, size}; }

  void number_in_order() const {
    for (Size i = 0; i < count; i += kLanes) store(indices() + i, lane_numbers() + Int(i));
  }
};

struct Box {
  Real centre[kPruneMaxWidth], radius[kPruneMaxWidth], mean[kPruneMaxWidth];

  Box() = default;

  Box(const Table& points, Size width) {
    const Size whole = points.count / kLanes * kLanes, rest = points.count - whole;
    for (Size k = 0; k < width; ++k) {
      const Real* row = points.row(k);
      Vec low = keep_first(load(row + whole), rest, row[0]), high = low, sum = low - row[0];
      for (Size b = 0; b < whole; b += kLanes) {
        const Vec v = load(row + b);
        low = min(low, v), high = max(high, v), sum += v - row[0];
      }
      const Real a = min_of(low), z = max_of(high);
      centre[k] = (a + z) / 2, radius[k] = (z - a) / 2;
      mean[k] = row[0] + sum_of(sum) / points.count;
    }
  }
};

// Copies to `kept`, in order, the neurons that may come within `cut` of the best at some point of the box.
inline void filter_neurons(const Table& neurons, const Box& box, Real cut, Table& kept) {
  const Size width = neurons.rows - 2, count = neurons.count, stride = neurons.stride;
  const Real *data = neurons.data, *gamma = neurons.row(width);
  Real* scores = kept.row(width);  // Read before the survivors overwrite it.
  Vec tops = splat(-kInfinity);
  for (Size i = 0; i < count; i += kLanes) {
    Vec s = -load(gamma + i);
    for (Size k = 0; k < width; ++k) s = mul_add(load(data + k * stride + i), splat(box.centre[k]), s);
    s = keep_first(s, count - i, -kInfinity);
    store(scores + i, s);
    tops = max(s, tops);
  }
  const Real top = max_of(tops);
  const Size winner = first_at_least(scores, top);

  const Real rounding = (4 * width + 8) * Limits::epsilon();
  Real reach[kPruneMaxWidth], slope[kPruneMaxWidth], magnitude = std::fabs(gamma[winner]) + cut;
  for (Size k = 0; k < width; ++k) {
    const Real extent = std::fabs(box.centre[k]) + box.radius[k];
    slope[k] = data[k * stride + winner];
    reach[k] = box.radius[k] + rounding * extent + Limits::min();
    magnitude += extent * std::fabs(slope[k]);
  }
  const Real margin = cut + rounding * magnitude + 16 * Limits::min();
  // If the best score is so low that the bound could overflow, a floor of NaN keeps every neuron.
  const Vec floor = splat(top > -kSafeSize * kSafeSize ? top - margin : Limits::quiet_NaN());

  Size size = 0;
  for (Size i = 0; i < count; i += kLanes) {
    Vec gain{};
    for (Size k = 0; k < width; ++k)
      gain = mul_add(abs(load(data + k * stride + i) - slope[k]), splat(reach[k]), gain);
    const unsigned bits = ~at_least(floor, load(scores + i) + gain) & first_lanes(count - i);
    for (Size k = 0; k < width + 2; ++k) compress(kept.row(k) + size, load(data + k * stride + i), bits);
    size += __builtin_popcount(bits);
  }
  kept.count = size;
}

// Moves the points that `choose` gives bits for to the front, and counts them. It overwrites up to a vector
// past the end.
template <class Choose>
Size partition_points(const Table& points, Real* spare, std::uint16_t* choices, Choose choose) {
  const Size vectors = ceil_div(points.count, kLanes);
  for (Size j = 0; j < vectors; ++j) choices[j] = choose(j * kLanes);
  choices[vectors - 1] &= first_lanes(points.count - (vectors - 1) * kLanes);
  Size chosen = 0;
  for (Size k = 0; k < points.rows; ++k) {
    Real* row = points.row(k);
    chosen = 0;
    for (Size j = 0; j < vectors; ++j) {
      const Vec v = load(row + j * kLanes);
      const unsigned bits = choices[j];
      compress(row + chosen, v, bits);
      compress(spare + (j * kLanes - chosen), v, bits ^ kAllLanes);
      chosen += __builtin_popcount(bits);
    }
    std::memcpy(row + chosen, spare, (points.count - chosen) * sizeof(Real));
  }
  return chosen;
}

// Costs in cycles.
struct PruneCosts {
  double score;   // Of a point against a neuron, on tiles.
  double filter;  // Of a neuron in a box.
  double halve;   // Of a point, at each level.
  static constexpr double kBox = 200, kPoint = 8;

  explicit PruneCosts(const Layer& layer)
      : score((layer.width() + (layer.smooth       ? 10.0
                                : is_narrow(layer) ? 2.0
                                                   : 3.0)) /
              kPanel *
              (layer.pass == kCurvature ? 4
               : layer.backward()       ? 2
                                        : 1)),
        filter((4.0 * layer.width() + 6) / kLanes),
        halve((layer.width() + 1.0) * (HJ_BYTES > 16 ? 4.0 / kLanes : 2)) {}

  // Halving a box is taken to drop 30% of its neurons.
  bool worth_halving(Size points, Size neurons) const {
    return points * (0.3 * neurons * score - halve) >
           2 * (kBox + neurons * filter) + neurons * score * kPanel / 2;
  }
};

// For a layer with one head.
class Pruner {
 public:
  // Whether pruning could gain enough at these sizes to justify sampling the data.
  static bool applies(const Layer& layer, Team team) {
    return layer.allows(kPrune) && layer.width() <= kPruneMaxWidth && layer.neurons < 1 << 30 &&
           layer.points >= 384 * team.size && layer.points * layer.neurons >= 200'000 &&
           layer.neurons * PruneCosts(layer).score > 2 * PruneCosts::kPoint + 10 * PruneCosts(layer).halve;
  }

  // Very many points are taken a cache-sized range at a time.
  static Size ranges(const Layer& layer, Team team) {
    return round_up(ceil_div(layer.points, most(1 << 16, least(8 * layer.neurons, 1 << 24))), team.size);
  }

  explicit Pruner(const Layer& layer)
      : width_(layer.width()),
        cut_(layer.cut),
        costs_(layer),
        storage_((width_ + 2) * Table::stride_for(layer.neurons)),
        all_{storage_, width_ + 2, Table::stride_for(layer.neurons), layer.neurons} {
    const Size count = layer.neurons, padded = round_up(count, kLanes);
    transpose(all_.data, all_.stride, layer.p, count, layer.dim, padded);
    if (layer.times) transpose(all_.row(layer.dim), all_.stride, layer.theta, count, layer.times, padded);
    transpose(all_.row(width_), all_.stride, layer.gamma, count, 1, padded);
    all_.number_in_order();
    slopes_ = Box(all_, width_);
  }

  // Estimates the cost from a few boxes of the size that the halving would reach.
  bool is_faster(const Layer& layer, Team team) const {
    // Boxes differ widely in what they keep, so a call that has many leaves can afford to try more of them.
    constexpr Size kMostBoxes = 24, kPointsPerBox = 4, kLeaf = 128;
    const Size count = least(most(layer.points * width_ / (6000 * team.size), 4), kMostBoxes);
    const Size sampled = kPointsPerBox * count;
    if (!neurons_are_safe(layer)) return false;
    const double levels = std::log2(double(layer.points) / ranges(layer, team) / kLeaf);
    Box boxes[kMostBoxes];
    for (Size k = 0; k < width_; ++k) {
      Real sample[kPointsPerBox * kMostBoxes];
      for (Size j = 0; j < sampled; ++j) {
        const Size b = sample_position(j, sampled, layer.points);
        const Real v = k < layer.dim ? layer.x[b * layer.dim + k] : -layer.t[b * layer.times + k - layer.dim];
        sample[j] = std::fabs(v) < kSafeSize ? v : 0;
      }
      for (Size j = 0; j < count; ++j) boxes[j].centre[k] = sample[j * kPointsPerBox];
      std::sort(sample, sample + sampled);
      // Where a coordinate is halved only once or twice, the boxes reach into its tails.
      const Real range = sample[sampled - 1 - sampled / 16] - sample[sampled / 16];
      const Real radius = 0.75 * range * std::exp2(-levels / width_);
      for (Box& box : boxes) box.radius[k] = radius;
    }
    Buffer<> storage(all_.rows * all_.stride);
    Table kept{storage, all_.rows, all_.stride, 0};
    double left = 0;
    for (Size j = 0; j < count; ++j)
      filter_neurons(all_, boxes[j], cut_, kept), left += double(kept.count) / count;
    const double box_cycles = (2 * PruneCosts::kBox + 10 * left * costs_.filter) / kLeaf;
    return PruneCosts::kPoint + levels * costs_.halve + box_cycles + left * costs_.score <
           0.9 * all_.count * costs_.score;
  }

  void forward(const Layer& layer) const {
    each_leaf(layer, [&](const Points& points, const Neurons& neurons, bool safe) {
      if (safe && is_narrow(layer)) {
        for (Size b = 0; b < points.count; b += kNarrowBlock)
          reduce_narrow(layer, points.part(b, kNarrowBlock), neurons);
        return;
      }
      Running running[2];
      for (Size b = 0; b < points.count; b += kPanel) {
        layer.stop_if_interrupted();
        for (Size i = 0; i < neurons.count; i += kTileChunk)
          reduce_panel(layer, points.part(b, kPanel), neurons, {i, least(kTileChunk, neurons.count - i)},
                       running);
      }
    });
  }

  void backward(const Layer& layer) const {
    TilesBackward tiles(layer);
    each_leaf(layer, [&](const Points& points, const Neurons& neurons, bool) {
      for (Size b = 0; b < points.count; b += tiles.kBlock)
        tiles.add(layer, points.part(b, tiles.kBlock), neurons);
    });
  }

 private:
  template <class Leaf>
  void each_leaf(const Layer& layer, Leaf leaf) const {
    const Size stride = Table::stride_for(layer.points);
    Buffer<> storage((width_ + 2) * stride);
    Buffer<std::uint16_t> choices(stride / kLanes);
    const Table all{storage, width_ + 1, stride, layer.points};
    Real* const spare = all.row(width_ + 1);
    for (Size k = 0; k < width_; ++k) zero(all.row(k) + all.count, stride - all.count);
    pack_points(layer, {0, all.count}, all.data, stride);
    all.number_in_order();
    layer.report(kPrune);

    const auto finish = [&](const Table& points, const Table& neurons, bool safe = true) {
      const Matrix p{neurons.data, 1, neurons.stride}, theta{neurons.row(layer.dim), 1, neurons.stride};
      leaf(Points{points.data, stride, points.count, 0, points.indices()},
           Neurons{p, theta, neurons.row(width_), neurons.count, neurons.indices()}, safe);
    };

    // The second part goes first: a partition overwrites entries past its end, which must be finished by
    // then.
    const auto descend = [&](const auto& self, const Table& points, const Table& neurons, int depth) -> void {
      const Box box(points, width_);
      Table kept{nullptr, neurons.rows, Table::stride_for(neurons.count), 0};
      Buffer<> survivors(kept.rows * kept.stride);
      kept.data = survivors;
      filter_neurons(neurons, box, cut_, kept);
      if (depth == 48 || !costs_.worth_halving(points.count, kept.count)) return finish(points, kept);
      Size axis = 0;
      for (Size k = 1; k < width_; ++k)
        if (box.radius[k] * slopes_.radius[k] > box.radius[axis] * slopes_.radius[axis]) axis = k;
      const Size low = partition_points(points, spare, choices,
                                        [row = points.row(axis), mean = splat(box.mean[axis])](Size b) {
                                          return at_least(mean, load(row + b));
                                        });
      if (low == 0 || low == points.count) return finish(points, kept);
      self(self, points.columns(low, points.count - low), kept, depth + 1);
      self(self, points.columns(0, low), kept, depth + 1);
    };

    // Points that are infinite, NaN or huge are scored against all neurons.
    Size boxed = all.count;
    if (!points_are_safe(layer)) {
      boxed = partition_points(all, spare, choices, [&](Size b) {
        unsigned bits = kAllLanes;
        for (Size k = 0; k < width_; ++k) bits &= at_least(splat(kSafeSize), abs(load(all.row(k) + b)));
        return bits;
      });
      finish(all.columns(boxed, all.count - boxed), all_, false);
    }
    if (boxed) descend(descend, all.columns(0, boxed), all_, 0);
  }

  const Size width_;
  const Real cut_;
  const PruneCosts costs_;
  Buffer<> storage_;
  const Table all_;  // p, theta, gamma, number
  Box slopes_;
};

}  // namespace
}  // namespace hj
