// One build of the kernels. setup.py compiles this file for each instruction set and each HJ_BITS (32 or 64),
// with the entry point's name in HJ_ENTRY. All else has internal linkage, so the builds cannot mix.
#include "laplacian.h"

namespace hj {
namespace {

template <class T = Real>
T* at_offset(const void* data, Size offset) {
  return data ? static_cast<T*>(const_cast<void*>(data)) + offset : nullptr;
}

Layer batch_of(const Call& call, Size c, std::atomic<unsigned>& used) {
  const auto input = [c](Input in) { return at_offset(in.data, c * in.batch_stride); };
  const Size points = c * call.points, results = points * call.heads, neurons = c * call.heads * call.neurons;
  Layer layer{call.points,   call.heads,    call.neurons,  call.dim,          call.times,
              input(call.x), input(call.t), input(call.p), input(call.theta), input(call.gamma)};
  layer.smooth = call.smooth;
  if (call.smooth) {
    const double eps = call.eps_array ? *at_offset(call.eps_array, c) : call.eps;
    layer.eps = eps > 0 ? eps : Limits::quiet_NaN();
    layer.rate = std::fmin(1 / (eps * kLn2), Limits::max());
    // Together, the terms below the cut add less than four rounding errors to a sum that is at least 1.
    layer.cut = eps * std::log(call.neurons / (4.0 * Limits::epsilon()));
  }
  layer.stride = call.heads;
  layer.value = at_offset(call.value, results);
  layer.state = at_offset(call.state, 2 * results);
  layer.index = at_offset<Size>(call.index, results);
  layer.grad = at_offset(call.grad, results);
  layer.pass = call.pass;
  layer.stage = call.pass != kCurvature ? kProducts : call.grad ? kBothStages : kMeans;
  layer.range = kExponentBias / 2;
  layer.along = {input(call.along_x),     input(call.along_t),
                 input(call.along_p),     input(call.along_theta),
                 input(call.along_gamma), call.along_eps ? *at_offset(call.along_eps, c) : 0};
  layer.grad_x = at_offset(call.grad_x, points * call.dim);
  layer.grad_t = at_offset(call.grad_t, points * call.times);
  layer.grad_p = at_offset(call.grad_p, neurons * call.dim);
  layer.grad_theta = at_offset(call.grad_theta, neurons * call.times);
  layer.grad_gamma = at_offset(call.grad_gamma, neurons);
  layer.call = &call;
  layer.used = &used;
  return layer;
}

void forward_batch(Layer layer, Team team) {
  if (layer.eps != layer.eps) {
    fill(team, layer.value, layer.points * layer.heads, layer.eps);
    fill(team, layer.state, 2 * layer.points * layer.heads, layer.eps);
    return;
  }
  const bool one_time = layer.theta && !layer.t;
  const Size count = one_time ? layer.all_neurons() : 0;
  Buffer<> folded(count);
  for (Size i = 0; i < count; i += kLanes) {
    const Size lanes = least(kLanes, count - i);
    store(folded + i, mul_add(splat(layer.call->time), load_first(layer.theta + i, lanes),
                              load_first(layer.gamma + i, lanes)));
  }
  if (one_time) layer.gamma = folded, layer.theta = nullptr;
  layer.pass == kLaplacian ? laplacian(layer, team) : run_pass(layer, team);
}

// The sum of grad * ln(sum of terms), over the points that have any term.
double mean_log_sum(const Layer& layer) {
  const Size count = layer.points * layer.heads;
  double total = 0;
  for (Size at = 0; at < count; at += kLanes) {
    const Size lanes = least(kLanes, count - at);
    Real sums[kLanes] = {};
    for (Size l = 0; l < lanes; ++l) sums[l] = std::fabs(layer.state[2 * (at + l) + 1]);
    total += sum_of(load(sums) > 0 ? load_first(layer.grad + at, lanes) * log(load(sums)) : Vec{});
  }
  return total;
}

void backward_batch(Layer layer, Team team, Real* grad_eps) {
  const bool valid = layer.eps == layer.eps;
  const Real start = valid ? 0 : layer.eps;
  Buffer<> means(layer.pass == kCurvature && !layer.value ? layer.points * layer.heads : 0);
  if (layer.pass == kCurvature && !layer.value) layer.value = means;
  fill(team, layer.value, layer.points * layer.heads, start);
  fill(team, layer.grad_t, layer.points * layer.times, start);
  fill(team, layer.grad_theta, layer.all_neurons() * layer.times, start);
  fill(team, layer.grad_gamma, layer.all_neurons(), start);
  double eps_sum = start;
  layer.eps_sum = &eps_sum, layer.has_grad_eps = grad_eps;
  if (valid) {
    run_pass(layer, team);
  } else {
    fill(team, layer.grad_x, layer.points * layer.dim, start);
    fill(team, layer.grad_p, layer.all_neurons() * layer.dim, start);
  }
  // The derivative in eps is the entropy of the weights.
  if (grad_eps) *grad_eps = layer.pass == kCurvature ? -eps_sum : mean_log_sum(layer) - kLn2 * eps_sum;
}

}  // namespace

unsigned HJ_ENTRY(const Call& call) {
  std::atomic<unsigned> used{0};
  const Team team{&call, call.threads};
  const auto run = [&](Range batches, Team inner) {
    for (Size c = batches.first; c < batches.first + batches.count; ++c) {
      const Layer layer = batch_of(call, c, used);
      const bool has_state = call.pass == kGradient || call.pass == kCurvature;
      has_state ? backward_batch(layer, inner, at_offset(call.grad_eps, c)) : forward_batch(layer, inner);
    }
  };
  // Each thread takes whole batches if they divide evenly, or if one is too small to share among threads.
  const double cycles = 300 + brute_cycles(batch_of(call, 0, used));
  const bool even = call.batches >= 4 * team.size || call.batches % team.size == 0;
  if (call.batches > 1 && (even || team.sized_for(cycles).size < least(call.batches, team.size))) {
    team.sized_for(cycles * call.batches).split(call.batches, 1, [&](Range batches) {
      run(batches, team.alone());
    });
  } else {
    run({0, call.batches}, team);
  }
  return used;
}

}  // namespace hj
