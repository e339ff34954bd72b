// Full gains with no 2-norm: the dual simplex method on a dense tableau, with long steps and steepest edges.
#pragma once

#include <algorithm>
#include <vector>

#include "algebra.h"

namespace hj {
namespace {

// Each row of the tableau gives a basic variable as an affine function of the others. A variable is a
// control, the slack of a face, or a residual in a 1-norm. Its cost is `price` times its distance from [low,
// high], and its multiplier is a subgradient of that cost. The time is the radius of the controls.
class Simplex {
  struct Variable {
    Size name;  // A control's column, or `controls_` + a row.
    double low, high, price, value, multiplier;
  };

  // Where the multiplier of a column reaches the end of its range.
  struct Breakpoint {
    double step;
    Size column;
    bool operator<(const Breakpoint& other) const { return step > other.step; }
  };

 public:
  explicit Simplex(const Pair& pair)
      : gains_(pair.core),
        summed_(pair.initial.order == kOne),
        cube_(pair.hamiltonian.order == kOne),
        faces_(faces_of(pair)),
        controls_(gains_.columns * (cube_ ? 1 : 2)),
        rows_(faces_.size() + !cube_),
        columns_(controls_ + !summed_),
        width_(round_up(columns_, kLanes)),
        tableau_((rows_ + 1) * width_),
        constants_(rows_),
        edges_(rows_),
        units_(rows_),
        noise_(rows_),
        work_(width_),
        reach_(gains_.rows),
        largest_(gains_.rows),
        basic_(rows_),
        other_(columns_) {
    for (Size i = 0; i < gains_.rows; ++i) {
      reach_[i] = norm(pair.hamiltonian.order, row(gains_, i), gains_.columns);
      largest_[i] = norm<kLargest>(row(gains_, i), gains_.columns);
      least_unit_ = greater(least_unit_, 1e-6 * largest_[i]);
    }
  }

  void solve(const Reduced& point) {
    build(point);
    Size pivots = 0;
    for (int refresh = 0; refresh < 8; ++refresh) {
      evaluate();
      const Size before = pivots;
      for (Size i; pivots < 100 + 30 * (rows_ + least(columns_, rows_)) && (i = leaving()) >= 0; ++pivots)
        step(i);
      if (pivots == before) break;
    }
    read(point);
  }

 private:
  // Face i < m is the upper bound of row i, and face m + i its lower bound.
  static std::vector<Size> faces_of(const Pair& pair) {
    std::vector<Size> faces;
    for (Size i = 0; i < pair.core.rows; ++i) {
      if (pair.upper[i] < kInfinity) faces.push_back(i);
      if (pair.initial.order == kLargest && pair.lower[i] > -kInfinity) faces.push_back(pair.core.rows + i);
    }
    return faces;
  }

  double* line(Size i) { return tableau_ + i * width_; }
  Size row_of(Size f) const { return faces_[f] < gains_.rows ? faces_[f] : faces_[f] - gains_.rows; }
  double side_of(Size f) const { return faces_[f] < gains_.rows ? 1 : -1; }

  // Adds a multiple of a face's gains to a line. In a 1-ball, a control is the difference of two columns.
  void add_face(double* to, Size f, double factor) {
    add(to, factor * side_of(f), row(gains_, row_of(f)), gains_.columns);
    if (!cube_) add(to + gains_.columns, -factor * side_of(f), row(gains_, row_of(f)), gains_.columns);
  }

