"""The problem of two forms, J(y) = phi(|A (y - center)|) and H(p) = psi(|M p|), less their affine terms.

The foot of a characteristic is x - M^T u for a control u, so with z = A (x - center) and the gains G = A M^T,

    S(x, t) = min over u of phi(|z - G u|) + cost(u) = max over w of <w, z> - phi*(|w|_*) - t psi(|G^T w|).

The cost is |u|_*^2 / 2t for a squared norm. For a norm it is 0, and |u|_* <= t. Any control gives an upper
bound and any weights w a lower one, and the momentum is A^T w.
"""

from functools import partial

import torch
from torch import Tensor

from hjtorch._inputs.chunks import map_chunks
from hjtorch._inputs.norm_forms import NormForm
from hjtorch.pde._hopf.flow import Quantity, over_finite
from hjtorch.pde._hopf.implicit import recomputed
from hjtorch.pde._norms import bounds, cpp, diagonal, faces, farthest
from hjtorch.pde._norms.forms import require_valid, written_out


class Pair:
    """Two forms with their gains factored. It keeps copies of their tensors, to tell when they change."""

    def __init__(self, initial: NormForm, hamiltonian: NormForm, dim: int, device: torch.device) -> None:
        with torch.inference_mode(False), torch.no_grad():  # The first turns autograd on.
            self.copies = [a.clone() if isinstance(a, Tensor) else a for a in initial + hamiltonian]
            self.dim, self.device, self.convex = dim, device, hamiltonian.sign > 0
            self.is_diagonal = all(
                form.matrix is None or form.matrix.ndim < 2 for form in (initial, hamiltonian)
            )
            # Pivoting is serial work, so for a full matrix the points of any device go to the CPU.
            in_cpp = self.convex and cpp.available() and (device.type == "cpu" or not self.is_diagonal)
            self.forms = self._written_out(self.copies, torch.device("cpu") if in_cpp else device)
            for form, name in zip(self.forms, ("initial", "hamiltonian"), strict=True):
                require_valid(form, name)
            self.packed = cpp.Packed(*self.forms) if in_cpp else None
        self.solvable = in_cpp or (self.is_diagonal if self.convex else farthest.has_closed_form(*self.forms))
        rows, controls = (len(form.matrix) for form in self.forms)
        # The columns of the table of results that each quantity takes.
        self.columns = {
            "value": (0, 1),
            "bounds": (0, 2),
            "neuron": (0, 2 + dim),
            "momentum": (2, dim),
            "rates": (2 + dim, 1),
            "foot": (3 + dim, dim),
            "multipliers": (3 + 2 * dim, rows + controls),
        }

    def matches(self, fields: tuple, x: Tensor) -> bool:
        """Whether it was made from two forms with these fields, for points like x [..., n]."""
        if x.shape[-1] != self.dim or x.device != self.device:
            return False
        for own, other in zip(self.copies, fields, strict=True):
            if own is not other:
                if not (isinstance(own, Tensor) and isinstance(other, Tensor)):
                    if isinstance(own, Tensor) or isinstance(other, Tensor) or own != other:
                        return False
                elif own.device != other.device or not torch.equal(own, other):
                    return False
        return True

    def evaluate(
        self, quantity: Quantity, x: Tensor, times: Tensor, fields: tuple, tolerance: float | None
    ) -> Tensor:
        """A quantity at x [B, n] and times [B or 1, 1], with derivatives in those and in `fields`."""
        result = self._table(quantity, x, times, tolerance)
        if quantity in ("bounds", "neuron") or not torch.is_grad_enabled():
            return result
        trained = [k for k, a in enumerate(fields) if isinstance(a, Tensor) and a.requires_grad]
        if not (trained or x.requires_grad or times.requires_grad):
            return result
        model = partial(self._model, quantity, trained, tolerance)
        return recomputed(
            result, model, 8 * self.columns["multipliers"][1], x, times, *[fields[k] for k in trained]
        )

    def _table(self, quantity: str, x: Tensor, times: Tensor, tolerance: float | None) -> Tensor:
        first, width = self.columns[quantity]
        if self.packed is not None:
            points = (x if x.itemsize >= 4 else x.double()).detach().cpu()
            t = times.item() if len(times) == 1 else times.detach().cpu().double().contiguous()
            return self.packed.solve(points, t, first, width, tolerance, quantity == "value").to(x.device)
        method = partial(bounds.table, diagonal.solve if self.convex else farthest.solve, *self.forms)

        def columns(x: Tensor, times: Tensor) -> Tensor:
            return method(x.double(), times.expand(len(x), 1), tolerance)[:, first : first + width]

        with torch.no_grad():
            table = over_finite(partial(map_chunks, columns, width=self.dim, iterative=True), x, times)
        return table[:, 0].clone() if quantity == "value" else table.clone()

    def _model(
        self,
        quantity: Quantity,
        trained: list[int],
        tolerance: float | None,
        direct: list,
        implicit: list | None,
    ) -> Tensor:
        def problem(inputs: list[Tensor]) -> faces.Problem:
            x, times, *tensors = inputs
            fields = list(self.copies)
            for k, tensor in zip(trained, tensors, strict=True):
                fields[k] = tensor
            return faces.Problem(*self._written_out(fields, x.device), x, times)

        own = problem(direct)
        with torch.no_grad():
            multipliers = self._table("multipliers", own.x, own.times, tolerance)
        w, u = multipliers.split([len(own.initial.matrix), len(own.hamiltonian.matrix)], 1)
        return faces.model(quantity, own, None if implicit is None else problem(implicit), w, u)

    def _written_out(self, fields: list, device: torch.device) -> tuple[NormForm, NormForm]:
        half = len(NormForm._fields)
        initial, hamiltonian = NormForm(*fields[:half]), NormForm(*fields[half:])
        return written_out(initial, self.dim, device), written_out(hamiltonian, self.dim, device)
