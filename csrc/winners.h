// The backward pass of max-plus: gather from the winners for the points, and sum by winner for the neurons.
//
// Sums over points are in float64, since one neuron may win millions of them, and in a fixed order.
#pragma once

#include "layer.h"

namespace hj {
namespace {

constexpr Size kColumnBlock = 1024;

// to += factor * from
template <class Sum>
HJ_INLINE void add_scaled(Sum* __restrict to, Sum factor, const Real* from, Size count) {
  constexpr int kStep = HJ_BYTES / sizeof(Sum);
  typedef Sum Sums __attribute__((vector_size(HJ_BYTES)));
  Size k = 0;
  _Pragma("GCC unroll 2") for (; k + kStep <= count; k += kStep) {
    Sums terms;
    HJ_UNROLL for (int l = 0; l < kStep; ++l) terms[l] = from[k + l];
    store(to + k, load<Sums>(to + k) + factor * terms);
  }
  for (; k < count; ++k) to[k] += factor * from[k];
}

// Calls visit(width), with a compile-time constant where the width is so small that loops over it would
// dominate.
template <class Visit>
HJ_INLINE void with_width(Size width, Visit visit) {
  if (width == 1) return visit(std::integral_constant<Size, 1>());
  if (width == 2) return visit(std::integral_constant<Size, 2>());
  if (width == 3) return visit(std::integral_constant<Size, 3>());
  visit(width);
}

// Calls job(rows, columns) on blocks that cover a matrix; the columns are shared out only if rows are too
// few.
template <class Job>
void split_matrix(Team team, Size rows, Size columns, const Job& job) {
  if (rows >= 4 * team.size || columns <= kColumnBlock) {
    team.split(rows, 1, [&](Range part) { job(part, Range{0, columns}); });
  } else {
    team.split(columns, kColumnBlock, [&](Range part) { job(Range{0, rows}, part); });
  }
}

// out[b] = sign * sum over heads of grad * parameters[winner]
inline void gather_winners(const Layer& layer, Team team, Real* out, const Real* parameters, Size width,
                           Real sign) {
  if (!out) return;
  const Size heads = layer.heads, neurons = layer.neurons;
  split_matrix(
      team, layer.points, width, [=, grad = layer.grad, index = layer.index](Range points, Range columns) {
        with_width(columns.count, [=](auto count) {
          for (Size b = points.first; b < points.first + points.count; ++b) {
            const auto write = [&](Size k, auto zero, auto many) __attribute__((always_inline)) {
              constexpr int kMany = many, kStep = sizeof zero / sizeof(Real);
              decltype(zero) sums[kMany] = {};
              for (Size h = 0, at = b * heads; h < heads; ++h, ++at) {
                const Real* from = parameters + (h * neurons + index[at]) * width + columns.first + k;
                HJ_UNROLL for (int j = 0; j < kMany; ++j) sums[j] +=
                    grad[at] * load<decltype(zero)>(from + j * kStep);
              }
              HJ_UNROLL for (int j = 0; j < kMany; ++j)
                  store(out + b * width + columns.first + k + j * kStep, sign * sums[j]);
            };
            Size k = 0;
            for (; k + 4 * kLanes <= count; k += 4 * kLanes)
              write(k, Vec{}, std::integral_constant<int, 4>());
            for (; k + kLanes <= count; k += kLanes) write(k, Vec{}, std::integral_constant<int, 1>());
            for (; k < count; ++k) write(k, Real{}, std::integral_constant<int, 1>());
          }
        });
      });
}

// For many points to each neuron: each thread keeps a table of sums for all neurons.
inline void sum_in_tables(const Layer& layer, Team team) {
  const Size dim = layer.grad_p ? layer.dim : 0, times = layer.grad_theta ? layer.times : 0;
  const Size row = round_up(dim + times + 1, dim < 8 ? 1 : 8), size = round_up(layer.all_neurons() * row, 16);
  const Size parts = least(team.size, most(1, layer.points / (2 * layer.neurons)));
  Buffer<double> tables(parts * size);
  team.run(parts, [&](Size part) {
    const Layer some = layer.some_points(share(layer.points, part, parts));
    double* table = tables + part * size;
    zero(table, size);
    with_width(dim, [&](auto width) {
      // A block of points stays in the cache while it goes through the heads.
      const Size block = some.heads == 1 ? some.points : 32, stride = some.stride, entries = row;
      for (Size first = 0; first < some.points; first += block) {
        for (Size h = 0; h < some.heads; ++h) {
          double* head = table + h * some.neurons * entries;
          for (Size b = first, end = least(some.points, first + block); b < end; ++b) {
            double *sums = head + some.index[b * stride + h] * entries, grad = some.grad[b * stride + h];
            add_scaled(sums, grad, some.x + b * width, width);
            for (Size k = 0; k < times; ++k) sums[width + k] += grad * some.t[b * times + k];
            sums[width + times] += grad;
          }
        }
      }
    });
  });
  team.sized_for(parts * size).split(layer.all_neurons(), 1, [&](Range neurons) {
    for (Size i = neurons.first; i < neurons.first + neurons.count; ++i) {
      double* sums = tables + i * row;
      for (Size part = 1; part < parts; ++part)
        for (Size k = 0; k < row; ++k) sums[k] += sums[part * size + k];
      for (Size k = 0; k < dim; ++k) layer.grad_p[i * dim + k] = sums[k];
      for (Size k = 0; k < times; ++k) layer.grad_theta[i * times + k] = -sums[dim + k];
      if (layer.grad_gamma) layer.grad_gamma[i] = -sums[dim + times];
    }
  });
}

// For one head of many neurons or long rows: link the points of each winner into a list, then sum along each
// list.
inline void sum_along_lists(const Layer& layer, Team team) {
  Buffer<Size> latest(layer.neurons), previous(layer.points), winners(layer.points);
  Size count = 0;
  for (Size b = 0; b < layer.points; ++b) latest[layer.index[b * layer.stride]] = -1;
  for (Size b = 0; b < layer.points; ++b) {
    const Size i = layer.index[b * layer.stride];
    winners[count] = i;
    count += latest[i] < 0;
    previous[b] = latest[i];
    latest[i] = b;
  }
  const auto sum = [&](Real* out, const Real* rows, Size stride, Size width, double sign) {
    if (!out) return;
    split_matrix(
        team.sized_for(layer.points * (10 + width / 2)), count, width, [&](Range some, Range columns) {
          double sums[kColumnBlock];
          for (Size j = some.first; j < some.first + some.count; ++j) {
            for (Size k = columns.first, end = k + columns.count; k < end; k += kColumnBlock) {
              const Size i = winners[j], length = least(kColumnBlock, end - k);
              Real* to = out + i * width + k;
              if (const Size b = latest[i]; previous[b] < 0) {
                add_scaled<Real>(to, sign * layer.grad[b * layer.stride], rows + b * stride + k, length);
                continue;
              }
              zero(sums, length);
              for (Size b = latest[i]; b >= 0; b = previous[b])
                add_scaled(sums, sign * layer.grad[b * layer.stride], rows + b * stride + k, length);
              Size c = 0;
              for (; c + 4 <= length; c += 4) HJ_UNROLL for (int l = 0; l < 4; ++l) to[c + l] = sums[c + l];
              for (; c < length; ++c) to[c] = sums[c];
            }
          }
        });
  };
  const Real one = 1;
  sum(layer.grad_p, layer.x, layer.dim, layer.dim, 1);
  sum(layer.grad_theta, layer.t, layer.times, layer.times, -1);
  sum(layer.grad_gamma, &one, 0, 1, -1);
}

// The gradients of t, theta and gamma start at zero.
inline void winners_backward(const Layer& layer, Team all_threads) {
  const Team team = all_threads.sized_for(double(layer.points) * layer.heads * (5 + layer.width() / 2));
  gather_winners(layer, team, layer.grad_x, layer.p, layer.dim, 1);
  gather_winners(layer, team, layer.grad_t, layer.theta, layer.times, -1);
  if (!layer.grad_p && !layer.grad_theta && !layer.grad_gamma) return;
  if (layer.points >= 4 * layer.neurons && layer.all_neurons() * (layer.width() + 1) <= 1 << 19) {
    return sum_in_tables(layer, team);
  }
  fill(all_threads, layer.grad_p, layer.all_neurons() * layer.dim, 0);
  if (layer.heads >= team.size) {
    team.run(layer.heads, [&](Size h) { sum_along_lists(layer.some_heads({h, 1}), team.alone()); });
  } else {
    for (Size h = 0; h < layer.heads; ++h) sum_along_lists(layer.some_heads({h, 1}), team);
  }
}

}  // namespace
}  // namespace hj
