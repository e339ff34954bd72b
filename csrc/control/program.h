// What the Python module hands to a build of the solver. hjtorch/_minimax/program.py states the problem, and
// hjtorch/_minimax/cpp.py lays out the data.
#pragma once

#include "../call.h"

namespace hj {

enum Kind : Size { kBox, kBall, kPolytope, kSimplex };

// All arrays are row-major, and rows that are read as vectors are padded with zeros.
//
// The controls are in blocks of one step for each lane, counted from the last step. So the controls of the
// steps that are left come first, whatever the time. A `single` step has its controls along the lanes.
//
// For the build with a point in each lane, blocks have one step, and the numbers behind each void pointer are
// repeated to fill a vector.
struct Program {
  Size dim;       // Of the state.
  Size rows;      // Of the target.
  Size weighted;  // How many of the rows belong to the simplex.
  Size rank, steps, single;
  Size size, faces, vertex_count;  // Of the set of one step's controls.
  Size inputs;                     // The size of the user's control.
  Kind control_kind, target_kind;
  Size squared;
  Size per_point;      // Whether each point has its own basis and gains.
  Size limits_stride;  // From one time to the next, or 0.

  const void* transition;  // [steps + 1][dim][dim], transposed.
  const void* matrix;      // [dim][rows], transposed.
  const void* offset;      // [steps + 1][rows]
  const void* scalars;     // [steps + 1][Scalar]
  const void* basis;       // [rank][rows], transposed.
  const void* gains;       // [rank][blocks][size][lanes]
  const void* limits;      // [blocks][faces][lanes]
  const double* normals;     // [faces][size]
  const double* vertices;    // [vertex_count][size]
  const double* center;      // [inputs]
  const double* axes;        // [inputs][size]
};

// The last of these is followed by one number for each coordinate of the state.
enum Scalar { kConstant, kSize, kShare, kReach, kMagnitudes };

struct Alternative {
  const Program* program;
  Size left;  // The steps that are left.
};

// The first columns of a point's results. Either all those after the controls are wanted, or none of them.
enum Result { kUpper, kLower, kAllowed, kIndex, kCostate };

struct Search {
  const Alternative* alternatives;
  Size count;
  bool earliest;  // Find the first alternative that is at most 0, not the least.
  double tolerance;

  Size points, item_size;  // x and the results are float32 or float64.
  const void* x;
  const double* extra;  // Null, or for each point a cutoff and then an offset for each row, padded.
  Size extra_stride;
  void* results;
  Size first, width;  // Which of a point's results to store.

  Call threads;
};

// Returns how many points have a gap above the tolerance. Throws std::bad_alloc.
using Solver = Size(const Search&);

}  // namespace hj
