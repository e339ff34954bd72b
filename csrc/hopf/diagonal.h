// Diagonal gains, as in hjtorch/pde/_norms/diagonal.py, which explains the path and its parameter.
#pragma once

#include "algebra.h"

namespace hj {
namespace {

template <Order kInitial, Order kHamiltonian>
class Diagonal {
  static constexpr bool kByLevel = kInitial == kLargest, kByRadius = !kByLevel && kHamiltonian == kOne;
  static constexpr bool kGeometric = !kByLevel && !kByRadius;

  struct Entry {
    Vec control, weight;
  };

  // A position on the path. Its surplus is the control's size less the size that the Hamiltonian calls for.
  struct State {
    double position, size, surplus;
    bool resting;  // The control can do no more, so the weights leave the coordinates that it moves.
  };

 public:
  explicit Diagonal(const Pair& pair)
      : pair_(pair), count_(pair.core.rows), padded_(round_up(count_, kLanes)), memory_(4 * padded_) {
    gain_ = memory_, inverse_ = gain_ + padded_, excess_ = inverse_ + padded_, stuck_ = excess_ + padded_;
    for (Size i = 0; i < padded_; ++i) {
      gain_[i] = i < count_ ? std::fabs(pair.core.data[i]) : 0, inverse_[i] = gain_[i] > 0 ? 1 / gain_[i] : 0;
      excess_[i] = stuck_[i] = 0;
    }
    most_gain_ = norm<kLargest>(gain_, count_);
  }

  void solve(const Reduced& point) {
    time_ = point.time;
    double first, last, end;
    survey(point, first, last, end);
    State early = at(first, first == last), late = early;
    if (early.surplus < 0) {
      if (late = at(last, false); late.surplus < 0) {
        early = late, late = at(end, true);
        if (!pair_.hamiltonian.squared || late.surplus <= 0) early = late;
      } else {
        narrow(early, late);
      }
    }
    zero(point.weights, count_), zero(point.control, count_);
    const double share = early.surplus < late.surplus ? early.surplus / (early.surplus - late.surplus) : 0;
    const double excessive = early.surplus > 0 ? early.surplus / early.size : 0;
    include(early, 1 - share, 1 - excessive, point);
    if (share > 0) include(late, share, 1, point);
    for (Size i = 0; i < count_; ++i) {
      const double side = point.above[i] >= point.below[i] ? 1 : -1;
      point.weights[i] *= side, point.control[i] *= side * sign(pair_.core.data[i]);
    }
  }

 private:
  // Reads the point, and finds where its path starts, where it is last in motion, and where it ends.
  void survey(const Reduced& point, double& first, double& last, double& end) {
    double top = -kInfinity, floor = pair_.floor, longest = 0, strongest = 0;
    Size highest_stuck = -1;
    for (Size i = 0; i < count_; ++i) {
      const double e = excess_[i] = greater(greater(point.above[i], point.below[i]), -1e200);
      stuck_[i] = gain_[i] > 0 || kByLevel ? 0 : kInitial == kTwo ? e : e > 0;
      if (gain_[i] == 0 && e > floor) floor = e, highest_stuck = i;
      top = greater(top, e), longest = greater(longest, e * inverse_[i]),
      strongest = greater(strongest, e * gain_[i]);
    }
    if constexpr (kByLevel) {
      if (highest_stuck >= 0) stuck_[highest_stuck] = 1;
      const double reach = time_ * most_gain_ * (pair_.hamiltonian.squared ? most_gain_ : 1);
      const double lowest = top - 2 * reach - 4 * kEps * std::fabs(top) - 1e-90;
      first = greater(top, floor), last = end = pair_.initial.squared ? floor : greater(floor, lowest);
    } else if constexpr (kByRadius) {
      first = 0, last = longest * (1 - kEps), end = longest;
    } else {
      first = kHamiltonian == kLargest
                  ? (kInitial == kTwo ? strongest : most_gain_)
                  : 1e40 * most_gain_ * most_gain_ / (kInitial == kTwo || top == 0 ? 1 : top);
      last = first * (kHamiltonian == kLargest ? 1e-40 : 1e-80), end = 0;
    }
    resolution_ = kGeometric ? 0 : kEps * greater(std::fabs(first), std::fabs(last));
  }

