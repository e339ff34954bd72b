"""A concave H, for which the control raises the level as far as it can.

That is the maximum of a convex function, and NP-hard in general. It has a closed form for the largest of some
rows, for diagonal gains with a 1-norm, and for two 2-norms, where it is a trust-region problem.
"""

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import one_hot, pad

from hjtorch._inputs.norm_forms import NormForm
from hjtorch.pde._norms.diagonal import bisect, unit
from hjtorch.pde._norms.forms import gains_of, phi, transposed_times


def has_closed_form(initial: NormForm, hamiltonian: NormForm) -> bool:
    if initial.order == hamiltonian.order == 2:
        return True
    if initial.squared and hamiltonian.squared:
        return False
    is_diagonal = initial.matrix.ndim == hamiltonian.matrix.ndim == 1
    by_signs = initial.order == 1 or (hamiltonian.order == 1 and not hamiltonian.squared)
    return initial.order == math.inf or (is_diagonal and by_signs)


def solve(initial: NormForm, hamiltonian: NormForm, z: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """Weights [B, m] of dual norm 1, and the control [B, k], for z [B, m] and t [B, 1]."""
    gains, above, below = gains_of(initial, hamiltonian), z - initial.upper, initial.lower - z
    w = torch.where(above >= below, 1, -1).to(z)
    if initial.order == hamiltonian.order == 2:
        return _round(initial, hamiltonian, gains, above, t)
    if initial.order == math.inf:
        reach = gains.abs() if gains.ndim == 1 else vector_norm(gains, hamiltonian.order, 1)
        w = w * one_hot((torch.maximum(above, below) + t * phi(hamiltonian, reach)).argmax(1), len(gains))
    elif initial.order == 2:
        return unit(above + t * w * gains.abs(), 2), -t * w * gains.sign()
    q = transposed_times(gains, w)
    if hamiltonian.order == math.inf:
        direction = q.sign() * one_hot(q.abs().argmax(1), q.shape[1])
    else:
        direction = q.sign() if hamiltonian.order == 1 else unit(q, 2)
    return w, -t * direction * (vector_norm(q, hamiltonian.order, 1, True) if hamiltonian.squared else 1)


def _round(
    initial: NormForm, hamiltonian: NormForm, gains: Tensor, z: Tensor, t: Tensor
) -> tuple[Tensor, Tensor]:
    """Two 2-norms, in the singular vectors of the gains. The last coordinate is the rest of z."""
    if gains.ndim == 1:
        return _round_diagonal(initial, hamiltonian, gains, z, t)
    left, values, right = torch.linalg.svd(gains, full_matrices=False)
    rest = z - (along := z @ left) @ left.T
    reduced = torch.cat([along, vector_norm(rest, 2, 1, True)], 1)
    w, u = _round_diagonal(initial, hamiltonian, pad(values, (0, 1)), reduced, t)
    return w[:, :-1] @ left.T + w[:, -1:] * unit(rest, 2), u[:, :-1] @ right


def _round_diagonal(
    initial: NormForm, hamiltonian: NormForm, g: Tensor, z: Tensor, t: Tensor
) -> tuple[Tensor, Tensor]:
    if not hamiltonian.squared:
        u = -t * _on_sphere(g * z, t * g * g)
        return unit(z - g * u, 2), u
    if not initial.squared:
        w = _on_sphere(z, t * g * g)
        return w, -t * g * w
    if (t * g.abs().max() ** 2 >= 1).any():
        raise ValueError(
            f"t must be below {g.abs().max() ** -2:.6g}, where the solution for this quadratic initial and "
            f"concave quadratic hamiltonian becomes infinite, but reaches {t.max():.6g}."
        )
    y = z / (1 - t * g * g)
    return unit(y, 2), -t * g * y


def _on_sphere(slope: Tensor, curvature: Tensor) -> Tensor:
    """The unit vector v that maximises <slope, v> + sum_i curvature_i v_i^2 / 2."""
    top, steepest = curvature.max(1, keepdim=True)

    def point(shift: Tensor) -> Tensor:
        return slope / (shift + (top - curvature))

    most = 2 * vector_norm(slope, 1, 1, True) + 1e-300
    v = point(
        bisect(lambda shift: vector_norm(point(shift), 2, 1, True) <= 1, 1e-100 * most + 1e-300, most)[1]
    )
    # If the slope has no part along the greatest curvature, that direction takes the length that is left.
    own = v.gather(1, steepest)
    return v.scatter(
        1, steepest, (1 - v.square().sum(1, keepdim=True) + own.square()).sqrt().where(own == 0, own)
    ).nan_to_num(0)
