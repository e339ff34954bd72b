"""The `NormForm` of initial data or of a Hamiltonian, and the same with all its tensors written out."""

import math
from collections.abc import Callable, Mapping
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from hjtorch import convex
from hjtorch._inputs.norm_forms import NormForm, recognise
from hjtorch._inputs.points import in_float64
from hjtorch._torch_private import has_forward_hooks
from hjtorch.nn import MaxPlusHJ

DUAL_ORDER = {1: math.inf, 2: 2, math.inf: 1}
# The unit ball of a dual norm is listed by its vertices if these have no more entries than this.
_MOST_ENTRIES = 2**22

with torch.inference_mode(False):
    _ONE, _NO_BOUND = (torch.tensor(value, dtype=torch.float64, device="cpu") for value in (1.0, -math.inf))

# By `forward`, so that a subclass is read as its base only if it has the same values.
_READERS: dict[Callable, Callable[[Any], NormForm]] = {
    convex.Norm.forward: lambda f: NormForm(f.ord, False, 1, f.matrix),
    convex.SquaredNorm.forward: lambda f: NormForm(f.ord, True, 1, f.matrix),
    convex.Ball.forward: lambda f: NormForm(2, center=f.center, radius=f.radius),
    convex.Ellipsoid.forward: lambda f: NormForm(2, matrix=f.matrix, center=f.center, radius=_ONE),
    convex.Box.forward: lambda f: NormForm(math.inf, lower=f.lower, upper=f.upper),
    convex.Polytope.forward: lambda f: NormForm(math.inf, matrix=f.A, lower=_NO_BOUND, upper=f.b),
}


def form_of(
    function: Any, x: Tensor, name: str, stand_ins: Mapping[int, Tensor] | None = None
) -> NormForm | None:
    """The form of a function of points like x [..., n], if it has one.

    It holds the function's own tensors, or those that `stand_ins` gives for their ids.
    """
    if (reader := _READERS.get(type(function).forward)) is not None and not has_forward_hooks(function):
        form = reader(function)
        return NormForm._make(stand_ins.get(id(a), a) for a in form) if stand_ins else form
    if isinstance(function, MaxPlusHJ) and name == "initial":
        return NormForm(math.inf, matrix=function.p, lower=_NO_BOUND, upper=function.gamma)
    return recognise(function, x.shape[-1], x.device, name, stand_ins)


def is_gauge(form: NormForm) -> bool:
    """Whether the level is a norm of matrix x alone, as that of a Hamiltonian must be."""
    return form.center is None and form.lower is None and form.upper is None


def written_out(form: NormForm, dim: int, device: torch.device | str) -> NormForm:
    """The form in float64 with a matrix [m, n] or [n], vectors [n] and [m], and a radius []."""
    zero = torch.zeros((), dtype=torch.float64, device=device)
    matrix, center, lower, upper, radius, slope = (
        default if a is None else in_float64(a).to(device)
        for a, default in zip(form[3:], (zero + 1, *[zero] * 5), strict=True)
    )
    matrix = matrix if matrix.ndim == 2 else matrix.expand(dim)
    lower, upper = lower.expand(len(matrix)), upper.expand(len(matrix))
    if matrix.ndim == 2 and (unused := (upper == math.inf) & (lower == -math.inf)).any():
        matrix = matrix.masked_fill(unused[:, None], 0)  # A neuron that is switched off may hold anything.
    return NormForm(*form[:3], matrix, center.expand(dim), lower, upper, radius, slope.expand(dim))


def require_valid(form: NormForm, name: str) -> None:
    """Raise unless a form that is written out is finite. Training may have changed it since it was built."""
    # The extremes show NaN and infinity without a copy of the matrix.
    extremes = [b for a in (form.matrix, form.center, form.radius, form.slope) for b in a.aminmax()]
    finite = torch.stack(extremes).isfinite().all()
    bounded = (form.lower > -math.inf) | (form.upper < math.inf)
    if not (finite and ((form.lower < math.inf) & (form.upper > -math.inf)).all() and bounded.any()):
        raise ValueError(
            f"{name} must have finite parameters and, if it has bounds or neurons, at least one that is "
            "finite, but holds NaN or infinity. Only a lower bound may be -inf, and an upper bound or a "
            "gamma +inf."
        )


def times(matrix: Tensor, v: Tensor) -> Tensor:
    """matrix v, for rows v and a matrix that may be a diagonal."""
    return v @ matrix.T if matrix.ndim == 2 else v * matrix


def transposed_times(matrix: Tensor, w: Tensor) -> Tensor:
    return w @ matrix if matrix.ndim == 2 else w * matrix


def level(form: NormForm, y: Tensor, slack: Tensor | float = 0.0) -> Tensor:
    """The level at y [B, m], as [B, 1]. `slack` is added to each row's distance beyond its bounds."""
    excess = torch.maximum(y - form.upper, form.lower - y) + slack
    return (
        excess.amax(1, keepdim=True) if form.order == math.inf else vector_norm(excess, form.order, 1, True)
    )


def floor(form: NormForm) -> Tensor:
    """The least level of any y: 0 for a norm, and -inf for a polytope."""
    return (form.lower - form.upper).amax() / 2


def phi(form: NormForm, level: Tensor) -> Tensor:
    return level.square() / 2 if form.squared else level


def vertices(form: NormForm) -> tuple[Tensor, Tensor] | None:
    """Neurons (p, gamma) whose maximum is the level of a written-out form, if it has few enough."""
    rows, dim = len(form.matrix), len(form.center)
    if form.order == 2 or (form.order == 1 and (rows > 12 or 2**rows * dim > _MOST_ENTRIES)):
        return None
    if form.order == 1:
        signs = form.matrix.new_tensor(list(product((1, -1), repeat=rows)))
        p, gamma = transposed_times(form.matrix, signs), signs @ form.upper
    else:
        if form.matrix.ndim == 1 and 2 * dim * dim > _MOST_ENTRIES:
            return None
        matrix = form.matrix if form.matrix.ndim == 2 else form.matrix.diag()
        above, below = form.upper < math.inf, form.lower > -math.inf
        p, gamma = (
            torch.cat([matrix[above], -matrix[below]]),
            torch.cat([form.upper[above], -form.lower[below]]),
        )
    return p, gamma + p @ form.center


def gains_of(initial: NormForm, hamiltonian: NormForm) -> Tensor:
    """A M^T for two written-out forms: [m, k], or [n] if both matrices are diagonal."""
    a, m = initial.matrix, hamiltonian.matrix
    return a[:, None] * m.T if a.ndim < m.ndim else times(m, a)