  HJ_INLINE Entry entry(Size i, const State& state) const {
    const Vec e = load(excess_ + i), g = load(gain_ + i), inverse = load(inverse_ + i),
              at = splat(state.position);
    const Vec none{}, one = splat(1), stuck = load(stuck_ + i);
    if constexpr (kByLevel) {
      const Vec control = max(e - at, none) * inverse, started = e >= at ? inverse : none;
      const Vec pull =
          control + started * (resolution_ * 1e-15);  // Its direction is defined at the start too.
      if (state.resting) return {control, stuck};
      if (kHamiltonian == kOne) return {control, pull >= peak_ ? pull : none};
      return {control, kHamiltonian == kTwo ? pull * inverse : started};
    } else if constexpr (kByRadius) {
      const Vec left = max(e * inverse - at, none);
      return {min(e * inverse, at), stuck + (kInitial == kTwo ? g * left : left > 0 ? one : none)};
    } else if constexpr (kInitial == kTwo && kHamiltonian == kTwo) {
      const Vec ratio = at * inverse * inverse, moved = e / (1 + ratio);
      return {moved * inverse, stuck + moved * ratio};
    } else if constexpr (kInitial == kTwo) {
      const Vec left = min(e, at * inverse);
      return {(e - left) * inverse, stuck + left};
    } else if constexpr (kHamiltonian == kTwo) {
      return {min(g / at, e * inverse), stuck + min(one, at * e * inverse * inverse)};
    } else {
      return {g > at ? e * inverse : none, stuck + (e > 0 ? min(one, at * inverse) : none)};
    }
  }

  // The dual norm of a state's weights, which `entry` leaves unnormalised.
  double total_weight(const State& state) {
    if constexpr (kByLevel && kHamiltonian == kOne) {
      NormSum<kLargest> peak;
      peak_ = 0;
      for (Size i = 0; i < count_; i += kLanes) peak.include(entry(i, state).weight);
      peak_ = peak.result();
    }
    if constexpr (kInitial == kOne) return 1;
    NormSum<dual(kInitial)> total;
    for (Size i = 0; i < count_; i += kLanes) total.include(entry(i, state).weight);
    return total.result() > 0 ? total.result() : 1;
  }

  State at(double position, bool resting) {
    State state{position, 0, 0, resting};
    NormSum<dual(kHamiltonian)> size;
    double wanted = time_;
    if (pair_.hamiltonian.squared) {
      const double total = total_weight(state);
      NormSum<kHamiltonian> price;
      NormSum<kInitial> level;
      for (Size i = 0; i < count_; i += kLanes) {
        const Entry both = entry(i, state);
        size.include(both.control), price.include(both.weight * load(gain_ + i));
        level.include(load(excess_ + i) - both.control * load(gain_ + i));
      }
      wanted *= price.result() / total;
      if (pair_.initial.squared) wanted *= kByLevel ? position : kInitial == kTwo ? total : level.result();
    } else {
      for (Size i = 0; i < count_; i += kLanes) size.include(entry(i, state).control);
    }
    state.size = size.result(), state.surplus = state.size - wanted;
    return state;
  }

  // Closes in on the change of sign by the Illinois method, and bisects where that is slow.
  void narrow(State& early, State& late) {
    double early_weight = 1, late_weight = 1, width_before = kInfinity;
    for (int step = 0, moved = 0; step < 400; ++step) {
      const double low = lesser(early.position, late.position), high = greater(early.position, late.position);
      const double margin = kEps * greater(greater(std::fabs(low), std::fabs(high)), resolution_);
      if (!(high - low > 3 * margin)) return;
      const double a = early.surplus * early_weight, b = late.surplus * late_weight;
      double next = early.position + (late.position - early.position) * (a / (a - b));
      if (step % 3 == 2) {
        if (high - low > width_before / 4) next = (low + high) / 2;
        width_before = high - low;
      }
      if (kGeometric && high > 4 * low) next = std::sqrt(low) * std::sqrt(high), moved = 0;
      const State state = at(lesser(greater(next, low + margin), high - margin), false);
      if (std::fabs(state.surplus) <= 2 * kEps * state.size) {
        early = late = state;
        return;
      }
      const int side = state.surplus < 0 ? -1 : 1;
      (side < 0 ? early : late) = state, (side < 0 ? early_weight : late_weight) = 1;
      if (side == moved) (side < 0 ? late_weight : early_weight) /= 2;
      moved = side;
    }
  }

  // Adds a share of a state to the answer, with its control shortened by a factor.
  void include(const State& state, double share, double factor, const Reduced& point) {
    const double weight_share = share / total_weight(state);
    for (Size i = 0; i < count_; i += kLanes) {
      const Entry both = entry(i, state);
      store(point.weights + i,
            load_first(point.weights + i, least(kLanes, count_ - i)) + weight_share * both.weight);
      store(point.control + i,
            load_first(point.control + i, least(kLanes, count_ - i)) + share * factor * both.control);
    }
  }

  const Pair& pair_;
  const Size count_, padded_;
  Buffer<> memory_;
  double *gain_, *inverse_, *excess_, *stuck_;
  double most_gain_, time_, resolution_, peak_ = 0;
};

}  // namespace
}  // namespace hj
