"""The flow of convex Hamiltonians: Hopf's formula for each point, certified by a duality gap.

Without a tolerance, the gap is relative to the size of each point's own problem. That size is the smaller of

- the action, |<p, x - foot>|, which stays small at late times and beside very steep neurons; and
- t (mean_i H(p_i) - H(mean_i p_i)), which does not grow when an affine function is added to H or to J.

The action counts as at least 1e-7 of the second, since it is 0 at the minimum of H. Both scale with S,
and neither depends on the units or the origin of x and t.
"""

from functools import cached_property

import torch
from torch import Tensor

from hjtorch._inputs.chunks import budget, map_chunks
from hjtorch._inputs.points import describe
from hjtorch.pde._hopf.cutting_planes import cut
from hjtorch.pde._hopf.derivatives import mix
from hjtorch.pde._hopf.flow import ABSOLUTE_AIM, RELATIVE_TOLERANCE, SearchFlow
from hjtorch.pde._hopf.problem import HopfProblem, Maximiser, assemble
from hjtorch.pde._hopf.quasi_newton import ascend


class ConvexFlow(SearchFlow):
    """Quasi-Newton steps for every point, then cutting planes for those that meet a kink of H."""

    @torch.no_grad()
    def estimate(self, problem: HopfProblem, x: Tensor, times: Tensor) -> Tensor:
        def values(x: Tensor, times: Tensor) -> Tensor:
            return self.maximise(problem, x.double(), times.expand(len(x), -1)).value

        return map_chunks(values, x, times, width=8 // x.itemsize * problem.points.shape[1], iterative=True)

    @torch.no_grad()
    def neuron(self, x: Tensor, times: Tensor) -> Tensor:
        def columns(best: Maximiser, *_: object) -> Tensor:
            return torch.cat([best.bounds(), mix(self.p, best.index, best.weights)], 1)

        return self._derive(columns, x, times)

    @cached_property
    def _bends(self) -> Tensor:
        """mean_i H(p_i) - H(mean_i p_i) for each Hamiltonian, [N], over as many neurons as cost little."""
        p = self.p.detach()
        p = p[:: max(1, len(p) // max(2, budget(p) // p.shape[1]))]
        return (
            (self.hamiltonians_at(p).mean(0) - self.hamiltonians_at(p.mean(0, keepdim=True))[0])
            .nan_to_num(0, 0, 0)
            .abs()
        )

    def maximise(self, problem: HopfProblem, x: Tensor, times: Tensor) -> Maximiser:
        """Close every gap to the tolerance, or to the rounding of the terms if that is larger; else raise."""
        tolerance = self.tolerance
        if tolerance is None:
            bend = times @ self._bends
            ceiling = (RELATIVE_TOLERANCE * bend).clamp_max(ABSOLUTE_AIM)
        else:
            # A fan is as narrow as t is small, and the momentum in it should be no less accurate for that.
            ceiling = tolerance * times.sum(1).clamp_max(1)

        def allowed(best: Maximiser) -> Tensor:
            if tolerance is not None:
                return torch.full_like(ceiling, tolerance)
            return RELATIVE_TOLERANCE * torch.fmin(best.action, bend).maximum(1e-7 * bend)

        # Inference mode saves a third of the cost of a small operation. `assemble` copies its tensors out.
        with torch.inference_mode():
            reduced = problem.coordinates(x)
            parts = list(ascend(problem, reduced, times, ceiling))
        first = best = assemble(parts, len(x))
        # Nearly parallel tangent planes can make a basis singular. Such a point is solved again, more slowly.
        for fast in True, False:
            aim = allowed(best) if tolerance and not fast else allowed(best).minimum(ceiling)
            rows = (~(best.gap <= torch.maximum(aim, best.noise))).nonzero()[:, 0]
            if len(rows) == 0:
                break
            aim = aim if tolerance and not fast else ceiling
            with torch.inference_mode():
                for at, answer in cut(problem, reduced[rows], times[rows], aim[rows], first[rows], fast=fast):
                    if not fast:
                        better = answer.gap.abs() < best.gap[rows[at]].abs().nan_to_num(torch.inf)
                        at, answer = at[better], answer[better]
                    parts.append((rows[at], answer))
            best = assemble(parts, len(x))

        wanted = torch.maximum(allowed(best), 32 * best.noise)
        if not (closed := best.gap.abs() <= wanted).all():
            worst = int((~closed).nonzero()[0])
            raise ArithmeticError(
                f"Hopf's formula must be solved to a gap of {wanted[worst]:.3g}, but stopped at "
                f"{best.gap[worst]:.3g} for x = {describe(x[worst])}, t = {describe(times[worst])}. The "
                "Hamiltonian may not be convex there, or may round coarsely; then pass a larger tolerance."
            )
        return best