  // The last line is the linear part of the cost. For the largest face, that is the height of the one that
  // the controls can lower least, plus its slack. Every variable is scaled to the units of a control.
  void build(const Reduced& point) {
    const Size faces = faces_.size();
    const double radius = point.time;
    const auto height = [&](Size f) { return (side_of(f) > 0 ? point.above : point.below)[row_of(f)]; };
    Size top = 0;
    for (Size f = 1; f < faces; ++f)
      if (height(f) - radius * reach_[row_of(f)] > height(top) - radius * reach_[row_of(top)]) top = f;
    const double top_unit = greater(largest_[row_of(top)], least_unit_);
    zero<double>(tableau_, (rows_ + 1) * width_);
    cost_unit_ = summed_ ? 0 : top_unit;
    for (Size f = 0; f < faces; ++f) {
      const double unit = units_[f] = greater(largest_[row_of(f)], summed_ ? 1e-100 : top_unit);
      if (summed_) {
        add_face(line(f), f, -1 / unit), constants_[f] = height(f) / unit, cost_unit_ += unit / faces;
        basic_[f] = {controls_ + f, 0, 0, unit, 0, height(f) >= 0 ? unit : -unit};
      } else {
        if (f != top) add_face(line(f), f, 1 / unit), add_face(line(f), top, -1 / unit);
        line(f)[controls_] = top_unit / unit, constants_[f] = (height(top) - height(f)) / unit;
        basic_[f] = {controls_ + f, 0, kInfinity, kInfinity, 0, 0};
      }
    }
    if (!cube_) {
      for (Size j = 0; j < controls_; ++j) line(faces)[j] = -1;
      constants_[faces] = radius, basic_[faces] = {controls_ + faces, 0, kInfinity, kInfinity, 0, 0};
    }
    for (Size j = 0; j < controls_; ++j) other_[j] = {j, cube_ ? -radius : 0, radius, kInfinity, 0, 0};
    if (!summed_) {
      add_face(line(rows_), top, -1), line(rows_)[controls_] = top_unit;
      other_[controls_] = {controls_ + top, 0, kInfinity, kInfinity, 0, 0};
      basic_[top].low = -kInfinity;  // It only repeats that column.
    }
    price_columns();
    for (Variable& v : other_) v.value = v.multiplier > 0 ? v.high : v.low;
    for (Size i = 0; i < rows_; ++i) edges_[i] = 1 + dot(line(i), line(i), width_);
    random_ = 1;
  }

  // The multipliers of the columns, from the true costs.
  void price_columns() {
    copy(line(rows_), work_, width_);
    for (Size i = 0; i < rows_; ++i)
      if (basic_[i].multiplier != 0) add(work_, basic_[i].multiplier, line(i), width_);
    for (Size j = 0; j < columns_; ++j) other_[j].multiplier = -work_[j];
  }

  // The basic values afresh, and their rounding.
  void evaluate() {
    for (Size j = 0; j < width_; ++j) work_[j] = j < columns_ ? other_[j].value : 0;
    for (Size i = 0; i < rows_; ++i) {
      Vec sum{}, sizes{};
      for (Size j = 0; j < width_; j += kLanes) {
        const Vec term = load(line(i) + j) * load(work_ + j);
        sum += term, sizes += abs(term);
      }
      basic_[i].value = constants_[i] + sum_of(sum);
      noise_[i] = 16 * kEps * (std::fabs(constants_[i]) + sum_of(sizes));
    }
  }

  // How far a basic value lies above, or below, the range in which its cost has its multiplier for a slope.
  static double violation(const Variable& v) {
    if (v.value > v.high && v.multiplier <= 0) return v.value - v.high;
    return v.value < v.low && v.multiplier >= 0 ? v.value - v.low : 0;
  }

  Size leaving() const {
    Size best = -1;
    double most = 0;
    for (Size i = 0; i < rows_; ++i)
      if (const double wrong = violation(basic_[i]);
          std::fabs(wrong) > noise_[i] && wrong * wrong > most * edges_[i])
        most = wrong * wrong / edges_[i], best = i;
    return best;
  }

  // Lists the breakpoints as the multiplier of row i moves in `direction`. Multipliers that lie at the end of
  // their range are first moved inside by a small random amount, so that every step gains.
  void list_breakpoints(Size i, double direction) {
    breakpoints_.clear();
    const double smallest = 1e-11 * std::sqrt(edges_[i]);
    for (Size j = 0; j < columns_; ++j) {
      const double rate = -direction * line(i)[j];
      if (std::fabs(rate) <= smallest) continue;
      Variable& v = other_[j];
      const double way = sign(rate), end = v.value == (way > 0 ? v.high : v.low) ? v.price : 0;
      if (end == kInfinity) continue;
      double room = end - way * v.multiplier;
      if (room < 1e-13 * cost_unit_) {
        random_ = random_ * 1664525 + 1013904223;
        room = 1e-13 * cost_unit_ * (1 + random_ * 0x1p-30), v.multiplier = way * (end - room);
      }
      breakpoints_.push_back({room / std::fabs(rate), j});
    }
    std::make_heap(breakpoints_.begin(), breakpoints_.end());
  }

