// Upper bounds on scores, from products of bytes. docs/cpu.md derives them.
#pragma once

#include "bytes.h"

#if HJ_SCREEN

namespace hj {
namespace {

constexpr int kByteGroup = kRegisters == 32 ? 12 : 6;  // Neurons in a register tile.

// One head's neurons as bytes, in groups. Those that fill the last group have a bias of -inf.
struct ByteNeurons {
  static constexpr Size kUnit = 3 * most(kPanel, 4);  // Whole panels, and whole groups.

  const Size steps, padded;
  Buffer<Int> words;           // [group, step, neuron]
  Buffer<> scale, bias;        // [neuron]
  Buffer<> theta;              // [neuron, time]
  Buffer<> largest_scale;      // [group]
  Real length = 0, error = 0;  // The largest of any neuron.
  bool safe = true;

  ByteNeurons(const Layer& layer, Team team, Grid grid, Size run)
      : steps(ceil_div(layer.dim, 4)),
        padded(round_up(layer.neurons, kUnit)),
        words(padded * steps),
        scale(padded),
        bias(padded),
        theta(padded * layer.times),
        largest_scale(padded / kByteGroup) {
    struct Extremes {
      Real length, error;
      bool safe;
    };
    Buffer<Extremes> units(padded / kUnit);
    team.sized_for(padded * layer.dim).split(padded / kUnit, 1, [&](Range range) {
      Buffer<> scratch(4 * steps * kPanel);
      Buffer<Int> panels(steps * kUnit);
      for (Size unit = range.first; unit < range.first + range.count; ++unit) {
        Extremes& found = units[unit] = {0, 0, true};
        for (Size j = 0; j < kUnit; j += kPanel) {
          const Size i = unit * kUnit + j, first = least(i, layer.neurons);
          Rounded rounded[2];
          found.safe &= round_panel(layer.p + first * layer.dim, least(kPanel, layer.neurons - first),
                                    layer.dim, grid, run, scratch, panels + j * steps, rounded);
          for (int half = 0; half < 2; ++half) {
            store(scale + i + half * kLanes, rounded[half].scale);
            found.length = std::fmax(found.length, max_of(rounded[half].length));
            found.error = std::fmax(found.error, max_of(rounded[half].error));
          }
        }
        regroup(layer, unit * kUnit, panels);
      }
    });
    for (Size unit = 0; unit < padded / kUnit; ++unit) {
      length = std::fmax(length, units[unit].length), error = std::fmax(error, units[unit].error);
      safe &= units[unit].safe;
    }
    zero<Real>(theta, padded * layer.times);
    if (layer.times) std::memcpy(theta, layer.theta, layer.neurons * layer.times * sizeof(Real));
  }

 private:
  void regroup(const Layer& layer, Size first, const Int* panels) {
    for (Size j = 0; j < kUnit; j += 2) {  // A pair of neurons shares a panel and a group.
      const Int* from = panels + j / kPanel * kPanel * steps + j % kPanel;
      Int* to = words + (first + j / kByteGroup * kByteGroup) * steps + j % kByteGroup;
      for (Size step = 0, end = steps; step < end; ++step)
        std::memcpy(to + step * kByteGroup, from + step * kPanel, 8);
    }
    for (Size i = first; i < first + kUnit; ++i) {
      bias[i] = i < layer.neurons ? -layer.gamma[i] : -kInfinity;
      Real& largest = largest_scale[i / kByteGroup];
      if (i % kByteGroup == 0 || scale[i] > largest) largest = scale[i];
    }
  }
};

// The upper bounds of a panel of points against a group of neurons.
struct Tile {
  Vec upper[kByteGroup][2], top[2];
};

// A panel of points as bytes, and the tiles that may still matter to it.
struct BytePanel {
  Int* words;    // [step, point]
  Ints* starts;  // [run, half]: what cancels the neurons' offset.
  Real* times;   // [time, point], negated.
  Vec scale[2];
  Ints slack[2];  // No integer product is further than this from the float32 one, in units of both scales.
  Vec band[2];    // From an upper bound down to a lower one, in units of the neuron's scale.

