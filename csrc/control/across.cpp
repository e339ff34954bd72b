// One build of the solver for a single program at many points, with a point in each lane. setup.py compiles
// this file for each instruction set, with the entry point's name in HJ_ENTRY.
#define HJ_ACROSS
#include "results.h"

namespace hj {

Size HJ_ENTRY(const Search& search) {
  const Size dim = search.alternatives->program->dim;
  std::atomic<Size> open{0};
  share_points(search, kLanes, [&](Range part) {
    Buffer<Vec> x(dim), results(results_size(search));
    for (Size first = part.first, end = first + part.count; first < end; first += kLanes) {
      for (Size i = 0; i < dim; ++i)
        x[i] = gather([&](int lane) { return read(search, least(first + lane, end - 1) * dim + i); });
      Problem problem(*search.alternatives, x, 0, nullptr);
      Certificate best(problem, search.tolerance);
      solve(best, kInfinity, -kInfinity);
      const Bounds bounds(best);
      results[kUpper] = bounds.upper, results[kLower] = bounds.lower, results[kAllowed] = bounds.allowed;
      results[kIndex] = Vec{};
      record(best, search, results);
      for (Size lane = 0; lane < least(kLanes, end - first); ++lane) {
        for (Size i = 0; i < search.width; ++i)
          write(search, (first + lane) * search.width + i, results[search.first + i][lane]);
        if (!(bounds.upper[lane] - bounds.lower[lane] <= bounds.allowed[lane])) ++open;
      }
    }
  });
  return open;
}

}  // namespace hj
