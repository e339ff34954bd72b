// What the Python module hands to a build of the solver. hjtorch/pde/_norms/pair.py states the problem.
#pragma once

#include "../call.h"

namespace hj {

// The 1-norm, the 2-norm, or the largest distance beyond a lower or an upper bound.
enum Order : Size { kOne, kTwo, kLargest };

// Row-major, or only its diagonal. One with no rows is absent.
struct Matrix {
  const double* data;
  Size rows, columns, diagonal;
};

struct Norm {
  Order order;
  Size squared;
  Matrix matrix;
};

// J(y) = phi(|A (y - center)|, measured from the bounds) - radius, and H(p) = psi(|M p|) + <drift, p> + rate.
// The gains A M^T equal left^T core right. With a `left`, the core has one more row, of zeros.
struct Pair {
  Norm initial, hamiltonian;
  Matrix left, core, right;
  const double *center, *lower, *upper, *drift;
  double floor, radius, rate;  // The floor is the least value of the norm in J.
};

// A point's results are its value, its gap, the momentum [n], the time derivative, the foot [n], the weights
// [m] and the control [k]. A call stores `width` of these numbers, from `first` on.
struct Points {
  Size count, item_size;  // x and the results are float32 or float64.
  const void* x;
  const double* times;  // Null if every point has `time`.
  double time, tolerance;
  void* results;
  Size first, width;
  Call threads;
};

// Returns how many points have a negative time, or too wide a gap. Throws std::bad_alloc.
using PairSolver = Size(const Pair&, const Points&);

}  // namespace hj