  Vec floor[2];      // A score below this does not matter.
  Vec top[2];        // The largest upper bound since `restart`,
  Ints top_tile[2];  // and the tile that holds it.
  Tile* tiles;
  Int* groups;  // The group of each tile.
  Size kept;

  template <class Dot>
  bool fill(const Layer& layer, Range points, const ByteNeurons& neurons, Real* scratch) {
    const Real* t = layer.t + points.first * layer.times;
    Rounded rounded[2];
    if (!round_panel(layer.x + points.first * layer.dim, points.count, layer.dim, Dot::kPoints, Dot::kRun,
                     scratch, words, rounded) ||
        !is_safe(t, points.count * layer.times))
      return false;
    if (layer.times) transpose(times, kPanel, t, points.count, layer.times, kPanel, -1);
    const Ints offsets = Ints{} + Int(0x01010101u * Dot::kNeurons.offset);
    const Real whole = neurons.length + neurons.error, rounding = (neurons.steps + 32) * Limits::epsilon();
    for (int half = 0; half < 2; ++half) {
      const Rounded& x = rounded[half];
      const Vec bound = x.length * neurons.error + (x.error + rounding * (x.length + x.error)) * whole;
      slack[half] = __builtin_convertvector(bound * 1.001f + 2, Ints);
      scale[half] = x.scale;
      band[half] = 2 * x.scale * __builtin_convertvector(slack[half], Vec);
      floor[half] = keep_first(splat(Limits::lowest()), points.count - half * kLanes, kInfinity);
      for (Size first = 0, run = 0; first < neurons.steps; first += Dot::kRun, ++run) {
        Ints sum{};
        for (Size step = first; step < least(neurons.steps, first + Dot::kRun); ++step)
          sum = Dot::step(sum, offsets, load<Ints>(words + step * kPanel + half * kLanes));
        starts[2 * run + half] = Dot::negate(sum);
      }
    }
    return true;
  }

  void restart() { top[0] = top[1] = splat(-kInfinity), kept = 0; }

  // Bounds the scores of some groups, raises the floor, and keeps the tiles that reach it.
  template <class Dot>
  void sweep(const Layer& layer, const ByteNeurons& neurons, Range range) {
    if (layer.times == 0) {
      sweep<Dot, 0>(layer, neurons, range);
    } else if (layer.times == 1) {
      sweep<Dot, 1>(layer, neurons, range);
    } else {
      sweep<Dot, -1>(layer, neurons, range);
    }
  }

  // The floor is low enough even if every neuron scores just under it. This raises it for each point whose
  // bounds under the higher floor add up to no more than that worst case.
  void tighten(const Layer& layer, Size neurons, Vec (&floors)[2]) const {
    constexpr Real kTerms = 48, kUnit = 1 << kMantissa;
    const Vec rate = splat(layer.rate), lift = splat(layer.eps * std::log(neurons / kTerms));
    const Vec higher[2] = {floor[0] + lift, floor[1] + lift};
    Vec sums[2] = {};
    for (Size k = 0; k < kept; ++k) {
      Vec terms[2] = {};
      HJ_UNROLL for (int i = 0; i < kByteGroup; ++i) HJ_UNROLL for (int half = 0; half < 2; ++half) {
        // Read as a float, (y + bias) 2^23 is the chord of 2^y between whole numbers, which lies above it.
        const Vec y = max((tiles[k].upper[i][half] - higher[half]) * rate, splat(-64));
        const Ints chord =
            __builtin_convertvector(mul_add(min(y, Vec{}), splat(kUnit), splat(kUnit * kExponentBias)), Ints);
        terms[half] += (Vec)(chord & (y < 0));
      }
      sums[0] += terms[0], sums[1] += terms[1];
    }
    for (int half = 0; half < 2; ++half)
      floors[half] = sums[half] < kTerms ? max(higher[half], floor[half]) : floor[half];
  }