  void shift(Size j, double change) {
    other_[j].value += change;
    for (Size i = 0; i < rows_; ++i) basic_[i].value += change * line(i)[j];
  }

  // Brings the basic variable of row i to its bound. Columns that can cross to their other bound do so on the
  // way.
  void step(Size i) {
    Variable& leaves = basic_[i];
    const double direction = sign(violation(leaves)), bound = direction > 0 ? leaves.high : leaves.low;
    double length = 2 * leaves.price;
    Size entering = -1;
    for (list_breakpoints(i, direction); !breakpoints_.empty(); breakpoints_.pop_back()) {
      std::pop_heap(breakpoints_.begin(), breakpoints_.end());
      const auto [step, j] = breakpoints_.back();
      if (step >= length) break;
      Variable& v = other_[j];
      const double width = v.low < v.high ? v.high - v.low : kInfinity;
      if (breakpoints_.size() == 1 && length == kInfinity ||
          width * std::fabs(line(i)[j]) + noise_[i] >= direction * (leaves.value - bound)) {
        length = step, entering = j;
        break;
      }
      const double opposite = v.value == v.low ? v.high : v.low;
      shift(j, opposite - v.value), v.value = opposite;
    }
    if (length == kInfinity) {  // The problem is feasible, so what no column can repair is rounding.
      noise_[i] = kInfinity;
      return;
    }
    for (Size j = 0; j < columns_; ++j) other_[j].multiplier -= direction * length * line(i)[j];
    leaves.multiplier += direction * length;
    if (entering < 0) return;
    Variable& enters = other_[entering];
    enters.multiplier = enters.low < enters.high ? 0 : -direction * sign(line(i)[entering]) * enters.price;
    shift(entering, (bound - leaves.value) / line(i)[entering]), leaves.value = bound;
    pivot(i, entering);
    std::swap(leaves, enters);
  }

  void pivot(Size i, Size j) {
    double* const from = line(i);
    const double inverse = 1 / from[j];
    from[j] = -1, scale(from, -inverse, width_), constants_[i] *= -inverse;
    edges_[i] = 1 + dot(from, from, width_), noise_[i] *= std::fabs(inverse);
    const Vec place = gather([j](int lane) { return lane == j % kLanes ? 0.0 : 1.0; });
    for (Size k = 0; k <= rows_; ++k) {
      double* const to = line(k);
      if (k == i || to[j] == 0) continue;
      const Vec factor = splat(to[j]);
      store(to + j - j % kLanes, load(to + j - j % kLanes) * place);
      Vec squares[2] = {};
      const auto update = [&](Size at, Vec& sum) {
        const Vec entry = mul_add(factor, load(from + at), load(to + at));
        store(to + at, entry), sum = mul_add(entry, entry, sum);
      };
      Size at = 0;
      for (; at + kLanes < width_; at += 2 * kLanes) update(at, squares[0]), update(at + kLanes, squares[1]);
      if (at < width_) update(at, squares[0]);
      if (k < rows_)
        edges_[k] = 1 + sum_of(squares[0] + squares[1]), constants_[k] += factor[0] * constants_[i];
    }
  }

  void read(const Reduced& point) {
    price_columns();
    zero(point.weights, gains_.rows), zero(point.control, gains_.columns);
    for (const std::vector<Variable>* variables : {&basic_, &other_})
      for (const Variable& v : *variables) {
        if (const Size f = v.name - controls_; f < 0) {
          const double value = lesser(greater(v.value, v.low), v.high);
          point.control[v.name % gains_.columns] += v.name < gains_.columns ? value : -value;
        } else if (f < Size(faces_.size())) {
          const double weight = v.multiplier / units_[f];
          point.weights[row_of(f)] +=
              summed_ ? lesser(greater(weight, -1), 1) : side_of(f) * greater(-weight, 0);
        }
      }
  }

  const Matrix gains_;
  const bool summed_, cube_;
  const std::vector<Size> faces_;
  const Size controls_, rows_, columns_, width_;
  Buffer<> tableau_, constants_, edges_, units_, noise_, work_, reach_, largest_;
  std::vector<Variable> basic_, other_;
  std::vector<Breakpoint> breakpoints_;
  double cost_unit_, least_unit_ = 1e-100;  // A face that no control moves has no unit of its own.
  std::uint32_t random_;
};

}  // namespace
}  // namespace hj
