"""The flow of convex Hamiltonians from any convex function, and its derivatives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.linalg import vector_norm

from hjtorch._inputs.chunks import chunks
from hjtorch._inputs.functions import Function, call, trainable_tensors
from hjtorch._inputs.gradients import value_and_gradient, variable
from hjtorch._inputs.norm_forms import NormForm
from hjtorch._inputs.points import describe
from hjtorch.pde._bundle.descent import Controls, Iterate, Tangents, descend
from hjtorch.pde._bundle.oracle import Bounds, Oracle
from hjtorch.pde._bundle.rounds import AIM, Bundles, refine
from hjtorch.pde._hopf.derivatives import require_same_tensors
from hjtorch.pde._hopf.flow import Quantity, over_finite
from hjtorch.pde._hopf.implicit import recomputed, root
from hjtorch.pde._norms.faces import Face
from hjtorch.pde._norms.forms import DUAL_ORDER, form_of, level, times, transposed_times, written_out

# The bundles have n x n matrices, and take minutes a point at this n.
_MOST_DIMENSIONS = 512


@dataclass
class BundleFlow:
    """`form` is that of the one Hamiltonian, if it is built on a norm."""

    initial: Function
    hamiltonians: Sequence[Function]
    form: NormForm | None
    tolerance: float | None

    def evaluate(self, quantity: Quantity, x: Tensor, t: Tensor) -> Tensor:
        with torch.no_grad():
            result = over_finite(partial(self._results, quantity), x, t).clone()
        if quantity in ("bounds", "neuron") or not torch.is_grad_enabled():
            return result
        functions, probe = [self.initial, *self.hamiltonians], x.new_ones(2, x.shape[1], dtype=torch.float64)
        trained = trainable_tensors(functions, probe, "initial or hamiltonian")
        if not (trained or x.requires_grad or t.requires_grad):
            return result

        def model(direct: list[Tensor], implicit: list[Tensor] | None) -> Tensor:
            require_same_tensors(functions, trained, probe)
            with torch.no_grad():
                answers = list(self._answers(direct[0].detach(), direct[1].detach()))
            parts = [_Near(self, answer, trained).model(quantity, direct, implicit) for answer in answers]
            return torch.cat(parts)[torch.cat([answer.rows for answer in answers]).argsort()]

        width = x.shape[1] * (8 if quantity == "value" and x.shape[1] > _MOST_DIMENSIONS else 8 * x.shape[1])
        return recomputed(result, model, width, x, t, *trained)

    def _results(self, quantity: Quantity, x: Tensor, t: Tensor) -> Tensor:
        rows, parts = [], []
        for answer in self._answers(x.double(), t.expand(len(x), -1)):
            rows.append(answer.rows)
            if quantity == "rates":
                parts.append(
                    -torch.stack([call(h, answer.momentum, "hamiltonian") for h in self.hamiltonians], 1)
                )
            elif quantity in ("bounds", "neuron"):
                extra = [answer.momentum] if quantity == "neuron" else []
                parts.append(torch.column_stack([answer.lower, answer.gap() + answer.noise, *extra]))
            else:
                parts.append(getattr(answer, "lower" if quantity == "value" else quantity))
        return torch.cat(parts)[torch.cat(rows).argsort()]

    def _answers(self, x: Tensor, t: Tensor) -> Iterator[Bounds]:
        """For sets of rows: the first stage's answer where that is good enough, or else the bundles'."""
        oracle, dim = Oracle(self.initial, self.hamiltonians), x.shape[1]
        steps = Tangents(oracle) if self.form is None else Controls(written_out(self.form, dim, x.device))
        for rows in chunks(x, 8 * dim, iterative=True):
            found = Iterate.joined(list(descend(oracle, steps, x[rows], t[rows], self.tolerance)))
            found.rows += rows.start
            closed = found.within(AIM, self.tolerance) | (dim > _MOST_DIMENSIONS)
            if closed.any():
                yield self._checked(found[closed])
            stalled = found[~closed]
            for part in chunks(stalled.x, 24 * (dim + 3) ** 2, iterative=True) if len(stalled) else ():
                yield from map(self._checked, refine(oracle, stalled[part], self.tolerance))

    def _checked(self, answer: Bounds) -> Bounds:
        allowed = answer.allowed(self.tolerance)
        rounding = answer.measured_rounding(Oracle(self.initial, self.hamiltonians))
        if (wide := ~answer.is_below(allowed.maximum(8 * rounding), roundings=32)).any():
            worst = int(wide.nonzero()[0])
            cause = (
                f"Above {_MOST_DIMENSIONS} dimensions, only the functions of hjtorch.convex may have a kink "
                "at the foot or the momentum, and the others must not be badly conditioned. Use those, or"
                if answer.x.shape[1] > _MOST_DIMENSIONS
                else "initial or hamiltonian may not be convex or finite there, or may round coarsely; then"
            )
            raise ArithmeticError(
                f"Hopf's formula must be solved to a gap of {allowed[worst]:.3g}, but stopped at "
                f"{(answer.gap() + answer.noise)[worst]:.3g} for x = {describe(answer.x[worst])}, "
                f"t = {describe(answer.times[worst])}. {cause} pass a larger tolerance."
            )
        answer.noise = answer.noise + rounding
        return answer


class _Near:
    """The equations of optimality near an answer: p = grad J(y) and x - y = t grad H(p).

    Each function is replaced by a soft maximum of the tangent planes that prove the answer, which move with y
    or p. It is soft enough that planes of one smooth piece merge, and hard enough that kinks hold. Both
    errors are the square root of the relative gap. Where the first stage used a control, that has a norm's
    own equations.
    """

    def __init__(self, flow: BundleFlow, answer: Bounds, trained: Sequence[Tensor]) -> None:
        self.flow, self.answer, self.trained, self.face = flow, answer, trained, None
        self.centres = answer.foot, answer.momentum
        if isinstance(answer, Bundles):
            self.points, self.weights = answer.proof_points.unbind(1), answer.proof_weights.unbind(1)
            size = answer.size().clamp_min(1e-100)
            self.softness = (size * (answer.gap() + 1e-14 * size)).sqrt()[:, None]
        self.unknowns = torch.cat(self.centres, 1)
        if isinstance(answer, Iterate) and flow.form is not None:
            with torch.no_grad():
                form = written_out(flow.form, answer.x.shape[1], answer.x.device)
                q, u = times(form.matrix, answer.momentum), answer.position
                if (
                    form.squared
                ):  # The steps have made |u| only close to t |q|, and the face compares the two.
                    ratio = vector_norm(u, DUAL_ORDER[form.order], 1, True) / (answer.times * level(form, q))
                    q = q * ratio.where((ratio > 0) & ratio.isfinite(), 1)
                self.face = Face(form, q, u, answer.times, 0 * u)
            self.unknowns = torch.cat([self.face.level, answer.position], 1)

    def model(self, quantity: Quantity, direct: list[Tensor], implicit: list[Tensor] | None) -> Tensor:
        """A tensor with the derivatives of the quantity, as `recomputed` asks."""
        x, t, *tensors = data = self._own(direct)
        unknowns = self.unknowns
        if quantity != "value":
            unknowns = root(self._residual, unknowns, *data)
        elif implicit is not None:
            unknowns = root(self._residual, unknowns, *self._own(implicit))
        oracle = self._oracle(tensors)
        if self.face is None:
            y, p = unknowns.chunk(2, 1)
            value = (
                (p * x).sum(1)
                + self._smooth(0, oracle.initial, y)
                - self._smooth(1, partial(oracle.energy, times=t), p)
            )
        else:
            form, y, p = self._controlled(oracle, unknowns, x, t)
            value = oracle.initial(y[:, None])[:, 0] - t[:, 0] * (
                self.face.energy(unknowns[:, 0]) - form.radius
            )
        if quantity == "rates":
            return -torch.stack([call(h, p, "hamiltonian", oracle.stand_ins) for h in oracle.hamiltonians], 1)
        return {"value": value, "momentum": p, "foot": y}[quantity]

    def _own(self, inputs: list[Tensor]) -> list[Tensor]:
        return [inputs[0][self.answer.rows], inputs[1][self.answer.rows], *inputs[2:]]

    def _oracle(self, tensors: Sequence[Tensor]) -> Oracle:
        return Oracle(
            self.flow.initial, self.flow.hamiltonians, dict(zip(map(id, self.trained), tensors, strict=True))
        )

    def _smooth(self, side: int, function: Function, at: Tensor) -> Tensor:
        """J or t H near the answer, [B]."""
        if not isinstance(self.answer, Bundles):
            return function(at[:, None])[:, 0]
        reach = self.centres[side][:, None] - self.points[side]
        values, slopes = value_and_gradient(function, variable(at[:, None] - reach))
        planes = values + (slopes * reach).sum(2)
        return self.softness[:, 0] * (
            self.weights[side].log() + (planes - planes.detach()) / self.softness
        ).logsumexp(1)

    def _controlled(
        self, oracle: Oracle, unknowns: Tensor, x: Tensor, t: Tensor
    ) -> tuple[NormForm, Tensor, Tensor]:
        """The form of H with the stand-ins, and the foot and momentum that the control gives."""
        form = form_of(oracle.hamiltonians[0], x, "hamiltonian", oracle.stand_ins)
        assert form is not None
        form = written_out(form, x.shape[1], x.device)
        y = x - t * form.slope - transposed_times(form.matrix, unknowns[:, 1:])
        return form, y, value_and_gradient(oracle.initial, variable(y[:, None]))[1][:, 0]

    def _residual(self, unknowns: Tensor, x: Tensor, t: Tensor, *tensors: Tensor) -> Tensor:
        oracle = self._oracle(tensors)
        if self.face is not None:
            form, _, p = self._controlled(oracle, unknowns, x, t)
            state = times(form.matrix, p), unknowns[:, 1:], unknowns[:, :1], t
            return torch.cat([self.face.closure(form, *state), self.face.residual(*state)], 1)
        y, p = (variable(a) for a in unknowns.chunk(2, 1))
        total = self._smooth(0, oracle.initial, y) + self._smooth(1, partial(oracle.energy, times=t), p)
        slope, move = torch.autograd.grad(total.sum(), (y, p), create_graph=True, materialize_grads=True)
        return torch.cat([slope - p, move + y - x], 1)