 private:
  // Times is the layer's number of times, or -1 for any.
  template <class Dot, int Times>
  __attribute__((noinline)) void sweep(const Layer& layer, const ByteNeurons& neurons, Range some) {
    const Size time_count = Times < 0 ? layer.times : Times, steps = neurons.steps;
    const Real *scales = neurons.scale + some.first * kByteGroup,
               *biases = neurons.bias + some.first * kByteGroup;
    const Real *theta = neurons.theta + some.first * kByteGroup * time_count, *t = times;
    const Int* neuron_words = neurons.words + some.first * steps * kByteGroup;
    Size count = kept;
    for (Size group = some.first; group < some.first + some.count; ++group) {
      // The integer products fill the registers. Those of all runs but the last, plus the slack, wait in
      // memory.
      Ints sums[kByteGroup][2], earlier[kByteGroup][2];
      const Int *points = words, *const last = points + steps * kPanel;
      const Ints* start = starts;
      const auto run = [&]() __attribute__((always_inline)) {
        HJ_UNROLL for (int i = 0; i < kByteGroup; ++i) sums[i][0] = start[0], sums[i][1] = start[1];
        const Int* const end = points + least(Dot::kRun * kPanel, last - points);
        _Pragma("GCC unroll 2") do {
          const Ints left = load<Ints>(points), right = load<Ints>(points + kLanes);
          HJ_UNROLL for (int i = 0; i < kByteGroup; ++i) {
            const Ints neuron = Ints{} + neuron_words[i];
            sums[i][0] = Dot::step(sums[i][0], neuron, left);
            sums[i][1] = Dot::step(sums[i][1], neuron, right);
          }
          points += kPanel, neuron_words += kByteGroup;
        }
        while (points != end);
        start += 2;
        asm("" ::: "memory");  // Keeps later values out of the registers during the loop.
      };
      const Ints* before = slack;
      Size step = 0;
      for (run(); Dot::kRun < FusedDot::kRun && points != last; run()) {
        HJ_UNROLL for (int i = 0; i < kByteGroup; ++i) HJ_UNROLL for (int half = 0; half < 2; ++half)
            earlier[i][half] = Dot::widen(sums[i][half]) + before[i * step + half];
        before = earlier[0], step = 2;
      }

      Tile& tile = tiles[count];
      Vec best[2];
      HJ_UNROLL for (int i = 0; i < kByteGroup; ++i, theta += time_count) {
        const Vec factor = splat(*scales++), constant = splat(*biases++);
        HJ_UNROLL for (int half = 0; half < 2; ++half) {
          Vec bias = constant;
          for (Size k = 0; k < time_count; ++k)
            bias = mul_add(splat(theta[k]), load(t + k * kPanel + half * kLanes), bias);
          const Ints product = Dot::widen(sums[i][half]) + before[i * step + half];
          const Vec upper = mul_add(__builtin_convertvector(product, Vec) * scale[half], factor, bias);
          tile.upper[i][half] = upper;
          best[half] = i ? max(best[half], upper) : upper;
        }
      }
      unsigned hits = 0;
      HJ_UNROLL for (int half = 0; half < 2; ++half) {
        const Vec upper = tile.top[half] = best[half];
        const Vec margin = mul_add(band[half], splat(neurons.largest_scale[group]), splat(layer.cut));
        hits |= at_least(upper, floor[half]);
        floor[half] = max(upper - mul_add(abs(upper), splat(4 * Limits::epsilon()), margin), floor[half]);
        top_tile[half] = upper > top[half] ? Ints{} + Int(count) : top_tile[half];
        top[half] = max(upper, top[half]);
      }
      groups[count] = group;
      count += hits != 0;
    }
    kept = count;
  }
};

}  // namespace
}  // namespace hj

#endif
