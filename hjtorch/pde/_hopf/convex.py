"""The flow of convex Hamiltonians: Hopf's formula for each point, certified by a duality gap."""

import torch
from torch import Tensor

from hjtorch._inputs.chunks import map_chunks
from hjtorch._inputs.points import describe
from hjtorch.pde._hopf.boxes import values_by_boxes
from hjtorch.pde._hopf.cutting_planes import cut
from hjtorch.pde._hopf.flow import SearchFlow
from hjtorch.pde._hopf.problem import Maximiser, Problem, assemble
from hjtorch.pde._hopf.quasi_newton import ascend


class ConvexFlow(SearchFlow):
    def maximise(self, problem: Problem, x: Tensor, times: Tensor) -> Maximiser:
        return maximise(problem, x, times, self.tolerance)

    @torch.no_grad()
    def estimate(self, problem: Problem, x: Tensor, times: Tensor) -> Tensor:
        def each(x: Tensor, times: Tensor) -> Tensor:
            def chunk(x: Tensor, times: Tensor) -> Tensor:
                return self.maximise(problem, x.double(), times.expand(len(x), -1)).value

            return map_chunks(
                chunk, x, times, width=8 // x.itemsize * problem.points.shape[1], iterative=True
            )

        def corners(x: Tensor, tolerance: float) -> Maximiser:
            return maximise(problem, x, times.expand(len(x), -1), tolerance)

        shared = len(times) == 1 and problem.basis is None
        values = values_by_boxes(corners, x, problem.extent, self.tolerance) if shared else None
        if values is None:
            return each(x, times)
        rest = values.isnan().nonzero()[:, 0]
        if len(rest):
            values[rest] = each(x[rest], times)
        return values


def maximise(problem: Problem, x: Tensor, times: Tensor, tolerance: float) -> Maximiser:
    """Close every gap to the tolerance, or to the rounding of the terms if that is larger; else raise."""
    # A fan is as narrow as t is small, and the momentum inside it should be no less accurate for that.
    aim = tolerance * times.sum(1).clamp_max(1)
    # Inference mode saves a third of the cost of a small operation. `assemble` copies its tensors out.
    with torch.inference_mode():
        reduced = problem.coordinates(x)
        parts = list(ascend(problem, reduced, times, aim))
    first = best = assemble(parts, len(x))
    # Nearly parallel planes can break a basis down. Such a point goes again, with more care.
    for fast, allowed in (True, aim), (False, torch.full_like(aim, tolerance)):
        rows = (~(best.gap <= torch.maximum(allowed, best.noise))).nonzero()[:, 0]
        if len(rows) == 0:
            break
        with torch.inference_mode():
            answers = cut(problem, reduced[rows], times[rows], allowed[rows], first[rows], fast=fast)
            parts += [(rows[at], answer) for at, answer in answers]
        best = assemble(parts, len(x))

    excess = (best.gap.abs() / (32 * best.noise).clamp_min(tolerance)).nan_to_num(torch.inf)
    if excess.max() > 1:
        worst = int(excess.argmax())
        raise ArithmeticError(
            f"Hopf's formula must be solved to a gap of {tolerance:.3g}, but stopped at "
            f"{best.gap[worst]:.3g} for x = {describe(x[worst])}, t = {describe(times[worst])}. The "
            "Hamiltonian may not be convex there, or may round coarsely; then pass a larger tolerance."
        )
    return best
