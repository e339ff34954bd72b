// What the Python module hands to a build of the kernels. hjtorch/_ops/inputs.py explains the sizes.
#pragma once

#include <cstdint>

// Older compilers come with assemblers that lack the 256-bit VNNI instructions.
#if __GNUC__ >= 12 || __clang_major__ >= 13
#define HJ_AVX_VNNI 1
#else
#define HJ_AVX_VNNI 0
#endif

namespace hj {

using Size = std::int64_t;

// torch_parallel_for, from torch's stable C interface.
using ParallelFor = std::int32_t (*)(Size begin, Size end, Size grain, void (*)(Size, Size, void*), void*);

// Contiguous within a batch. Batches that share the data have a stride of 0.
struct Input {
  const void* data;
  Size batch_stride;
};

// The methods that a call may use, and those that it reports having used.
enum Method : unsigned {
  kTiles = 1,
  kRows = 2,
  kWide = 4,
  kPrune = 8,
  kScreen = 16,
  kColumns = 32,
  kPairs = 64
};

// Lets Ctrl-C end a long call. Any thread may ask, and should do so every few milliseconds.
struct Signals {
  virtual bool interrupted() = 0;
};

struct Interrupted {};

// What a call computes. The last two are for log-sum-exp alone.
enum Pass {
  kValue,
  kGradient,
  kCurvature,  // How the value and the gradients change along a direction. The value's change goes to
               // `value`.
  kLaplacian,  // It goes to `value`.
};

struct Call {
  Pass pass;
  Size batches, points, heads, neurons, dim, times;
  Input x, t, p, theta, gamma;
  double time;  // The time of every point, if there is a theta and no t.

  bool smooth;            // Log-sum-exp, not max-plus.
  double eps;             // Used if eps_array is null.
  const void* eps_array;  // One eps for each batch.

  void *value, *state;
  Size* index;

  const void* grad;  // The value's gradient.
  void *grad_x, *grad_t, *grad_p, *grad_theta, *grad_gamma, *grad_eps;

  // The direction of kCurvature. A null part is zero.
  Input along_x, along_t, along_p, along_theta, along_gamma;
  const void* along_eps;

  ParallelFor parallel_for;
  int threads;
  bool vnni;
  unsigned allowed;
  Signals* signals;  // Null if the call cannot be interrupted.
};

// Returns the methods used. Throws std::bad_alloc or Interrupted.
using Kernels = unsigned(const Call&);

}  // namespace hj
