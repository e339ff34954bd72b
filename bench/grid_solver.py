"""hj-reachability, the grid solver that the equations' benchmark and tests compare with."""

from collections.abc import Callable

import hj_reachability as hj
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor


class _Equation:
    """S_t + H(grad S) = 0, in the form that `hj.step` takes."""

    def __init__(self, hamiltonian: Callable, speed: float | np.ndarray) -> None:
        self.function, self.speed = hamiltonian, speed

    def hamiltonian(self, x, t, value, p):
        return self.function(p)

    def partial_max_magnitudes(self, x, t, value, box):
        return self.speed * jnp.ones_like(x)


def grid_points(dim: int, size: int, radius: float) -> Tensor:
    """The nodes [size, ..., size, dim] of the cube of this radius."""
    return torch.stack(torch.meshgrid(*[torch.linspace(-radius, radius, size)] * dim, indexing="ij"), -1)


def solve_on_grid(
    initial: Tensor,
    hamiltonian: Callable,
    radius: float,
    time: float,
    accuracy: str,
    speed: float | np.ndarray,
) -> Tensor:
    """The solution at the `grid_points`, from its values there. `speed` bounds each |dH/dp_k|."""
    corner = np.full(initial.ndim, radius)
    grid = hj.Grid.from_lattice_parameters_and_boundary_conditions(
        hj.sets.Box(-corner, corner), initial.shape, (hj.boundary_conditions.extrapolate,) * initial.ndim
    )
    settings, start = hj.SolverSettings.with_accuracy(accuracy), jnp.asarray(initial.float().cpu().numpy())
    values = hj.step(settings, _Equation(hamiltonian, speed), grid, 0.0, start, time, progress_bar=False)
    return torch.from_numpy(np.array(values)).to(initial.device)
